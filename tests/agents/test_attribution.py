"""A change is credited to a session only on evidence, and no other change goes unreported."""

from contextlib import contextmanager

import pytest

from tests.agents.hook_client import HookClient


@pytest.fixture
def agent(repo):
    client = HookClient(repo, "s")
    client.start_turn()
    return client


@contextmanager
def simulate_running_command(agent, command):
    call = agent.build_shell_call(command)
    assert agent.send_event("PreToolUse", **call) == ""
    yield
    agent.send_event("PostToolUse", **call)


@pytest.mark.parametrize("command", ["npm test", "npx jest README", "touch README; npm test"])
def test_save_during_command_is_reported_without_author(repo, agent, command):
    repo.run_wtt("notes", "--session", "watcher")
    with simulate_running_command(agent, command):
        repo.write_files({"README": "saved by the user"})
    agent.end_turn()
    assert agent.start_turn().endswith('while commands of this session ran: "README".')
    [note] = repo.run_json("notes", "--session", "watcher")["notes"]
    assert (note["paths"], note["session"], note["during"]) == (["README"], None, "s")


def test_many_files_changed_during_command_make_one_short_line(repo, agent):
    with simulate_running_command(agent, "npm run format"):
        repo.write_files({f"file{index}": "" for index in range(300)})
    [_, line] = agent.start_turn().splitlines()
    assert line.startswith("- 300 files changed while")
    assert len(line) < 250


def test_save_is_reported_although_session_edits_file_afterwards(repo, agent):
    repo.write_files({"README": "saved by the user"})
    agent.edit_file("README")
    assert agent.start_turn().endswith('since this session last looked: "README".')


def test_own_command_output_that_session_then_edits_is_not_reported(agent):
    assert agent.run_command("echo 1 > new") == agent.edit_file("new") == agent.start_turn() == ""


def test_merge_during_command_is_reported_apart_from_command(repo, agent):
    repo.add_worktree("feature").commit({"merged.txt": ""})
    with simulate_running_command(agent, "npm test"):
        repo.run_wtt("merge", "feature")
        repo.write_files({f"file{index}": "" for index in range(50)})
    agent.end_turn()
    assert '1 file changed since this session last looked: "merged.txt"' in agent.start_turn()


@pytest.mark.parametrize(
    "command",
    ["npx jest checkout.test.js", "git checkout -- README; make", "git switch main; make"],
)
def test_switch_during_unrelated_command_is_reported(repo, agent, command):
    with simulate_running_command(agent, command):
        repo.run_git("switch", "-qc", "topic")
    assert 'to branch "topic"' in agent.edit_file("a")


def test_ignored_environment_files_are_reported(repo, tmp_path):
    repo.write_files({".env": "A=1", "web/.env.local": "A=1", "web/a": "", "../shared": "A=1"})
    (repo / ".env.linked").symlink_to(tmp_path / "shared")
    agent = HookClient(repo, "s")
    agent.start_turn()
    assert agent.edit_file(".env") == agent.start_turn() == ""
    repo.write_files({".env": "A=2", "../shared": "A=2", "node_modules/a/.env": ""})
    (repo / "web/.env.local").unlink()
    assert agent.start_turn().endswith(': ".env", ".env.linked", "web/.env.local".')
