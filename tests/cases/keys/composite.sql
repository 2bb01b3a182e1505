-- Several rows share the first column, so a chunk can end among them.
CREATE TABLE t (shop INT, line INT, PRIMARY KEY (shop, line));
INSERT INTO t VALUES (3, 1), (3, 2), (3, 3), (3, 4), (4, 0), (9, -2);
-- => {"shop": 3, "line": 1}
-- => {"shop": 3, "line": 2}
-- => {"shop": 3, "line": 3}
-- => {"shop": 3, "line": 4}
-- => {"shop": 4, "line": 0}
-- => {"shop": 9, "line": -2}
