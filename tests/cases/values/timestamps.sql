-- A session in Berlin's zone would print the last two keys alike.
CREATE TABLE t (moment TIMESTAMP NOT NULL PRIMARY KEY);
INSERT INTO t VALUES ('1970-01-01 00:00:01'), ('2023-10-29 00:15:00'), ('2023-10-29 01:15:00');
-- => {"moment": "1970-01-01T00:00:01Z"}
-- => {"moment": "2023-10-29T00:15:00Z"}
-- => {"moment": "2023-10-29T01:15:00Z"}
