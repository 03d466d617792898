"""With `merge.push`, the upstream only ever receives a tree that has passed."""

import pytest

from tests.merge.projects import wait_for_result
from tests.support import Checkout


@pytest.fixture
def project(unconfigured_project, origin):
    project = unconfigured_project.configure_check("push = true")
    project.run_git("push", "-q")
    return project


@pytest.fixture
def push_upstream(project, origin, tmp_path):
    """A function that pushes a commit with the given files from another clone."""
    project.run_git("clone", "-q", origin, tmp_path / "colleague")
    clone = Checkout(tmp_path / "colleague")

    def push(files):
        clone.commit(files)
        clone.run_git("push", "-q")

    return push


@pytest.mark.parametrize("has_unpushed_commit", [False, True])
def test_merge_is_checked_against_tip_of_upstream(
    project, origin, push_upstream, has_unpushed_commit
):
    if has_unpushed_commit:
        project.commit({"local": ""})
    push_upstream({"left": ""})
    project.create_branch("right")
    project.create_branch("good")
    state = project.read_state()
    assert project.merge_for_reasons("right") == ["checks-failed"]
    assert project.read_state() == state
    assert project.merge_branches("good")[0]["pushed"]
    assert origin.run_git("rev-parse", "main") == project.get_tip()
    assert project.run_git("rev-parse", "origin/main") == project.get_tip()
    assert (project / "left").exists()
    assert not project.run_git("for-each-ref", "refs/worktree-tools/fetching")


@pytest.mark.parametrize(("name", "expected_reason"), [("good", None), ("right", "checks-failed")])
def test_lost_push_race_is_checked_again(project, origin, push_upstream, name, expected_reason):
    project.create_branch(name, {name: "", "hold": ""})
    caller = project.start_caller(name)
    project.wait_for_blocked_check()
    push_upstream({"left": ""})
    project.unblock_checks()
    assert wait_for_result(caller)["reason"] == expected_reason
    assert {name, "left"} <= project.list_check_runs()[1]
    for repository in (project, origin):
        files = repository.run_git("ls-tree", "--name-only", "main").split()
        assert (name in files) == (expected_reason is None)


def test_unpushed_commit_that_conflicts_with_upstream_refuses_merge(project, push_upstream):
    project.commit({"README": "ours"})
    push_upstream({"README": "theirs"})
    project.create_branch("good")
    (result,) = project.merge_branches("good", status=1)
    assert result["reason"] == "not-ready"
    assert "git pull" in result["message"]


def test_unreachable_remote_keeps_merge_local(project, origin):
    origin.path.rename(origin.path.with_name("moved.git"))
    project.create_branch("good")
    (result,) = project.merge_branches("good", status=1)
    assert (result["merged"], result["pushed"]) == (True, False)
