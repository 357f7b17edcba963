-- Times are milliseconds since 1970. Only types and syntax that SQLite and PostgreSQL share.

CREATE TABLE accounts (
    id TEXT PRIMARY KEY,
    login TEXT NOT NULL UNIQUE,
    operator BIGINT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE tokens (
    id TEXT PRIMARY KEY,
    account TEXT NOT NULL REFERENCES accounts (id),
    name TEXT NOT NULL,
    hash TEXT NOT NULL UNIQUE,
    created_at BIGINT NOT NULL
);

-- `record` is the whole sandbox as JSON. The other columns repeat the parts that are searched.
CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    host TEXT,
    epoch BIGINT NOT NULL,
    root TEXT,
    memory_root TEXT,
    created_at BIGINT NOT NULL,
    stopped_at BIGINT,
    due_at BIGINT,
    expired_at BIGINT,
    record TEXT NOT NULL
);
CREATE INDEX sandboxes_by_age ON sandboxes (owner, created_at, id);
CREATE INDEX sandboxes_by_state ON sandboxes (owner, state, created_at, id);
CREATE INDEX sandboxes_by_name ON sandboxes (owner, name, created_at, id);
CREATE INDEX sandboxes_by_due ON sandboxes (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX sandboxes_by_host ON sandboxes (host) WHERE host IS NOT NULL;

-- `owner` and `created_at` are the sandbox's, so that those with a label can be read in order.
CREATE TABLE labels (
    sandbox TEXT NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    owner TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (sandbox, name)
);
CREATE INDEX labels_by_value ON labels (owner, name, value, created_at, sandbox);

-- `sandbox` may be a disk's id. `tier` and `superseded_at` are set once there is a newer snapshot.
CREATE TABLE snapshots (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    sandbox TEXT NOT NULL,
    generation BIGINT NOT NULL,
    root TEXT NOT NULL,
    reason TEXT NOT NULL,
    stored_bytes BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    tier TEXT,
    superseded_at BIGINT,
    UNIQUE (sandbox, generation)
);
CREATE INDEX snapshots_by_sandbox ON snapshots (sandbox, created_at, id);
CREATE INDEX snapshots_by_owner ON snapshots (owner, created_at, id);
CREATE INDEX snapshots_by_tier ON snapshots (tier, superseded_at);

CREATE TABLE deletions (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    target TEXT NOT NULL,
    requested_at BIGINT NOT NULL,
    completed_at BIGINT
);
CREATE INDEX deletions_by_target ON deletions (target);

-- Disks that sandboxes start from: an image as it was adopted, or grown and paired with a host's template.
CREATE TABLE origins (
    name TEXT PRIMARY KEY,
    root TEXT NOT NULL,
    host TEXT,
    template TEXT
);
