-- What the server calls latin1 is Windows-1252, with its five unassigned bytes mapped to control characters.
CREATE TABLE t (id INT PRIMARY KEY, note VARCHAR(8) CHARACTER SET latin1);
INSERT INTO t VALUES (1, X'3980'), (2, X'93686994'), (3, X'818D8F909D');
-- => {"id": 1, "note": "9€"}
-- => {"id": 2, "note": "“hi”"}
-- => {"id": 3, "note": "\u0081\u008d\u008f\u0090\u009d"}
