CREATE TABLE ai_chat_histories (
    id CHAR(36) NOT NULL PRIMARY KEY,
    session_id VARCHAR(100) NOT NULL,
    title VARCHAR(255) NULL,
    summary NVARCHAR(MAX) NULL,
    message_count INT NOT NULL DEFAULT 0,
    total_tokens BIGINT NOT NULL DEFAULT 0,
    first_message_at DATETIME2 NULL,
    last_message_at DATETIME2 NULL,
    deleted_at DATETIME2 NULL,
    metadata NVARCHAR(MAX) NULL
);

CREATE INDEX idx_chat_history_session ON ai_chat_histories (session_id);
CREATE INDEX idx_chat_history_deleted ON ai_chat_histories (deleted_at);
