"""Root may read, rename and inspect anything, so as root these run without its capabilities."""

import json
import os
import subprocess

import pytest

from tests.cleanup.scenarios import (
    create_merged_worktree,
    get_unprivileged_wtt,
    list_branches,
    read_snapshot,
)
from tests.support import Checkout
from worktree_tools.trash.entry import EntryPhase, load_entries, save_entry

pytestmark = pytest.mark.usefixtures("no_worker")


@pytest.fixture
def worktree(repo, tmp_path):
    repo.commit({".gitignore": "local/\nnode_modules/\n", "src/a": "a\n"})
    worktree = Checkout(tmp_path / "trees/fix")
    repo.run_git("worktree", "add", "-q", "-b", "fix", worktree)
    yield create_merged_worktree(repo, "fix", worktree)
    repo.run("chmod", "-R", "u+rwx", tmp_path)


def run_json(repo, *args):
    return json.loads(repo.run(*get_unprivileged_wtt(), *args, "--json").stdout)


def run_clean(repo):
    report = run_json(repo, "clean")
    return [item["holds"] for item in report["removed"]] + [k["reason"] for k in report["kept"]]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("mkdir drafts; echo x > drafts/x; chmod 0 drafts", "dirty"),
        ("echo x >> src/a; chmod 0 src", "dirty"),
        ("chmod 555 .", "unknown"),
        ("chmod 555 ..", "unknown"),
        ("chmod 0 .", "missing"),
    ],
)
def test_unreadable_or_immovable_worktree_is_kept(repo, worktree, script, reason):
    worktree.run_shell(script)
    assert run_clean(repo) == [reason]
    assert "locked" not in repo.run_git("worktree", "list")
    assert (list_branches(repo), run_json(repo, "trash")["entries"]) == (["fix", "main"], [])


def test_read_only_and_unreadable_directories_are_restored_and_deleted(repo, worktree):
    worktree.write_files({"local/closed/notes": "mine", "node_modules/closed/patch": "mine"})
    worktree.run_shell("chmod 0 */closed; chmod 555 local src")
    assert run_clean(repo) == [["local/"]]
    run_json(repo, "setup", "--wait")
    run_json(repo, "restore")
    assert (
        worktree.run_shell("chmod 500 */closed; cat */closed/*; chmod 0 */closed").stdout
        == "minemine"
    )
    run_json(repo, "clean")
    run_json(repo, "trash", "--empty")
    assert os.listdir(read_snapshot(repo).root_paths.trash_directory) == []


def test_write_by_uninspectable_process_is_restored(repo, worktree):
    (worktree / "local").mkdir()
    script = "read line; echo late > local/written"
    with subprocess.Popen(["sh", "-c", script], cwd=worktree, stdin=subprocess.PIPE):
        result = run_clean(repo)
    if os.geteuid() == 0:
        assert result == [[]]
        run_json(repo, "setup", "--wait")
        run_json(repo, "restore")
    else:
        assert result == ["in-use"]
    assert (worktree / "local/written").read_text() == "late\n"


def test_interrupted_removal_is_not_deleted_while_trash_is_unreadable(repo, worktree):
    worktree.write_files({"local/notes": "mine"})
    run_json(repo, "clean")
    [entry] = load_entries(read_snapshot(repo))
    # This is the state directly after the rename of the worktree's directory.
    entry.registered_git_directory.parent.mkdir(exist_ok=True)
    entry.git_directory.rename(entry.registered_git_directory)
    save_entry(entry._replace(phase=EntryPhase.MOVING))
    entry.storage_directory.parent.chmod(0)
    run_json(repo, "trash")
    entry.storage_directory.parent.chmod(0o700)
    run_json(repo, "restore")
    assert (worktree / "local/notes").read_text() == "mine"
