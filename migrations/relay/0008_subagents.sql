-- Each subagent's parent, as dsh reported it. Whoever may see the root of a session may see the session.
CREATE TABLE subagents (
    session_id TEXT PRIMARY KEY,
    parent_id  TEXT NOT NULL
) STRICT, WITHOUT ROWID;

CREATE INDEX subagents_by_parent ON subagents (parent_id);
