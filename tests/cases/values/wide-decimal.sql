-- More digits than a double holds, on both sides of the point.
CREATE TABLE t (id INT PRIMARY KEY, amount DECIMAL(40, 12));
INSERT INTO t VALUES (1, 0.000000000007), (2, -9876543210987654321098765432.109876543219);
-- => {"id": 1, "amount": 0.000000000007}
-- => {"id": 2, "amount": -9876543210987654321098765432.109876543219}
