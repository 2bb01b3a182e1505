-- Two character sets in one row. The second GBK character ends in the byte of a backslash.
CREATE TABLE t (id INT PRIMARY KEY, old VARCHAR(4) CHARACTER SET gbk, new VARCHAR(4) CHARACTER SET utf8mb4);
INSERT INTO t VALUES (1, X'C4E3BAC3', '🚢'), (2, X'D55C', 'a');
-- => {"id": 1, "old": "你好", "new": "🚢"}
-- => {"id": 2, "old": "誠", "new": "a"}
