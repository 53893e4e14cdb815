CREATE TABLE dsh_relay_cursors (
    journal_id VARCHAR(50) NOT NULL PRIMARY KEY,
    last_position BIGINT NOT NULL
);
