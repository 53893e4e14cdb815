CREATE TABLE ai_chat_histories (
    id TEXT NOT NULL PRIMARY KEY,
    session_id TEXT NOT NULL,
    title TEXT NULL,
    summary TEXT NULL,
    message_count INTEGER NOT NULL DEFAULT 0,
    total_tokens BIGINT NOT NULL DEFAULT 0,
    first_message_at DATETIME NULL,
    last_message_at DATETIME NULL,
    deleted_at DATETIME NULL,
    metadata JSONB NULL
);

CREATE INDEX idx_chat_history_session ON ai_chat_histories (session_id);
CREATE INDEX idx_chat_history_deleted ON ai_chat_histories (deleted_at);
