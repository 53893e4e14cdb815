-- One row: what the journal holds, with 100 bytes for each row's other columns and its index.
CREATE TABLE journal_size (
    bytes INTEGER NOT NULL
) STRICT;

INSERT INTO journal_size VALUES (
    (SELECT coalesce(sum(octet_length(json) + 100), 0) FROM journal)
    + (SELECT coalesce(sum(octet_length(json) + 100), 0) FROM waiting)
    + (SELECT coalesce(sum(octet_length(json) + 100), 0) FROM requests)
);

CREATE TRIGGER count_new_event AFTER INSERT ON journal BEGIN
    UPDATE journal_size SET bytes = bytes + octet_length(new.json) + 100;
END;

CREATE TRIGGER count_deleted_event AFTER DELETE ON journal BEGIN
    UPDATE journal_size SET bytes = bytes - octet_length(old.json) - 100;
END;

CREATE TRIGGER count_new_waiting_event AFTER INSERT ON waiting BEGIN
    UPDATE journal_size SET bytes = bytes + octet_length(new.json) + 100;
END;

CREATE TRIGGER count_deleted_waiting_event AFTER DELETE ON waiting BEGIN
    UPDATE journal_size SET bytes = bytes - octet_length(old.json) - 100;
END;

CREATE TRIGGER count_new_request AFTER INSERT ON requests BEGIN
    UPDATE journal_size SET bytes = bytes + octet_length(new.json) + 100;
END;

CREATE TRIGGER count_deleted_request AFTER DELETE ON requests BEGIN
    UPDATE journal_size SET bytes = bytes - octet_length(old.json) - 100;
END;

CREATE INDEX tasks_by_age ON tasks (status_at, id) WHERE unfinished = 0;
CREATE INDEX spans_by_session ON spans (session_id);

-- NULL once all that is left of the context is whose its session in an attached dsh is.
ALTER TABLE contexts ADD COLUMN created_at INTEGER DEFAULT 0;

ALTER TABLE uploads ADD COLUMN added_at INTEGER NOT NULL DEFAULT 0;

-- The contexts and sessions that have been removed, by the first 8 bytes of a hash of their ids.
CREATE TABLE removed (
    digest INTEGER PRIMARY KEY,
    at     INTEGER NOT NULL
) STRICT;

-- The archive of a removed task that was still its context's newest.
CREATE TABLE kept_archives (
    context TEXT NOT NULL PRIMARY KEY,
    scope   TEXT NOT NULL,
    task_id TEXT NOT NULL
) STRICT, WITHOUT ROWID;
