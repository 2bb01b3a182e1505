-- No number is low enough to start from.
CREATE TABLE t (id BIGINT PRIMARY KEY);
INSERT INTO t VALUES (-9223372036854775808), (-17), (0), (2);
-- => {"id": -9223372036854775808}
-- => {"id": -17}
-- => {"id": 0}
-- => {"id": 2}
