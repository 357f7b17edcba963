-- The block store's catalog. Its protocol is described with the `Catalog` trait.

-- One row: the name by which the bucket knows this database, and the last generation given to a pack.
CREATE TABLE catalog (
    single BIGINT PRIMARY KEY,
    identity TEXT,
    generation BIGINT NOT NULL
);
INSERT INTO catalog (single, generation) VALUES (1, 0);

CREATE TABLE packs (
    id TEXT PRIMARY KEY,
    domain TEXT NOT NULL,
    generation BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    blocks BIGINT NOT NULL,
    stamp BIGINT NOT NULL,
    condemned BIGINT NOT NULL,
    damaged BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX packs_by_domain ON packs (domain);
CREATE INDEX damaged_packs ON packs (id) WHERE damaged = 1;

-- The packs that saves in flight rely on.
CREATE TABLE pins (
    save BIGINT NOT NULL,
    pack TEXT NOT NULL,
    host BIGINT NOT NULL,
    pinned_at BIGINT NOT NULL,
    PRIMARY KEY (save, pack)
);
