-- Numbers that a double cannot hold, JSON null beside SQL NULL, and values that MySQL stores with a type.
CREATE TABLE t (id INT PRIMARY KEY, doc JSON);
INSERT INTO t VALUES
  (1, JSON_OBJECT('sum', CAST('98765432109876543210.75' AS DECIMAL(25, 2)))),
  (2, '{"big": 9007199254740995}'),
  (3, 'null'),
  (4, NULL),
  (5, JSON_ARRAY(DATE '2018-07-06'));
-- => {"id": 1, "doc": {"sum": 98765432109876543210.75}}
-- => {"id": 2, "doc": {"big": 9007199254740995}}
-- => {"id": 3, "doc": null}
-- => {"id": 4, "doc": null}
-- => {"id": 5, "doc": ["2018-07-06"]}
-- MySql84 uncopied: 1 would_round
-- MySql84 uncopied: 5 would_round
