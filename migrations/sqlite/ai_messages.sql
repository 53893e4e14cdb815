CREATE TABLE ai_messages (
    id TEXT NOT NULL PRIMARY KEY,
    session_id TEXT NOT NULL,
    history_id TEXT NULL,
    type TEXT NOT NULL,
    content TEXT NOT NULL,
    thoughts JSONB NULL,
    model TEXT NULL,
    tokens JSONB NULL,
    tool_calls JSONB NULL,
    agent_id TEXT NULL,
    metadata JSONB NULL,
    created_at DATETIME NOT NULL DEFAULT CURRENT_TIMESTAMP,
    updated_at DATETIME NOT NULL DEFAULT CURRENT_TIMESTAMP,
    deleted_at DATETIME NULL,
    CONSTRAINT ai_messages_history_id_fkey FOREIGN KEY (history_id)
        REFERENCES ai_chat_histories (id) ON DELETE NO ACTION ON UPDATE CASCADE
);

CREATE INDEX idx_session ON ai_messages (session_id);
CREATE INDEX idx_history ON ai_messages (history_id);
CREATE INDEX idx_created ON ai_messages (created_at);
CREATE INDEX idx_deleted ON ai_messages (deleted_at);
CREATE INDEX idx_agent ON ai_messages (agent_id);
CREATE INDEX idx_session_agent_type_created ON ai_messages (session_id, agent_id, type, created_at);
