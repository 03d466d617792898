import json
import sqlite3
import sys
from contextlib import closing

from tests.support import BIN_DIRECTORY, PROJECT_ROOT
from worktree_tools.storage.cache import ResultCache
from worktree_tools.storage.database import Database
from worktree_tools.storage.journal import iterate_events
from worktree_tools.storage.paths import RepositoryPaths, StatePaths
from worktree_tools.storage.records import ANY_JSON

FORMAT_1_SCHEMA = (PROJECT_ROOT / "worktree_tools/storage/migrations/001_initial.sql").read_text()


def test_format_1_database_keeps_events_and_cached_results(tmp_path):
    paths = StatePaths(tmp_path)
    with closing(sqlite3.connect(paths.database)) as connection:
        connection.executescript(f"""{FORMAT_1_SCHEMA}
            INSERT INTO events VALUES (1, 5.0, 'switch', CAST('/app' AS BLOB), '{{"to": "b"}}');
            INSERT INTO answers VALUES ('distance', 'tip', 'one two', '[1, 2]', 5.0);
            PRAGMA user_version = 1;""")
    database = Database(paths)
    assert [event.details for event in iterate_events(database)] == [{"to": "b"}]
    assert ResultCache(database, "distance", ANY_JSON).get_all() == {"tip": ["one two", [1, 2]]}


def test_log_streams_events_in_bounded_memory(repo):
    event_count = 100_000
    Database(RepositoryPaths(repo / ".git")).execute(
        "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)"
        " INSERT INTO events SELECT n, n, 'switch', CAST('/app' AS BLOB), ? FROM numbers",
        (event_count, json.dumps({"message": "x" * 200})),
    )
    measure_peak_memory = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss;"
        "print(peak if sys.platform == 'darwin' else peak * 1024, file=sys.stderr)"
    )
    result = repo.run(
        sys.executable, "-c", measure_peak_memory, BIN_DIRECTORY / "wtt", "log", "--json"
    )
    assert len(json.loads(result.stdout)["events"]) == event_count
    assert int(result.stderr) < 60 * 10**6
    assert [event["time"] for event in repo.run_json("log", "-n", "2")["events"]] == [99999, 100000]
