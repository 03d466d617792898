"""The fast path for edits never allows an edit that the full check would refuse."""

from pathlib import Path

import pytest

from tests.agents.hook_client import AGENT_NAMES, HookClient
from tests.support import Checkout
from worktree_tools.agents.edit_permit import find_permitted_response
from worktree_tools.agents.sessions import acquire_lease, find_scope


def is_permitted(agent, path):
    payload = agent.build_payload("PreToolUse", **agent.build_edit_call(path))
    return find_permitted_response(agent.name, payload.encode()) is not None


@pytest.mark.parametrize("name", AGENT_NAMES)
def test_permit_covers_only_files_of_leased_checkout_that_need_no_checkpoint(
    repo, name, monkeypatch
):
    monkeypatch.chdir(repo)
    repo.commit({"clean": "", "saved-later": ""})
    repo.write_files({"README": "draft"})
    Checkout.init(repo / "nested")
    (repo / "link").symlink_to(repo.add_worktree("other"))
    agent = HookClient(repo, "s", name)
    agent.start_turn()
    assert not is_permitted(agent, "README")
    assert is_permitted(agent, "own")
    agent.edit_file("own")
    repo.write_files({"saved-later": "draft"})
    assert all(is_permitted(agent, path) for path in ("own", "clean", "new/file"))
    paths = ("README", "saved-later", "nested/new", "link/new", "../new", ".git/config")
    assert [path for path in paths if is_permitted(agent, path)] == []
    assert not is_permitted(HookClient(repo, "second", name), "own")
    assert not is_permitted(HookClient(repo, "s", name, agent_id="child"), "own")


@pytest.mark.parametrize(
    "script",
    [
        "git switch -qc other",
        "wtt session release s",
        "wtt session delete s",
        "git worktree add -q ../other; wtt session move s ../other",
        "git config core.hooksPath elsewhere",
        "CLAUDE_CODE_SESSION_ID=s wtt run --in main -- true",
    ],
)
@pytest.mark.parametrize("is_only_reserved", [False, True])
def test_permit_ends_when_one_of_its_conditions_changes(repo, script, is_only_reserved):
    repo.configure("[policy]\nallow_inplace_write = true")
    repo.run_wtt("install")
    agent = HookClient(repo, "s")
    agent.start_turn()
    assert is_only_reserved or is_permitted(agent, "own")
    repo.run_shell(script)
    assert not is_permitted(agent, "own")


def test_reservation_blocks_nobody_until_first_edit_claims_it(repo):
    first, second = HookClient(repo, "first"), HookClient(repo, "second")
    first.start_turn()
    assert [row["writing"] for row in repo.run_json("session", "list")["sessions"]] == [False]
    assert second.edit_file("b") == ""
    assert not is_permitted(first, "a")
    second.end_turn()
    first.start_turn()
    assert repo.run_json("session", "release", "first") == {"released": []}
    first.run_command("ls")
    assert is_permitted(first, "a")
    second.start_turn()
    assert '"first"' in second.edit_file("b")
    first.end_turn()
    assert second.edit_file("b") == ""


@pytest.mark.parametrize("is_claim_first", [True, False])
def test_claim_during_cancellation_admits_exactly_one_session(repo, monkeypatch, is_claim_first):
    first = HookClient(repo, "first")
    HookClient(repo, "second").start_session()
    first.start_turn()
    unlink, claims = Path.unlink, []

    def unlink_and_claim(path):
        if is_claim_first:
            claims.append(is_permitted(first, "a"))
        unlink(path)
        claims.append(is_permitted(first, "a"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink_and_claim)
        holder = acquire_lease(find_scope(repo.path), "second")
    assert (claims, holder and holder.id) == (
        ([True], "first") if is_claim_first else ([False], None)
    )


def test_first_edit_is_permitted_on_own_work_of_earlier_turn_but_not_on_a_later_save(repo):
    agent = HookClient(repo, "s")
    agent.start_turn()
    assert agent.edit_file("own") == agent.edit_file("saved") == ""
    repo.write_files({"saved": "by the user"})
    agent.start_turn()
    assert (is_permitted(agent, "saved"), is_permitted(agent, "own")) == (False, True)


@pytest.mark.parametrize("is_only_reserved", [False, True])
def test_permit_ends_when_session_enters_a_worktree(repo, is_only_reserved):
    worktree, agent = repo.add_worktree("own"), HookClient(repo, "s")
    agent.start_turn()
    assert is_only_reserved or is_permitted(agent, "a")
    HookClient(worktree, "s").send_event("PostToolUse", tool_name="EnterWorktree", tool_input={})
    assert "another checkout" in agent.edit_file("a")
