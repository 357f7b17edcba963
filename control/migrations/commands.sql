-- `record` is the whole command as JSON. `search` is its text in lower case, and `weight` about what it takes here.
CREATE TABLE commands (
    id TEXT PRIMARY KEY,
    sandbox TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    mode TEXT NOT NULL,
    process BIGINT,
    status TEXT NOT NULL,
    search TEXT NOT NULL,
    weight BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX commands_by_sandbox ON commands (sandbox, created_at, id);
CREATE INDEX commands_by_process ON commands (sandbox, process) WHERE process IS NOT NULL;
CREATE INDEX commands_by_age ON commands (created_at);
CREATE INDEX commands_running ON commands (sandbox) WHERE status = 'running';

-- A piece of standard output (0) or error (1), in base64.
CREATE TABLE command_output (
    command TEXT NOT NULL REFERENCES commands (id) ON DELETE CASCADE,
    stream BIGINT NOT NULL,
    starts BIGINT NOT NULL,
    ends BIGINT NOT NULL,
    data TEXT NOT NULL,
    PRIMARY KEY (command, stream, starts)
);
