-- An accented label, labels that look like positions, and the empty value that a lax server stores for a wrong one.
SET sql_mode = '';
CREATE TABLE t (id INT PRIMARY KEY, stage ENUM('payé', '3', '2') CHARACTER SET latin1);
INSERT INTO t VALUES (1, 'payé'), (2, '2'), (3, '3'), (4, 'other');
-- => {"id": 1, "stage": "payé"}
-- => {"id": 2, "stage": "2"}
-- => {"id": 3, "stage": "3"}
-- => {"id": 4, "stage": ""}
-- uncopied: 4 bad_value
