-- Results that remain valid as long as the object ids in their key or value exist.
CREATE TABLE cached_results (
    namespace TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,  -- JSON
    time REAL NOT NULL,
    PRIMARY KEY (namespace, key)
) WITHOUT ROWID;

INSERT INTO cached_results
SELECT question, tip, json_array(targets, json(answer)), time FROM answers;
DROP TABLE answers;

-- A format 1 pass does not identify the dependencies or the environment that it ran with.
DROP TABLE passes;
