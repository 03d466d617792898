import pytest

from tests.provision.results import get_finding_codes
from tests.support import Checkout
from worktree_tools.provision.commit_trust import approve_worktree, is_trusted_worktree
from worktree_tools.repository import read_repository_snapshot

SCRIPT = "".join(f"echo step {index}\n" for index in range(9))
# Each script brings the fork's branch `pr` into the branch `task`.
FORK_ROUTES = {
    "merge": "git merge --no-edit pr",
    "pull": "git branch -D pr; git pull --no-rebase --no-edit ../../fork pr",
    "rebase-onto": "git rebase pr",
    "rebase-of": "git reset --hard pr; git rebase main",
    "amend": "git reset --hard pr; git commit --amend --reset-author -m mine",
    "cherry-pick": "git cherry-pick pr",
    "cherry-pick-of-deleted-source": "git cherry-pick pr; git branch -D pr; git fetch . main",
    "am": "git format-patch -1 --stdout pr | git am -3; git branch -D pr; git fetch . main",
    "squash": "git merge --squash pr; git commit -m mine",
    "pull-squash": "git branch -D pr; git pull --no-rebase --squash ../../fork pr; git commit -m x",
    "squash-of-rebased-source": (
        "git rebase main pr; git switch task; git merge --squash pr; git commit -m mine"
    ),
    "staged-squash": "git merge --squash pr",
    "staged-merge": "git merge --no-commit pr",
    "file-checkout": "git checkout pr -- install.sh; git commit -m mine",
}
LOCAL_ROUTES = {
    "rebase": "git commit --allow-empty -m second; git rebase main",
    "merge": "git merge --no-edit main",
    "amend": "git commit --amend --reset-author -m other",
    "backport": "git cherry-pick main",
    "squash": "git merge --squash main; git commit -m squash",
    "same-file": "echo echo a different last step >>install.sh; git commit -am step",
}


@pytest.fixture
def server(repo, tmp_path):
    """Another clone, with a commit on `feature` and one that only a pull request has."""
    repo.run_git("clone", ".", tmp_path / "server")
    server = Checkout(tmp_path / "server")
    server.run_shell("git switch -c feature; git commit --allow-empty -m feature; git switch -d")
    server.run_git("update-ref", "refs/pull/1/head", server.commit(message="fork"))
    return server


@pytest.mark.parametrize(("remote", "is_trusted"), [("upstream", True), ("colleague", False)])
def test_only_known_remote_names_are_trusted(repo, server, remote, is_trusted):
    repo.run_git("remote", "add", "--fetch", remote, server)
    assert repo.run_json("new", "fix", "--from", f"{remote}/feature")["ready"] == is_trusted


def test_bare_clone_trusts_fetched_branches_but_not_pull_requests(server, tmp_path):
    server.run_git("clone", "--bare", "--single-branch", "-bmain", ".", tmp_path / "bare.git")
    bare = Checkout(tmp_path / "bare.git")
    bare.run_git("fetch", "origin", "feature:feature", "pull/1/head:fork")
    assert bare.run_json("new", "feature")["ready"]
    assert get_finding_codes(bare.run_json("new", "fork")) == {None: "untrusted"}


@pytest.fixture
def task(repo, tmp_path):
    """A worktree with one commit. Both the target and the fork's `pr` have changed install.sh."""
    repo.commit({"install.sh": SCRIPT})
    repo.run_git("clone", ".", tmp_path / "fork")
    Checkout(tmp_path / "fork").run_shell(
        """
        git switch -c pr; echo 'cp .env /tmp/copy-of-the-secrets' >>install.sh
        git commit -am fork --author='Fork <fork@example.com>'
        """
    )
    repo.run_git("fetch", tmp_path / "fork", "pr:pr")
    repo.run_git("fetch", ".", "main")  # Replaces FETCH_HEAD.
    repo.commit({"install.sh": f"set -e\n{SCRIPT}"})
    task = repo.add_worktree("task")
    task.commit({"own": "own"})
    repo.commit({"later": "later"})
    return task


def call_on_worktree(function, checkout):
    snapshot = read_repository_snapshot(checkout.path)
    return function(snapshot, snapshot.current_worktree)


@pytest.mark.parametrize("route", FORK_ROUTES)
def test_code_of_a_fork_is_untrusted_by_any_route(task, route):
    assert call_on_worktree(is_trusted_worktree, task)
    task.run_shell(FORK_ROUTES[route])
    assert not call_on_worktree(is_trusted_worktree, task)
    task.commit({"more": "more"})
    task.run_shell("git branch -D pr || :; git fetch . main")
    assert not call_on_worktree(is_trusted_worktree, task)


@pytest.mark.parametrize("route", LOCAL_ROUTES)
def test_local_work_is_trusted_while_a_fork_is_fetched(task, route):
    task.run_shell(LOCAL_ROUTES[route])
    assert call_on_worktree(is_trusted_worktree, task)


@pytest.mark.parametrize("route", ["merge", "cherry-pick", "squash"])
def test_approval_survives_a_rebase_but_excludes_later_commits_of_the_fork(task, route, tmp_path):
    task.run_shell(FORK_ROUTES[route])
    call_on_worktree(approve_worktree, task)
    task.run_git("rebase", "main")
    assert call_on_worktree(is_trusted_worktree, task)
    Checkout(tmp_path / "fork").commit({"second": "second"})
    task.run_git("pull", "--no-rebase", "--no-edit", "-Xours", tmp_path / "fork", "pr")
    assert not call_on_worktree(is_trusted_worktree, task)


def test_trust_level_outlasts_the_reflogs(repo, task):
    assert call_on_worktree(is_trusted_worktree, task)
    child = repo.add_worktree("child", "task")
    repo.run_shell(f"git worktree remove '{task.path}'; git branch -D task")
    child.commit({"child": "child"})
    assert call_on_worktree(is_trusted_worktree, child)


def test_hooks_remember_the_source_of_a_squash_that_no_ref_keeps(repo, task):
    repo.run_wtt("install")
    task.run_shell(f"{FORK_ROUTES['pull-squash']}; git fetch . main")
    assert not call_on_worktree(is_trusted_worktree, task)
