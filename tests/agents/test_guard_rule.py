"""The rule for commands that name other checkouts, and its error rates on a model-labelled list."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.agents.hook_client import HookClient
from tests.support import Checkout
from worktree_tools.agents import checkpointing
from worktree_tools.agents.handler import handle_hook
from worktree_tools.agents.sessions import find_scope
from worktree_tools.storage import database
from worktree_tools.storage.task_directory import TASK_DIRECTORY_MARKER


def send_in_process(agent, event, **fields):
    response = handle_hook("claude", agent.build_payload(event, **fields).encode())
    return json.loads(response.stdout or "{}").get("hookSpecificOutput", {}), response.stderr


def test_error_rates_on_labelled_commands_are_within_limits(repo, tmp_path, monkeypatch):
    """The commands are only sent to the hook."""
    repo.commit({"f": "", "src/app.js": ""})
    repo.run_shell(f"git clone -q --bare . {tmp_path}/o; git remote add origin {tmp_path}/o")
    repo.run_git("fetch", "-q")
    own, other, removed = (repo.create_worktree(name) for name in "abc")
    removed.write_files({"draft": ""})
    repo.run_wtt("remove", "--force", "c")
    own.commit({"own": ""})
    other.run_shell("echo x >> f; git stash -q")
    monkeypatch.setattr(checkpointing, "start_command", lambda *args: None)
    paths = {
        "@M": repo.path,
        "@R": own.path.parent,
        "@A": own.path,
        "@B": other.path,
        "@T": tmp_path,
    }
    errors, counts = {"accident": [], "ordinary": []}, {"accident": 0, "ordinary": 0}
    lines = Path(__file__).with_name("guard_commands.txt").read_text().splitlines()[2:]
    for index, line in enumerate(lines):
        label, checkout, command = line.replace(r"\n", "\n").split(" ", 2)
        for name, path in paths.items():
            command = command.replace(name, str(path))
        agent = HookClient(paths[checkout], f"s{index}")
        output, stderr = send_in_process(agent, "PreToolUse", **agent.build_shell_call(command))
        assert not stderr
        find_scope(repo.path).store.release_leases(agent.session_id)
        counts[label] += 1
        if bool(output) != (label == "accident"):
            errors[label].append(line)
    assert errors["accident"] == []
    assert len(errors["ordinary"]) <= 0.04 * counts["ordinary"], errors
    assert all("@M/" in line for line in errors["ordinary"]), errors


def test_possible_write_is_refused_once_and_can_then_be_undone(repo):
    agent = HookClient(repo.add_worktree("own"), "s")
    repo.write_files({"README": "draft"})
    command = f"""python3 -c 'open("{repo.path}/README", "w")'"""
    assert "allowed if repeated" in agent.run_command(command)
    assert agent.run_command(command) == (repo / "README").read_text() == ""
    repo.run_wtt("undo")
    assert (repo / "README").read_text() == "draft"
    for _ in range(2):
        assert "would write" in agent.run_command(f"chmod -x {repo.path}/README")


def test_loop_is_checkpointed_in_each_worktree(repo):
    worktrees = [repo.add_worktree(name) for name in "ab"]
    for worktree in worktrees:
        worktree.write_files({"README": "draft"})
    loop = "git worktree list | cut -d' ' -f1 | while read d; do git -C $d reset -q --hard; done"
    assert HookClient(repo, "s").run_command(loop) == ""
    for worktree in worktrees:
        worktree.run_wtt("undo")
        assert (worktree / "README").read_text() == "draft"


def test_naming_a_leased_checkout_is_refused_once_but_reading_is_not(repo):
    worktree = repo.add_worktree("work")
    HookClient(worktree, "first").edit_file("a")
    agent = HookClient(repo, "s")
    assert agent.is_command_allowed(f"cd {worktree.path}; awk 1 a; test -f a && node -v")
    assert not agent.is_command_allowed(f"ruff format {worktree.path}")
    assert agent.is_command_allowed(f"ruff format {worktree.path}")


@pytest.mark.parametrize("is_database_damaged", [False, True])
def test_agent_is_told_once_if_no_checkpoint_can_be_recorded(repo, is_database_damaged):
    repo.write_files({"draft": "1", ".git/worktree-tools-snapshots": "not a directory"})
    if is_database_damaged:
        repo.write_files({".git/worktree-tools/state.db": "not a database" * 100})
    agent = HookClient(repo, "s")
    call = agent.build_shell_call("git clean -fd")
    assert (
        "No checkpoint"
        in send_in_process(agent, "PreToolUse", **call)[0]["permissionDecisionReason"]
    )
    assert send_in_process(agent, "PreToolUse", **call)[0] == {}


@pytest.mark.parametrize("damaged_path", [".git/worktree-tools/state.db", ".worktree-tools.toml"])
def test_guards_apply_while_the_state_or_the_config_is_damaged(repo, damaged_path):
    agent = HookClient(repo.add_worktree("fix"), "s")
    repo.write_files({damaged_path: "[[ damaged" * 100})

    def is_refused(command):
        response = send_in_process(agent, "PreToolUse", **agent.build_shell_call(command))[0]
        return "permissionDecision" in response

    assert is_refused("git update-ref refs/heads/main HEAD")
    for _ in range(2):
        assert is_refused(f"rm {repo.path}/README")
        assert is_refused("WTT_SKIP=1 wtt merge")
    assert not is_refused("rm README")


def test_moving_the_branch_of_another_worktree_is_refused(repo):
    repo.add_worktree("other")
    agent = HookClient(repo.add_worktree("fix"), "s")
    for template in ("update-ref -m why refs/heads/{} HEAD", "checkout -B {}", "switch -C {}"):
        assert not agent.is_command_allowed(f"git {template.format('other')}")
        assert agent.is_command_allowed(f"git {template.format('fix')}")
        assert agent.is_command_allowed(f"git {template.format('unused')}")


def test_edit_of_ignored_or_moved_file_can_be_undone(repo, tmp_path):
    repo.commit({".gitignore": "scratch/\n"})
    repo.write_files({"scratch/notes": "ignored", "../precious": "moved"})
    agent = HookClient(repo, "s")
    agent.start_turn()
    agent.run_command(f"mv {tmp_path}/precious moved")
    for path, content in (("moved", "moved"), ("scratch/notes", "ignored")):
        assert agent.edit_file(path) == ""
        repo.run_wtt("undo")
        assert (repo / path).read_text() == content


@pytest.mark.parametrize("relative_path", ["../task", ".worktrees/task"])
def test_task_directory_has_confinement_notes_and_undo_in_each_member(
    repo, tmp_path, relative_path
):
    task, web = Checkout((repo / relative_path).resolve()), Checkout.init(tmp_path / "web")
    task.write_files({TASK_DIRECTORY_MARKER: ""})
    for name, source in (("api", repo), ("web", web)):
        source.run_git("worktree", "add", "-qb", "fix", task / name)
    agent = HookClient(task, "s", env={"CLAUDE_PID": str(os.getpid())})
    assert agent.start_session().count("is a git worktree") == 2
    sessions = find_scope(web.path).store.list_live_sessions()
    assert [session.path for session in sessions] == [task / "web"]

    task.write_files({"api/README": "draft", "web/README": "draft"})
    notes = agent.start_turn()
    assert 'In "api": 1 file changed' in notes
    assert 'In "web": 1 file changed' in notes
    assert agent.run_command("python3 -c \"import os; os.system('rm */README')\"") == ""
    assert not HookClient(task / "web", "other").is_command_allowed("touch x")
    agent.end_turn()
    for name in ("api", "web"):
        Checkout(task / name).run_wtt("undo")
        assert (task / name / "README").read_text() == "draft"

    agent.directory = task / "api"
    agent.start_turn()
    assert agent.edit_file("../web/README") == ""
    for name, source in (("api", repo), ("web", web)):
        assert f'"{task / name / "README"}"' in agent.edit_file(source / "README")


def test_session_that_moves_to_another_repository_has_one_record(repo, tmp_path):
    other = Checkout.init(tmp_path / "other")
    agent = HookClient(repo, "s")
    agent.start_turn("The title")
    agent.edit_file(other / "a")
    assert other.run_json("session", "list")["sessions"] == []
    HookClient(other, "s").start_turn()
    assert repo.run_json("session", "list")["sessions"] == []
    assert [s["title"] for s in other.run_json("session", "list")["sessions"]] == ["The title"]


def test_migration_keeps_only_edits_that_prove_their_author(repo):
    path = repo / ".git/worktree-tools/state.db"
    path.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(path)) as connection, connection:
        for name in database.MIGRATIONS[:3]:
            connection.executescript(
                (Path(database.__file__).with_name("migrations") / name).read_text()
            )
        for evidence in ("tool", "operand", "time"):
            values = (bytes(repo.path), evidence.encode(), evidence)
            connection.execute("INSERT INTO edits VALUES ('s', ?, ?, '', 1, ?)", values)
        connection.execute("PRAGMA user_version = 3")
    edits = find_scope(repo.path).store.list_edits_since(repo.path, 0)
    assert {edit.relative_path for edit in edits} == {"tool", "operand"}


def test_exported_variables_reach_the_shell_or_the_first_note(repo, tmp_path):
    repo.write_files({".env": "NAME=main\n"})
    repo.run_git("add", "-f", ".env")
    repo.commit()
    repo.configure('[worktree.env]\nNAME = "app-{slug}"')
    worktree, env_file = repo.create_worktree("work"), tmp_path / "claude-env"
    assert "main checkout's NAME" in HookClient(worktree, "c", "codex").start_session()
    agent = HookClient(worktree, "s", env={"CLAUDE_ENV_FILE": str(env_file)})
    assert "NAME" not in agent.start_session() + agent.start_session()
    assert env_file.read_text().count("eval") == 1
    assert worktree.run("sh", "-c", f". {env_file}; echo $NAME").stdout == "app-work\n"
