CREATE TABLE ai_messages (
    id CHAR(36) NOT NULL PRIMARY KEY,
    session_id VARCHAR(100) NOT NULL,
    history_id CHAR(36) NULL,
    type VARCHAR(50) NOT NULL,
    content LONGTEXT NOT NULL,
    thoughts JSON NULL,
    model VARCHAR(100) NULL,
    tokens JSON NULL,
    tool_calls JSON NULL,
    agent_id VARCHAR(100) NULL,
    metadata JSON NULL,
    created_at TIMESTAMP(0) NOT NULL DEFAULT CURRENT_TIMESTAMP,
    updated_at TIMESTAMP(0) NOT NULL DEFAULT CURRENT_TIMESTAMP,
    deleted_at TIMESTAMP(0) NULL,
    CONSTRAINT ai_messages_history_id_fkey FOREIGN KEY (history_id)
        REFERENCES ai_chat_histories (id) ON DELETE NO ACTION ON UPDATE CASCADE,
    INDEX idx_session (session_id),
    INDEX idx_history (history_id),
    INDEX idx_created (created_at),
    INDEX idx_deleted (deleted_at),
    INDEX idx_agent (agent_id),
    INDEX idx_session_agent_type_created (session_id, agent_id, type, created_at)
) DEFAULT CHARACTER SET utf8mb4 COLLATE utf8mb4_unicode_ci;
