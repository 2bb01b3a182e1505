-- NULL, nothing, and the spellings of NULL are all different, and none is the default.
CREATE TABLE t (id INT PRIMARY KEY, note VARCHAR(8) DEFAULT 'unset', data BLOB);
INSERT INTO t VALUES (1, NULL, NULL), (2, '', ''), (3, 'NULL', X'00'), (4, '\\N', '\\N');
-- => {"id": 1, "note": null, "data": null}
-- => {"id": 2, "note": "", "data": ""}
-- => {"id": 3, "note": "NULL", "data": "AA=="}
-- => {"id": 4, "note": "\\N", "data": "XE4="}
