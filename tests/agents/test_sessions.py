import shutil

import pytest

from tests.agents.hook_client import AGENT_NAMES, HookClient
from tests.support import Checkout


def list_sessions(checkout):
    return checkout.run_json("session", "list")["sessions"]


def test_session_list_is_newest_first_and_grouped_by_directory(repo):
    worktree = repo.add_worktree("work")
    for directory, session in ((repo, "one"), (worktree, "two"), (repo, "three")):
        HookClient(directory, session).start_turn(f"Task {session}\x1b")
    assert [(item["id"], item["title"], item["path"]) for item in list_sessions(worktree)] == [
        ("three", "Task three", str(repo.path)),
        ("one", "Task one", str(repo.path)),
        ("two", "Task two", str(worktree.path)),
    ]
    repo.run_wtt("session", "rename", "thr", "L'été; DROP TABLE sessions")
    repo.run_wtt("session", "fork", "Task two", "--read-only")
    text = repo.run_wtt("session", "list").stdout
    assert "  three  L'été; DROP TABLE sessions  [claude, now, working]\n" in text
    assert "Fork of Task two  [claude, now, not running, read-only, forked from two]\n" in text
    assert repo.run_json("session", "delete", "t", status=1)["error"]["code"] == "ambiguous-session"
    assert repo.run_json("session", "delete", "x", status=1)["error"]["code"] == "unknown-session"


@pytest.mark.parametrize("carry", [False, True])
def test_fork_starts_from_last_commit_of_session(repo, carry):
    worktree = repo.create_worktree("work")
    HookClient(worktree, "parent").start_turn()
    tip = worktree.commit({"done": "1"})
    worktree.write_files({"undone": "1"})
    fork_data = repo.run_json("session", "fork", "parent", "--name", "work", *["--carry"] * carry)
    fork = Checkout(fork_data["path"])
    assert (fork_data["branch"], fork_data["parent"]) == ("work-2", "parent")
    assert fork.run_git("rev-parse", "HEAD") == tip
    assert (fork / "undone").exists() == carry
    assert (worktree / "undone").exists()
    assert fork_data["command"].endswith(
        f"WTT_SESSION={fork_data['id']} claude --resume parent --fork-session"
    )
    assert HookClient(fork, "its-own-id", env={"WTT_SESSION": fork_data["id"]}).start_turn() == ""
    assert len(list_sessions(repo)) == 2


def test_fork_of_session_with_missing_directory_uses_branch_tip(repo):
    worktree = repo.add_worktree("work")
    HookClient(worktree, "parent").start_turn()
    tip = worktree.commit({"done": "1"})
    shutil.rmtree(worktree)
    assert (
        Checkout(repo.run_json("session", "fork", "parent")["path"]).run_git("rev-parse", "HEAD")
        == tip
    )
    refusal = repo.run_json("session", "fork", "parent", "--read-only", status=1)
    assert refusal["error"]["code"] == "folder-missing"


@pytest.mark.parametrize("name", AGENT_NAMES)
def test_read_only_fork_refuses_writes(repo, name, tmp_path):
    HookClient(repo, "parent", name).start_turn()
    fork_data = repo.run_json("session", "fork", "parent", "--read-only")
    assert fork_data["path"] == str(repo.path)
    fork = HookClient(repo, "its-own-id", name, env={"WTT_SESSION": fork_data["id"]})
    assert "read-only" in fork.start_session()
    assert "read-only" in fork.edit_file("a")
    assert "read-only" in fork.edit_file(tmp_path / "outside")
    decisions = []
    for command in ("git log", "rm README", f"wtt session delete {fork_data['id']}"):
        fork.is_command_allowed(command)
        decisions.append(fork.decision)
    assert decisions == (["ask"] * 3 if name == "claude" else [None, "deny", "deny"])
    if name in ("claude", "gemini"):
        assert "background" in fork.run_command("ls", run_in_background=True, is_background=True)
    assert HookClient(repo, "parent", name).edit_file("a") == ""


def test_read_only_session_allows_only_reads_when_claude_cannot_ask(repo):
    HookClient(repo, "parent").start_turn()
    env = {"WTT_SESSION": repo.run_json("session", "fork", "parent", "--read-only")["id"]}
    fork = HookClient(repo, "fork", env=env, permission_mode="bypassPermissions")
    assert fork.is_command_allowed("ls")
    assert (fork.is_command_allowed("rm README"), fork.decision) == (False, "deny")


def test_inherited_session_id_is_ignored_in_other_directory(repo):
    worktree = repo.add_worktree("work")
    HookClient(worktree, "task").start_turn()
    HookClient(repo, "unrelated", env={"WTT_SESSION": "task"}).start_turn()
    assert [(item["id"], item["path"]) for item in list_sessions(repo)] == [
        ("unrelated", str(repo.path)),
        ("task", str(worktree.path)),
    ]


def test_fork_outside_repository_must_be_read_only(tmp_path):
    directory = Checkout(tmp_path)
    HookClient(directory, "parent").start_turn()
    assert (
        "--read-only"
        in directory.run_json("session", "fork", "parent", status=1)["error"]["remedy"]
    )
    assert directory.run_json("session", "fork", "parent", "--read-only")["read_only"]


def test_session_follows_agent_unless_moved(repo, tmp_path):
    worktree, other = repo.add_worktree("work"), Checkout.init(tmp_path / "other")
    HookClient(repo, "s").start_turn()
    HookClient(worktree, "s").start_turn()
    assert list_sessions(repo)[0]["path"] == str(worktree.path)
    repo.run_wtt("session", "move", "s", "main")
    assert HookClient(worktree, "s").start_turn() == ""
    assert list_sessions(repo)[0]["path"] == str(repo.path)
    repo.run_wtt("session", "move", "s", tmp_path / "nowhere", status=1)
    repo.run_wtt("session", "move", "s", other)
    assert (list_sessions(repo), list_sessions(other)[0]["id"]) == ([], "s")


@pytest.mark.parametrize("dirty", [False, True])
def test_session_delete_removes_only_clean_worktree_and_keeps_branch(repo, dirty):
    worktree = repo.create_worktree("work")
    tip = worktree.commit({"a": "1"})
    HookClient(worktree, "s").is_command_allowed("touch x")
    worktree.write_files({"b": "1"} if dirty else {})
    report = repo.run_json("session", "delete", "s", "--remove-worktree")
    assert [item["reason"] for item in report["kept"]] == ["dirty"] * dirty
    assert worktree.path.exists() == dirty
    assert repo.run_git("rev-parse", "work") == tip
    assert list_sessions(repo) == []


@pytest.mark.parametrize(
    ("name", "event", "fields"),
    [
        ("claude", "Notification", {"notification_type": "permission_prompt"}),
        ("claude", "PermissionRequest", {}),
        ("codex", "PermissionRequest", {}),
        ("gemini", "Notification", {"notification_type": "ToolPermission"}),
    ],
)
def test_activity_follows_turn_and_approval_prompt(repo, name, event, fields):
    agent = HookClient(repo, "s", name)
    steps = [
        (agent.start_turn, "working"),
        (lambda: agent.send_event(event, **fields), "waiting"),
        (lambda: agent.send_event("PostToolUse", **agent.build_edit_call("a")), "working"),
        (agent.end_turn, "idle"),
        (agent.end_session, None),
    ]
    for step, expected_activity in steps:
        assert step() == ""
        assert list_sessions(repo)[0]["activity"] == expected_activity
