-- Makes the text columns hold any text. NVARCHAR counts an emoji as two, so their lengths double.
-- Another index on one of them makes this fail and change nothing. Drop it first, and make it again after.
SET XACT_ABORT ON;
BEGIN TRANSACTION;

DROP INDEX idx_chat_history_session ON ai_chat_histories;
DROP INDEX idx_session ON ai_messages;
DROP INDEX idx_agent ON ai_messages;
DROP INDEX idx_session_agent_type_created ON ai_messages;

ALTER TABLE ai_chat_histories ALTER COLUMN session_id NVARCHAR(200) NOT NULL;
ALTER TABLE ai_chat_histories ALTER COLUMN title NVARCHAR(510) NULL;
ALTER TABLE ai_messages ALTER COLUMN session_id NVARCHAR(200) NOT NULL;
ALTER TABLE ai_messages ALTER COLUMN model NVARCHAR(200) NULL;
ALTER TABLE ai_messages ALTER COLUMN agent_id NVARCHAR(200) NULL;

CREATE INDEX idx_chat_history_session ON ai_chat_histories (session_id);
CREATE INDEX idx_session ON ai_messages (session_id);
CREATE INDEX idx_agent ON ai_messages (agent_id);
CREATE INDEX idx_session_agent_type_created ON ai_messages (session_id, agent_id, type, created_at);

COMMIT;
SET XACT_ABORT OFF;
