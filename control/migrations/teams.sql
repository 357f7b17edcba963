-- `active_owner` is the wallet that pays when a request names none. `data_policy` is JSON.
ALTER TABLE accounts ADD COLUMN email TEXT;
ALTER TABLE accounts ADD COLUMN active_owner TEXT;
ALTER TABLE accounts ADD COLUMN suspended_at BIGINT;
ALTER TABLE accounts ADD COLUMN data_policy TEXT NOT NULL DEFAULT '{}';

-- `scope` is JSON. `hint` is the start and the end of the secret, by which a person knows the key.
ALTER TABLE tokens ADD COLUMN scope TEXT NOT NULL DEFAULT '{"actions":["*"]}';
ALTER TABLE tokens ADD COLUMN hint TEXT NOT NULL DEFAULT '';
ALTER TABLE tokens ADD COLUMN expires_at BIGINT;
ALTER TABLE tokens ADD COLUMN revoked_at BIGINT;
CREATE INDEX tokens_by_account ON tokens (account);

-- Apart from `tokens`, so that using a key does not rewrite its recovery record.
CREATE TABLE token_days (
    token TEXT NOT NULL,
    day BIGINT NOT NULL,
    requests BIGINT NOT NULL,
    last_used_at BIGINT NOT NULL,
    PRIMARY KEY (token, day)
);

CREATE TABLE orgs (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    new_private BIGINT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE members (
    org TEXT NOT NULL,
    account TEXT NOT NULL,
    role TEXT NOT NULL,
    PRIMARY KEY (org, account)
);
CREATE INDEX members_by_account ON members (account);

-- Only an account or organization that has been given terms has a row. `record` is JSON.
CREATE TABLE wallets (
    id TEXT PRIMARY KEY,
    settled_at BIGINT NOT NULL,
    record TEXT NOT NULL
);

-- One for each time that a sandbox ran. They outlive it. One that is still running ends at the largest number.
CREATE TABLE stretches (
    sandbox TEXT NOT NULL,
    name TEXT NOT NULL,
    owner TEXT NOT NULL,
    creator TEXT NOT NULL,
    token TEXT NOT NULL,
    size TEXT NOT NULL,
    began_at BIGINT NOT NULL,
    ended_at BIGINT NOT NULL
);
CREATE INDEX stretches_by_sandbox ON stretches (sandbox, ended_at);
CREATE INDEX stretches_by_owner ON stretches (owner, ended_at);
CREATE INDEX stretches_by_token ON stretches (token);

-- `record` is the whole entry as JSON.
CREATE TABLE audit (
    id TEXT PRIMARY KEY,
    account TEXT NOT NULL,
    owner TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX audit_by_age ON audit (created_at, id);
CREATE INDEX audit_by_owner ON audit (owner, created_at, id);

-- `record` is the webhook as its owner sees it, as JSON. `secret` is sealed under the master key.
CREATE TABLE webhooks (
    id TEXT PRIMARY KEY,
    account TEXT NOT NULL,
    secret TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX webhooks_by_account ON webhooks (account);

CREATE TABLE deliveries (
    id TEXT NOT NULL,
    webhook TEXT NOT NULL,
    event TEXT NOT NULL,
    body TEXT NOT NULL,
    attempts BIGINT NOT NULL,
    due_at BIGINT NOT NULL,
    PRIMARY KEY (webhook, id)
);
CREATE INDEX deliveries_by_due ON deliveries (due_at);
