-- A FLOAT is not the number that it prints as, and the server prints the last two alike.
CREATE TABLE t (ratio FLOAT PRIMARY KEY);
INSERT INTO t VALUES (0.1), (0.3), (4.7), (16777215), (16777216);
-- => {"ratio": 0.1}
-- => {"ratio": 0.3}
-- => {"ratio": 4.7}
-- => {"ratio": 16777215}
-- => {"ratio": 16777216}
