-- A writer in the default mode would give row 0 a new number.
SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO';
CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, login VARCHAR(12));
INSERT INTO t VALUES (0, 'anonymous'), (1, 'admin');
-- => {"id": 0, "login": "anonymous"}
-- => {"id": 1, "login": "admin"}
