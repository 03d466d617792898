"""A pull request that received a reviewer's commit on the server before it was merged."""

import pytest

from tests.cleanup.scenarios import get_keep_reasons
from tests.support import Checkout


@pytest.fixture
def worktree(repo, origin):
    worktree = repo.add_worktree("fix")
    worktree.commit({"x": "mine\n"})
    worktree.run_git("push", "-qu", "origin", "fix")
    return worktree


def squash_on_server(origin, tmp_path, pull_ref, subject):
    origin.run_git("clone", "-q", origin, tmp_path / "server")
    Checkout(tmp_path / "server").run_shell(f"""
        git switch -q fix; echo reviewed > x; git commit -qam review
        git push -q origin fix:{pull_ref}
        git switch -q main; git merge -q --squash fix; git commit -qm '{subject}'
        git push -q origin main :fix
    """)


@pytest.mark.parametrize(
    ("pull_ref", "subject"),
    [("refs/pull/7/head", "Fix (#7)"), ("refs/merge-requests/7/head", "Fix")],
)
def test_pull_removes_worktree_contained_in_squashed_pull_request(
    repo, origin, worktree, tmp_path, pull_ref, subject
):
    squash_on_server(origin, tmp_path, pull_ref, subject)
    repo.run_git("remote", "set-url", "origin", "../origin.git")
    repo.run_wtt("install")
    output = repo.run("git", "pull", "-q", "--prune").stderr
    assert output == "Removed fix and its worktree. Undo: wtt restore fix\n"


def test_commit_missing_from_pull_request_keeps_worktree_and_asks_remote_once(
    repo, origin, worktree, tmp_path
):
    worktree.commit({"x": "not pushed\n"})
    squash_on_server(origin, tmp_path, "refs/pull/7/head", "Fix (#7)")
    repo.run_git("pull", "-q", "--prune")
    trace = tmp_path / "trace"
    for _ in range(2):
        [kept] = repo.run_json("clean", env={"GIT_TRACE": str(trace)})["kept"]
        assert kept["reason"] == "unmerged"
    assert trace.read_text().count("built-in: git ls-remote") == 1


def test_unreachable_remote_keeps_worktree_until_clean_fetches(repo, origin, worktree, tmp_path):
    squash_on_server(origin, tmp_path, "refs/pull/7/head", "Fix (#7)")
    repo.run_git("pull", "-q", "--prune")
    origin.path.rename(tmp_path / "offline")
    assert repo.run_json("clean")["removed"] == []
    (tmp_path / "offline").rename(origin.path)
    worktree.write_files({"draft": "x"})
    repo.run_wtt("clean", "--fetch")
    assert get_keep_reasons(repo) == {"fix": "dirty"}
