CREATE TABLE dsh_relay_cursors (
    journal_id VARCHAR(50) NOT NULL PRIMARY KEY,
    last_position BIGINT NOT NULL
) DEFAULT CHARACTER SET utf8mb4 COLLATE utf8mb4_unicode_ci;
