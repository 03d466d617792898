-- Answers about commits, which stay true for as long as the ids that they are keyed by.
CREATE TABLE answers (
    question TEXT NOT NULL,  -- distance or landing
    tip TEXT NOT NULL,
    targets TEXT NOT NULL,  -- commit ids, separated by spaces
    answer TEXT NOT NULL,  -- a JSON array
    time REAL NOT NULL,
    PRIMARY KEY (question, tip)
);
CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time REAL NOT NULL,
    kind TEXT NOT NULL,
    path BLOB NOT NULL,  -- a path need not be valid UTF-8
    details TEXT NOT NULL  -- a JSON object
);
CREATE INDEX events_by_place ON events (path, kind, id);
CREATE INDEX events_by_kind ON events (kind, id);
CREATE TABLE passes (
    tree TEXT NOT NULL,
    commands TEXT NOT NULL,  -- JSON: the setup commands and the checks
    PRIMARY KEY (tree, commands)
) WITHOUT ROWID;
-- Paths are BLOBs, since they need not be valid UTF-8. Times are seconds since the epoch.
CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    title TEXT NOT NULL,
    path BLOB NOT NULL,
    active REAL NOT NULL,
    agent TEXT,
    conversation TEXT,
    parent TEXT,
    read_only INTEGER NOT NULL,
    task INTEGER NOT NULL,
    reported BLOB,
    pid INTEGER,
    started REAL
);

-- In the user's state file: the state folders that know each session.
CREATE TABLE session_states (
    session TEXT NOT NULL,
    folder BLOB NOT NULL,
    PRIMARY KEY (session, folder)
);

CREATE TABLE leases (
    folder BLOB PRIMARY KEY,
    session TEXT NOT NULL
);

-- What a session last saw of its folder, as JSON.
CREATE TABLE snapshots (
    session TEXT PRIMARY KEY,
    seen TEXT NOT NULL
);

-- The branch that a session, or one of its subagents, believes a checkout to be on, as JSON.
CREATE TABLE heads (
    session TEXT NOT NULL,
    subagent TEXT NOT NULL,
    folder BLOB NOT NULL,
    head TEXT NOT NULL,
    PRIMARY KEY (session, subagent, folder)
);

-- Shell commands of the current turn.
CREATE TABLE session_commands (
    session TEXT NOT NULL,
    call TEXT NOT NULL,
    folder BLOB,  -- where it may write; NULL if it only reads
    started REAL NOT NULL,
    ended REAL
);
CREATE INDEX session_commands_by_session ON session_commands (session);

-- Each session's last change to each file.
CREATE TABLE edits (
    session TEXT NOT NULL,
    folder BLOB NOT NULL,
    path BLOB NOT NULL,
    stamp TEXT NOT NULL,
    time REAL NOT NULL,
    PRIMARY KEY (session, folder, path)
);
CREATE INDEX edits_by_time ON edits (folder, time);
