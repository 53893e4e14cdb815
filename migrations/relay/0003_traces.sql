-- The model requests that dsh's plugin captured, masked and cut, until their generation is exported.
CREATE TABLE requests (
    log_id     INTEGER NOT NULL,
    started_at INTEGER NOT NULL,
    after_seq  INTEGER NOT NULL,
    json       TEXT    NOT NULL,
    UNIQUE (log_id, started_at, after_seq)
) STRICT;

-- The span fold's state for each log. It commits with the exporter's cursor and with its spans.
CREATE TABLE trace_states (
    log_id      INTEGER PRIMARY KEY,
    parked_from INTEGER, -- a subagent whose delegating call is not known yet waits at this position
    due_at      INTEGER, -- when to give up on that, or on a turn that is open
    json        TEXT NOT NULL
) STRICT;

CREATE INDEX trace_states_due ON trace_states (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX trace_states_parked ON trace_states (parked_from) WHERE parked_from IS NOT NULL;

-- The calls that started or woke a subagent, under which its spans go.
CREATE TABLE delegations (
    child_id  TEXT    NOT NULL,
    parent_id TEXT    NOT NULL,
    time      INTEGER NOT NULL,
    json      TEXT    NOT NULL,
    UNIQUE (child_id, parent_id, time)
) STRICT;

-- Finished spans, as OTLP protobuf, until their destination has taken them.
CREATE TABLE spans (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,
    destination TEXT    NOT NULL,
    size        INTEGER NOT NULL,
    session_id  TEXT    NOT NULL,
    span        BLOB    NOT NULL
) STRICT;

CREATE INDEX spans_by_destination ON spans (destination, id, size);
