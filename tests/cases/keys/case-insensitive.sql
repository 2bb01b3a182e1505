-- The server's order is not the order of the bytes.
CREATE TABLE t (word VARCHAR(10) COLLATE utf8mb4_general_ci PRIMARY KEY);
INSERT INTO t VALUES ('4x4'), ('ant'), ('Bee'), ('cow'), ('Émeu'), ('Yak'), ('_id');
-- => {"word": "4x4"}
-- => {"word": "ant"}
-- => {"word": "Bee"}
-- => {"word": "cow"}
-- => {"word": "Émeu"}
-- => {"word": "Yak"}
-- => {"word": "_id"}
