-- The server prints only six digits of a FLOAT.
CREATE TABLE t (id INT PRIMARY KEY, narrow FLOAT, wide DOUBLE);
INSERT INTO t VALUES (1, 48.856613, 0.30000000000000004e0), (2, 16777215, 1.7976931348623157e308);
-- => {"id": 1, "narrow": 48.856613, "wide": 0.30000000000000004}
-- => {"id": 2, "narrow": 16777215, "wide": 1.7976931348623157e308}
