"""`wtt agent`: payload validation, session start and end, and the worktree hooks."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest

from tests.agents.hook_client import AGENT_NAMES, HookClient, start_idle_process
from tests.support import Checkout
from worktree_tools.agents.adapters.base import MAX_PAYLOAD_BYTES
from worktree_tools.agents.adapters.registry import get_adapter

HOOKS_OFF = ("-c", "core.hooksPath=/dev/null")


def read_failures(repo):
    return (repo / ".git/worktree-tools/failures.log").read_text().splitlines()


def run_claude_hook(checkout, event, status=0, **fields):
    payload = HookClient(checkout, "s").build_payload(event, **fields)
    return checkout.run_wtt("agent", "claude", input=payload, status=status)


@pytest.mark.parametrize("name", AGENT_NAMES)
def test_malformed_payload_is_logged_and_gets_empty_response(repo, name):
    agent = HookClient(repo, "s", name)
    tool = agent.build_edit_call("a")["tool_name"]
    malformed_payloads = [
        "",
        "{",
        "[]",
        "\udcff",
        "[" * 100_000,
        "{}",
        agent.build_payload("PreToolUse", tool_name=tool, tool_input=3),
    ]
    for payload in malformed_payloads:
        assert (
            repo.run_wtt("agent", name, input=payload).stdout.strip()
            == get_adapter(name).empty_response
        )
    assert len(read_failures(repo)) == len(malformed_payloads)
    assert (
        agent.send_event("SomeNewEvent")
        == agent.send_event("PreToolUse", tool_name="Read", tool_input={})
        == ""
    )


def test_large_payload_is_handled_and_oversized_payload_is_logged(repo):
    HookClient(repo, "holder").is_command_allowed("touch x")
    agent = HookClient(repo, "s")
    assert agent.send_event(
        "PreToolUse", **agent.build_edit_call("a"), padding="x" * (MAX_PAYLOAD_BYTES - 1000)
    )
    payload = agent.build_payload(
        "PreToolUse", **agent.build_edit_call("a"), padding="x" * MAX_PAYLOAD_BYTES
    )
    assert repo.run_wtt("agent", "claude", input=payload).stdout == ""
    assert "64 MB" in read_failures(repo)[0]
    assert "64 MB" in repo.run_wtt("doctor", status=None).stdout


def test_cursor_payload_is_parsed_with_byte_order_mark_and_via_claude_hook(repo):
    HookClient(repo, "holder").is_command_allowed("touch x")
    agent = HookClient(repo, "s", "cursor")
    payload = "\ufeff" + agent.build_payload("PreToolUse", **agent.build_edit_call("é")) + "\r\n"
    for name in ("cursor", "claude"):
        assert json.loads(repo.run_wtt("agent", name, input=payload).stdout)["permission"] == "deny"


def test_damaged_or_newer_database_blocks_no_tool_call(repo):
    HookClient(repo, "holder").is_command_allowed("touch x")
    database_path = repo / ".git/worktree-tools/state.db"
    call = HookClient(repo, "s").build_edit_call("a")
    with closing(sqlite3.connect(database_path)) as database:
        database.execute("PRAGMA user_version = 99")
    assert run_claude_hook(repo, "PreToolUse", **call).stdout == ""
    database_path.write_text("damaged" * 1000)
    assert run_claude_hook(repo, "PreToolUse", **call).stdout == ""
    assert len(read_failures(repo)) == 2


@pytest.mark.parametrize("first_event", ["start_session", "start_turn"])
def test_worktree_added_without_git_hooks_is_set_up_and_described(repo, tmp_path, first_event):
    repo.configure('[worktree]\nsetup = ["echo noise; touch .env.done"]')
    repo.write_files({".env": "A=1\n"})
    repo.run_git(*HOOKS_OFF, "worktree", "add", "-qb", "app", tmp_path / "made-by-app")
    worktree = Checkout(tmp_path / "made-by-app")
    agent = HookClient(worktree, "s", "gemini")
    context = getattr(agent, first_event)()
    assert (worktree / ".env").exists()
    assert (worktree / ".env.done").exists()
    port = worktree.run_shell('eval "$(wtt env)"; echo $WTT_PORT').stdout.strip()
    for expected_text in ('branch "app"', f"Ports {port} to", "It is ready", "`wtt merge`"):
        assert expected_text in context
    assert agent.start_turn() == ""


def test_failed_setup_is_reported_at_session_start(repo):
    repo.configure('[worktree]\nsetup = ["false"]')
    assert "It is not ready" in HookClient(repo.add_worktree("work"), "s").start_session()


def test_live_session_keeps_merged_worktree_until_session_end(repo):
    worktree = repo.create_worktree("work")
    worktree.commit({"a": "1"})
    with start_idle_process(worktree) as process:
        agent = HookClient(worktree, "s", env={"CLAUDE_PID": str(process.pid)})
        agent.start_turn("Add a")
        repo.run_wtt("merge", "work")
        assert 'session "s" ("Add a")' in repo.run_json("clean")["kept"][0]["detail"]
        agent.end_session(reason="prompt_input_exit")
        assert worktree.path.exists()
    repo.wait_for_background_processes()
    assert "work" not in repo.run_git("branch")
    assert not worktree.path.exists()


def test_session_end_by_clear_keeps_worktree(repo):
    worktree = repo.create_worktree("work")
    worktree.commit({"a": "1"})
    agent = HookClient(worktree, "s")
    agent.start_session()
    repo.run_wtt("merge", "work")
    agent.end_session(reason="clear")
    assert worktree.path.exists()


def test_claude_worktree_hooks_create_and_remove_worktree(repo):
    repo.write_files({".env": "A=1\n"})
    worktree = Checkout(
        run_claude_hook(repo, "WorktreeCreate", name="idea").stdout.removesuffix("\n")
    )
    assert (worktree / ".env").exists()
    assert run_claude_hook(repo, "WorktreeCreate", name="idea").stdout == f"{worktree.path}\n"
    HookClient(worktree, "s").edit_file("unsaved")
    assert (
        "dirty"
        in run_claude_hook(worktree, "WorktreeRemove", 1, worktree_path=str(worktree.path)).stderr
    )
    (worktree / "unsaved").unlink()
    run_claude_hook(worktree, "WorktreeRemove", worktree_path=str(worktree.path))
    assert not worktree.path.exists()
    assert repo.run_git("branch") == "* main"
    assert HookClient(repo, "s").start_turn() == ""


def test_worktree_remove_hook_keeps_unmerged_branch_and_waits_for_agent_exit(repo):
    worktree = repo.create_worktree("work")
    tip = worktree.commit({"a": "1"})
    with start_idle_process(worktree) as process:
        agent = HookClient(worktree, "s", env={"CLAUDE_PID": str(process.pid)})
        agent.start_session()
        agent.send_event("WorktreeRemove", worktree_path=str(worktree.path))
        assert worktree.path.exists()
    repo.wait_for_background_processes()
    assert repo.run_json("log")["events"]
    assert not worktree.path.exists()
    assert repo.run_git("rev-parse", "work") == tip


@pytest.mark.parametrize("name", ["main", "not a branch", None])
def test_worktree_create_hook_fails_for_invalid_name(repo, name):
    assert run_claude_hook(repo, "WorktreeCreate", 1, name=name).stdout == ""


def test_worktree_remove_hook_refuses_main_checkout(repo):
    assert (
        "protected"
        in run_claude_hook(repo, "WorktreeRemove", 1, worktree_path=str(repo.path)).stderr
    )


def test_tool_hook_imports_only_lightweight_modules(repo):
    """The hook runs twice for each edit and command, and imports are most of its time."""
    agent = HookClient(repo, "s")
    agent.start_turn()

    def list_imported_modules(call):
        code = (
            "import os, sys; os._exit = lambda status: print(*sys.modules, file=sys.stderr);"
            "from worktree_tools.cli.main import main; main()"
        )
        payload = agent.build_payload("PreToolUse", **call)
        result = repo.run(sys.executable, "-c", code, "agent", "claude", input=payload)
        return set(result.stderr.split())

    edit_modules = list_imported_modules(agent.build_edit_call("a"))
    assert "worktree_tools.agents.guards" in edit_modules
    assert not edit_modules & {"click", "psutil", "rich", "tomllib", "subprocess", "traceback"}
    packages = {name.split(".")[1] for name in edit_modules if name.startswith("worktree_tools.")}
    assert not packages & {"cleanup", "ecosystems", "filetree", "lifecycle", "merge", "provision"}
    command_modules = list_imported_modules(agent.build_shell_call("git log | head -3 && ls *"))
    assert command_modules - edit_modules <= {"worktree_tools.agents.shell", "glob", "fnmatch"}
