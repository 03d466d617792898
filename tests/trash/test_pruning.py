"""An entry keeps only what git cannot restore."""

import os

import pytest

from tests.cleanup.scenarios import (
    block_worker,
    collect_garbage,
    create_merged_worktree,
    read_files,
    read_snapshot,
)
from tests.support import Checkout
from worktree_tools.snapshots.capture import create_checkpoint
from worktree_tools.trash.retention import list_restorable_entries, prune_trash

pytestmark = pytest.mark.usefixtures("no_worker")


def prune_only_entry(repo):
    prune_trash(read_snapshot(repo))
    [entry] = list_restorable_entries(read_snapshot(repo))
    return entry


@pytest.mark.parametrize("options", [(), ("--object-format=sha256",)], ids=["sha1", "sha256"])
def test_tracked_files_are_pruned_and_restored_exactly_after_branch_is_collected(tmp_path, options):
    repo = Checkout.init(tmp_path / "other", *options)
    worktree = repo.add_worktree("fix")
    worktree.write_files({"a/b/c": "c\n", "empty": "", "new\nline é": "x", "private/key": "k"})
    worktree.run_shell("ln -s a/b link; echo 'exit' > run; chmod 750 run; chmod 700 private")
    worktree.commit({"edited": "committed"})
    worktree.write_files({"edited": "uncommitted", "a/untracked": "u"})
    before = read_files(worktree)
    with block_worker(repo):
        repo.run_wtt("remove", "--force", "fix")
        entry = prune_only_entry(repo)
        assert sorted(read_files(entry.files_directory)) == ["a/untracked", "edited"]
        assert not (entry.files_directory / "a/b").exists()
        repo.run_git("branch", "-D", "fix")
        repo.run_git("config", "core.autocrlf", "true")
        collect_garbage(repo)
        repo.run_wtt("restore")
    assert (read_files(worktree), os.readlink(worktree / "link")) == (before, "a/b")
    assert (worktree / "private").stat().st_mode & 0o777 == 0o700
    assert worktree.run_git("diff-files", "--name-only") == "edited"


def test_converted_file_stays_in_entry_without_being_unique(repo):
    repo.commit({".gitattributes": "*.bat eol=crlf\n", "run.bat": "one\n"})
    worktree = create_merged_worktree(repo)
    repo.run_wtt("clean")
    entry = prune_only_entry(repo)
    assert (entry.unique_items, (entry.files_directory / "run.bat").exists()) == ((), True)
    repo.run_wtt("restore")
    assert (worktree / "run.bat").read_bytes() == b"one\r\n"


def test_files_saved_during_removal_are_unique(repo):
    worktree = create_merged_worktree(repo)
    repo.run_wtt("clean")
    [entry] = list_restorable_entries(read_snapshot(repo))
    Checkout(entry.files_directory).write_files({"README": "late", "new/file": "late"})
    assert sorted(prune_only_entry(repo).unique_items) == ["README", "new/file"]
    repo.run_wtt("restore")
    assert worktree.run_git("status", "--porcelain") == "M README\n?? new/"


def test_git_log_shows_no_commit_for_entry_that_branches_contain(any_git, repo):
    merged, unmerged = create_merged_worktree(repo), repo.add_worktree("open")
    unmerged.run_shell(
        "git switch -qc side; git commit -q --allow-empty -m side; git switch -q open"
    )
    unmerged.commit({"x": "x"})
    unmerged.run_git("merge", "-q", "--no-edit", "--no-ff", "fix")
    before = set(repo.run_git("rev-list", "--all").split())
    repo.run_wtt("clean")
    repo.run_wtt("remove", "open")
    assert not merged.path.exists()
    assert set(repo.run_git("rev-list", "--all").split()) == before
    repo.run_shell("git branch -qD side open; git gc -q --prune=now")
    repo.run_wtt("restore", "open")
    unmerged.run_git("fsck", "--no-dangling")
    repo.run_wtt("trash", "--empty")
    assert repo.run_git("for-each-ref", "refs/worktree-tools-*") == ""


def test_restore_keeps_relative_worktree_links(new_git, tmp_path):
    repo = Checkout.init(tmp_path / "top/app")
    repo.run_git("config", "worktree.useRelativePaths", "true")
    create_merged_worktree(repo)
    with block_worker(repo):
        repo.run_wtt("clean")
        repo.run_wtt("restore")
    (tmp_path / "top").rename(tmp_path / "moved")
    assert Checkout(tmp_path / "moved/app-worktrees/fix").run_git("status", "-sb") == "## fix"
    assert "prunable" not in Checkout(tmp_path / "moved/app").run_git("worktree", "list")


def test_checkpoint_follows_worktree_into_trash_and_back(repo):
    worktree = repo.add_worktree("fix")
    worktree.write_files({"draft": "mine"})
    create_checkpoint(read_snapshot(worktree).current_git, "git clean -f")
    worktree.run_git("clean", "-qf")
    repo.run_wtt("remove", "fix")
    prune_only_entry(repo)
    collect_garbage(repo)
    repo.run_wtt("restore")
    worktree.run_wtt("undo")
    assert (worktree / "draft").read_text() == "mine"
