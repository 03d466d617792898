"""Claude Code's worktree hooks keep the behaviour that it has without them."""

import json

import pytest

from tests.agents.hook_client import HookClient
from tests.support import Checkout

CUSTOM_HOOK = {"hooks": {"WorktreeCreate": [{"hooks": [{"type": "command", "command": "./make"}]}]}}


def create_worktree(checkout, name, **options):
    payload = HookClient(checkout, "s").build_payload("WorktreeCreate", name=name)
    return Checkout(checkout.run_wtt("agent", "claude", input=payload, **options).stdout.strip())


@pytest.mark.parametrize("base_ref", ["head", "fresh"])
def test_base_ref_setting_selects_start_point(repo, base_ref):
    repo.commit({".claude/settings.json": json.dumps({"worktree": {"baseRef": base_ref}})})
    parent = repo.add_worktree("parent")
    parent.commit({"unmerged": ""})
    assert (create_worktree(parent, "child") / "unmerged").exists() == (base_ref == "head")


def test_sparse_paths_and_symlink_directories_are_applied(repo):
    settings = {"worktree": {"sparsePaths": ["web"], "symlinkDirectories": ["cache"]}}
    repo.commit({".claude/settings.json": json.dumps(settings), "web/a": "", "api/a": ""})
    repo.write_files({"cache/a": ""})
    worktree = create_worktree(repo, "sparse")
    assert ((worktree / "web/a").exists(), (worktree / "api").exists()) == (True, False)
    assert (worktree / "cache").resolve() == repo / "cache"
    assert (repo / "api/a").exists()


@pytest.mark.parametrize("name", ["#12", "pr-12", "https://example.invalid/a/b/pull/12"])
def test_pull_request_name_checks_out_pull_request(repo, origin, name):
    commit = repo.run_git("commit-tree", "-p", "HEAD", "-m", "proposed", "HEAD^{tree}")
    repo.run_git("push", "-q", "origin", f"{commit}:refs/pull/12/head")
    assert create_worktree(repo, name).run_git("rev-parse", "HEAD") == commit


def test_unknown_pull_request_fails_unless_name_is_an_ordinary_branch_name(repo, origin):
    create_worktree(repo, "#13", status=1)
    assert create_worktree(repo, "pr-13").run_git("branch", "--show-current") == "pr-13"


def test_project_directory_is_used_when_shell_is_elsewhere(repo, tmp_path):
    other_repo = Checkout.init(tmp_path / "other")
    worktree = create_worktree(other_repo, "a", env={"CLAUDE_PROJECT_DIR": str(repo.path)})
    assert worktree.path == tmp_path / "app-worktrees/a"


def test_custom_create_hook_is_reported_by_doctor_and_replaces_ours(repo):
    repo.run_wtt("install", "--agent", "claude")
    repo.commit({".claude/settings.json": json.dumps(CUSTOM_HOOK)})
    assert "its own WorktreeCreate hook" in repo.run_wtt("doctor", status=1).stdout
    repo.run_wtt("install", "--agent", "claude")
    assert "WorktreeCreate" not in (repo / ".claude/settings.local.json").read_text()
    repo.run_wtt("doctor")
    repo.run_wtt("uninstall")
    assert not (repo / ".claude/settings.local.json").exists()


def test_session_end_removes_only_unchanged_subagent_worktrees(repo):
    agent = HookClient(repo, "s")
    agent.start_turn()
    empty, edited, committed = (create_worktree(repo, name) for name in ("empty", "b", "c"))
    edited.write_files({"draft": ""})
    committed.commit({"a": ""})
    agent.end_session()
    assert [tree.path.exists() for tree in (empty, edited, committed)] == [False, True, True]
    assert "empty" not in repo.run_git("branch")


def test_hooks_run_no_unmerged_code_when_sandbox_is_enabled(repo, tmp_path):
    settings = {"worktree": {"baseRef": "head"}, "sandbox": {"enabled": True}}
    repo.commit({".claude/settings.json": json.dumps(settings), "script": "touch .env.done"})
    repo.configure('[worktree]\nsetup = ["sh script"]\nteardown = ["sh script"]')
    parent = create_worktree(repo, "parent")
    assert (parent / ".env.done").exists()
    parent.commit({"script": f"touch {tmp_path}/ran"})
    child = create_worktree(parent, "child")
    agent = HookClient(child, "s")
    assert "wtt setup" in agent.start_turn()
    payload = agent.build_payload("WorktreeRemove", worktree_path=str(child.path))
    assert "sandbox" in repo.run_wtt("agent", "claude", input=payload, status=1).stderr
    assert not (tmp_path / "ran").exists()
