import os
import re
import sys

import pytest

from tests.git_hooks.helpers import list_events
from tests.support import PROJECT_ROOT, Checkout, require_program, run_program
from worktree_tools.cli import git_hook
from worktree_tools.git_hooks.repair import load_installation, save_installation
from worktree_tools.storage.paths import RepositoryPaths


@pytest.fixture
def project(any_git, repo):
    repo.write_files({".env": "KEY=1\n"})
    repo.configure('[merge]\nchecks = ["test ! -e bad"]')
    repo.run_wtt("install")
    return repo


@pytest.fixture
def trace_python_hooks(project, tmp_path):
    """Return a function that runs a script and returns the hooks that started Python."""
    log, python = tmp_path / "trace_python_hooks", tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho "$6" >>{log}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    paths = RepositoryPaths(project / ".git")
    save_installation(paths, load_installation(paths)._replace(python_path=str(python)))
    project.run_wtt("hook", "refresh")

    def run_and_trace(script):
        log.write_text("")
        project.run_shell(script)
        return log.read_text().split()

    return run_and_trace


def test_shims_start_python_only_when_needed(trace_python_hooks, origin):
    origin.run_git("branch", "new", "main")
    ordinary_commands = """
        echo more >>README; git checkout -- README; git restore README; git status
        echo more >>README; git commit -am more; git commit --amend -m again
        git fetch; git tag one; git branch two; git reset --hard HEAD; git push
    """
    assert trace_python_hooks(ordinary_commands) == []
    assert trace_python_hooks("WTT_SKIP=1 git switch two; git commit --allow-empty -m two") == []
    assert trace_python_hooks("git switch main; git switch -c three; git switch -") == []
    expected = ["reference-transaction", "prepare-commit-msg", "post-merge"]
    assert trace_python_hooks("git merge --no-ff two") == expected
    origin.run_shell("git update-ref refs/heads/main $(git commit-tree -p main -m new main^{tree})")
    assert trace_python_hooks("git pull --rebase") == ["post-rewrite"]


def test_switches_are_recorded_with_both_branches(project):
    project.run_shell(
        """
        git switch -c one; git checkout; git switch one; git checkout README
        git commit --allow-empty -m one; git tag main main; git switch main
        git switch --detach; git switch one; git rebase --force-rebase refs/heads/main
        git switch --orphan empty; git switch main
        """
    )
    switches = [(event["from"], event["to"]) for event in list_events(project, "switch")]
    assert switches == [
        ("main", "one"),
        ("one", "main"),
        ("main", None),
        (None, "one"),
        ("one", "empty"),
        ("empty", "main"),
    ]


def test_spooled_switches_keep_their_order_time_and_worktree(project, tmp_path):
    worktree = project.add_worktree("task")
    worktree.run_git("switch", "-c", "é'$x", env={"GIT_COMMITTER_DATE": "1700000000 +0100"})
    with (project / ".git/worktree-tools/switches.spool").open("a") as spool:
        spool.write("refs/heads/truncated\n\0")
    project.run_git("switch", "-c", "other")
    project.run_wtt("remove", "task")
    first, second, removal = project.run_json("log")["events"]
    assert (first["from"], first["to"], first["path"]) == ("task", "é'$x", str(worktree.path))
    assert first["time"] == 1700000000
    assert (second["to"], removal["kind"]) == ("other", "removal")


def test_clone_is_not_treated_as_new_worktree(repo, tmp_path):
    repo.configure('[worktree]\nsetup = ["touch ran"]')
    template = tmp_path / "template" / "hooks" / "post-checkout"
    template.parent.mkdir(parents=True)
    template.write_text('#!/bin/sh\nexec wtt hook post-checkout "$@"\n')
    template.chmod(0o755)
    result = repo.run("git", "clone", "-q", f"--template={tmp_path}/template", ".", "../clone")
    assert result.stderr == ""
    assert list_events(Checkout(tmp_path / "clone"), "switch") == []


def test_failing_setup_does_not_fail_git(any_git, repo):
    repo.configure('[worktree]\nsetup = ["echo no database; exit 3"]')
    repo.run_wtt("install")
    result = repo.run("git", "worktree", "add", "../feature")
    assert "no database" in result.stderr
    assert not repo.run_json("list")["worktrees"][1]["ready"]


def test_invalid_config_and_damaged_database_do_not_fail_git(project):
    (project / ".git/worktree-tools/state.db").write_text("damaged" * 1000)
    project.write_files({".worktree-tools.toml": "[merge"})
    assert "not valid TOML" in project.run("git", "worktree", "add", "../feature").stderr
    project.run_shell("cd ../feature; git commit --allow-empty -m x; git switch -c other main")
    result = project.run_shell("cd ../feature; git merge --no-ff feature")
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "add",
    [
        "-c core.hooksPath=/dev/null -c hook.post-checkout.enabled=false worktree add",
        "worktree add --no-checkout",
    ],
)
def test_worktree_added_without_hooks_can_be_set_up_later(add, project, tmp_path):
    project.run_git(*add.split(), "../feature")
    feature = Checkout(tmp_path / "feature")
    feature.run_git("reset", "--hard")
    assert not (feature / ".env").exists()
    assert feature.run_json("setup")["ready"]
    assert (feature / ".env").exists()


def test_untrusted_commit_gets_no_secrets_and_runs_no_code(project, tmp_path):
    project.run_git("clone", "-q", ".", "../fork")
    marker_code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    Checkout(tmp_path / "fork").commit({"sitecustomize.py": marker_code, "json.py": marker_code})
    project.run_git("fetch", "../fork", "main:request")
    result = project.run("git", "worktree", "add", "../request", env={"PYTHONPATH": "."})
    assert "wtt setup" in result.stderr
    assert not (tmp_path / "request" / ".env").exists()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("pull", ["--ff-only", "--rebase"])
def test_pull_removes_merged_worktree(pull, project, origin):
    feature = project.add_worktree("feature")
    feature.commit({"new": "1"})
    feature.run_git("push", "origin", "feature:main")
    if pull == "--rebase":
        project.commit({"local": "1"})
    assert "wtt restore" in project.run("git", "pull", pull).stderr
    assert not feature.path.exists()
    assert list_events(project, "merge") == []


def test_rebase_that_replays_no_commit_removes_merged_worktree(project):
    feature = project.add_worktree("feature")
    feature.commit({"new": "1"})
    assert "wtt restore" in project.run("git", "rebase", "feature").stderr
    assert not feature.path.exists()


def test_plain_merge_is_recorded(project):
    project.add_worktree("feature").commit({"new": "1"})
    project.run_git("merge", "feature")
    assert [event["branch"] for event in list_events(project, "merge")] == ["feature"]


def test_only_gate_hooks_exit_with_failure(repo, tmp_path):
    outside = Checkout(tmp_path)
    assert "not inside a git repository" in outside.run_wtt("hook", "post-merge", "0").stderr
    outside.run_wtt("hook", "prepare-commit-msg", status=1)
    outside.run_wtt("hook", "prepare-commit-msg", env={"WTT_SKIP": "1"})
    repo.run_wtt("hook", "post-checkout")
    repo.run_wtt("hook", "post-chekout", status=2)
    assert repo.run_json("hook", "post-merge", "0")["refused"] is False


def test_switch_hook_imports_no_heavy_module(repo):
    repo.run_git("switch", "-c", "other")
    args = ("-m", "worktree_tools", "hook", "post-checkout", "1" * 40, "2" * 40, "1")
    listing = repo.run(sys.executable, "-X", "importtime", *args).stderr
    modules = re.findall(r"\| +(?:worktree_tools\.)?(\w+)", listing)
    assert list_events(repo, "switch")
    assert "sqlite3" in modules
    heavy_modules = {"click", "psutil", "rich", "tomllib", "cleanup", "merge", "provision"}
    assert not heavy_modules.intersection(modules)


def test_shims_pass_shellcheck_as_posix_sh():
    run_program(
        require_program("shellcheck"),
        "--shell=sh",
        *os.listdir(PROJECT_ROOT / "hooks"),
        cwd=PROJECT_ROOT / "hooks",
    )


def test_hook_prints_traceback_of_unexpected_error_with_debug_variable(repo, monkeypatch, capsys):
    monkeypatch.chdir(repo)
    monkeypatch.setattr(git_hook, "handle_git_event", lambda *args: 1 / 0)
    assert git_hook.run_git_hook("post-merge", ["0"]) == 0
    assert "Traceback" in capsys.readouterr().err
    monkeypatch.delenv("WTT_DEBUG")
    assert git_hook.run_git_hook("prepare-commit-msg", []) == 1
    assert "Traceback" not in capsys.readouterr().err
