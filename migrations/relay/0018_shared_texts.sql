-- The system prompts and tool schemas, which are the same in most sessions. Each is kept while an event uses it.
CREATE TABLE shared_texts (
    sha256 TEXT NOT NULL PRIMARY KEY,
    text   TEXT NOT NULL
) STRICT;

-- `json` has `[]` in the place of that text, after this many characters.
ALTER TABLE journal ADD COLUMN shared_sha256 TEXT;
ALTER TABLE journal ADD COLUMN shared_at INTEGER;

CREATE INDEX journal_by_shared_text ON journal (shared_sha256) WHERE shared_sha256 IS NOT NULL;

CREATE TRIGGER release_shared_text AFTER DELETE ON journal WHEN old.shared_sha256 IS NOT NULL BEGIN
    DELETE FROM shared_texts WHERE sha256 = old.shared_sha256
        AND NOT EXISTS (SELECT 1 FROM journal WHERE shared_sha256 = old.shared_sha256);
END;

CREATE TRIGGER count_new_shared_text AFTER INSERT ON shared_texts BEGIN
    UPDATE journal_size SET bytes = bytes + octet_length(new.text) + 100;
END;

CREATE TRIGGER count_deleted_shared_text AFTER DELETE ON shared_texts BEGIN
    UPDATE journal_size SET bytes = bytes - octet_length(old.text) - 100;
END;
