import os
import random
import shutil
import time

import pytest

from tests.support import Checkout
from worktree_tools.git.runner import Git
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.snapshots import store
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
    record_checkpoint(repo)
    shutil.copy(repo / "before.bin", repo / "after.bin")
    shutil.copy(repo / "before.bin", repo / "committed.bin")
    repo.run_shell("git add committed.bin; git commit -qm large")
    assert repo.run_json("undo", "--list")["checkpoints"][0]["omitted"] == ["before.bin"]
    unrestored_paths = repo.run_json("undo")["unrestored"]
    assert unrestored_paths == ["after.bin", "before.bin", "committed.bin"]
    assert all((repo / path).exists() for path in unrestored_paths)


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
    assert record_checkpoint(repo) == record_checkpoint(repo)
    assert repo.run_json("undo", status=1)["error"]["code"] == "nothing-to-undo"
    assert repo.run_json("undo", "--to", "9", status=1)["error"]["code"] == "unknown-checkpoint"
    repo.run_shell("git switch -qc other; git worktree add -q ../elsewhere main")
    assert repo.run_json("undo", status=1)["error"]["code"] == "already-checked-out"
    assert repo.run_git("branch", "--show-current") == "other"


def test_checkpoints_over_age_and_count_limits_are_deleted(repo, monkeypatch):
    monkeypatch.setattr(store, "MAX_CHECKPOINT_COUNT", 3)
    directory = repo / ".git/wtt/checkpoints"
    for index in range(24):
        repo.write_files({"work": str(index)})
        record_checkpoint(repo)
    assert len(list(directory.glob("*.json"))) == len(list(directory.glob("content/*"))) == 3
    later_time = time.time() + (store.MAX_AGE_DAYS + 2) * 86400
    monkeypatch.setattr(time, "time", lambda: later_time)
    record_checkpoint(repo)
    assert [path.name for path in directory.glob("*.json")] == ["25.json"]
    assert len(repo.run_git("for-each-ref", "refs/worktree-tools").splitlines()) == 1
