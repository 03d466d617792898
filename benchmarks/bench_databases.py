"""`wtt new` in a project with a PostgreSQL database, and in one without a database."""

import itertools
from contextlib import closing

from benchmarks.harness import GIT_WITHOUT_HOOKS, Comparison
from tests.databases.servers import PostgresServer

# Each row and its index entries take about 360 bytes.
SCHEMA = """
CREATE TABLE events_{number} (
    id serial PRIMARY KEY, account int NOT NULL, created timestamptz, token text UNIQUE, body text
);
CREATE INDEX ON events_{number} (account, created);
INSERT INTO events_{number} (account, created, token, body)
SELECT n % 1000, now() - n * interval '1 s', md5(n::text), repeat(md5(n::text), 4)
FROM generate_series(1, {row_count}) n
"""
TABLE_COUNT = 10
BASELINE_NAME = "`git worktree add`, `createdb`, `pg_dump \\| psql`"


class DurablePostgresServer(PostgresServer):
    """Unlike the tests' server, it has the default settings."""

    settings = ()


def run_benchmark(context):
    with DurablePostgresServer().keep_running() as server:
        server.reset()
        row_count = context.select_size(40_000, 100)
        for number in range(TABLE_COUNT):
            server.query("shop", SCHEMA.format(number=number, row_count=row_count))
        server.query("shop", "VACUUM ANALYZE")
        size_mb = server.query(None, "SELECT pg_database_size('shop')")[0][0] / 10**6
        repository = context.create_repository("app")
        (repository / ".env").write_text(f"DATABASE_URL={server.format_url()}\n")
        times = _measure_creation(context, server, repository)
        name = f"`wtt new`, idle {size_mb:.0f} MB database"
        yield Comparison(name, BASELINE_NAME, *times, min_speedup=2)
        with closing(server.connect("shop")):
            times = _measure_creation(context, server, repository)
        name = f"`wtt new`, connected {size_mb:.0f} MB database"
        yield Comparison(name, BASELINE_NAME, *times, min_speedup=1)
    yield _compare_without_database(context)


_task_names = (f"task{number}" for number in itertools.count())


def _measure_creation(context, server, repository):
    def time_copy(template):
        server.query(None, "CHECKPOINT")  # Neither command pays for the other's writes.
        name = next(_task_names)
        seconds = context.time_command(repository, template.replace("NAME", name))
        (copy,) = server.list_databases() - {"shop"}
        assert server.query(copy, f"SELECT count(*) > 0 FROM events_{TABLE_COUNT - 1}") == [(True,)]
        server.query(None, f"DROP DATABASE {copy}")
        return seconds

    baseline = (
        f"{GIT_WITHOUT_HOOKS} worktree add -q ../app-worktrees/NAME;"
        f"createdb --maintenance-db={server.format_url('postgres')} NAME;"
        f"pg_dump {server.format_url()} | psql -Xq {server.format_url('NAME')}"
    )
    return context.measure_medians(lambda: time_copy("wtt new NAME"), lambda: time_copy(baseline))


def _compare_without_database(context):
    """Both projects have the same ignored file, but only one has it under an env file's name."""
    repositories = []
    for name in (".env", "settings.local.ini"):
        repository = context.create_repository(f"with{name}")
        (repository / ".git/info/exclude").write_text(name)
        (repository / name).write_text("".join(f"KEY_{number}=value\n" for number in range(50)))
        repositories.append(repository)
    times = context.measure_medians(
        lambda: context.time_command(repositories[0], f"wtt new {next(_task_names)}"),
        lambda: context.time_command(repositories[1], f"wtt new {next(_task_names)}"),
        repeat_count=context.quick_repeat_count,
    )
    return Comparison("`wtt new`, a `.env` with no database", "No env file", *times, max_ratio=1.1)
