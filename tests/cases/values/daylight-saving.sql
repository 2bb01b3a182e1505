-- A DATETIME has no zone. In Berlin the first of these never happened, and the last happened twice.
CREATE TABLE t (id INT PRIMARY KEY, seen DATETIME);
INSERT INTO t VALUES (1, '2023-03-26 02:15:00'), (2, '2023-03-26 03:00:00'), (3, '2023-10-29 02:15:00');
-- => {"id": 1, "seen": "2023-03-26T02:15:00"}
-- => {"id": 2, "seen": "2023-03-26T03:00:00"}
-- => {"id": 3, "seen": "2023-10-29T02:15:00"}
