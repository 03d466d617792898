"""The databases of task worktrees and merge checks, through the command line."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from dotenv import dotenv_values

from tests.databases.servers import PASSWORD, find_free_port
from tests.support import BIN_DIRECTORY, require_program, wait_until
from worktree_tools.databases.retention import expire_databases, list_databases
from worktree_tools.repository import read_repository_snapshot

REMOTE_URL = "postgresql://app@db.example.invalid/shop"
# Stands for a test suite: it needs the three rows, and deletes them.
CHECK_SCRIPT = """
import os, pathlib, time, dotenv, psycopg
dotenv.load_dotenv(".env")
connection = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
assert connection.execute("DELETE FROM items").rowcount == 3
if marker := os.environ.get("HANG_MARKER"):
    pathlib.Path(marker).touch()
    time.sleep(600)
"""


def read_database_name(checkout, path=".env", key="DATABASE_URL"):
    return dotenv_values(checkout / path)[key].rpartition("/")[2]


def list_finding_codes(result):
    return [finding["code"] for finding in result["findings"]]


def query_sqlite(path, statement):
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        return connection.execute(statement).fetchall()


def start_wtt(repo, *args, **env):
    command, environment = [BIN_DIRECTORY / "wtt", *args], os.environ | env
    return subprocess.Popen(command, cwd=repo, env=environment, start_new_session=True)


def kill_process_group(process):
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def configure_check(repo):
    repo.commit({"check.py": CHECK_SCRIPT})
    repo.configure(f'[merge]\nchecks = ["{sys.executable} check.py"]\n')


def create_task(repo, name):
    task = repo.create_worktree(name)
    task.commit({name: ""})
    return task


def test_concurrent_worktrees_get_distinct_copies_and_no_session_is_disconnected(repo, server):
    repo.write_files({".env": f"DATABASE_URL={server.format_url()}\n"})
    with closing(server.connect("shop")) as session, ThreadPoolExecutor() as pool:
        tasks = list(pool.map(repo.create_worktree, [f"{'long-' * 12}{n}" for n in range(4)]))
        session.cursor().execute("SELECT 1")
    names = [read_database_name(task) for task in tasks]
    assert len({"shop", *names}) == 5
    server.query(names[0], "DELETE FROM items")
    assert [server.count_items(name) for name in ("shop", *names)] == [3, 0, 3, 3, 3]
    assert len({task.run_json("env")["WTT_SLUG"][:24] for task in tasks}) == 4
    for path in (repo / ".git").rglob("*"):
        assert not path.is_file() or PASSWORD[:5].encode() not in path.read_bytes()


def test_only_the_name_changes_in_every_env_file(repo, postgres):
    server_url = postgres.format_url("").removesuffix("/")
    templates = {
        ".env": f"\ufeff#\r\nexport URL = '{server_url}/NAME?application_name=shop' # shop\r\n",
        ".env.local": f"POSTGRES_DB=NAME\nBASE={server_url}/x\nURL={server_url}/${{POSTGRES_DB}}",
        "api/.env": f'URL="{server_url}/NAME"\nURL={server_url}/NAME\nAPP_NAME=shop\n',
    }
    repo.commit({"api/main.py": ""})
    for path, template in templates.items():
        (repo / path).write_bytes(template.replace("NAME", "shop").replace("/x", "/").encode())
    task = repo.create_worktree("task")
    name = dotenv_values(task / ".env.local")["POSTGRES_DB"]
    assert postgres.count_items(name) == 3
    assert (task / ".env").read_bytes() == templates[".env"].replace("NAME", name).encode()
    assert (task / ".env.local").read_text().endswith("/${POSTGRES_DB}")
    assert (task / "api/.env").read_text().count(f"/{name}") == 2
    contents = [(task / path).read_bytes() for path in templates]
    task.run_wtt("setup", "--refresh")
    assert [(task / path).read_bytes() for path in templates] == contents


def test_mysql_root_password_is_used_for_an_account_that_cannot_create_databases(repo, mysql):
    mysql.query(None, f"CREATE USER IF NOT EXISTS web@localhost IDENTIFIED BY '{PASSWORD}'")
    mysql.query(None, "GRANT ALL ON shop.* TO web@localhost")
    content = f"DB_CONNECTION=mysql\nDB_HOST=127.0.0.1\nDB_PORT={mysql.port}\nDB_DATABASE=shop\n"
    content += f"DB_USERNAME=web\nDB_PASSWORD='{PASSWORD}'\n"
    repo.write_files({".env": content})
    assert list_finding_codes(repo.run_json("new", "denied")) == ["database-not-copied"]
    repo.write_files({".env": f"{content}MYSQL_ROOT_PASSWORD='{PASSWORD}'\n"})
    name = read_database_name(repo.create_worktree("task"), key="DB_DATABASE")
    with closing(mysql.connect(name, user="web")) as connection:
        assert connection.query("DELETE FROM items") == 3
    assert mysql.count_items() == 3


def test_stopped_server_gives_own_name_and_setup_tries_again(repo, postgres):
    repo.write_files({".env": f"DATABASE_URL={postgres.format_url()}\n"})
    with postgres.keep_stopped():
        result = repo.run_json("new", "task")
    (finding,) = result["findings"]
    assert finding["code"] == "database-not-copied"
    assert "pg_dump" in finding["message"]
    assert PASSWORD[:5] not in json.dumps(result)
    name = read_database_name(repo / result["path"])
    assert name not in postgres.list_databases()
    repo.run_wtt("setup", result["path"])
    assert postgres.count_items(name) == 3


def test_creation_that_is_killed_during_the_copy_is_completed_by_setup(repo, server):
    repo.write_files({".env": f"DATABASE_URL={server.format_url()}\n"})
    lock = "BEGIN; LOCK TABLE items" if server.scheme == "postgresql" else "LOCK TABLE items WRITE"
    with closing(server.connect("shop")) as session:
        session.cursor().execute(lock)
        process = start_wtt(repo, "new", "task")
        wait_until(lambda: len(server.list_databases()) == 2)
        kill_process_group(process)
    path = repo.run_json("path", "task")["path"]
    name = read_database_name(repo / path)
    repo.run_wtt("setup", path)
    assert (server.count_items(name), server.list_databases()) == (3, {"shop", name})


@pytest.mark.parametrize("origin", ["ignored", "tracked", "environment"])
def test_each_check_gets_a_fresh_copy_that_is_dropped(repo, postgres, origin, monkeypatch):
    if origin == "environment":
        monkeypatch.setenv("DATABASE_URL", postgres.format_url())
    else:
        repo.write_files({".env": f"DATABASE_URL={postgres.format_url()}\n"})
        repo.run_git("add", "-f", ".env" if origin == "tracked" else "README")
    configure_check(repo)
    first, _ = create_task(repo, "first"), create_task(repo, "second")
    names = postgres.list_databases()
    first.run_wtt("exec", "first", "--", sys.executable, "check.py")
    # This merge inherits the variables of a task whose database is now empty.
    repo.run_wtt("exec", "first", "--", "wtt", "merge", "second")
    repo.run_wtt("merge", "first")
    assert (postgres.count_items(), postgres.list_databases()) == (3, names)


@pytest.mark.parametrize("path", [".env", "packages/schema/.env", "linked.env"])
def test_check_that_sources_a_tracked_or_linked_file_gets_its_own_name(repo, tmp_path, path):
    repo.commit({".gitignore": "linked.env\n"})
    repo.write_files({path: f"DATABASE_URL={REMOTE_URL}\n"})
    script = f'. ./{path}; echo $DATABASE_URL >>{tmp_path}/urls; test -z "$(git status -s)"'
    repo.commit({"check.sh": script})
    repo.run_git("add", "--all")
    repo.configure('[worktree]\nlink = ["*ed.env"]\n[merge]\nchecks = ["sh check.sh"]\n')
    for name in ("first", "second"):
        create_task(repo, name)
        repo.run_wtt("merge", name)
    urls = set((tmp_path / "urls").read_text().split())
    assert [url.count("_wtt_") for url in urls] == [1, 1]
    assert (repo / path).read_text() == f"DATABASE_URL={REMOTE_URL}\n"


def test_name_is_changed_in_other_dotenv_dialects(repo):
    url = f"postgresql://127.0.0.1:{find_free_port()}/shop"
    content = f'A: {url}?a=b\r\nB=`{url}` # c\r\ndeclare -x C="{url}"\r\nD={url}\r\n'
    (repo / ".env").write_bytes(content.encode())
    new_content = (repo.create_worktree("task") / ".env").read_bytes().decode()
    name = new_content.rpartition("/")[2].strip()
    assert new_content == content.replace("shop", name) != content


def test_tracked_env_file_that_a_sync_adds_is_isolated(repo):
    repo.commit({".gitignore": ""})
    task = create_task(repo, "task")
    repo.commit({"api/.env": f"DATABASE_URL=postgresql://127.0.0.1:{find_free_port()}/shop\n"})
    repo.run_wtt("sync", "task")
    assert "shop_wtt_task" in task.run_json("env")["DATABASE_URL"]


def test_env_file_inside_a_copied_directory_names_the_worktree(repo):
    repo.commit({".gitignore": "conf/\n", ".worktreeinclude": "conf/\n"})
    repo.write_files({"conf/.env": f"DATA={repo / 'README'}\n"})
    task = repo.create_worktree("task")
    assert (task / "conf/.env").read_text() == f"DATA={task / 'README'}\n"


def test_url_is_changed_in_other_copied_files(repo):
    url = f"postgresql://127.0.0.1:{find_free_port()}/shop"
    repo.commit({".gitignore": ".env\n.mcp.json\n"})
    others = [f"{url}2", REMOTE_URL, "http://localhost/shop"]
    repo.write_files({".env": f"DATABASE_URL={url}\n", ".mcp.json": json.dumps([url, *others])})
    task = repo.create_worktree("task")
    task.run_wtt("setup", "--refresh")
    own_url = dotenv_values(task / ".env")["DATABASE_URL"]
    assert json.loads((task / ".mcp.json").read_text()) == [own_url, *others] != [url, *others]


def test_configured_url_does_not_exempt_a_database_on_another_server(repo):
    url = f"postgresql://127.0.0.1:{find_free_port()}/shop"
    repo.write_files({".env": f"DATABASE_URL={url}\n"})
    repo.configure(f'[worktree.env]\nREPORT_URL = "{REMOTE_URL}"\n')
    assert read_database_name(repo.create_worktree("task")) != "shop"


def test_env_file_that_an_install_script_creates_is_isolated(repo):
    require_program("npm")
    url = f"postgresql://127.0.0.1:{find_free_port()}/shop"
    package = {"scripts": {"postinstall": "cp example.env .env"}}
    lockfile = {"lockfileVersion": 3, "packages": {"": {"hasInstallScript": True}}}
    repo.commit({"package.json": json.dumps(package), "package-lock.json": json.dumps(lockfile)})
    repo.commit({"example.env": f"DATABASE_URL={url}\n", ".gitignore": ".env\nnode_modules\n"})
    assert read_database_name(repo.create_worktree("task")) != "shop"


def test_check_in_main_checkout_uses_current_files_and_a_copy(repo, postgres):
    repo.write_files({".env": f"DATABASE_URL={postgres.format_url()}\n"})
    configure_check(repo)
    repo.run_wtt("check")
    repo.write_files({"check.py": f"{CHECK_SCRIPT}\nraise SystemExit(1)"})
    repo.run_wtt("check", status=1)
    assert postgres.count_items() == 3


def test_copy_of_a_killed_check_is_dropped_by_the_next_one(repo, postgres, tmp_path):
    repo.write_files({".env": f"DATABASE_URL={postgres.format_url()}\n"})
    configure_check(repo)
    create_task(repo, "task")
    names = postgres.list_databases()
    process = start_wtt(repo, "merge", "task", HANG_MARKER=str(tmp_path / "started"))
    wait_until((tmp_path / "started").exists)
    kill_process_group(process)
    assert len(postgres.list_databases() - names) == 1
    repo.run_wtt("merge", "task")
    assert (postgres.count_items(), postgres.list_databases()) == (3, names)


def test_copy_follows_the_trash_whatever_the_env_file_says(repo, server):
    repo.write_files({".env": f"DATABASE_URL={server.format_url()}\n"})
    task = repo.create_worktree("task")
    name = read_database_name(task)
    server.query(name, "DELETE FROM items")
    result = repo.run_wtt("remove", "task")
    assert f"{name} is kept for 7 days" in result.stdout + result.stderr
    assert name in repo.run_wtt("doctor", status=None).stdout
    repo.run_wtt("restore", "task")
    assert server.count_items(read_database_name(task)) == 0
    shutil.copy(repo / ".env", task / ".env")
    repo.run_wtt("remove", "task")
    repo.run_wtt("trash", "--empty", "--yes")
    assert server.list_databases() == {"shop"}


def test_copies_expire_seven_days_after_removal(repo, postgres, monkeypatch):
    repo.write_files({".env": f"DATABASE_URL={postgres.format_url()}\n"})
    live, _, orphan = map(repo.create_worktree, ["live", "trashed", "orphan"])
    repo.run_wtt("remove", "trashed")
    repo.run_git("worktree", "remove", orphan)
    repo.wait_for_background_processes()
    snapshot, now = read_repository_snapshot(repo.path), time.time()
    removal_times = dict.fromkeys(snapshot.paths.trash_index.glob("*/admin"), now)
    statuses = list_databases(snapshot, removal_times)
    assert [status.state for status in statuses] == ["in-use", "orphan", "in-trash"]
    assert all(status.size_bytes for status in statuses)
    for day_count, expected_count in ((0, 4), (6.9, 4), (7.1, 2)):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda days=day_count: now + days * 86400)
            expire_databases(snapshot, removal_times)
        assert len(postgres.list_databases()) == expected_count
    assert postgres.list_databases() == {"shop", read_database_name(live)}
    repo.run_wtt("restore", "trashed")
    assert len(postgres.list_databases()) == 3


def test_remote_database_is_shared_by_tasks_and_withheld_from_checks(repo):
    repo.write_files({".env": f"DATABASE_URL={REMOTE_URL}\nCACHE=redis://db.example.invalid\n"})
    check = f"[merge]\nchecks = ['grep -qx DATABASE_URL={REMOTE_URL} .env']\n"
    repo.configure(check)
    result = repo.run_json("new", "task")
    assert (result["ready"], list_finding_codes(result)) == (True, ["shared-database"] * 2)
    task = repo.create_worktree("other")
    task.commit({"file": ""})
    assert read_database_name(task) == "shop"
    result = repo.run_wtt("merge", "other", status=1)
    assert "worktree.shared_databases" in result.stdout + result.stderr
    repo.commit({".worktree-tools.toml": f'{check}[worktree]\nshared_databases = ["DATABASE_URL"]'})
    repo.run_wtt("merge", "other", status=1)
    repo.run_wtt("trust")
    repo.run_wtt("merge", "other")


def test_untrusted_commit_gets_no_database(repo, postgres, tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", postgres.format_url())
    repo.run_shell(
        f"""git clone -q . {tmp_path}/fork; git -C {tmp_path}/fork commit -q --allow-empty -m x
        git fetch -q {tmp_path}/fork main:request"""
    )
    assert "untrusted" in list_finding_codes(repo.run_json("new", "request", status=None))
    assert postgres.list_databases() == {"shop"}
    assert repo.run_json("env", "request")["DATABASE_URL"] != postgres.format_url()


def test_sqlite_files_are_copied_wherever_they_are(repo, tmp_path):
    repo.commit({".gitignore": ".env\n*.db\n*.sqlite3\n*-wal\n*-shm\n", "prisma/schema": ""})
    external = tmp_path / "shared data.db"
    repo.write_files({".env": f'DATABASE_URL="file:./dev.db"\nQUEUE_DB="{external}"\n'})
    for path in (repo / "prisma/dev.db", external):
        query_sqlite(path, "CREATE TABLE items AS SELECT 7")
    with closing(sqlite3.connect(repo / "db.sqlite3", autocommit=True)) as session:
        session.executescript("PRAGMA journal_mode = wal; CREATE TABLE items AS SELECT 7")
        task = repo.create_worktree("task")
    own_external = dotenv_values(task / ".env")["QUEUE_DB"]
    assert own_external.startswith(str(task.path))
    for path in (task / "prisma/dev.db", task / "db.sqlite3", own_external):
        assert query_sqlite(path, "DELETE FROM items RETURNING *") == [(7,)]
    task.run_wtt("setup")
    assert query_sqlite(own_external, "SELECT * FROM items") == []
    assert (query_sqlite(external, "SELECT * FROM items"), task.run_git("status", "-s")) == (
        [(7,)],
        "",
    )


def test_sqlite_files_in_use_are_copied_again_also_inside_a_copied_directory(repo):
    script = """import sqlite3
for path in ("db.sqlite3", "data/app.db"):
    connection = sqlite3.connect(path, autocommit=True)
    assert connection.execute("DELETE FROM items RETURNING n > 0").fetchall() == [(1,)]
"""
    repo.commit({".gitignore": "data/\n*.sqlite3\n", "check.py": script})
    repo.configure(f'[worktree]\ncopy = ["data"]\n[merge]\nchecks = ["{sys.executable} check.py"]')
    (repo / "data").mkdir()
    query_sqlite(repo / "db.sqlite3", "CREATE TABLE items AS SELECT 1 AS n")
    with closing(sqlite3.connect(repo / "data/app.db", autocommit=True)) as session:
        session.executescript("PRAGMA journal_mode = wal; CREATE TABLE items AS SELECT 1 AS n")
        for args in (("new", "task"), ("check", "--fresh"), ("check", "--fresh")):
            process = start_wtt(repo, *args)
            while process.poll() is None:
                session.execute("UPDATE items SET n = n + 1")
                time.sleep(0.001)
            assert process.returncode == 0
    assert os.listdir(repo / "../app-worktrees/task/data") == ["app.db"]


def test_env_file_that_a_setup_command_creates_is_isolated(repo, postgres):
    repo.commit(
        {"example.env": f"DATABASE_URL={postgres.format_url()}\n", "check.py": CHECK_SCRIPT}
    )
    repo.configure(f'[worktree]\nsetup = ["cp example.env .env", "{sys.executable} check.py"]')
    name = read_database_name(repo.create_worktree("task"))
    assert (postgres.count_items(), postgres.count_items(name)) == (3, 0)


def test_name_is_changed_even_if_another_copy_fails(repo):
    repo.write_files({".env": f"DATABASE_URL=postgresql://127.0.0.1:{find_free_port()}/shop\n"})
    (repo / ".env.local").write_bytes(b"SQLite format 3\0 damaged")
    result = repo.run_json("new", "task", status=None)
    assert "setup-failed" in list_finding_codes(result)
    assert read_database_name(repo / result["path"]) != "shop"


def test_configured_values_are_written_to_every_file_that_defines_them(repo):
    repo.commit({"web/index.js": ""})
    repo.write_files({".env.local": "PORT=3000\n", "web/.env": "PORT=3000\n", ".env.test": "A=1\n"})
    repo.configure('[worktree.env]\nPORT = "{port}"\n')
    task = repo.create_worktree("task")
    expected = f"PORT={task.run_json('env')['WTT_PORT']}\n"
    task.run_wtt("setup", "--refresh")
    contents = [
        (task / name).read_text() for name in (".env", ".env.local", "web/.env", ".env.test")
    ]
    assert contents == [expected, expected, expected, "A=1\n"]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_shell_function_exports_values_of_tracked_file_only_inside_the_worktree(repo, shell):
    url = f"postgresql://app:it's@127.0.0.1:{find_free_port()}/shop"
    repo.commit({".gitignore": "", ".env": f'DATABASE_URL="{url}"\n'})
    repo.create_worktree("first"), repo.create_worktree("second")
    init = (
        "wtt shell-init fish | source" if shell == "fish" else f'eval "$(wtt shell-init {shell})"'
    )
    steps = ["wtt cd first", "wtt cd absent", "wtt cd second", "wtt cd main", "wtt cd first"]
    steps += ["_wtt_leave", "cd /; _wtt_leave"]
    script = "\n".join([init, *(f'{step}; echo "=$DATABASE_URL"' for step in steps)])
    lines = repo.run(require_program(shell), "-c", script).stdout.splitlines()
    slugs = [line.removeprefix(f"={url}_wtt_")[:-9] for line in lines]
    assert slugs == ["first", "first", "second", "", "first", "first", ""]
