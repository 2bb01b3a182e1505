-- TINYINT(1) is a number and so is BIT, whose bytes here include a newline and a backslash.
CREATE TABLE t (id INT PRIMARY KEY, tiny TINYINT(1), octet BIT(8), mask BIT(64));
INSERT INTO t VALUES (1, 5, 2, 18446744073709551615), (2, -3, 10, 0), (3, 0, 92, 1);
-- => {"id": 1, "tiny": 5, "octet": 2, "mask": 18446744073709551615}
-- => {"id": 2, "tiny": -3, "octet": 10, "mask": 0}
-- => {"id": 3, "tiny": 0, "octet": 92, "mask": 1}
