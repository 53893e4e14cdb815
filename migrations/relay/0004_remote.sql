-- The tasks whose latest state has yet to reach Redis or GCS. One row stands for any number of changes.
CREATE TABLE task_outbox (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    task_id  TEXT    NOT NULL UNIQUE,
    changes  INTEGER NOT NULL DEFAULT 1
) STRICT;

-- At most one row: the cluster's nodes as this one last saw them, for when Redis has lost them.
CREATE TABLE cluster_nodes (
    id   INTEGER PRIMARY KEY CHECK (id = 1),
    json TEXT NOT NULL
) STRICT;

-- One row: how many rounds of writes the remote store has taken. If it knows of fewer, it has lost some.
CREATE TABLE remote_rounds (
    rounds INTEGER NOT NULL
) STRICT;

INSERT INTO remote_rounds VALUES (0);
