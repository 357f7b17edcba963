-- An owner with no row here has an empty default environment, `base`.
-- `outline` is what a create needs to know of the latest version, as JSON. It holds no secret.
CREATE TABLE environments (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    is_default BIGINT NOT NULL,
    version BIGINT NOT NULL,
    outline TEXT NOT NULL,
    UNIQUE (owner, name)
);

-- `contents` is sealed under the master key, and never changes.
CREATE TABLE environment_versions (
    id TEXT PRIMARY KEY,
    environment TEXT NOT NULL,
    number BIGINT NOT NULL,
    contents TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    UNIQUE (environment, number)
);

ALTER TABLE sandboxes ADD COLUMN environment TEXT;
ALTER TABLE sandboxes ADD COLUMN environment_version BIGINT;
CREATE INDEX sandboxes_by_environment ON sandboxes (environment, environment_version, state);
