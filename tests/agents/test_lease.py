import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.agents.hook_client import AGENT_NAMES, HookClient, start_idle_process
from tests.support import Checkout
from worktree_tools.agents.sessions import IDLE_TIMEOUT_SECONDS
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.storage.sessions import SessionStore


def advance_idle_time(repo):
    database = read_repository_snapshot(repo.path).database
    database.execute("UPDATE sessions SET active = active - ?", [IDLE_TIMEOUT_SECONDS])


@pytest.mark.parametrize(
    ("first_name", "second_name"), [(AGENT_NAMES[n - 1], AGENT_NAMES[n]) for n in range(4)]
)
def test_lease_refuses_second_writer_until_turn_ends(repo, first_name, second_name):
    first, second = HookClient(repo, "first", first_name), HookClient(repo, "second", second_name)
    first.start_turn("Fix the export")
    assert first.is_command_allowed("git log")
    assert second.is_command_allowed("rm x")
    second.end_turn()
    assert first.edit_file("a") == ""
    refusal = second.edit_file("b")
    assert f'{first_name} session "first" ("Fix the export")' in refusal
    assert "wtt new" in refusal
    assert not second.is_command_allowed("npm test")
    assert second.is_command_allowed("git diff | head")
    assert second.is_command_allowed("wtt new mine")
    first.end_turn()
    assert second.edit_file("b") == ""


def test_lease_is_granted_to_exactly_one_of_twenty_concurrent_sessions(repo):
    agents = [HookClient(repo, f"s{number}", AGENT_NAMES[number % 4]) for number in range(20)]
    with ThreadPoolExecutor(20) as pool:
        assert sum(pool.map(lambda agent: agent.is_command_allowed("touch x"), agents)) == 1


def test_lease_ends_when_holder_process_exits(repo):
    with start_idle_process() as process:
        HookClient(repo, "first", env={"CLAUDE_PID": str(process.pid)}).edit_file("a")
        assert not HookClient(repo, "second").is_command_allowed("touch b")
    assert HookClient(repo, "second").is_command_allowed("touch b")


def test_lease_holder_process_is_not_the_hook_shell(repo):
    agent = HookClient(repo, "first", "codex")
    repo.run_shell(
        "wtt agent codex || true",
        input=agent.build_payload("PreToolUse", **agent.build_edit_call("a")),
    )
    assert not HookClient(repo, "second").is_command_allowed("touch b")


def test_lease_expires_after_idle_timeout_despite_unreported_command_end(repo):
    with start_idle_process() as process:
        assert HookClient(repo, "first", env={"CLAUDE_PID": str(process.pid)}).is_command_allowed(
            "make"
        )
        advance_idle_time(repo)
        assert HookClient(repo, "second").is_command_allowed("touch b")


def test_lease_validation_ignores_the_requesting_hook_process(repo):
    first, second = HookClient(repo, "first", "cursor"), HookClient(repo, "second", "cursor")
    payloads = [
        agent.build_payload("PreToolUse", **agent.build_shell_call("make"))
        for agent in (first, second)
    ]
    editor = (
        "import subprocess, sys\n"
        "for line in sys.stdin:\n"
        "    subprocess.run('wtt agent cursor || :', shell=True, input=line.encode())"
    )
    with subprocess.Popen(
        [sys.executable, "-c", editor], stdin=-1, stdout=-1, text=True
    ) as process:
        for payload in payloads:
            print(payload, file=process.stdin, flush=True)
            assert process.stdout.readline() == "{}\n"
            advance_idle_time(repo)


def test_lease_outlasts_idle_timeout_while_command_runs(repo):
    with subprocess.Popen(["sh", "-c", "read go; echo; cat; :"], stdin=-1, stdout=-1) as process:
        assert HookClient(repo, "first", env={"CLAUDE_PID": str(process.pid)}).is_command_allowed(
            "make"
        )
        process.stdin.write(b"\nrunning\n")
        process.stdin.flush()
        assert process.stdout.read(9) == b"\nrunning\n"
        advance_idle_time(repo)
        assert not HookClient(repo, "second").is_command_allowed("touch b")


@pytest.mark.parametrize("session_args", [[], ["first"]])
def test_session_release_ends_lease(repo, session_args):
    HookClient(repo, "first").edit_file("a")
    assert repo.run_json("session", "release", *session_args) == {"released": [str(repo.path)]}
    assert HookClient(repo, "second").is_command_allowed("touch b")


def test_lease_applies_to_checkout_of_edited_path(repo, tmp_path):
    worktree, other_repo = repo.add_worktree("work"), Checkout.init(tmp_path / "other_repo")
    (tmp_path / "link").symlink_to(worktree)
    first = HookClient(repo, "first")
    assert first.edit_file(tmp_path / "link/a") == first.edit_file(other_repo / "a") == ""
    assert first.edit_file(tmp_path / "scratch") == ""
    assert HookClient(repo, "second").is_command_allowed("touch b")
    assert not HookClient(worktree, "third").is_command_allowed("touch b")
    assert not HookClient(other_repo, "fourth").is_command_allowed("touch b")
    sessions = SessionStore(read_repository_snapshot(repo.path).database).list_live_sessions()
    assert worktree.path in [session.path for session in sessions if session.id == "first"]
    first.end_turn()
    assert HookClient(worktree, "third").is_command_allowed("touch b")
    assert HookClient(other_repo, "fourth").is_command_allowed("touch b")


def test_refused_session_may_write_in_its_own_worktree(repo):
    HookClient(repo, "first").edit_file("a")
    second, worktree = HookClient(repo, "second", "gemini"), repo.create_worktree("mine")
    assert second.is_command_allowed(f"cd '{worktree.path}' && npm test")
    assert second.is_command_allowed("npm test", dir_path=str(worktree.path))
    assert not second.is_command_allowed(f"cd {worktree.path} && rm {repo.path}/README")
    assert not second.is_command_allowed("cd / && make")
    assert not second.is_command_allowed("cd nowhere; make")


def test_lease_is_checked_for_every_path_of_a_patch(repo):
    worktree = repo.add_worktree("work")
    HookClient(worktree, "first").edit_file("a")
    patch = f"*** Begin Patch\r\n*** Update File: README\r\n*** Move to: {worktree / 'b'}\r\n"
    call = {"tool_name": "apply_patch", "tool_input": {"command": patch}}
    assert '"first"' in HookClient(repo, "second", "codex").send_event("PreToolUse", **call)


def test_lease_is_held_while_background_tasks_run(repo):
    first, second = HookClient(repo, "first"), HookClient(repo, "second")
    first.edit_file("a")
    first.end_turn(background_tasks=[{"id": "1", "type": "subagent", "status": "running"}])
    assert not second.is_command_allowed("make")
    first.start_turn()
    assert not second.is_command_allowed("make")
    first.end_turn(background_tasks=[{"id": "1", "type": "subagent", "status": "completed"}])
    assert second.is_command_allowed("make")


def test_lease_applies_to_checkout_that_command_names(repo, tmp_path):
    worktree = repo.add_worktree("work")
    HookClient(worktree, "first").edit_file("a")
    second = HookClient(repo, "second")
    assert '"first"' in second.run_command(f"git -C {worktree.path} reset --hard")
    assert '"first"' in second.run_command(f"echo x > {worktree.path}/a")
    assert HookClient(worktree, "third").run_command(f"cat a > {tmp_path}/copy") == ""


def test_cursor_command_runs_in_top_level_cwd(repo):
    worktree = repo.add_worktree("work")
    HookClient(worktree, "first").edit_file("a")
    assert not HookClient(repo, "s", "cursor", cwd=str(worktree.path)).is_command_allowed("make")
