CREATE TABLE ai_messages (
    id CHAR(36) NOT NULL PRIMARY KEY,
    session_id VARCHAR(100) NOT NULL,
    history_id CHAR(36) NULL,
    type VARCHAR(50) NOT NULL,
    content TEXT NOT NULL,
    thoughts JSONB NULL,
    model VARCHAR(100) NULL,
    tokens JSONB NULL,
    tool_calls JSONB NULL,
    agent_id VARCHAR(100) NULL,
    metadata JSONB NULL,
    created_at TIMESTAMP(0) NOT NULL DEFAULT CURRENT_TIMESTAMP,
    updated_at TIMESTAMP(0) NOT NULL DEFAULT CURRENT_TIMESTAMP,
    deleted_at TIMESTAMP(0) NULL,
    CONSTRAINT ai_messages_history_id_fkey FOREIGN KEY (history_id)
        REFERENCES ai_chat_histories (id) ON DELETE NO ACTION ON UPDATE CASCADE
);

CREATE INDEX idx_session ON ai_messages (session_id);
CREATE INDEX idx_history ON ai_messages (history_id);
CREATE INDEX idx_created ON ai_messages (created_at);
CREATE INDEX idx_deleted ON ai_messages (deleted_at);
CREATE INDEX idx_agent ON ai_messages (agent_id);
CREATE INDEX idx_session_agent_type_created ON ai_messages (session_id, agent_id, type, created_at);
