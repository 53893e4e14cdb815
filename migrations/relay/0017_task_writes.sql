-- A row that is inserted here is one write of a task. So a group of writes is one statement, and its own transaction.
CREATE VIEW task_writes (
    id, owner, context_id, session_id, state, status_at, unfinished, revision, record, agent,
    workspace,
    message_id, digest, -- of the message that the write accepts, if any
    files,              -- their hashes as a JSON array, or NULL
    has_outbox
) AS VALUES (NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);

-- 3, 4, 5 and 7 are the terminal states.
CREATE TRIGGER write_task INSTEAD OF INSERT ON task_writes BEGIN
    SELECT RAISE(ABORT, 'repeated message') FROM messages
        WHERE owner = new.owner AND agent = new.agent AND message_id = new.message_id;
    SELECT RAISE(ABORT, 'overtaken') FROM tasks
        WHERE new.message_id IS NOT NULL AND id = new.id AND (revision >= new.revision OR state IN (3, 4, 5, 7));

    INSERT INTO messages SELECT new.owner, new.message_id, new.digest, new.id, new.agent
        WHERE new.message_id IS NOT NULL;
    INSERT OR IGNORE INTO contexts
        SELECT new.session_id, new.owner, new.context_id, new.workspace, new.agent,
            CAST(round(unixepoch('subsec') * 1000) AS INTEGER)
        WHERE new.message_id IS NOT NULL;

    -- A write that a reader of the remote store would not notice is left out.
    INSERT INTO task_outbox (task_id) SELECT new.id
        WHERE new.has_outbox AND (
            new.message_id IS NOT NULL OR NOT new.unfinished
            OR NOT EXISTS (SELECT 1 FROM tasks WHERE id = new.id AND state = new.state AND status_at = new.status_at)
        )
        ON CONFLICT (task_id) DO UPDATE SET changes = changes + 1;

    INSERT INTO tasks
        VALUES (new.id, new.owner, new.context_id, new.session_id, new.state, new.status_at, new.unfinished,
            new.revision, new.record, new.agent)
        ON CONFLICT (id) DO UPDATE SET state = excluded.state, status_at = excluded.status_at,
            unfinished = excluded.unfinished, revision = excluded.revision, record = excluded.record,
            session_id = excluded.session_id
        WHERE revision < excluded.revision AND state NOT IN (3, 4, 5, 7);
    INSERT OR IGNORE INTO task_files SELECT new.id, value FROM json_each(CASE WHEN changes() > 0 THEN new.files END);
END;
