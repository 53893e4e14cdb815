CREATE TABLE ai_chat_histories (
    id CHAR(36) NOT NULL PRIMARY KEY,
    session_id VARCHAR(100) NOT NULL,
    title VARCHAR(255) NULL,
    summary TEXT NULL,
    message_count INT NOT NULL DEFAULT 0,
    total_tokens BIGINT NOT NULL DEFAULT 0,
    first_message_at DATETIME(6) NULL,
    last_message_at DATETIME(6) NULL,
    deleted_at DATETIME(6) NULL,
    metadata JSON NULL,
    INDEX idx_chat_history_session (session_id),
    INDEX idx_chat_history_deleted (deleted_at)
) DEFAULT CHARACTER SET utf8mb4 COLLATE utf8mb4_unicode_ci;
