CREATE TABLE push_configs (
    key      INTEGER PRIMARY KEY AUTOINCREMENT,
    task_id  TEXT NOT NULL,
    id       TEXT NOT NULL,
    version  TEXT NOT NULL, -- of A2A, as JSON
    config   TEXT NOT NULL,
    told     TEXT NOT NULL DEFAULT '{}', -- how much of the task has gone into `pushes`
    ended_at INTEGER,
    UNIQUE (task_id, id)
) STRICT;

CREATE INDEX push_configs_by_end ON push_configs (ended_at);

-- The notifications that their receivers have yet to take.
CREATE TABLE pushes (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    config   INTEGER NOT NULL REFERENCES push_configs ON DELETE CASCADE,
    body     TEXT    NOT NULL
) STRICT;

CREATE INDEX pushes_by_config ON pushes (config, position);

-- For limits.running_tasks.
CREATE INDEX tasks_unfinished_by_owner ON tasks (owner, id) WHERE unfinished = 1;
