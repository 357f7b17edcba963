-- A browser's sign-in. `hash` is of its ticket until that is used, and of its token after. `key_hash` is that of the
-- key that it stands for, so that rotating the key ends it too.
CREATE TABLE sign_ins (
    hash TEXT PRIMARY KEY,
    key_hash TEXT NOT NULL,
    ticket_expires_at BIGINT,
    expires_at BIGINT NOT NULL
);
