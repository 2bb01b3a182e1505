-- UTF-8 that was stored in a latin1 column is not repaired by guesswork.
CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(8) CHARACTER SET latin1);
INSERT INTO t VALUES (1, X'4A6F73C3A9'), (2, X'4A6F73E9');
-- => {"id": 1, "name": "JosÃ©"}
-- => {"id": 2, "name": "José"}
