-- Each session as dsh last listed it, so that a list needs no worker and includes the parked ones.
CREATE TABLE session_summaries (
    agent      TEXT    NOT NULL,
    session_id TEXT    NOT NULL,
    root_id    TEXT    NOT NULL, -- the session itself, unless it is a subagent
    updated_at INTEGER NOT NULL,
    summary    TEXT    NOT NULL,
    PRIMARY KEY (agent, session_id)
) STRICT;

CREATE INDEX session_summaries_by_age ON session_summaries (agent, updated_at);
CREATE INDEX session_summaries_by_root ON session_summaries (root_id);
