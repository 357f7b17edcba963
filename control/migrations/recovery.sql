-- What keeps the bucket's recovery records up to date. The protocol is described in the `recovery` module.

-- The records that are behind the database. Triggers fill it, with a new `version` at each change.
-- `writer` is the host that made the change, or is empty if any host should record it.
CREATE TABLE outbox (
    kind TEXT NOT NULL,
    id TEXT NOT NULL,
    version BIGINT NOT NULL,
    writer TEXT NOT NULL DEFAULT '',
    PRIMARY KEY (kind, id, version)
);

-- One row: how many batches of records this database has begun to write.
CREATE TABLE recovery (
    single BIGINT PRIMARY KEY,
    serial BIGINT NOT NULL
);
INSERT INTO recovery (single, serial) VALUES (1, 0);

-- Records that a restore could not take in. Nothing is collected while there is one.
CREATE TABLE unrecovered (
    name TEXT PRIMARY KEY
);
