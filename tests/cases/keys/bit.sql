-- A BIT bound only compares correctly as an integer. As bytes, the cursor stands still.
CREATE TABLE t (shelf INT, flags BIT(3), PRIMARY KEY (shelf, flags));
INSERT INTO t VALUES (2, 0), (2, 1), (2, 6), (8, 7);
-- => {"shelf": 2, "flags": 0}
-- => {"shelf": 2, "flags": 1}
-- => {"shelf": 2, "flags": 6}
-- => {"shelf": 8, "flags": 7}
