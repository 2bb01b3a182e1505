-- The schema of each shard that surveys.toml reads.
CREATE TABLE responses (
    id BIGINT UNSIGNED PRIMARY KEY,
    survey_id BIGINT UNSIGNED NOT NULL,
    response_guid CHAR(36) NOT NULL,
    ip VARCHAR(45),
    browser VARCHAR(100),
    submitted_at DATETIME NOT NULL
);

CREATE TABLE answers (
    response_id BIGINT UNSIGNED,
    question VARCHAR(40),
    value LONGTEXT,
    PRIMARY KEY (response_id, question)
);
