-- The subdomains that were chosen. Every sandbox also has one that is made of its id.
CREATE TABLE subdomains (
    name TEXT PRIMARY KEY,
    sandbox TEXT NOT NULL UNIQUE REFERENCES sandboxes (id) ON DELETE CASCADE
);

-- One row for each sandbox that a request with an idempotency key made.
CREATE TABLE idempotency (
    account TEXT NOT NULL,
    name TEXT NOT NULL,
    number BIGINT NOT NULL,
    fingerprint TEXT NOT NULL,
    attempt TEXT NOT NULL,
    sandbox TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (account, name, number)
);
CREATE INDEX idempotency_by_age ON idempotency (created_at);
