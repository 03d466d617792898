"""Our ids under the real pre-commit, installed from a git URL, with no `wtt` on PATH."""

import json
import os
import re
import shutil

import pytest

from tests.git_hooks.helpers import CHECKS, create_bad_branch
from tests.support import BIN_DIRECTORY, PROJECT_ROOT, Checkout, require_program
from tests.support.source_repository import get_documented_config, use_pre_commit
from worktree_tools.git_hooks import pre_commit


@pytest.fixture
def pre_commit_path(any_git, repo, tmp_path_factory, monkeypatch):
    repo.commit({".worktree-tools.toml": CHECKS, ".env": "KEY=1\n"})
    return use_pre_commit(repo, tmp_path_factory, monkeypatch)


def list_event_kinds(repo):
    return [event["kind"] for event in repo.run_json("log")["events"]]


def test_ids_set_up_gate_clean_up_and_record(pre_commit_path, repo):
    assert not shutil.which("wtt")
    notice = "a reference-transaction hook"
    assert notice in repo.run("git", "worktree", "add", "../bad").stderr
    bad, good = Checkout(repo / "../bad"), repo.add_worktree("good")
    assert (bad / ".env").exists()
    bad.commit({"bad": "1"})
    assert notice not in good.run_shell("touch good; git add good; git commit -m good").stderr

    refusal = repo.run("git", "merge", "good", status=128).stderr
    assert "has not been approved in this clone" in refusal
    repo.run_shell(re.search(r"`([^`]* trust)`", refusal)[1])
    assert "test ! -e bad" in repo.run("git", "merge", "bad", status=128).stderr
    assert repo.run_git("status", "--porcelain") == ""
    repo.run_shell("git merge --squash good; touch bad; git add bad")
    assert "Not merged" in repo.run("git", "commit", "-m", "x", status=1).stderr
    repo.run_git("reset", "--hard")
    repo.run_git("merge", "--no-ff", "good")
    assert not good.path.exists()

    repo.run_git("switch", "-c", "other")
    assert list_event_kinds(repo).count("switch") == list_event_kinds(repo).count("merge") == 1
    repo.run_wtt("doctor")


@pytest.fixture
def install_id_config(tmp_path_factory):
    source = re.search(r"repos:.*hooks:\n", get_documented_config(tmp_path_factory), re.DOTALL)[0]
    return source + "      - id: worktree-tools\n"


def test_install_id_installs_hooks_that_run_without_pre_commit(
    any_git, install_id_config, repo, tmp_path_factory, monkeypatch
):
    repo.commit({".worktree-tools.toml": CHECKS, ".env": "KEY=1\n"})
    pre_commit_path = use_pre_commit(repo, tmp_path_factory, monkeypatch, install_id_config)
    repo.run(pre_commit_path, "run", "--all-files", env={"CI": "true"})
    assert not (repo / ".git/worktree-tools").exists()
    create_bad_branch(repo)
    refusal = repo.run("git", "merge", "bad", status=128).stderr
    repo.run_shell(re.search(r"`([^`]* trust)`", refusal)[1])
    assert "test ! -e bad" in repo.run("git", "merge", "bad", status=128).stderr

    task = repo.add_worktree("task")
    assert (task / ".env").exists()
    assert task.run("git", "switch", "-qc", "other").stderr == ""
    task.commit({"README": "task"})
    repo.commit({"README": "main"})
    task.run_shell("! git merge main; git checkout --ours README; git commit -am resolved")
    repo.run_git("merge", "other")
    assert not task.path.exists()
    repo.run_wtt("doctor")


def test_install_id_keeps_installation_by_wtt_install(
    install_id_config, repo, tmp_path_factory, monkeypatch
):
    use_pre_commit(repo, tmp_path_factory, monkeypatch, install_id_config)
    repo.run_wtt("install")
    repo.commit()
    assert str(BIN_DIRECTORY) in (repo / ".git/worktree-tools/hooks/settings.sh").read_text()


@pytest.mark.parametrize("main_has_pre_commit", [True, False])
def test_cleanup_does_not_break_pre_commit_installed_from_worktree(
    main_has_pre_commit, any_git, repo, monkeypatch
):
    repo.commit({".gitignore": ".venv\n", ".pre-commit-config.yaml": "repos: []\n"})
    repo.run_wtt("install")
    task = repo.add_worktree("task")
    for checkout in (task, repo) if main_has_pre_commit else (task,):
        (checkout / ".venv").symlink_to(BIN_DIRECTORY.parent)
    task.run(task / ".venv/bin/python", "-m", "pre_commit", "install")
    directories = [path for path in os.get_exec_path() if not shutil.which("pre-commit", path=path)]
    monkeypatch.setenv("PATH", os.pathsep.join(directories))
    task.commit({"work": "1"})
    repo.run_git("merge", "task")
    assert task.path.exists() != main_has_pre_commit
    repo.commit()
    if not main_has_pre_commit:
        repo.run_git("worktree", "remove", "--force", task)
        assert "`pre-commit install`" in repo.run_wtt("doctor", status=1).stdout


def test_gate_honors_skip_variable_and_removed_id(pre_commit_path, repo):
    repo.run_wtt("trust")
    repo.add_worktree("bad").commit({"bad": "1"})
    repo.run_git("merge", "bad", env={"SKIP": "merge-checks-too"}, status=128)
    repo.run_git("merge", "bad", env={"SKIP": "ruff, merge-checks,cleanup-merged"})
    repo.run_git("reset", "--hard", "HEAD^")
    config = repo / ".pre-commit-config.yaml"
    config.write_text(config.read_text().replace("- id: merge-checks", "# - id: merge-checks"))
    repo.commit()
    repo.run_git("merge", "bad")


def test_manual_pre_commit_run_changes_nothing(pre_commit_path, repo):
    repo.run(pre_commit_path, "run", "--all-files")
    config = repo / ".pre-commit-config.yaml"
    config.write_text(
        re.sub(r"- id: (.*)", r"- {id: \1, stages: [pre-commit]}", config.read_text())
    )
    assert repo.run(pre_commit_path, "run", "--all-files").stdout.count("Passed") == 4
    assert not (repo / ".git/worktree-tools").exists()


def test_ids_do_nothing_after_wtt_install(pre_commit_path, repo):
    repo.run_wtt("install")
    assert repo.run("git", "worktree", "add", "../good").stderr.count("Ready") == 1
    repo.run_shell("cd ../good; git commit --allow-empty -m good; git switch -c other")
    repo.run_git("merge", "--no-ff", "good")
    assert list_event_kinds(repo).count("switch") == list_event_kinds(repo).count("merge") == 1


def test_doctor_names_missing_stage(pre_commit_path, repo):
    repo.run_wtt("trust")
    repo.run(pre_commit_path, "uninstall", "-t", "post-merge")
    assert "-t post-merge`" in repo.run_wtt("doctor", status=1).stdout


def test_ids_work_under_prek(repo, tmp_path_factory):
    repo.commit(
        {
            ".pre-commit-config.yaml": get_documented_config(tmp_path_factory),
            ".env": "KEY=1\n",
        }
    )
    repo.configure(CHECKS)
    repo.run(require_program("prek"), "install")
    bad, good = repo.add_worktree("bad"), repo.add_worktree("good")
    assert (bad / ".env").exists()
    bad.commit({"bad": "1"})
    good.commit({"good": "1"})
    repo.run_git("merge", "bad", status=128)
    repo.run_git("merge", "good")
    assert not good.path.exists()
    repo.run_git("switch", "-c", "other")
    assert "switch" in list_event_kinds(repo)


def test_manifest_stages_equal_stages_that_doctor_requires():
    text = (PROJECT_ROOT / ".pre-commit-hooks.yaml").read_text()
    entries = re.findall(r"id: (\S+).*?stages: \[(.*?)\]", text, re.DOTALL)
    assert {name: tuple(stages.split(", ")) for name, stages in entries} == pre_commit.STAGES_BY_ID


@pytest.mark.parametrize(
    ("line", "is_ours"),
    [
        ("  - id: merge-checks", True),
        ("  - id: 'merge-checks'  # gate\r", True),
        ('hooks = [{ id = "merge-checks" }]', True),
        ("hooks: [{id: ruff}, {id: merge-checks}]", True),
        ("  - id: my-pre-merge-checks", False),
        ("  - id: merge-checks-too", False),
        ("  # - id: merge-checks", False),
        ("    name: merge-checks", False),
        ("    valid: merge-checks", False),
    ],
)
def test_id_matches_exactly_in_python_and_in_grep(line, is_ours, repo):
    repo.write_files({".pre-commit-config.yaml": f"repos:\n{line}\n"})
    assert pre_commit.list_configured_ids(repo.path) == ["merge-checks"] * is_ours
    pattern = pre_commit.build_id_pattern("merge-checks")
    repo.run("grep", "-Eq", pattern, ".pre-commit-config.yaml", status=int(not is_ours))


def test_gate_only_record_of_format_1_is_upgraded_with_its_kind(repo):
    repo.configure(CHECKS)
    record = {"in_config": False, "pre_commit": True, "gated": "main", "python": "/bin/false"}
    repo.write_files({".git/worktree-tools/hooks/installed.json": json.dumps(record)})
    repo.run_wtt("log")
    hooks = {path.name for path in (repo / ".git/hooks").iterdir() if not path.suffix}
    assert hooks == {"reference-transaction", "pre-rebase", "update"}
    assert "/bin/false" not in (repo / ".git/worktree-tools/hooks/settings.sh").read_text()
