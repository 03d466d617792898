"""Installs after a git operation in a linked worktree."""

import pytest

from tests.provision.results import commit_on_branch, is_ready, list_installs


@pytest.mark.parametrize("operation", ["rebase main", "merge main", "switch --detach main"])
def test_git_operation_that_brings_other_inputs_installs_them(custom_app, operation):
    custom_app.run_wtt("install")
    worktree = custom_app.create_worktree("fix")
    worktree.commit({"work": ""})
    custom_app.commit({"deps.txt": "2"})
    worktree.run_git(*operation.split())
    assert (worktree / "deps/version").read_text() == "2"
    assert list_installs(custom_app) == ["fix", "fix"]


def test_switch_to_untrusted_commit_installs_nothing(custom_app):
    custom_app.run_wtt("install")
    commit_on_branch(custom_app, "upgrade", {"deps.txt": "2"})
    commit = custom_app.run_git("commit-tree", "-p", "HEAD", "-m", "fork", "upgrade^{tree}")
    worktree = custom_app.create_worktree("fix")
    assert "untrusted" in worktree.run("git", "switch", "--detach", commit).stderr
    worktree.run_git("switch", "fix")
    assert is_ready(custom_app, "fix")
    assert list_installs(custom_app) == ["fix"]


@pytest.mark.parametrize("operation", ["git merge --no-edit main", "wtt sync"])
def test_command_with_paths_runs_again_only_when_those_change(repo, operation):
    repo.commit({"migrations/1": ""})
    repo.configure(
        '[worktree]\nsetup = [{ run = "ls migrations >>.env.log", paths = ["migrations"] }]'
    )
    repo.run_wtt("install")
    worktree = repo.create_worktree("fix")
    for path in ("unrelated", "migrations/2"):
        repo.commit({path: ""})
        worktree.run_shell(operation)
    assert (worktree / ".env.log").read_text().split() == ["1", "1", "2"]
    assert is_ready(repo, "fix")


def test_setup_all_runs_a_new_command_in_every_trusted_worktree(repo):
    worktrees = [repo.create_worktree(name) for name in ("one", "two")]
    commit = repo.run_git("commit-tree", "-p", "HEAD", "-m", "fork", "HEAD^{tree}")
    fork = repo.create_worktree("fork", "--from", commit)
    repo.configure('[worktree]\nsetup = ["touch .env.ran"]')
    results = repo.run_json("setup", "--all")["worktrees"]
    assert {row["branch"]: row["ready"] for row in results} == {
        "one": True,
        "two": True,
        "fork": False,
    }
    assert [(w / ".env.ran").exists() for w in (*worktrees, fork)] == [True, True, False]
