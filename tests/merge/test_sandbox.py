"""Merges and checks in the kind of sandbox that agents use on Linux."""

import json

import pytest

from tests.merge.projects import wait_for_result
from tests.support import BIN_DIRECTORY, require_program


@pytest.fixture
def sandbox(tmp_path):
    """The start of a command line with a PID namespace, in which only `tmp_path` is writable."""
    mounts = ("--ro-bind", "/", "/", "--dev", "/dev", "--bind", tmp_path, tmp_path)
    isolation = ("--unshare-pid", "--proc", "/proc", "--die-with-parent")
    return (require_program("bwrap"), *mounts, "--setenv", "TMPDIR", tmp_path, *isolation)


def test_detach_in_sandbox_merges_before_returning(project, sandbox):
    project.create_branch("good")
    output = project.run(*sandbox, BIN_DIRECTORY / "wtt", "merge", "--detach", "--json", "good")
    assert json.loads(output.stdout)["results"][0]["merged"]
    assert "good" in project.list_files()


def test_callers_with_equal_pids_share_queue_and_survive_a_kill(project, sandbox):
    project.create_branch("hold")
    project.create_branch("good")
    program = (*sandbox, BIN_DIRECTORY / "wtt", "merge", "--json")
    leader = project.start_caller("hold", program=program)
    project.wait_for_blocked_check()
    follower = project.start_queued_caller("good", program=program)
    leader.kill()
    assert wait_for_result(follower)["merged"]
    assert "hold" not in project.list_files()


def test_check_runs_with_read_only_git_directory(project, sandbox):
    worktree = project.create_worktree("work")
    worktree.write_files({"bad": ""})
    read_only_mount = ("--ro-bind", project / ".git", project / ".git")
    output = worktree.run(*sandbox, *read_only_mount, BIN_DIRECTORY / "wtt", "check", status=1)
    assert "the file is bad" in output.stderr
