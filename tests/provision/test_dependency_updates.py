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
