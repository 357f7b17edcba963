-- The hosts that share this database. One host on SQLite has no row. `seen_at` is by the database's clock.
CREATE TABLE hosts (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    address TEXT NOT NULL,
    hypervisor TEXT NOT NULL,
    version TEXT NOT NULL,
    bucket TEXT NOT NULL,
    key_check TEXT NOT NULL,
    state TEXT NOT NULL,
    draining BIGINT NOT NULL,
    memory_total BIGINT NOT NULL,
    memory_free BIGINT NOT NULL,
    lease BIGINT NOT NULL,
    joined_at BIGINT NOT NULL,
    seen_at BIGINT NOT NULL
);

-- Overlays that a host still has of a sandbox or disk which went on without it. `root` is what the overlay lies
-- over, or null if it is to be thrown away.
CREATE TABLE strays (
    host TEXT NOT NULL,
    volume TEXT NOT NULL,
    subject TEXT NOT NULL,
    owner TEXT NOT NULL,
    root TEXT,
    PRIMARY KEY (host, volume)
);

-- `base_root` is what the host's overlay lay over at the last commit. A host that never hears how that commit
-- ended goes on reading it.
ALTER TABLE disks ADD COLUMN base_root TEXT;
ALTER TABLE sandboxes ADD COLUMN base_root TEXT;
ALTER TABLE sandboxes ADD COLUMN stranded BIGINT NOT NULL DEFAULT 0;
ALTER TABLE sandboxes ADD COLUMN returns_by TEXT;
CREATE INDEX sandboxes_by_return ON sandboxes (returns_by) WHERE returns_by IS NOT NULL;
