import json
import re

import pytest

from tests.cleanup.scenarios import (
    create_merged_worktree,
    read_snapshot,
)
from tests.support import PROJECT_ROOT, Checkout, require_program
from worktree_tools.cleanup.selection import run_automatic_cleanup


def list_removed_branches(report):
    return [item.branch for item in report.removed]


@pytest.fixture
def server(origin, repo, tmp_path):
    repo.run_git("clone", "-q", origin, tmp_path / "server")
    return Checkout(tmp_path / "server")


def test_automatic_cleanup_selects_only_set_up_or_just_merged_worktrees(repo):
    create_merged_worktree(repo, "earlier")
    create_merged_worktree(repo, "ours", repo.create_worktree("ours"))
    create_merged_worktree(repo, "now")
    assert sorted(list_removed_branches(run_automatic_cleanup(read_snapshot(repo)))) == [
        "now",
        "ours",
    ]
    assert (
        list_removed_branches(
            run_automatic_cleanup(
                read_snapshot(repo), merged_commits=[repo.run_git("rev-parse", "main")]
            )
        )
        == []
    )
    tip = repo.run_git("rev-parse", "earlier")
    assert list_removed_branches(
        run_automatic_cleanup(read_snapshot(repo), merged_commits=[tip])
    ) == ["earlier"]


def test_automatic_cleanup_after_merging_target_into_branch_removes_nothing(repo):
    other = repo.add_worktree("other")
    create_merged_worktree(repo)
    other.run_git("merge", "-q", "main")
    assert list_removed_branches(run_automatic_cleanup(read_snapshot(other))) == []


def test_automatic_cleanup_with_only_path_removes_that_worktree(repo):
    one, _ = (
        create_merged_worktree(repo, name, repo.create_worktree(name)) for name in ("one", "two")
    )
    assert list_removed_branches(
        run_automatic_cleanup(read_snapshot(repo), only_path=one.path)
    ) == ["one"]


def test_automatic_cleanup_when_disabled_removes_nothing(repo):
    repo.configure("[cleanup]\nauto = false")
    create_merged_worktree(repo)
    assert list_removed_branches(run_automatic_cleanup(read_snapshot(repo))) == []


def test_automatic_cleanup_keeps_restored_worktree_until_next_merge(repo):
    worktree = create_merged_worktree(repo, "fix", repo.create_worktree("fix"))
    assert list_removed_branches(run_automatic_cleanup(read_snapshot(repo))) == ["fix"]
    repo.run_wtt("restore")
    assert list_removed_branches(run_automatic_cleanup(read_snapshot(repo))) == []
    worktree.commit({"more": "x"})
    repo.run_git("merge", "-q", "--no-edit", "fix")
    assert list_removed_branches(run_automatic_cleanup(read_snapshot(repo))) == ["fix"]


@pytest.mark.parametrize("pull", ["--ff-only", "--no-rebase", "--rebase"])
def test_pull_removes_worktree_squashed_on_server(any_git, repo, server, pull):
    worktree = repo.add_worktree("fix")
    worktree.commit({"x": "x"})
    worktree.run_git("push", "-q", "origin", "fix")
    server.run_shell(
        "git fetch -q; git merge -q --squash origin/fix; git commit -qm squash; git push -q"
    )
    if pull != "--ff-only":
        repo.commit({"local": "x"})
    repo.run_wtt("install")
    output = repo.run("git", "pull", "-q", pull).stderr
    assert output == "Removed fix and its worktree. Undo: wtt restore fix\n"
    assert not worktree.path.exists()


def test_pull_without_merged_worktrees_is_silent_and_runs_no_status(repo, server, tmp_path):
    repo.run_wtt("install")
    repo.create_worktree("open").commit({"x": "x"})
    for number in range(2):
        server.commit({"other": str(number)})
        server.run_git("push", "-q")
        trace = tmp_path / f"trace{number}"
        assert repo.run("git", "pull", "-q", env={"GIT_TRACE": str(trace)}).stderr == ""
        assert "git diff-tree" in trace.read_text()
        assert "git status" not in trace.read_text()


def test_cleanup_under_pre_commit_keeps_worktree_with_stashed_changes(repo):
    published = (PROJECT_ROOT / ".pre-commit-hooks.yaml").read_text()
    entry = re.search(r"id: cleanup-merged.*?entry: (.*?)\n", published, re.DOTALL)[1]
    hook = {"id": "c", "name": "c", "entry": entry, "language": "system", "stages": ["post-merge"]}
    hook |= {"always_run": True, "pass_filenames": False, "verbose": True}
    repo.commit(
        {".pre-commit-config.yaml": json.dumps({"repos": [{"repo": "local", "hooks": [hook]}]})}
    )
    worktree, other = (
        create_merged_worktree(repo, name, repo.create_worktree(name)) for name in ("fix", "other")
    )
    repo.run(require_program("pre-commit"), "install", "-t", "post-merge")
    worktree.write_files({"README": "unstaged"})
    assert "Stashing unstaged files" in worktree.run("git", "merge", "-q", "main").stderr
    assert not other.path.exists()
    assert (worktree / "README").read_text() == "unstaged"
