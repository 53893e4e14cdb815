-- Who owns each dsh session. The owner is a token's name, or '' on a relay without tokens.
CREATE TABLE contexts (
    session_id TEXT NOT NULL PRIMARY KEY,
    owner      TEXT NOT NULL,
    context_id TEXT NOT NULL,
    workspace  TEXT NOT NULL,
    UNIQUE (owner, context_id)
) STRICT;

-- `record` is the whole task as JSON. The other columns repeat what queries need.
CREATE TABLE tasks (
    id         TEXT    NOT NULL PRIMARY KEY,
    owner      TEXT    NOT NULL,
    context_id TEXT    NOT NULL,
    session_id TEXT    NOT NULL,
    state      INTEGER NOT NULL, -- A2A's number
    status_at  INTEGER NOT NULL, -- epoch milliseconds
    unfinished INTEGER NOT NULL,
    revision   INTEGER NOT NULL,
    record     TEXT    NOT NULL
) STRICT;

CREATE INDEX tasks_by_owner ON tasks (owner, status_at, id);
CREATE INDEX tasks_by_state ON tasks (owner, state, status_at, id);
CREATE INDEX tasks_by_context ON tasks (owner, context_id, status_at, id);
CREATE INDEX tasks_unfinished ON tasks (session_id) WHERE unfinished = 1;

-- Every message that was accepted, so that a repeat is recognised.
CREATE TABLE messages (
    owner      TEXT NOT NULL,
    message_id TEXT NOT NULL,
    digest     TEXT NOT NULL,
    task_id    TEXT NOT NULL,
    PRIMARY KEY (owner, message_id)
) STRICT, WITHOUT ROWID;

-- Every listing reports a total, and counting the rows would grow with the table.
CREATE TABLE task_counts (
    owner TEXT    NOT NULL,
    state INTEGER NOT NULL,
    total INTEGER NOT NULL,
    PRIMARY KEY (owner, state)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER count_new_task AFTER INSERT ON tasks BEGIN
    INSERT INTO task_counts VALUES (new.owner, new.state, 1)
        ON CONFLICT DO UPDATE SET total = total + 1;
END;

CREATE TRIGGER count_changed_task AFTER UPDATE OF state ON tasks WHEN old.state != new.state BEGIN
    UPDATE task_counts SET total = total - 1 WHERE owner = old.owner AND state = old.state;
    INSERT INTO task_counts VALUES (new.owner, new.state, 1)
        ON CONFLICT DO UPDATE SET total = total + 1;
END;

CREATE TRIGGER count_deleted_task AFTER DELETE ON tasks BEGIN
    UPDATE task_counts SET total = total - 1 WHERE owner = old.owner AND state = old.state;
END;
