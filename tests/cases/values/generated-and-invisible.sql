-- `SELECT *` leaves out `secret`, and MySQL describes `added` as generated although it is not.
CREATE TABLE t (
  id INT PRIMARY KEY,
  added DATETIME DEFAULT CURRENT_TIMESTAMP,
  secret INT INVISIBLE,
  triple INT AS (id * 3) STORED
);
INSERT INTO t (id, added, secret) VALUES (2, '2001-02-03 04:05:06', 41);
-- => {"id": 2, "added": "2001-02-03T04:05:06", "secret": 41, "triple": 6}
