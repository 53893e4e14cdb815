CREATE TABLE ai_chat_histories (
    id CHAR(36) NOT NULL PRIMARY KEY,
    session_id VARCHAR(100) NOT NULL,
    title VARCHAR(255) NULL,
    summary TEXT NULL,
    message_count INTEGER NOT NULL DEFAULT 0,
    total_tokens BIGINT NOT NULL DEFAULT 0,
    first_message_at TIMESTAMP(6) NULL,
    last_message_at TIMESTAMP(6) NULL,
    deleted_at TIMESTAMP(6) NULL,
    metadata JSONB NULL
);

CREATE INDEX idx_chat_history_session ON ai_chat_histories (session_id);
CREATE INDEX idx_chat_history_deleted ON ai_chat_histories (deleted_at);
