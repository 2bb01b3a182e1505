-- The table that every example job reads.
CREATE TABLE users (
  id BIGINT UNSIGNED PRIMARY KEY,
  email VARCHAR(120) NOT NULL,
  first_name VARCHAR(80) NOT NULL,
  last_name VARCHAR(80),
  password_hash CHAR(60) NOT NULL, -- bcrypt
  deleted_at DATETIME
) CHARACTER SET utf8mb4;
