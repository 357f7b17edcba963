-- Disks that belong to no sandbox. Their snapshots are rows of `snapshots`, with the disk's id as `sandbox`.
CREATE TABLE disks (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    domain TEXT NOT NULL,
    root TEXT NOT NULL,
    -- The host that serves it, or that still has unsaved writes. Each new claim raises the epoch.
    host TEXT,
    epoch BIGINT NOT NULL,
    -- That of its newest snapshot.
    generation BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    saved_at BIGINT NOT NULL,
    UNIQUE (owner, name)
);
CREATE INDEX disks_by_age ON disks (owner, created_at, id);
