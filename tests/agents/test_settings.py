import json
import os
import random
import shutil
from pathlib import Path

import pytest

from tests.agents.hook_client import AGENT_NAMES, HookClient
from tests.support import Checkout, require_program
from worktree_tools.agents import settings, settings_text
from worktree_tools.agents.adapters.registry import get_adapter
from worktree_tools.agents.settings_text import parse_jsonc
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.storage.paths import AGENT_SETTINGS_PATHS

USER_SETTINGS = (
    '\ufeff{\r\n\t// Réglages\r\n\t"theme": "été \\u00e9 // not a comment", "n": 1.50,\r\n'
    '\t"hooks": {\r\n\t\t"SessionStart": [{"hooks": [{"command": "./mine"}]}],\r\n'
    '\t\t"Stop": []\r\n\t} /* the end */\r\n}'
).encode()


def read_hook_commands(checkout, name):
    hooks = parse_jsonc((checkout / AGENT_SETTINGS_PATHS[name]).read_text())["hooks"]
    return {
        event: groups[-1].get("hooks", groups[-1:])[0]["command"] for event, groups in hooks.items()
    }


@pytest.mark.parametrize("name", AGENT_NAMES)
def test_installed_hooks_work_in_all_worktrees_and_uninstall_completely(repo, name, tmp_path):
    repo.configure('[worktree]\ncopy = [".env"]')
    excludes = (repo / ".git/info/exclude").read_bytes()
    old = repo.add_worktree("old")
    repo.run_wtt("install", "--agent", name)
    checkouts = [repo, old, repo.add_worktree("plain"), repo.create_worktree("ours")]
    for checkout in checkouts:
        assert checkout.run_git("status", "--porcelain") == ""
        assert str(tmp_path) not in (checkout / AGENT_SETTINGS_PATHS[name]).read_text()
        HookClient(checkout, f"holder-{checkout.path.name}").is_command_allowed("touch x")
        agent = HookClient(checkout, "s", name)
        payload = agent.build_payload("PreToolUse", **agent.build_edit_call("a"))
        line = read_hook_commands(checkout, name)[json.loads(payload)["hook_event_name"]]
        assert '"deny"' in checkout.run_shell(line, input=payload).stdout
    assert settings.find_agent_hook_problems(read_repository_snapshot(repo.path)) == []
    repo.run_wtt("uninstall")
    assert not any((checkout / f".{name}").exists() for checkout in checkouts)
    assert (repo / ".git/info/exclude").read_bytes() == excludes


@pytest.mark.parametrize("name", AGENT_NAMES)
def test_existing_settings_are_preserved_and_restored_byte_for_byte(repo, name):
    path = repo / AGENT_SETTINGS_PATHS[name]
    path.parent.mkdir()
    path.write_bytes(USER_SETTINGS)
    path.chmod(0o600)
    worktree = repo.add_worktree("work")
    settings.install_agent_hooks(read_repository_snapshot(repo.path), name)
    installed_content = path.read_bytes()
    settings.install_agent_hooks(read_repository_snapshot(repo.path), name)
    assert (
        path.read_bytes()
        == installed_content
        == (worktree / AGENT_SETTINGS_PATHS[name]).read_bytes()
    )
    assert (worktree / AGENT_SETTINGS_PATHS[name]).stat().st_mode == path.stat().st_mode == 0o100600
    assert installed_content.count(b"\n") == installed_content.count(b"\r\n")
    remaining = iter(installed_content)
    assert all(byte in remaining for byte in USER_SETTINGS)
    error = settings.find_inactive_hooks_error(name, repo.path)
    assert (error is None) == (name in ("gemini", "cursor"))  # The others ignore such a file.
    settings.uninstall_agent_hooks(read_repository_snapshot(repo.path))
    assert path.read_bytes() == USER_SETTINGS
    assert not (worktree / AGENT_SETTINGS_PATHS[name]).exists()


def test_uninstall_keeps_settings_added_after_install(repo):
    path = settings.install_agent_hooks(read_repository_snapshot(repo.path), "claude")
    edited = json.loads(path.read_text())
    edited["model"] = "small"
    edited["hooks"]["Stop"][0]["hooks"].append({"command": "say done"})
    path.write_text(json.dumps(edited))
    assert settings.uninstall_agent_hooks(read_repository_snapshot(repo.path)) == [path]
    assert json.loads(path.read_text()) == {
        "hooks": {"Stop": [{"hooks": [{"command": "say done"}]}]},
        "model": "small",
    }


def test_adding_then_removing_entries_keeps_every_value_and_comment():
    generator = random.Random(2)
    tokens = '{ "a" : [ 1 , "]}" ] , "hooks" : { "Stop" : [ { "command" : "x" } ] } , "z" : { } }'
    for _ in range(100):
        gaps = ["", " ", "\n  ", "\r\n\t", " // c, }\n", "/* c */", "// \u2028\n"]
        text = "".join(token + generator.choice(gaps) for token in tokens.split())
        agent = get_adapter(generator.choice(AGENT_NAMES[:3]))
        installed_text = settings_text.add_hook_entries(agent, text, Path("f"))
        hooks = parse_jsonc(installed_text)["hooks"]
        assert {name: hooks[name][-1] for name in agent.events} == agent.build_hook_entries()
        restored_text = settings_text.remove_hook_entries(agent, installed_text, Path("f"))
        assert parse_jsonc(restored_text) == parse_jsonc(text)
        assert restored_text.count(" c") == text.count(" c")


def test_tracked_settings_file_changes_only_in_main_checkout(repo):
    repo.commit({".gemini/settings.json": '{"a": 1}\n'})
    old = repo.add_worktree("old")
    result = repo.run_wtt("install", "--agent", "gemini")
    assert "Commit it" in result.stdout + result.stderr
    assert old.run_git("status", "--porcelain") == ""
    repo.commit()
    assert settings.find_agent_hook_problems(read_repository_snapshot(repo.path)) == []
    assert settings.find_inactive_hooks_error("gemini", repo.add_worktree("new").path) is None


@pytest.mark.parametrize(
    "content",
    [
        b"{",
        b"[]",
        b'{"hooks": []}',
        b'{"hooks": {"Stop": true}}',
        b"\xff",
        b'{"hooks": {}, "hooks": {}}',
    ],
)
def test_invalid_settings_file_is_refused_and_unchanged(repo, content):
    path = repo / AGENT_SETTINGS_PATHS["claude"]
    path.parent.mkdir()
    path.write_bytes(content)
    assert str(path) in repo.run_json("install", "--agent", "claude", status=1)["error"]["message"]
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", AGENT_NAMES)
@pytest.mark.parametrize("broken", [False, True])
def test_hook_commands_succeed_when_wtt_is_missing_or_broken(repo, name, broken, tmp_path):
    settings.install_agent_hooks(read_repository_snapshot(repo.path), name)
    adapter = get_adapter(name)
    programs = Checkout(tmp_path / "bin")
    programs.write_files({"wtt": "#!/bin/sh\nexit 2\n"})
    (programs / "wtt").chmod(0o755) if broken else (programs / "wtt").unlink()
    (programs / "git").symlink_to(require_program("git"))
    for event, line in read_hook_commands(repo, name).items():
        if not (broken and event.startswith("Worktree")):
            args = (shutil.which("sh"), "-c", line)
            output = repo.run(*args, env={"PATH": os.fspath(programs)}, input="{}").stdout.strip()
            if event == "WorktreeCreate":
                assert Path(output, "README").exists()
            else:
                assert output == adapter.empty_response


def test_uninstall_restores_original_from_format_1_backup(repo):
    path = repo / AGENT_SETTINGS_PATHS["codex"]
    repo.write_files({path: '{"hooks": {}}'})
    snapshot = read_repository_snapshot(repo.path)
    settings.install_agent_hooks(snapshot, "codex")
    snapshot.paths.agent_settings_record.write_text(json.dumps({str(path): '{"hooks": {}}'}))
    settings.uninstall_agent_hooks(snapshot)
    assert path.read_text() == '{"hooks": {}}'


def install_agent(repo, name):
    settings.install_agent_hooks(read_repository_snapshot(repo.path), name)
    return get_adapter(name)


HOOKS_OFF = '{"disableAllHooks": true}'
HOOKS_ON = '{"disableAllHooks": false}'
GEMINI_DISABLED = json.dumps({"hooksConfig": {"disabled": ["wtt agent gemini || echo '{}'"]}})
CODEX_STATE = '[hooks.state."REPO/.codex/hooks.json:pre_tool_use:0:0"]\nenabled = false'
# Each row has the agent, its files, the variable that names ~/other, and whether the hooks run.
LAYER_CASES = [
    ("claude", {".claude/settings.json": HOOKS_OFF}, None, False),
    (
        "claude",
        {"~/.claude/settings.json": HOOKS_OFF, ".claude/settings.json": HOOKS_ON},
        None,
        False,
    ),
    ("claude", {"~/other/settings.json": HOOKS_OFF}, "CLAUDE_CONFIG_DIR", False),
    ("claude", {"~/.claude/settings.json": HOOKS_OFF}, "CLAUDE_CONFIG_DIR", True),
    ("claude", {"~/.claude/settings.json": "[1, "}, None, True),
    ("claude", {}, "CLAUDE_CODE_SIMPLE", False),
    ("codex", {"~/other/config.toml": "features.hooks = false"}, "CODEX_HOME", False),
    (
        "codex",
        {
            "~/.codex/config.toml": "features.hooks = false",
            ".codex/config.toml": "features.hooks = true",
        },
        None,
        True,
    ),
    ("codex", {"~/.codex/config.toml": CODEX_STATE}, None, False),
    ("codex", {"~/.codex/config.toml": CODEX_STATE.replace(":0:0", ":1:0")}, None, True),
    ("codex", {"~/.codex/config.toml": 'projects."REPO".trust_level = "untrusted"'}, None, False),
    ("gemini", {"~/.gemini/settings.json": GEMINI_DISABLED}, None, False),
    ("gemini", {"~/.gemini/settings.json": '{"hooksConfig": {"disabled": ["lint"]}}'}, None, True),
    (
        "gemini",
        {"~/other/.gemini/settings.json": '{"hooksConfig": {"enabled": false}}'},
        "GEMINI_CLI_HOME",
        False,
    ),
    ("gemini", {"~/.gemini/trustedFolders.json": '{"REPO": "DO_NOT_TRUST"}'}, None, False),
    ("copilot", {"~/other/settings.json": HOOKS_OFF}, "COPILOT_HOME", False),
    ("copilot", {".github/copilot/settings.json": HOOKS_OFF}, None, False),
    ("opencode", {"opencode.jsonc": '{"plugins": ["-worktree-*",], /* c */}'}, None, False),
    ("opencode", {"opencode.json": '{"plugins": ["-*", "worktree-tools"]}'}, None, True),
    ("opencode", {}, "OPENCODE_DISABLE_PROJECT_CONFIG", False),
]


@pytest.mark.parametrize(("name", "files", "variable", "is_active"), LAYER_CASES)
def test_every_settings_layer_decides_whether_hooks_run(
    repo, home, monkeypatch, name, files, variable, is_active
):
    install_agent(repo, name)
    for path, text in files.items():
        repo.write_files({os.path.expanduser(path): text.replace("REPO", str(repo.path))})
    if variable:
        monkeypatch.setenv(variable, str(home / "other"))
    problems = settings.find_agent_hook_problems(read_repository_snapshot(repo.path))
    assert [problem.code for problem in problems] == ([] if is_active else ["agent-hooks"])


def test_disabled_hooks_are_reported_by_doctor_and_run(repo, tmp_path):
    repo.run_wtt("install", "--agent", "claude")
    repo.commit({".claude/settings.json": HOOKS_OFF})
    program = tmp_path / "claude"
    program.write_text(f"#!/bin/sh\ntouch '{tmp_path}/started'\n")
    program.chmod(0o755)
    [fault] = [c for c in repo.run_json("doctor", status=1)["checks"] if c["status"] == "fault"]
    assert f"`disableAllHooks` is set in {repo / '.claude/settings.json'}" in fault["message"]
    refusal = repo.run_wtt("run", "--read-only", "--", program, status=1)
    assert "`disableAllHooks` is set" in refusal.stderr
    assert not (tmp_path / "started").exists()
    assert "It has no guards" in repo.run_wtt("run", "--", program).stderr


def test_worktree_without_settings_file_is_reported(repo):
    worktree = repo.add_worktree("work")
    adapter = install_agent(repo, "gemini")
    (worktree / adapter.settings_path).unlink()
    [problem] = settings.find_agent_hook_problems(read_repository_snapshot(repo.path))
    assert f"do not run in {worktree.path}" in problem.message


def test_codex_hooks_are_installed_beside_git_directory_of_bare_layout(repo, tmp_path):
    project = tmp_path / "project"
    repo.run_git("clone", "--bare", ".", project / ".bare")
    (project / ".git").write_text("gitdir: ./.bare\n")
    repo.run_git("-C", project, "worktree", "add", "main", "main")
    install_agent(Checkout(project / "main"), "codex")
    assert settings.find_inactive_hooks_error("codex", project / "main") is None
    (project / ".codex/hooks.json").unlink()
    assert settings.find_inactive_hooks_error("codex", project / "main")
    install_agent(Checkout(project / "main"), "codex")
    settings.uninstall_agent_hooks(read_repository_snapshot(project / "main"))
    assert not (project / ".codex").exists()


def test_hooks_without_recent_events_stay_active_with_note(repo):
    path = repo / install_agent(repo, "claude").settings_path
    snapshot = read_repository_snapshot(repo.path)
    assert settings.list_agent_hook_notes(snapshot, "claude") == []
    path.write_text(settings_text.remove_member(path.read_text(), ["hooks", "Interrupt"]))
    assert settings.find_agent_hook_problems(snapshot) == []
    [note] = settings.list_agent_hook_notes(snapshot, "claude")
    assert "install --agent claude" in note


def test_claude_interrupt_releases_lease_and_skill_command_is_guarded(repo):
    holder, other = HookClient(repo, "holder"), HookClient(repo, "other")
    holder.edit_file("a")
    assert "is writing" in other.send_event(
        "PreSkillShellCommand", **other.build_shell_call("rm a")
    )
    holder.send_event("Interrupt", source="user", reason="stop")
    assert other.edit_file("a") == ""


@pytest.mark.parametrize("name", ["copilot", "opencode"])
def test_own_hook_file_reaches_worktrees_and_uninstalls_completely(repo, name):
    old = repo.add_worktree("old")
    path = Path(install_agent(repo, name).settings_path)
    checkouts = [repo, old, repo.create_worktree("new")]
    for checkout in checkouts:
        assert settings.find_inactive_hooks_error(name, checkout.path) is None
        assert checkout.run_git("status", "--porcelain") == ""
    repo.run_wtt("uninstall")
    assert not any((checkout / path.parts[0]).exists() for checkout in checkouts)


def test_headless_copilot_has_hooks_only_in_trusted_directory(repo, home):
    install_agent(repo, "copilot")
    worktree = repo.create_worktree("work").path
    assert settings.find_inactive_hooks_error("copilot", worktree, []) is None  # It asks the user.
    assert settings.find_inactive_hooks_error("copilot", worktree, ["-p", "Review"])
    repo.write_files(
        {home / ".copilot/config.json": json.dumps({"trustedFolders": [str(repo.path)]})}
    )
    assert settings.find_inactive_hooks_error("copilot", worktree, ["-p", "Review"]) is None
