CREATE TABLE ai_messages (
    id CHAR(36) NOT NULL PRIMARY KEY,
    session_id VARCHAR(100) NOT NULL,
    history_id CHAR(36) NULL,
    type VARCHAR(50) NOT NULL,
    content NVARCHAR(MAX) NOT NULL,
    thoughts NVARCHAR(MAX) NULL,
    model VARCHAR(100) NULL,
    tokens NVARCHAR(MAX) NULL,
    tool_calls NVARCHAR(MAX) NULL,
    agent_id VARCHAR(100) NULL,
    metadata NVARCHAR(MAX) NULL,
    created_at DATETIME2 NOT NULL DEFAULT CURRENT_TIMESTAMP,
    updated_at DATETIME2 NOT NULL DEFAULT CURRENT_TIMESTAMP,
    deleted_at DATETIME2 NULL,
    CONSTRAINT ai_messages_history_id_fkey FOREIGN KEY (history_id)
        REFERENCES ai_chat_histories (id) ON DELETE NO ACTION ON UPDATE CASCADE
);

CREATE INDEX idx_session ON ai_messages (session_id);
CREATE INDEX idx_history ON ai_messages (history_id);
CREATE INDEX idx_created ON ai_messages (created_at);
CREATE INDEX idx_deleted ON ai_messages (deleted_at);
CREATE INDEX idx_agent ON ai_messages (agent_id);
CREATE INDEX idx_session_agent_type_created ON ai_messages (session_id, agent_id, type, created_at);
