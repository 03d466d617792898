from pathlib import Path

import pytest

from worktree_tools.config.settings import Check, Config
from worktree_tools.repository import read_repository_snapshot

CONFIG_NAME = ".worktree-tools.toml"


def read_config(repo):
    return read_repository_snapshot(repo.path).config


def test_later_layer_overrides_key_of_earlier_layer(repo, home):
    user = home / ".config/worktree-tools/config.toml"
    user.parent.mkdir(parents=True)
    user.write_text('[worktree]\nspares = 3\ncopy = ["a"]\n[merge]\ntimeout = 5')
    repo.configure('[worktree]\ncopy = ["b"]\n[merge]\ntimeout = 6')
    repo.write_files({".git/worktree-tools/config.toml": "[merge]\ntimeout = 7"})
    config = read_config(repo)
    assert (config.spare_count, config.copy_patterns, config.timeout_seconds) == (3, ("b",), 7)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[merge]\ncheck = []", ["`merge.check`", "`merge.checks`"]),
        ("checks = []", ["`checks`", "`merge.checks`"]),
        ("[worktre]\ncopy = []", ["`worktree.copy`"]),
        ('[merge]\nchecks = "npm test"', ["`merge.checks`", "a list"]),
        ("[worktree]\nspares = true", ["`worktree.spares`", "whole number"]),
        ('[worktree]\ncopy = ["../secrets"]', ["inside the repository"]),
        ('[worktree]\nlink = ["/etc"]', ["inside the repository"]),
        ('[merge]\nchecks = [{ run = "a", paths = [] }]', ["`merge.checks`", "paths"]),
        ('[merge]\nchecks = [{ command = "a" }]', ["`merge.checks`", "run"]),
        ("[merge]\ntimeout = nan", ["`merge.timeout`", "above 0"]),
        ('[worktree]\nspare_budget = "much"', ["`worktree.spare_budget`", "2 GB"]),
        ('[[worktree.dependencies]]\npath = "deps"', ["`worktree.dependencies`", "install"]),
        ("[merge\n", ["not valid TOML", "line 1"]),
        pytest.param("#" * 2**21, ["1 MB"], id="too-large"),
    ],
)
def test_invalid_config_reports_cause_and_remedy_and_changes_nothing(repo, text, words):
    repo.write_files({CONFIG_NAME: text})
    message = repo.run_wtt("new", "fix", status=1).stderr
    assert all(word in message for word in [CONFIG_NAME, *words]), message
    assert repo.run_git("branch", "--list", "fix") == ""


def test_byte_order_mark_and_crlf_do_not_change_config(repo):
    text = '# réglages\n[merge]\nchecks = ["""\necho é\ntrue"""]\n'
    repo.configure(text)
    clean = read_config(repo)
    (repo / CONFIG_NAME).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_config(repo) == clean
    assert clean.checks == (Check("echo é\ntrue"),)


@pytest.mark.parametrize(
    "files", [{CONFIG_NAME: '[worktree]\ncopy = ["café.db"]'}, {".worktreeinclude": "café.db"}]
)
def test_accented_path_is_found_in_ascii_locale(repo, files):
    repo.commit({".gitignore": "*.db", "café.db": "rows", **files})
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    path = repo.run_json("new", "fix", env=env)["path"]
    assert (Path(path) / "café.db").read_text() == "rows"


@pytest.mark.parametrize("change", ['[merge]\nchecks = ["a"]', "", None])
def test_changed_checks_need_approval_again(repo, change):
    repo.configure('[merge]\nchecks = ["a", "b"]')
    (repo / CONFIG_NAME).unlink() if change is None else repo.write_files({CONFIG_NAME: change})
    assert read_config(repo).unapproved_keys == {"merge.checks"}
    repo.run_wtt("trust")
    assert read_config(repo).unapproved_keys == set()


def test_unapproved_keys_have_no_effect(repo):
    repo.write_files(
        {CONFIG_NAME: '[worktree]\nroot = "/"\nlink = ["a"]\nspares = 2\n[merge]\npush = true'}
    )
    unapproved = frozenset({"worktree.root", "worktree.link", "merge.push"})
    assert read_config(repo) == Config(spare_count=2, unapproved_keys=unapproved)


def test_config_of_incoming_branch_is_ignored_until_merged(repo):
    repo.configure("[merge]\ntimeout = 5")
    worktree = repo.add_worktree("fix")
    worktree.commit({CONFIG_NAME: "[merge]\ntimeout = 9"})
    assert read_config(worktree).timeout_seconds == 5
    repo.run_git("merge", "--no-ff", "--no-commit", "fix")
    assert read_config(repo).timeout_seconds == 5
    repo.run_git("commit", "--no-edit")
    assert read_config(repo).timeout_seconds == 9


@pytest.mark.parametrize(
    ("value", "expected_bytes"),
    [('"2 GB"', 2 * 10**9), ('"1.5gb"', 15 * 10**8), ('"500 MiB"', 500 << 20), ("4096", 4096)],
)
def test_spare_budget_accepts_units(repo, value, expected_bytes):
    repo.write_files({CONFIG_NAME: f"[worktree]\nspare_budget = {value}"})
    assert read_config(repo).spare_budget_bytes == expected_bytes


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("merge.target", '"develop"'),
        ("merge.dependencies", '"copy"'),
        ("merge.cache", '["build"]'),
        ("merge.allow_dirty_target", "true"),
        ("policy.confine_agents", "false"),
    ],
)
def test_key_that_weakens_a_guard_has_no_effect_until_approved(repo, key, value):
    repo.configure('merge.checks = ["true"]\n')
    approved = read_config(repo)
    repo.write_files({CONFIG_NAME: f'merge.checks = ["true"]\n{key} = {value}'})
    assert read_config(repo) == approved._replace(unapproved_keys={key})
    repo.run_wtt("trust")
    assert read_config(repo) != approved
    assert not read_config(repo).unapproved_keys


def test_approved_target_stays_in_effect_until_change_is_approved(repo):
    repo.configure('merge.target = "develop"')
    repo.write_files({CONFIG_NAME: ""})
    assert read_config(repo).target_branch == "develop"


def test_format_1_approval_covers_present_target_but_no_later_change(repo):
    text = 'merge.checks = ["true"]\nworktree.copy = [".env"]\nmerge.target = '
    approval = {".git/worktree-tools/approved.json": '{"checks": ["true"]}'}
    repo.write_files({CONFIG_NAME: f'{text}"develop"', **approval})
    assert not read_config(repo).unapproved_keys
    repo.write_files({CONFIG_NAME: f'{text}"other"'})
    config = read_config(repo)
    assert (config.target_branch, config.unapproved_keys) == ("develop", {"merge.target"})


def test_infinite_timeout_merges_and_pushes(repo, origin):
    repo.configure('[merge]\nchecks = ["true"]\npush = true\ntimeout = inf')
    repo.add_worktree("fix").commit({"work": ""})
    assert repo.run_json("merge", "fix")["results"][0]["pushed"]
