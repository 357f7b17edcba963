-- `record` is the whole named snapshot as JSON. The other columns repeat the parts that are searched.
CREATE TABLE named_snapshots (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    snapshot TEXT UNIQUE,
    root TEXT,
    memory_root TEXT,
    saving_on TEXT,
    record TEXT NOT NULL,
    UNIQUE (owner, name)
);

CREATE TABLE shares (
    id TEXT PRIMARY KEY,
    named TEXT NOT NULL,
    hash TEXT NOT NULL UNIQUE,
    prefix TEXT NOT NULL,
    uses BIGINT NOT NULL,
    last_used_at BIGINT,
    revoked_at BIGINT,
    created_at BIGINT NOT NULL
);
CREATE INDEX shares_by_named ON shares (named);
