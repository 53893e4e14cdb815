-- What each caller's model calls have used. Nothing deletes from it.
CREATE TABLE usage (
    caller             TEXT NOT NULL,
    day                TEXT NOT NULL, -- in UTC, as 2027-03-01
    agent              TEXT NOT NULL,
    model              TEXT NOT NULL,
    calls              INTEGER NOT NULL,
    input_tokens       INTEGER NOT NULL,
    cache_read_tokens  INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    output_tokens      INTEGER NOT NULL,
    total_tokens       INTEGER NOT NULL,
    usd                REAL,          -- at the prices of the time of each call
    estimated_tokens   INTEGER NOT NULL,
    estimated_usd      REAL NOT NULL,
    PRIMARY KEY (caller, day, agent, model)
) STRICT, WITHOUT ROWID;

CREATE INDEX usage_by_day ON usage (day);

-- Removing a token must not lift the budget of the work that it has running.
CREATE TABLE last_budgets (
    caller TEXT NOT NULL PRIMARY KEY,
    budget TEXT NOT NULL -- a JSON object
) STRICT, WITHOUT ROWID;

-- The ledger reads the journal from here on.
INSERT INTO sink_cursors
SELECT 'usage', coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'journal';

CREATE TABLE audit (
    id         TEXT NOT NULL PRIMARY KEY, -- begins with the time
    time       INTEGER NOT NULL,
    action     TEXT NOT NULL,
    caller     TEXT,
    agent      TEXT,
    session_id TEXT,
    task_id    TEXT,
    detail     TEXT NOT NULL              -- a JSON object
) STRICT, WITHOUT ROWID;

CREATE INDEX audit_by_caller ON audit (caller, id);
CREATE INDEX audit_by_action ON audit (action, id);
