-- Where each chat of OpenAI's API stands, by the hash of its messages. Chats that are alike have a row each.
CREATE TABLE chats (
    id         INTEGER PRIMARY KEY,
    digest     BLOB NOT NULL,
    last_turn  TEXT NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT;

CREATE INDEX chats_by_digest ON chats (digest);
CREATE INDEX chats_by_expiry ON chats (expires_at);
