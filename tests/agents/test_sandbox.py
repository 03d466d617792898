"""Commands inside a sandbox like an agent's: a read-only root and a PID namespace."""

import json
import subprocess

import pytest

from tests.agents.hook_client import HookClient
from tests.support import BIN_DIRECTORY, require_program


def build_sandbox_command(writable_directory, *args):
    return [
        *(require_program("bwrap"), "--ro-bind", "/", "/", "--dev", "/dev"),
        *("--bind", writable_directory, writable_directory),
        *("--setenv", "TMPDIR", writable_directory),
        *("--unshare-pid", "--proc", "/proc", "--die-with-parent", BIN_DIRECTORY / "wtt", *args),
    ]


def test_notes_work_with_read_only_git_directory(repo):
    worktree = repo.add_worktree("own")
    worktree.run_wtt("notes", "--session", "s")
    worktree.write_files({"new": ""})
    result = worktree.run(*build_sandbox_command(worktree, "notes", "--session", "s", "--json"))
    assert [note["paths"] for note in json.loads(result.stdout)["notes"]] == [["new"]]
    assert "these notes will be repeated" in result.stderr


def test_read_only_command_sees_write_ahead_log_that_agent_hook_left(repo):
    worktree = repo.add_worktree("own")
    payload = {"session_id": "s", "cwd": str(worktree.path), "hook_event_name": "SessionStart"}
    worktree.run_wtt("agent", "claude", input=json.dumps(payload))
    assert (repo / ".git/worktree-tools/state.db-wal").stat().st_size
    result = worktree.run(*build_sandbox_command(worktree, "session", "list", "--all", "--json"))
    assert [session["id"] for session in json.loads(result.stdout)["sessions"]] == ["s"]


@pytest.mark.parametrize(
    ("variable", "setting"),
    [
        ("CODEX_THREAD_ID", "writable_roots = "),
        ("CLAUDE_CODE_CHILD_SESSION", '"allowWrite": '),
        ("GEMINI_CLI", '"sandboxAllowedPaths": '),
        ("CURSOR_AGENT", '"additionalReadwritePaths": '),
    ],
)
def test_failed_write_names_sandbox_setting_of_calling_agent(repo, variable, setting):
    worktree = repo.add_worktree("own")
    command = build_sandbox_command(worktree, "new", "other")
    stderr = worktree.run(*command, env={variable: "1"}, status=1).stderr
    assert f'{setting}["{repo / ".git"}", "{worktree.path.parent}"' in stderr
    assert "WTT_SKIP" not in stderr


def test_read_only_worktree_registry_names_excluded_commands(repo, tmp_path):
    repo.add_worktree("own")
    command = build_sandbox_command(tmp_path, "new", "other")
    index = command.index("--setenv")
    command[index:index] = ["--ro-bind", repo / ".git/worktrees", repo / ".git/worktrees"]
    stderr = repo.run(*command, env={"CLAUDE_CODE_CHILD_SESSION": "1"}, status=1).stderr
    assert '"excludedCommands": ["wtt new *"' in stderr


def test_doctor_and_merges_name_sandbox_setting_of_installed_agent(repo):
    repo.configure('[merge]\nchecks = ["true"]')
    repo.run_wtt("install", "--agent", "codex")
    worktree = repo.add_worktree("own")
    worktree.commit({"a": ""})
    for args in (["doctor"], ["merge"]):
        result = worktree.run(*build_sandbox_command(worktree, *args), status=1)
        assert "writable_roots = " in result.stdout + result.stderr
    assert "writable_roots" not in worktree.run_wtt("doctor").stdout


def test_lease_of_sandboxed_task_ends_when_sandbox_is_killed(repo, tmp_path):
    worktree = repo.add_worktree("own")
    args = ("run", "--in", "own", "--", "sh", "-c", "echo up; cat")
    command = build_sandbox_command(tmp_path, *args)
    with subprocess.Popen(command, cwd=repo, stdin=-1, stdout=-1) as sandbox:
        assert sandbox.stdout.readline() == b"up\n"
        assert "is writing" in HookClient(worktree, "s").edit_file("a")
        sandbox.kill()
        assert sandbox.stdout.read() == b""
    assert HookClient(worktree, "s").edit_file("a") == ""
