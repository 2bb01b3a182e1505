-- A unique index allows any number of NULLs, and no range holds them.
CREATE TABLE t (mobile VARCHAR(12) UNIQUE, seat INT);
INSERT INTO t VALUES (NULL, 1), (NULL, 2), ('0601', 3), ('0602', 4);
-- refused: mobile
