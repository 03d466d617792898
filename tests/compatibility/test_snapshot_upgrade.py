"""Checkpoints and trash entries of the version that kept them under refs that a push sends."""

import sqlite3
import time
from contextlib import closing

import pytest

from tests.cleanup.scenarios import collect_garbage
from tests.compatibility.test_upgrade import install_release, run_json, send_agent_event
from tests.support import PROJECT_ROOT, Checkout

RELEASE_COMMIT = "a718d03"


@pytest.fixture
def installation(tmp_path, monkeypatch):
    return install_release(RELEASE_COMMIT, tmp_path, monkeypatch)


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


def test_old_squash_merged_entry_expires_unless_the_merge_is_reset(installation, repo):
    repo.add_worktree("fix").commit({"fix": "1"})
    repo.run_shell("git merge -q --squash fix; git commit -qm squashed; wtt clean")
    repo.run("wtt", "setup", "--wait")
    repo.wait_for_background_processes()
    (entry,) = run_json(repo, "trash")["entries"]
    assert entry["expires"]
    assert not repo.run_git("branch", "--list", "fix")

    installation.install_package(PROJECT_ROOT)
    assert run_json(repo, "trash")["entries"][0]["expires"] == entry["expires"]
    later_date = f"{int(time.time()) + 60} +0000"  # The reflog counts whole seconds.
    repo.run("git", "reset", "-q", "--hard", "HEAD~", env={"GIT_COMMITTER_DATE": later_date})
    assert run_json(repo, "trash")["entries"][0]["expires"] is None


def test_old_state_database_keeps_its_sessions_leases_and_edits(installation, repo):
    edit = {"tool_name": "Edit", "tool_input": {"file_path": str(repo / "README")}}
    send_agent_event(repo, "UserPromptSubmit", session_id="reader", prompt="Review")
    send_agent_event(repo, "Stop", session_id="reader")
    send_agent_event(repo, "UserPromptSubmit", prompt="Fix the export")
    send_agent_event(repo, "PreToolUse", **edit)
    repo.write_files({"README": "edited"})
    send_agent_event(repo, "PostToolUse", **edit)
    with closing(sqlite3.connect(repo / ".git/worktree-tools/state.db")) as connection:
        assert connection.execute("PRAGMA user_version").fetchone() == (3,)

    installation.install_package(PROJECT_ROOT)
    sessions = run_json(repo, "session", "list")["sessions"]
    assert {session["title"] for session in sessions} == {"Review", "Fix the export"}
    notes = send_agent_event(repo, "UserPromptSubmit", session_id="reader", prompt="Continue")
    assert "README" in notes
    assert "Fix the export" in notes
    assert "deny" in send_agent_event(repo, "PreToolUse", session_id="reader", **edit)
