import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest

from tests.snapshots.commands import fill_disk, run_command
from tests.support import Checkout
from worktree_tools.agents.checkpointing import start_command
from worktree_tools.git.runner import Git
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.snapshots import capture, store
from worktree_tools.snapshots.capture import MAX_FILE_BYTES, create_checkpoint
from worktree_tools.snapshots.restore import restore_checkpoint

PATHS = ["a", "b", "d", "d/a", "d/e/f", "it's [1] *", "caf\udce9", ":colon", "line\nbreak"]
GIT_COMMANDS = [
    "git add -A",
    "git add -N .",
    "git add -A && git commit -qm work",
    "git reset -q --hard",
    "git reset -q --hard HEAD~",
    "git reset -q --soft HEAD~",
    "git clean -qfd",
    "git rm -qrf --cached .",
    "git checkout -q -- .",
    "git checkout -qf other",
    "git checkout -qf --detach main~",
    "git stash -qu && git stash drop -q",
    "git merge -q other",
    "git rebase -q other",
    "git rebase --abort",
]


def record_checkpoint(checkout, command="command"):
    return create_checkpoint(Git.for_work_tree(checkout.path), command)


def read_exact_state(checkout):
    files = {
        path: os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), os.access(path, os.X_OK))
        for path in checkout.path.rglob("*")
        if ".git" not in path.parts and not path.is_dir(follow_symlinks=False)
    }
    script = """
        git ls-files -s | sed 's/^[0-9]* e69de29/intent-to-add, whose mode has no meaning: /'
        git diff --cached --raw; git status --porcelain --branch -uall; git rev-parse HEAD
        ls .git/MERGE_HEAD .git/rebase-*
    """
    return files, checkout.run_shell(script, status=None).stdout.splitlines()


def apply_random_change(checkout, generator):
    if generator.random() < 0.45:
        checkout.run_shell(generator.choice(GIT_COMMANDS), status=None)
        return
    path = checkout / generator.choice(PATHS)
    for existing in (path, *path.parents[: len(path.parts) - len(checkout.path.parts) - 1]):
        if existing.is_symlink() or existing.is_file():
            existing.unlink()
    shutil.rmtree(path, ignore_errors=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = generator.choice(["file", "file", "executable", "symlink", "deleted"])
    if kind == "symlink":
        path.symlink_to("README")
    elif kind != "deleted":
        path.write_bytes(b"%d\r\n" % generator.randrange(1000))
        path.chmod(0o755 if kind == "executable" else 0o644)


@pytest.mark.parametrize("seed", range(int(os.environ.get("WTT_TEST_SEED_COUNT", 12))))
def test_undo_restores_exact_index_and_files_after_random_commands(repo, seed):
    generator = random.Random(seed)
    repo.commit({"a": "base\n", "d/a": "base\n"})
    repo.run_shell(
        "git switch -qc other; echo other > a; git commit -qam other; git switch -q main"
    )
    repo.commit({"a": "main\n"})
    for _ in range(3):
        for _ in range(generator.randrange(1, 6)):
            apply_random_change(repo, generator)
        expected_state = read_exact_state(repo)
        checkpoint = record_checkpoint(repo)
        assert read_exact_state(repo) == expected_state
        for _ in range(generator.randrange(1, 5)):
            apply_random_change(repo, generator)
        damaged_state = read_exact_state(repo)

        snapshot = read_repository_snapshot(repo.path)
        result = restore_checkpoint(snapshot, snapshot.current_worktree, checkpoint.id)
        assert read_exact_state(repo) == expected_state
        snapshot = snapshot.reload()
        restore_checkpoint(snapshot, snapshot.current_worktree, result.previous.id)
        assert read_exact_state(repo) == damaged_state


def test_undo_survives_gc_and_second_undo_reverses_it(any_git, repo):
    worktree = repo.add_worktree("fix")
    worktree.commit({"committed": "1"})
    worktree.run_shell(
        "echo staged > README; git add README; echo unstaged >> README; echo 1 > new"
    )
    status = worktree.run_git("status", "--porcelain")
    record_checkpoint(worktree, "git reset --hard main")
    worktree.run_shell("git reset -q --hard main; git clean -qfd")
    repo.run_shell("git reflog expire --expire=now --all; git gc -q --prune=now")

    assert "git reset --hard main" in repo.run_wtt("undo", "--list", "fix").stdout
    assert "HEAD moved" in repo.run_wtt("undo", "fix").stdout
    assert worktree.run_git("status", "--porcelain") == status
    assert worktree.run_git("show", ":README", "HEAD:committed") == "staged\n1"
    assert worktree.run_json("undo")["restored"]["id"] == 2
    assert worktree.run_git("status", "--porcelain") == ""
    assert not (worktree / "committed").exists()


def test_checkpoints_follow_worktree_into_trash_and_back(repo):
    worktree = repo.create_worktree("fix")
    worktree.write_files({"new": "work"})
    record_checkpoint(worktree)
    (worktree / "new").unlink()
    repo.run_shell("wtt remove fix; wtt setup --wait; git gc -q --prune=now; wtt restore fix")
    worktree.run_wtt("undo")
    assert (worktree / "new").read_text() == "work"


def test_file_over_size_limit_is_named_and_never_deleted(repo):
    (repo / "before.bin").write_bytes(bytes(MAX_FILE_BYTES + 1))
    time.sleep(0.05)  # Longer than a tick of the clock for file timestamps.
    record_checkpoint(repo)
    shutil.copy(repo / "before.bin", repo / "after.bin")
    shutil.copy(repo / "before.bin", repo / "committed.bin")
    repo.run_shell("git add committed.bin; git commit -qm large")
    assert repo.run_json("undo", "--list")["checkpoints"][0]["omitted"] == ["before.bin"]
    unrestored_paths = repo.run_json("undo")["unrestored"]
    assert unrestored_paths == ["after.bin", "committed.bin"]
    assert all((repo / path).exists() for path in [*unrestored_paths, "before.bin"])
    run_command(repo, "echo 1 >> before.bin; rm after.bin")
    assert repo.run_json("undo")["unrestored"] == ["after.bin", "before.bin"]


def test_undo_keeps_ignored_files_when_command_changed_ignore_rules(repo):
    repo.write_files({".env": "A=1\n", "node_modules/a/index.js": "a", "notes": "first"})
    record_checkpoint(repo)
    repo.write_files({".gitignore": "notes\n", "notes": "second"})
    repo.commit()
    repo.run_wtt("undo")
    assert (repo / ".env").exists()
    assert (repo / "node_modules/a/index.js").exists()
    assert (repo / "notes").read_text() == "first"
    repo.run_wtt("undo")
    assert (repo / "notes").read_text() == "second"


def test_undo_restores_edit_that_assume_unchanged_hides(repo):
    repo.run_shell("git update-index --assume-unchanged README; echo hidden > README")
    record_checkpoint(repo)
    repo.write_files({"README": "hello\n"})
    repo.run_wtt("undo")
    assert (repo / "README").read_text() == "hidden\n"


def test_undo_restores_files_before_first_commit(tmp_path):
    checkout = Checkout(tmp_path / "empty")
    checkout.write_files({"staged": "1", "untracked": "2"})
    checkout.run_shell("git init -q; git add staged")
    record_checkpoint(checkout)
    checkout.run_shell("git rm -qf staged; git clean -qf")
    checkout.run_wtt("undo")
    assert checkout.run_git("status", "--porcelain") == "A  staged\n?? untracked"


def test_undo_refuses_without_differing_checkpoint_or_when_branch_is_elsewhere(repo):
    assert repo.run_json("undo", status=1)["error"]["code"] == "nothing-to-undo"
    assert record_checkpoint(repo).id == record_checkpoint(repo).id
    assert repo.run_json("undo", status=1)["error"]["code"] == "nothing-to-undo"
    assert repo.run_json("undo", "--to", "9", status=1)["error"]["code"] == "unknown-checkpoint"
    repo.run_shell("git switch -qc other; git worktree add -q ../elsewhere main")
    assert repo.run_json("undo", status=1)["error"]["code"] == "already-checked-out"
    assert repo.run_git("branch", "--show-current") == "other"


def undo(checkout, *args, **options):
    return checkout.run_json("undo", *args, **options)


def test_undo_restores_ignored_files_but_stores_no_dependencies_or_caches(repo):
    repo.commit({".gitignore": "node_modules/\n.env\ndata/\n"})
    files = {".env": "A=1", "data/deep/dev.db": "rows"}
    repo.write_files(files | {"node_modules/a/index.js": "a", "data/__pycache__/a.pyc": "a"})
    repo.write_files({"env/pyvenv.cfg": "", "env/.gitignore": "*", "env/lib/six.py": "six"})
    assert sorted(record_checkpoint(repo).state.files) == sorted(files)
    repo.run_git("clean", "-qfdx")
    assert undo(repo)["unrestored"] == ["env/", "node_modules/"]
    assert {path: (repo / path).read_text() for path in files} == files


def test_undo_restores_deleted_dependency_directory_through_setup(repo):
    repo.write_files({"node_modules/a/index.js": "a"})
    repo.configure('[worktree]\ncopy = ["node_modules"]')
    worktree = repo.create_worktree("fix")
    run_command(worktree, "rm -r node_modules")
    assert undo(worktree)["unrestored"] == []
    assert (worktree / "node_modules/a/index.js").read_text() == "a"


def test_generated_files_do_not_displace_hand_written_ones(repo, monkeypatch):
    monkeypatch.setattr(capture, "MAX_FILE_COUNT", 20)
    repo.write_files({".env": "A=1", "src/draft.py": "mine", "README": "edit"})
    repo.run_shell("touch -d 2020-01-01 .env src/draft.py")
    repo.write_files({f"build/{n}": "" for n in range(200)})
    repo.write_files({f"src/generated/{n // 2}/{n}": "" for n in range(200)})
    state = record_checkpoint(repo).state
    assert {".env", "src/draft.py", "README"} <= set(state.files)
    assert state.omitted_paths == ("build/", "src/")


def test_undo_keeps_changes_made_after_the_command(repo):
    repo.commit({"long": "".join(f"{n}\n" for n in range(20))})
    repo.run_shell("sed -i 's/^1$/mine/' long; echo draft > draft")
    run_command(repo, "git reset -q --hard; git clean -qf; echo 1 > created; echo 1 > edited")
    run_command(repo, "true")
    repo.run_shell("sed -i 's/^18$/later/' long; echo later | tee new README edited")
    result = undo(repo)
    assert (result["deleted"], result["unrestored"]) == (["created"], ["edited"])
    assert {"mine", "later"} <= set((repo / "long").read_text().split())
    assert (repo / "draft").read_text() == "draft\n"
    assert {(repo / path).read_text() for path in ("new", "README", "edited")} == {"later\n"}


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("options", [(), ("--to", "1")])
@pytest.mark.parametrize("later", ["wtt merge fix", "git merge -q fix", "session"])
def test_undo_takes_no_later_commit_off_the_branch(repo, later, options, is_finished):
    repo.configure("[merge]\nchecks = ['true']\n[cleanup]\nauto = false")
    repo.add_worktree("fix").commit({"later": "later"})
    repo.write_files({"draft": "mine"})
    run_command(repo, "rm draft", is_finished=is_finished)
    if later == "session":
        run_command(repo, "git cherry-pick fix", session_id="other")
        options = ("--to", "1")
    else:
        repo.run_shell(later)
    tip = repo.run_git("rev-parse", "main")
    undo(repo, *options)
    assert repo.run_git("rev-parse", "main") == tip
    assert repo.run_git("status", "--porcelain") == "?? draft"


def test_undo_by_an_agent_skips_the_later_commit_of_another_session(repo):
    repo.write_files({"draft": "mine"})
    run_command(repo, "rm draft")
    run_command(repo, "git commit -q --allow-empty -m other", session_id="other")
    undo(repo, env={"WTT_SESSION": "session"})
    assert repo.run_git("log", "-1", "--format=%s") == "other"
    assert (repo / "draft").read_text() == "mine"


def test_undo_reverses_a_merge_that_the_command_made(repo):
    repo.add_worktree("fix").commit({"later": "later"})
    tip = repo.run_git("rev-parse", "main")
    run_command(repo, "git merge -q fix")
    assert undo(repo)["deleted"] == ["later"]
    assert repo.run_git("rev-parse", "main") == tip


@pytest.mark.parametrize("command", ["git worktree remove --force {0}", "rm -rf {0}"])
@pytest.mark.parametrize("arguments", [(), ("fix",)])
def test_undo_recreates_deleted_worktree(repo, command, arguments):
    worktree = repo.create_worktree("fix")
    worktree.commit({"committed": "1"})
    worktree.run_shell("echo 1 > staged; git add staged; echo 2 >> staged; echo A=1 > .env")
    expected_state, command = read_exact_state(worktree), command.format(worktree.path)
    for checkout in (repo, worktree):
        create_checkpoint(Git.for_work_tree(checkout.path), command, "session")
    repo.run_shell(command)
    repo.run_shell("git branch -qD fix; git gc -q --prune=now" if command[0] == "g" else "true")
    assert len(undo(repo, "--list", "fix")["checkpoints"]) == 1
    undo(repo, *arguments)
    assert read_exact_state(worktree)[0] == expected_state[0]
    assert worktree.run_git("show", ":staged") == "1"
    assert worktree.run_git("status", "--porcelain", "--branch") == "## fix\nAM staged"


def test_undo_restores_worktree_from_the_trash(repo):
    worktree = repo.add_worktree("fix")
    repo.run_wtt("remove", "fix")
    assert undo(repo, "fix")["path"] == str(worktree.path)
    assert (worktree / "README").exists()


def test_undo_restores_submodule_pin_and_edited_submodule_file(repo, tmp_path):
    library = Checkout.init(tmp_path / "library")
    library.commit({"version": "2"})
    repo.run_git("-c", "protocol.file.allow=always", "submodule", "add", library, "library")
    repo.commit()
    repo.write_files({"library/notes": "mine"})
    run_command(repo, "rm library/notes; git -C library checkout -q HEAD~; git commit -qam pin")
    undo(repo)
    assert [(repo / "library" / name).read_text() for name in ("version", "notes")] == ["2", "mine"]


@pytest.mark.parametrize(
    "command",
    [
        "echo other > README; rm .gitignore; git add -A",
        "git clean -qfx",
        "cd ..; git rm -qf 'my lib'",
        "git stash -qa && git stash drop -q",
    ],
)
@pytest.mark.parametrize("has_changes", [False, True])
def test_undo_restores_the_files_of_a_submodule(repo, tmp_path, command, has_changes):
    library = Checkout.init(tmp_path / "library")
    library.commit({".gitignore": ".env\n"})
    repo.run_git("-c", "protocol.file.allow=always", "submodule", "add", library, "my lib")
    repo.commit()
    submodule = Checkout(repo / "my lib")
    submodule.run_shell("echo 1 > .env; echo 1 > staged; git add staged" if has_changes else ":")
    submodule.write_files({".env": "A=1"})
    expected_files = read_exact_state(submodule)[0]
    run_command(repo, f"cd 'my lib'; {command}")
    undo(repo)
    assert read_exact_state(submodule)[0] == expected_files


def run_sql(repo, statement):
    with closing(sqlite3.connect(repo / "dev.db", isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@contextmanager
def start_sqlite_writer(repo, script):
    """Run `script` in another process, with the connection `db`, and kill it after the block."""
    prefix = "import sqlite3, time; db = sqlite3.connect('dev.db', isolation_level=None)\n"
    command = [sys.executable, "-uc", f"{prefix}{script}\ntime.sleep(600)"]
    with subprocess.Popen(command, cwd=repo.path, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("locking_mode", ["NORMAL", "EXCLUSIVE"])
def test_undo_restores_the_log_of_a_database_and_removes_a_later_log(repo, locking_mode):
    repo.commit({".gitignore": "dev.db*\n"})
    setup = f"PRAGMA locking_mode = {locking_mode}; PRAGMA journal_mode = WAL"
    script = f"db.executescript('{setup}; CREATE TABLE t AS SELECT 1'); print()"
    with start_sqlite_writer(repo, script):
        assert list(record_checkpoint(repo).state.files) == ["dev.db"]
    with start_sqlite_writer(repo, "db.execute('DELETE FROM t'); print()"):
        pass
    undo(repo)
    assert run_sql(repo, "SELECT * FROM t") == [(1,)]
    undo(repo)
    assert run_sql(repo, "SELECT * FROM t") == []


@pytest.mark.parametrize("journal_mode", ["WAL", "DELETE"])
def test_checkpoint_of_a_database_that_is_being_written_is_consistent(repo, journal_mode):
    repo.commit({".gitignore": "dev.db*\n"})
    script = f"""
db.executescript("PRAGMA journal_mode = {journal_mode}; PRAGMA synchronous = OFF")
db.execute("CREATE TABLE t (n, padding)")
db.executemany("INSERT INTO t VALUES (0, zeroblob(4000))", [()] * 500)
print()
while True:
    db.execute("UPDATE t SET n = n + 1")
    time.sleep(0.005)
"""
    with start_sqlite_writer(repo, script):
        checkpoints = [record_checkpoint(repo) for _ in range(3)]
    for checkpoint in checkpoints:
        undo(repo, "--to", str(checkpoint.id))
        assert run_sql(repo, "SELECT count(*), count(DISTINCT n) FROM t") == [(500, 1)]


def test_undo_keeps_a_later_edit_that_was_staged(repo):
    repo.commit({"long": "".join(f"{n}\n" for n in range(20))})
    repo.run_shell("sed -i 's/^1$/mine/' long")
    run_command(repo, "git reset -q --hard")
    repo.run_shell("sed -i 's/^18$/later/' long; git add long")
    assert undo(repo)["replaced"] == ["long"]
    assert {"mine", "later"} <= set((repo / "long").read_text().split())


def test_undo_keeps_later_commits_on_a_detached_head(repo):
    repo.run_git("checkout", "-q", "--detach")
    run_command(repo, "git commit -q --allow-empty -m agent")
    repo.commit({"later": "later"})
    assert "HEAD was at" in repo.run_wtt("undo").stdout
    assert repo.run_git("show", "HEAD:later") == "later"


def test_undo_restores_a_private_directory_as_private(repo):
    repo.run_shell("mkdir -m 700 keys; mkdir keys/old; echo 1 > keys/old/key")
    run_command(repo, "rm -r keys")
    undo(repo)
    assert (repo / "keys").stat().st_mode & 0o777 == 0o700


def test_checkpoint_omits_a_nested_worktree_whatever_the_path_of_the_repository(tmp_path):
    repo = Checkout.init(tmp_path / "modules/app")
    repo.run_git("worktree", "add", "-q", "nested")
    assert record_checkpoint(repo).state.files == {}


def test_write_to_a_replaced_file_is_restorable(repo):
    repo.write_files({"log": "first\n", "other": "same\n"})
    run_command(repo, "echo second >> log")
    with (repo / "log").open("a") as replaced, (repo / "other").open("a") as untouched:
        undo(repo)
        replaced.write("late\n")
        untouched.write("late\n")
    assert (repo / "other").read_text() == "same\nlate\n"
    undo(repo)
    assert (repo / "log").read_text() == "first\nsecond\nlate\n"


def test_damaged_content_replaces_nothing_and_is_stored_again(repo):
    repo.write_files({"draft": "mine"})
    run_command(repo, "echo other > draft")
    for path in repo.path.glob(".git/worktree-tools-snapshots/*/content/*"):
        path.write_bytes(b"")
    assert undo(repo)["unrestored"] == ["draft"]
    run_command(repo, "rm draft")
    undo(repo)
    assert (repo / "draft").read_text() == "other\n"


def test_mirror_push_sends_nothing_that_checkpoints_and_trash_protect(any_git, repo, origin):
    worktree = repo.add_worktree("fix")
    worktree.commit({"committed": "secret 1"})
    worktree.run_shell("echo secret 2 > staged; git add staged")
    object_ids = worktree.run_git("rev-parse", "HEAD", ":staged").split()
    run_command(worktree, "git reset -q --hard HEAD~")
    worktree.run_shell("echo secret 3 > trashed; git add trashed")
    object_ids.append(worktree.run_git("rev-parse", ":trashed"))
    repo.run_shell("wtt remove --force fix; git push -q --mirror origin")
    remote = Checkout(repo.run_git("remote", "get-url", "origin"))
    assert not {*object_ids} & {*remote.run_git("rev-list", "--all", "--objects").split()}
    assert not {*object_ids[1:]} & {*repo.run_git("rev-list", "--all", "--objects").split()}


def test_expiry_enforces_budget_and_age(repo, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORE_BYTES", 10**6)
    repo.write_files({"draft": "mine"})
    run_command(repo, "rm draft")
    for _ in range(8):
        (repo / "large").write_bytes(os.urandom(400_000))
        record_checkpoint(repo)
    directory = repo / ".git/worktree-tools-snapshots"
    assert store.is_expiry_due(repo / ".git")
    store.expire_checkpoints(repo / ".git")
    assert not store.is_expiry_due(repo / ".git")
    assert sum(path.stat().st_size for path in directory.glob("*/content/*")) <= 10**6
    undo(repo, "--to", "1")
    assert (repo / "draft").read_text() == "mine"

    later_time = time.time() + (store.MAX_AGE_DAYS + 2) * 86400
    monkeypatch.setattr(time, "time", lambda: later_time)
    store.expire_checkpoints(repo / ".git")
    assert [path.name for path in directory.glob("*/*")] == ["lock"]
    assert "worktree-tools" not in repo.run_git("for-each-ref")


def test_agent_is_told_when_no_checkpoint_can_be_recorded(small_disk, tmp_path):
    small_disk("4m")
    repo = Checkout.init(tmp_path / "app-worktrees/app")
    repo.write_files({"draft": "x" * 10**6})
    with fill_disk(repo.path.parent, 10**5):
        message = start_command(Git.for_work_tree(repo.path), "git clean -f", "session")
    assert "No checkpoint could be recorded" in message


def test_undo_recreates_a_sparse_worktree_as_sparse(repo):
    repo.commit({"my api/code": "1", "web/code": "1"})
    worktree = Checkout(repo.run_json("new", "fix", "--sparse", "my api")["path"])
    worktree.write_files({"my api/code": "2"})
    record_checkpoint(worktree)
    repo.run_git("worktree", "remove", "--force", worktree.path)
    undo(repo, "fix")
    assert worktree.run_git("diff", "HEAD", "--name-only") == "my api/code"
    assert not (worktree / "web").exists()
