CREATE TABLE dsh_relay_cursors (
    journal_id TEXT NOT NULL PRIMARY KEY,
    last_position BIGINT NOT NULL
);
