-- Rises when its destination refuses a span for no clear reason. The lowest are sent first.
ALTER TABLE spans ADD COLUMN refusals INTEGER NOT NULL DEFAULT 0;
-- When it was last refused alone, and how often that was after the destination had taken other spans.
ALTER TABLE spans ADD COLUMN refused_at INTEGER NOT NULL DEFAULT 0;
ALTER TABLE spans ADD COLUMN lone_refusals INTEGER NOT NULL DEFAULT 0;

DROP INDEX spans_by_destination;
CREATE INDEX spans_by_destination ON spans (destination, refusals, id, size);
