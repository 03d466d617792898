"""Checkpoints and trash entries of the version that kept them under refs that a push sends."""

import pytest

from tests.cleanup.scenarios import collect_garbage
from tests.compatibility.test_upgrade import Installation, send_agent_event
from tests.support import PROJECT_ROOT, Checkout, run_program, skip_or_fail

RELEASE_COMMIT = "a718d03"


@pytest.fixture
def installation(tmp_path, monkeypatch):
    release = tmp_path / "release"
    release.mkdir()
    archive = ("git", "-c", "safe.directory=*", "archive", "-o", release / "tar", RELEASE_COMMIT)
    if run_program(*archive, cwd=PROJECT_ROOT, status=None).returncode:
        skip_or_fail(f"needs commit {RELEASE_COMMIT} in the history: run `git fetch --unshallow`")
    run_program("tar", "-xf", "tar", cwd=release)
    installation = Installation(tmp_path / "venv")
    installation.install_package(release)
    monkeypatch.setenv("PATH", str(installation.program.parent), prepend=":")
    return installation


def test_old_checkpoints_and_trash_restore_and_are_no_longer_pushed(installation, repo, origin):
    secret_ids, worktrees = [], [repo.add_worktree("live"), repo.add_worktree("trashed")]
    for worktree in worktrees:
        worktree.commit({"committed": worktree.path.name})
        worktree.run_shell("pwd > staged; git add staged; echo more >> staged; echo 1 > draft")
        secret_ids.append(worktree.run_git("rev-parse", ":staged"))
        command = "git reset -q --hard HEAD~; git clean -qf"
        fields = {"tool_name": "Bash", "tool_input": {"command": command}}
        output = send_agent_event(worktree, "PreToolUse", session_id=worktree.path.name, **fields)
        assert "deny" not in output
        worktree.run_shell(command)
        send_agent_event(worktree, "SessionEnd", session_id=worktree.path.name)
        repo.wait_for_background_processes()
    worktrees[1].run_shell("echo secret > key; git add key; rm key")
    secret_ids.append(worktrees[1].run_git("rev-parse", ":key"))
    repo.run_shell("wtt remove --force trashed; wtt setup --wait")
    repo.wait_for_background_processes()
    assert set(secret_ids) <= set(repo.run_git("rev-list", "--all", "--objects").split())

    installation.install_package(PROJECT_ROOT)
    repo.run_shell("wtt trash; git push -q --mirror origin")
    assert not set(secret_ids) & set(repo.run_git("rev-list", "--all", "--objects").split())
    remote = Checkout(repo.run_git("remote", "get-url", "origin"))
    assert "worktree-tools" not in remote.run_git("for-each-ref")
    collect_garbage(repo)
    repo.run("wtt", "restore", "trashed")
    assert worktrees[1].run_git("show", ":key") == "secret"
    for worktree in worktrees:
        worktree.run("wtt", "undo")
        assert worktree.run_git("status", "--porcelain") == "AM staged\n?? draft"
        assert worktree.run_git("show", "HEAD:committed") == worktree.path.name
    repo.run_git("fsck", "--no-dangling")
