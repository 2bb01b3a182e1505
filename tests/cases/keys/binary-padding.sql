-- BINARY pads with zero bytes, and a key that has lost them no longer finds its row.
CREATE TABLE t (code BINARY(3) PRIMARY KEY);
INSERT INTO t VALUES (X'000000'), (X'420000'), (X'422000'), (X'275C00'), (X'FFFFFF');
-- => {"code": "AAAA"}
-- => {"code": "QgAA"}
-- => {"code": "QiAA"}
-- => {"code": "J1wA"}
-- => {"code": "////"}
