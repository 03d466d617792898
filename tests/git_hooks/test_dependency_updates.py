"""A git command that brings other install inputs to a linked worktree updates its dependencies."""

import pytest

from tests.support import Checkout

CONFIG = """
[[worktree.dependencies]]
path = "node_modules"
inputs = ["deps.txt"]
install = "mkdir -p node_modules && cp deps.txt node_modules/installed"
"""


@pytest.fixture
def worktree(any_git, repo):
    """A ready worktree whose branch lacks the commit of main that changes `deps.txt`."""
    repo.write_files({"deps.txt": "1", "node_modules/installed": "1"})
    repo.configure(CONFIG)
    repo.run_wtt("install")
    worktree = repo.add_worktree("task")
    repo.commit({"deps.txt": "2", "README": "main"})
    return worktree


@pytest.mark.parametrize(
    "script",
    [
        "git switch -c other main",
        "git merge main",
        "git rebase main",
        "git commit --allow-empty -m work; git pull --rebase . main",
        "echo task >README; git commit -am work; ! git merge main; git commit -am resolved",
    ],
)
def test_git_command_installs_changed_dependencies(script, worktree):
    worktree.run_shell(script)
    assert (worktree / "node_modules/installed").read_text() == "2"


def test_switch_to_untrusted_commit_installs_nothing(worktree, repo, tmp_path):
    repo.run_git("clone", "-q", ".", tmp_path / "fork")
    Checkout(tmp_path / "fork").commit({"deps.txt": "3"})
    repo.run_git("fetch", tmp_path / "fork", "main:request")
    assert "wtt setup" in worktree.run("git", "switch", "request").stderr
    assert (worktree / "node_modules/installed").read_text() == "1"
