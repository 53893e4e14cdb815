-- One row. Mirrors keep their cursor under this id, so that several relays can share a database.
CREATE TABLE journal_identity (
    id         TEXT    NOT NULL,
    created_at INTEGER NOT NULL
) STRICT;

INSERT INTO journal_identity VALUES (lower(hex(randomblob(16))), CAST(unixepoch('subsec') * 1000 AS INTEGER));

-- One life of a dsh session. A session that is made again under its old id is another log.
CREATE TABLE logs (
    id            INTEGER PRIMARY KEY,
    session_id    TEXT    NOT NULL,
    created_at    INTEGER NOT NULL,
    estimated     INTEGER NOT NULL, -- the header was not available, and is made up from the events
    header        TEXT    NOT NULL,
    next_seq      INTEGER NOT NULL DEFAULT 0, -- events above this wait for the gap to be filled
    gap_since     INTEGER,
    touched_at    INTEGER, -- NULL once trimmed
    UNIQUE (session_id, created_at)
) STRICT;

CREATE INDEX logs_with_gaps ON logs (gap_since) WHERE gap_since IS NOT NULL;
CREATE INDEX logs_by_age ON logs (touched_at) WHERE touched_at IS NOT NULL;

-- The identity of every event. It outlives trimming, so that a replay doubles nothing.
CREATE TABLE seen (
    log_id INTEGER NOT NULL,
    seq    INTEGER NOT NULL,
    time   INTEGER NOT NULL,
    type   TEXT    NOT NULL,
    sinks  INTEGER NOT NULL, -- those it was given to: 1 the mirror, 2 the trace exporter
    kept   INTEGER NOT NULL, -- 0 once trimmed
    PRIMARY KEY (log_id, seq, time, type)
) STRICT, WITHOUT ROWID;

-- Events that came ahead of their turn.
CREATE TABLE waiting (
    log_id INTEGER NOT NULL,
    seq    INTEGER NOT NULL,
    time   INTEGER NOT NULL,
    type   TEXT    NOT NULL,
    sinks  INTEGER NOT NULL,
    json   TEXT    NOT NULL
) STRICT;

CREATE INDEX waiting_by_log ON waiting (log_id, seq);

-- What the sinks read, by position. Each log's events are in their order.
CREATE TABLE journal (
    position    INTEGER PRIMARY KEY AUTOINCREMENT,
    log_id      INTEGER NOT NULL,
    seq         INTEGER NOT NULL,
    time        INTEGER NOT NULL,
    type        TEXT    NOT NULL,
    sinks       INTEGER NOT NULL,
    received_at INTEGER NOT NULL,
    json        TEXT    NOT NULL
) STRICT;

CREATE INDEX journal_by_log ON journal (log_id, seq, time);

-- How far each sink has come. The mirror's own cursor is in its database, and this is a copy.
CREATE TABLE sink_cursors (
    sink     TEXT    NOT NULL PRIMARY KEY,
    position INTEGER NOT NULL
) STRICT;

-- What a sink refused, and the gaps that were given up on.
CREATE TABLE set_aside (
    id         INTEGER PRIMARY KEY,
    at         INTEGER NOT NULL,
    source     TEXT    NOT NULL,
    session_id TEXT    NOT NULL,
    item       TEXT    NOT NULL,
    problem    TEXT    NOT NULL,
    content    TEXT    NOT NULL,
    UNIQUE (source, session_id, item)
) STRICT;
