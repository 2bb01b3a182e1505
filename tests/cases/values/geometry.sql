-- Only the bytes keep both the SRID and the axes, which the servers read from text in opposite orders.
CREATE TABLE t (id INT PRIMARY KEY, place POINT NOT NULL);
INSERT INTO t VALUES (1, ST_GeomFromText('POINT(20 50)', 4326)), (2, POINT(3, 4));
-- MariaDb => {"id": 1, "place": "5hAAAAEBAAAAAAAAAAAANEAAAAAAAABJQA=="}
-- MySql84 => {"id": 1, "place": "5hAAAAEBAAAAAAAAAAAASUAAAAAAAAA0QA=="}
-- => {"id": 2, "place": "AAAAAAEBAAAAAAAAAAAACEAAAAAAAAAQQA=="}
