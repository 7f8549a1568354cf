-- dlock's fences for SQLite: per `namespace/key`, the highest token that has written.
-- Safe to run more than once.
CREATE TABLE IF NOT EXISTS {prefix}_fences (
    name BLOB NOT NULL PRIMARY KEY,
    format INTEGER NOT NULL,
    token INTEGER NOT NULL
) WITHOUT ROWID;
