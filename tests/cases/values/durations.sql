-- A TIME has a sign, even below one second, and more hours than fit in a day or a byte.
CREATE TABLE t (id INT PRIMARY KEY, span TIME(2));
INSERT INTO t VALUES (1, '-00:00:00.25'), (2, '-00:45:00'), (3, '400:00:09'), (4, '-838:59:59');
-- => {"id": 1, "span": "-00:00:00.25"}
-- => {"id": 2, "span": "-00:45:00.00"}
-- => {"id": 3, "span": "400:00:09.00"}
-- => {"id": 4, "span": "-838:59:59.00"}
