"""The guards for the stash and the merge gate, and the checkpoints before an agent writes."""

import os

import pytest

from tests.agents.hook_client import AGENT_NAMES, HookClient
from tests.support import require_program
from worktree_tools.agents.programs import is_read_only
from worktree_tools.agents.shared_state import find_protected_effect
from worktree_tools.agents.shell import parse_command_line

BYPASSES = """
WTT_SKIP=1 git merge bad
export WTT_SKIP=1
env WTT_SKIP=1 git merge bad
WTT_SKIP="$X" sh -c 'git merge bad'
SKIP=lint,merge-checks git merge bad
git -c core.hooksPath=/dev/null merge bad
git -c CORE.HOOKSPATH= -C . pull
git -c hook.reference-transaction.enabled=false merge bad
git config --local core.hooksPath /dev/null
git config --unset include.path
GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=core.hooksPath GIT_CONFIG_VALUE_0=x git merge bad
wtt trust
make && /usr/local/bin/wtt uninstall
wtt install
uv run wtt init
python -m worktree_tools trust
pre-commit uninstall
"""
ORDINARY_COMMANDS = """
git merge bad
SKIP=lint git commit
WTT_SKIP= git merge bad
git config core.hooksPath
git -c user.name=hook.x commit
git commit -m "Document wtt trust and WTT_SKIP=1"
grep -r WTT_SKIP=1 docs > hits.txt
echo wtt trust > notes.txt
wtt trust --help
wtt merge trust
"""


def test_gate_bypass_is_detected_only_where_it_takes_effect(tmp_path):
    def is_bypass(line):
        *commands, final_state = parse_command_line(line, tmp_path)
        return find_protected_effect([*(c for c in commands if not is_read_only(c)), final_state])

    assert [line for line in BYPASSES.strip().split("\n") if not is_bypass(line)] == []
    assert list(filter(is_bypass, ORDINARY_COMMANDS.strip().split("\n"))) == []


@pytest.mark.parametrize(
    ("name", "mode", "expected_decision"),
    [
        ("claude", "default", "ask"),
        ("claude", "bypassPermissions", "deny"),
        *((name, None, "deny") for name in AGENT_NAMES),
    ],
)
def test_gate_bypass_needs_approval_or_is_refused(repo, name, mode, expected_decision):
    agent = HookClient(repo, "s", name, permission_mode=mode)
    assert "WTT_SKIP" not in agent.run_command("WTT_SKIP=1 git merge bad")
    assert agent.decision == expected_decision
    agent.edit_file(".git/worktree-tools/config.toml")
    assert agent.decision == expected_decision


def test_stash_entry_of_other_worktree_is_refused_and_own_entry_is_named(repo):
    own, other = repo.add_worktree("own"), repo.add_worktree("other")
    own.run_shell("echo own >> README; git stash -q; git switch -qc later")
    other.run_shell("echo other >> README; git stash push -qm 'On own: misleading'")
    agent = HookClient(own, "s")
    for action in ("pop", "apply --index stash@{0}", "drop -q 0", "clear", "branch new"):
        assert "newest first: stash@{1}." in agent.run_command(f"git stash {action}")
    # On a clean tree `git stash` pushes nothing, so the `pop` would take the other entry.
    assert not agent.is_command_allowed("git stash && git pull; git stash pop")
    assert not agent.is_command_allowed("git stash drop 1; git stash drop")
    assert agent.run_command("git stash pop stash@{1}") == ""
    assert agent.run_command("git stash && git stash pop") == ""
    assert "has no entry" in HookClient(repo, "main").run_command("git stash pop")
    assert HookClient(other, "other").run_command("git stash clear") == ""


def test_stash_entry_of_detached_worktree_belongs_to_it(repo):
    worktree = repo.add_worktree("own")
    worktree.run_shell("git switch -q --detach; echo own >> README; git stash -q")
    assert not HookClient(repo, "main").is_command_allowed("git stash pop")
    assert HookClient(worktree, "s").is_command_allowed("git stash pop")


@pytest.mark.parametrize("name", AGENT_NAMES)
def test_destructive_command_can_be_undone(repo, name):
    repo.run_shell("echo staged >> README; git add README; echo more >> README; echo 1 > new")
    status = repo.run_git("status", "--porcelain")
    assert HookClient(repo, "s", name).run_command("git reset --hard && git clean -fd") == ""
    repo.run_wtt("undo")
    assert repo.run_git("status", "--porcelain") == status
    assert (repo / "README").read_text() == "hello\nstaged\nmore\n"


def test_edit_over_uncommitted_content_can_be_undone(repo):
    repo.write_files({"README": "the user's draft"})
    agent = HookClient(repo, "s")
    agent.start_turn()
    assert agent.edit_file("README", "first") == agent.edit_file("README", "second") == ""
    repo.run_wtt("undo")
    assert (repo / "README").read_text() == "the user's draft"


def test_edit_and_reading_command_start_no_git_process(repo, tmp_path):
    repo.run_wtt("install")
    worktree, log = repo.add_worktree("own"), tmp_path / "git.log"
    wrapper = tmp_path / "bin/git"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\necho "$*" >> {log}\nexec {require_program("git")} "$@"\n')
    wrapper.chmod(0o755)
    os.utime(worktree / "README")
    HookClient(worktree, "s").start_turn()
    agent = HookClient(worktree, "s", env={"PATH": f"{wrapper.parent}:{os.environ['PATH']}"})
    assert agent.edit_file("README") == agent.edit_file("README") == agent.edit_file("new") == ""
    assert agent.run_command("cat README | wc -l") == ""
    assert not log.exists()
    assert agent.run_command("touch new") == ""
    assert "status" in log.read_text()


def test_configured_read_only_command_needs_no_lease(repo):
    repo.configure('[policy]\nread_only_commands = ["./gradlew tasks"]')
    reader, writer = HookClient(repo, "reader"), HookClient(repo, "writer")
    assert reader.is_command_allowed("./gradlew tasks")
    assert writer.edit_file("a") == ""
    for command in ("./gradlew tasks --all | head", "gh pr view", "python --version", "git fetch"):
        assert reader.is_command_allowed(command)
    assert not reader.is_command_allowed("./gradlew build")
    assert not reader.is_command_allowed("./gradlew tasks > a")


def test_agent_hook_repairs_git_hooks_after_hooks_path_changes(repo, tmp_path):
    repo.configure('[merge]\nchecks = ["test ! -e broken"]')
    repo.run_wtt("install")
    repo.add_worktree("bad").commit({"broken": ""})
    (tmp_path / "hooks").mkdir()
    repo.run_git("config", "core.hooksPath", tmp_path / "hooks")
    HookClient(repo, "s").edit_file(tmp_path / "outside")
    assert repo.run("git", "merge", "bad", status=None).returncode != 0
    assert not (repo / "broken").exists()
