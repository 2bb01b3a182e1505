-- Paging on an index that is not unique would drop the repeats at the edge of a chunk.
CREATE TABLE t (mobile VARCHAR(12) NOT NULL, seat INT, KEY (mobile));
INSERT INTO t VALUES ('0601', 1), ('0602', 2), ('0602', 3), ('0602', 4), ('0603', 5);
-- refused: mobile
