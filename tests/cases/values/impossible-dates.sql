-- Dates that no calendar has keep their digits, as do real ones at either end of the range.
SET sql_mode = 'ALLOW_INVALID_DATES';
CREATE TABLE t (id INT PRIMARY KEY, born DATETIME NOT NULL);
INSERT INTO t VALUES (1, '0000-00-00'), (2, '1987-11-00'), (3, '0009-05-21'), (4, '2021-04-31'), (5, '9999-12-31 23:59:59');
-- => {"id": 1, "born": "0000-00-00T00:00:00"}
-- => {"id": 2, "born": "1987-11-00T00:00:00"}
-- => {"id": 3, "born": "0009-05-21T00:00:00"}
-- => {"id": 4, "born": "2021-04-31T00:00:00"}
-- => {"id": 5, "born": "9999-12-31T23:59:59"}
