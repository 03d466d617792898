ALTER TABLE session_states RENAME COLUMN folder TO directory;
ALTER TABLE leases RENAME COLUMN folder TO directory;
ALTER TABLE heads RENAME COLUMN folder TO directory;
ALTER TABLE session_commands RENAME COLUMN folder TO directory;
ALTER TABLE edits RENAME COLUMN folder TO directory;

ALTER TABLE sessions ADD COLUMN pid_namespace INTEGER;
ALTER TABLE sessions ADD COLUMN activity TEXT NOT NULL DEFAULT 'idle';
ALTER TABLE sessions ADD COLUMN background_tasks INTEGER NOT NULL DEFAULT 0;
UPDATE sessions SET activity = 'working' WHERE task OR id IN (SELECT session FROM leases);

ALTER TABLE edits ADD COLUMN evidence TEXT NOT NULL DEFAULT 'tool';
CREATE INDEX edits_by_path ON edits (directory, path);

-- The worktrees that each session created.
CREATE TABLE session_worktrees (
    directory BLOB PRIMARY KEY,
    session TEXT NOT NULL,
    start_commit TEXT  -- Set if it is removed at the session's end while it is still unchanged.
);

-- Conditions, such as a conflict, that still hold and that the session has been told about.
CREATE TABLE delivered_notes (
    session TEXT PRIMARY KEY,
    keys TEXT NOT NULL  -- JSON
);
