-- Keys compare as if padded with spaces, so a tab sorts below the empty string.
CREATE TABLE t (word VARCHAR(4) COLLATE utf8mb4_bin PRIMARY KEY);
INSERT INTO t VALUES ('\t'), (''), ('p\0'), ('p\t'), ('p'), ('p#'), ('q ');
-- => {"word": "\t"}
-- => {"word": ""}
-- => {"word": "p\u0000"}
-- => {"word": "p\t"}
-- => {"word": "p"}
-- => {"word": "p#"}
-- => {"word": "q "}
