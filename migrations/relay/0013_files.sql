-- The files in files/_sha256/ that each task uses.
CREATE TABLE task_files (
    task_id TEXT NOT NULL,
    sha256  TEXT NOT NULL,
    PRIMARY KEY (task_id, sha256)
) STRICT, WITHOUT ROWID;

CREATE INDEX task_files_by_hash ON task_files (sha256);

CREATE TRIGGER forget_files AFTER DELETE ON tasks BEGIN
    DELETE FROM task_files WHERE task_id = old.id;
END;

-- One row, for as long as the tasks with ids in this range may have files in their records.
CREATE TABLE file_migration (
    done_through TEXT NOT NULL,
    last         TEXT NOT NULL
) STRICT;

INSERT INTO file_migration SELECT '', id FROM tasks ORDER BY id DESC LIMIT 1;

-- The files that go into the body, as JSON.
ALTER TABLE pushes ADD COLUMN placeholders TEXT;
