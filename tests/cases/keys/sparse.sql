-- Cutting this span by arithmetic would never end.
CREATE TABLE t (id BIGINT PRIMARY KEY);
INSERT INTO t VALUES (5), (6), (300000000000000000), (9000000000000000000);
-- => {"id": 5}
-- => {"id": 6}
-- => {"id": 300000000000000000}
-- => {"id": 9000000000000000000}
