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
from worktree_tools.agents.jsonc import parse_jsonc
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
    assert settings.are_hooks_active(name, repo.path)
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
        gaps = ["", " ", "\n  ", "\r\n\t", " // c, }\n", "/* c */"]
        text = "".join(token + generator.choice(gaps) for token in tokens.split())
        agent = get_adapter(generator.choice(AGENT_NAMES[:3]))
        installed_text = settings_text.add_hook_entries(agent, text, Path("f"))
        assert settings_text.are_hook_entries_active(agent, parse_jsonc(installed_text))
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
    assert settings.are_hooks_active("gemini", repo.add_worktree("new").path)


@pytest.mark.parametrize(
    "content", [b"{", b"[]", b'{"hooks": []}', b'{"hooks": {"Stop": true}}', b"\xff"]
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
