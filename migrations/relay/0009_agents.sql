-- A context belongs to one agent, and the ids of contexts and messages are unique for an owner and an agent.
-- All that was stored so far is the default agent's.
CREATE TABLE agents_contexts (
    session_id TEXT NOT NULL PRIMARY KEY,
    owner      TEXT NOT NULL,
    context_id TEXT NOT NULL,
    workspace  TEXT NOT NULL,
    agent      TEXT NOT NULL,
    UNIQUE (owner, agent, context_id)
) STRICT;

INSERT INTO agents_contexts SELECT *, 'default' FROM contexts;
DROP TABLE contexts;
ALTER TABLE agents_contexts RENAME TO contexts;

CREATE TABLE agents_messages (
    owner      TEXT NOT NULL,
    message_id TEXT NOT NULL,
    digest     TEXT NOT NULL,
    task_id    TEXT NOT NULL,
    agent      TEXT NOT NULL,
    PRIMARY KEY (owner, agent, message_id)
) STRICT, WITHOUT ROWID;

INSERT INTO agents_messages SELECT *, 'default' FROM messages;
DROP TABLE messages;
ALTER TABLE agents_messages RENAME TO messages;

ALTER TABLE tasks ADD COLUMN agent TEXT NOT NULL DEFAULT 'default';

DROP INDEX tasks_by_owner;
DROP INDEX tasks_by_state;
DROP INDEX tasks_by_context;
CREATE INDEX tasks_by_owner ON tasks (owner, agent, status_at, id);
CREATE INDEX tasks_by_state ON tasks (owner, agent, state, status_at, id);
CREATE INDEX tasks_by_context ON tasks (owner, agent, context_id, status_at, id);

DROP TRIGGER count_new_task;
DROP TRIGGER count_changed_task;
DROP TRIGGER count_deleted_task;
DROP TABLE task_counts;

CREATE TABLE task_counts (
    owner TEXT    NOT NULL,
    agent TEXT    NOT NULL,
    state INTEGER NOT NULL,
    total INTEGER NOT NULL,
    PRIMARY KEY (owner, agent, state)
) STRICT, WITHOUT ROWID;

INSERT INTO task_counts SELECT owner, agent, state, count(*) FROM tasks GROUP BY owner, agent, state;

CREATE TRIGGER count_new_task AFTER INSERT ON tasks BEGIN
    INSERT INTO task_counts VALUES (new.owner, new.agent, new.state, 1)
        ON CONFLICT DO UPDATE SET total = total + 1;
END;

CREATE TRIGGER count_changed_task AFTER UPDATE OF state ON tasks WHEN old.state != new.state BEGIN
    UPDATE task_counts SET total = total - 1 WHERE owner = old.owner AND agent = old.agent AND state = old.state;
    INSERT INTO task_counts VALUES (new.owner, new.agent, new.state, 1)
        ON CONFLICT DO UPDATE SET total = total + 1;
END;

CREATE TRIGGER count_deleted_task AFTER DELETE ON tasks BEGIN
    UPDATE task_counts SET total = total - 1 WHERE owner = old.owner AND agent = old.agent AND state = old.state;
END;
