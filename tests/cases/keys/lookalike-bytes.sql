-- Bytes that a careless cursor would store as a number, as hex or as quoted text.
CREATE TABLE t (tag VARBINARY(8) PRIMARY KEY);
INSERT INTO t VALUES (X'01'), ('"a'), ('042'), ('0x1f'), ('2e5'), ('yy'), (X'FE');
-- => {"tag": "AQ=="}
-- => {"tag": "ImE="}
-- => {"tag": "MDQy"}
-- => {"tag": "MHgxZg=="}
-- => {"tag": "MmU1"}
-- => {"tag": "eXk="}
-- => {"tag": "/g=="}
