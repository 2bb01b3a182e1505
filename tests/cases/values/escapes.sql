-- How these are quoted depends on the SQL mode, in bounds as well as in values.
CREATE TABLE t (path VARCHAR(24) PRIMARY KEY);
INSERT INTO t VALUES ('C:\\temp'), ('last\\'), ('it''s "so"'), ('x\ty\r\nz'), ('w\0\Z');
-- => {"path": "C:\\temp"}
-- => {"path": "last\\"}
-- => {"path": "it's \"so\""}
-- => {"path": "x\ty\r\nz"}
-- => {"path": "w\u0000\u001a"}
