-- What the console lists of a session. It outlives trimming.
ALTER TABLE logs ADD COLUMN title TEXT;
ALTER TABLE logs ADD COLUMN tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE logs ADD COLUMN state TEXT NOT NULL DEFAULT 'idle'; -- or running, or failed
ALTER TABLE logs ADD COLUMN active_at INTEGER NOT NULL DEFAULT 0;
ALTER TABLE logs ADD COLUMN followed INTEGER NOT NULL DEFAULT 0; -- it is of the relay's own dsh

CREATE INDEX logs_by_activity ON logs (active_at);
