-- The files that each caller's sandbox has uploaded to the model's provider, under the one key that all share.
CREATE TABLE uploads (
    owner   TEXT NOT NULL,
    agent   TEXT NOT NULL,
    file_id TEXT NOT NULL,
    json    TEXT NOT NULL, -- as the provider described it
    UNIQUE (owner, agent, file_id)
) STRICT;
