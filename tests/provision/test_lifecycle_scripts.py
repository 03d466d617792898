"""When a git operation makes the lifecycle scripts run again."""

import pytest

from tests.provision.results import commit_on_branch, is_ready, set_scripts


@pytest.fixture
def worktree(npm_app):
    """A worktree whose `postinstall` appends the file `schema` to `.env.generated`."""
    set_scripts(npm_app, {"postinstall": "cat schema >>.env.generated"}, {"schema": "1"})
    npm_app.run_wtt("install")
    return npm_app.create_worktree("fix")


def read_runs(worktree):
    return (worktree / ".env.generated").read_text()


@pytest.mark.parametrize(
    "command",
    [
        "git rebase main",
        "git pull --no-rebase --no-edit . main",
        "git merge --squash main && git commit -m squash",
        "git switch --detach main",
        "wtt sync",
    ],
)
def test_operation_that_changes_only_a_script_input_runs_the_script_once(
    npm_app, worktree, command
):
    worktree.commit({"work": ""})
    npm_app.commit({"schema": "2"})
    worktree.run_shell(command)
    assert read_runs(worktree) == "12"
    assert is_ready(npm_app, None if "detach" in command else "fix")


def test_own_commits_neither_run_the_script_nor_make_the_worktree_stale(npm_app, worktree):
    worktree.commit({"schema": "2"})
    worktree.commit({"work": ""})
    worktree.run_shell("git commit --amend -m work; git reset HEAD^; git add -A; git commit -m x")
    assert is_ready(npm_app, "fix")
    assert read_runs(worktree) == "1"
    worktree.run_git("switch", "--detach", "main")  # The author may have generated from "2".
    assert read_runs(worktree) == "11"


def test_merge_without_hooks_leaves_the_worktree_stale_until_setup(npm_app, worktree):
    npm_app.commit({"schema": "2"})
    worktree.run_shell("WTT_SKIP=1 git merge main")
    worktree.commit({"work": ""})
    assert not is_ready(npm_app, "fix")
    assert worktree.run_json("setup")["ready"]
    assert is_ready(npm_app, "fix")
    assert read_runs(worktree) == "12"


def test_failed_script_runs_again_after_switching_back(npm_app, worktree):
    npm_app.run_shell("git switch -c broken; git rm schema; git commit -m x; git switch main")
    worktree.run_git("switch", "broken")
    assert not is_ready(npm_app, "broken")
    worktree.run_git("switch", "fix")
    assert is_ready(npm_app, "fix")


def test_switch_without_lifecycle_scripts_is_only_spooled_by_the_shim(npm_app):
    commit_on_branch(npm_app, "other", {"schema": "2"})
    npm_app.run_wtt("install")
    npm_app.create_worktree("fix").run_git("switch", "other")
    assert b"from fix to other" in (npm_app / ".git/worktree-tools/switches.spool").read_bytes()
