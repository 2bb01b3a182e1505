-- An ENUM is ordered by position, but compared with a string by label.
CREATE TABLE t (team INT, level ENUM('low', 'high', 'critical'), PRIMARY KEY (team, level));
INSERT INTO t VALUES (1, 'low'), (1, 'high'), (1, 'critical'), (2, 'low'), (2, 'critical');
-- => {"team": 1, "level": "low"}
-- => {"team": 1, "level": "high"}
-- => {"team": 1, "level": "critical"}
-- => {"team": 2, "level": "low"}
-- => {"team": 2, "level": "critical"}
