-- The sessions that were made through the gateway. Their owners are in `contexts`.
CREATE TABLE gateway_sessions (
    session_id TEXT NOT NULL PRIMARY KEY
) STRICT, WITHOUT ROWID;

-- A deleted session, once for its owner and once for whoever else deleted it.
CREATE TABLE deleted_sessions (
    session_id  TEXT NOT NULL,
    hidden_from TEXT NOT NULL,
    due         INTEGER, -- the mirror soft-deletes the rows once it has reached this position
    PRIMARY KEY (session_id, hidden_from)
) STRICT, WITHOUT ROWID;

CREATE INDEX deleted_sessions_due ON deleted_sessions (due) WHERE due IS NOT NULL;

-- The turn that a delete stops still has events to come.
CREATE TRIGGER delete_later_events AFTER UPDATE OF next_seq ON logs BEGIN
    UPDATE deleted_sessions SET due = (SELECT coalesce(max(position), 0) FROM journal)
        WHERE session_id = new.session_id;
END;
