-- A small database with what makes a schema hard to copy: circular foreign keys, several kinds of index, checks,
-- generated columns, partitions, mixed character sets, and tables with no key or no rows.
SET NAMES utf8mb4, foreign_key_checks = 0;
CREATE TABLE store (
  id INT UNSIGNED AUTO_INCREMENT PRIMARY KEY,
  boss INT NOT NULL,
  name VARCHAR(40) CHARACTER SET latin1 NOT NULL COMMENT 'it''s `the` name, DEFAULT (x)',
  opened TIMESTAMP NOT NULL DEFAULT CURRENT_TIMESTAMP ON UPDATE CURRENT_TIMESTAMP,
  UNIQUE KEY one_name (name),
  CONSTRAINT store_boss FOREIGN KEY (boss) REFERENCES staff (id)
) AUTO_INCREMENT = 500 COMMENT 'shops, with ''quotes''' CHARSET utf8mb4;
CREATE TABLE staff (
  id INT PRIMARY KEY,
  store INT UNSIGNED,
  mentor INT,
  pay DECIMAL(8,2) NOT NULL DEFAULT 0,
  yearly DECIMAL(10,2) AS (pay * 12) STORED,
  role ENUM('clerk','boss') NOT NULL DEFAULT 'clerk',
  bio TEXT DEFAULT ('none'),
  story MEDIUMTEXT,
  KEY by_bio (bio(10), pay),
  FULLTEXT KEY bio_words (bio),
  FULLTEXT KEY story_words (story),
  CONSTRAINT paid CHECK (pay >= 0),
  CONSTRAINT staff_store FOREIGN KEY (store) REFERENCES store (id) ON DELETE CASCADE,
  CONSTRAINT staff_mentor FOREIGN KEY (mentor) REFERENCES staff (id) ON DELETE SET NULL
) CHARSET utf8mb3;
CREATE TABLE sale (day DATE, line INT AUTO_INCREMENT, paid FLOAT, PRIMARY KEY (day, line), KEY by_line (line))
  PARTITION BY RANGE (YEAR(day)) (PARTITION old VALUES LESS THAN (2020), PARTITION new VALUES LESS THAN MAXVALUE);
CREATE TABLE place (code CHAR(3) NOT NULL, spot POINT NOT NULL, UNIQUE KEY one_code (code), SPATIAL KEY near (spot)) CHARSET utf8mb4;
CREATE TABLE visit (who VARCHAR(9), at TIME, KEY by_who (who)) ENGINE MyISAM CHARSET utf8mb4;
CREATE TABLE `no rows` (id INT PRIMARY KEY, made YEAR, KEY by_made (made));
CREATE VIEW bosses AS SELECT id FROM staff WHERE role = 'boss';
INSERT INTO store VALUES (1, 2, 'Café', '2006-02-15 04:57:12'), (2, 3, 'Depot', '2006-02-15 04:57:12');
INSERT INTO staff (id, store, mentor, pay, role, story) VALUES (1, 1, 3, 10.5, 'clerk', NULL), (2, 1, NULL, 20, 'boss', 'é'), (3, 2, 2, 30, 'boss', '');
INSERT INTO sale VALUES ('2019-12-31', 1, 0.1), ('2020-01-01', 2, NULL), ('2020-01-01', 3, 16777215);
INSERT INTO place VALUES ('PAR', POINT(2.35, 48.85)), ('OSL', POINT(10.75, 59.91));
INSERT INTO visit VALUES ('ann', '10:00'), ('ann', '10:00'), (NULL, NULL), ('bo', '-838:59:59'), ('ann', '10:00');
CREATE TRIGGER on_hire BEFORE INSERT ON staff FOR EACH ROW SET NEW.pay = 1
