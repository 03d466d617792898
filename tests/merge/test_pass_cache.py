"""A pass is reused, and callers share a run, only under equal conditions."""

import os

import pytest

from tests.merge.projects import wait_for_result

SKIPPABLE_CHECK = 'test -n "$SKIP_SLOW" || sh check.sh'


@pytest.mark.parametrize("name", ["SKIP_SLOW", "WTT_QUICK", "CLAUDE_API_KEY"])
def test_pass_is_not_reused_with_another_variable(project, name):
    project.configure_commands(SKIPPABLE_CHECK.replace("SKIP_SLOW", name))
    project.create_branch("bad")
    assert project.merge_for_reasons("--dry-run", "bad", env={name: "1"}) == [None]
    assert project.merge_for_reasons("bad") == ["checks-failed"]


def test_pass_is_not_reused_for_equal_tree_with_other_history(project):
    project.configure_commands("! git log --format=%s $WTT_BASE..HEAD | grep WIP")
    project.create_branch("good", {"file": ""})
    project.create_branch("WIP", {"file": ""})
    assert project.merge_for_reasons("--dry-run", "good") == [None]
    assert project.merge_for_reasons("WIP") == ["checks-failed"]
    assert project.merge_for_reasons("-m", "WIP", "good") == ["checks-failed"]
    assert project.merge_for_reasons("--dry-run", "--strategy=squash", "-m", "OK", "WIP") == [None]
    assert project.merge_for_reasons("--strategy=squash", "WIP") == ["checks-failed"]
    assert project.merge_for_reasons("good", "WIP") == [None, "checks-failed"]


def test_fresh_check_runs_again_after_a_pass(project):
    project.configure_commands('test ! -e "$HOME/outage"')
    assert project.run_json("check", "--fresh")["passed"]
    (project.home / "outage").touch()
    assert project.run_json("check", "--fresh", status=1)["reason"] == "checks-failed"


def test_pass_is_not_reused_after_env_file_changes(project):
    project.write_files({".env": "MODE=lenient\n"})
    project.configure_commands("grep lenient .env")
    project.create_branch("good")
    assert project.merge_for_reasons("--dry-run", "good") == [None]
    project.write_files({".env": "MODE=strict\n"})
    assert project.merge_for_reasons("good") == ["checks-failed"]


@pytest.mark.parametrize("program", ["node", "linter"])
def test_pass_is_not_reused_after_program_is_replaced(project, home, program):
    project.write_files({"indirect.sh": "node\n"})
    project.configure_commands("sh indirect.sh && linter")
    project.create_branch("good")
    (home / "bin").mkdir()
    for name in ("node", "linter"):
        (home / "bin" / name).write_text("#!/bin/sh\nexit 0\n")
        (home / "bin" / name).chmod(0o755)
    env = {"PATH": f"{home / 'bin'}:{os.environ['PATH']}"}
    assert project.merge_for_reasons("--dry-run", "good", env=env) == [None]
    (home / "bin" / program).write_text("#!/bin/sh\nexit 1\n")
    assert project.merge_for_reasons("good", env=env) == ["checks-failed"]


def test_callers_in_six_terminals_and_worktrees_share_one_run(project):
    project.create_branch("hold")
    worktrees = [project.add_worktree(f"task{index}") for index in range(6)]
    project.start_caller("hold")
    project.wait_for_blocked_check()
    callers = []
    for index, worktree in enumerate(worktrees):
        worktree.commit({f"task{index}": ""})
        names = ("TMUX_PANE", "TERM_SESSION_ID", "SHLVL", "CLAUDE_CODE_SESSION_ID", "WTT_PORT")
        env = dict.fromkeys(names, str(index)) | {
            "PWD": str(worktree.path),
            "VIRTUAL_ENV": str(worktree / ".venv"),
            "PATH": f"{worktree / '.venv/bin'}:{os.environ['PATH']}",
        }
        callers.append(project.start_queued_caller(env=env, cwd=worktree.path))
    project.unblock_checks()
    assert all(wait_for_result(caller)["merged"] for caller in callers)
    assert len(project.list_check_runs()) == 2


def test_callers_with_different_variables_are_checked_separately(project):
    project.configure_commands(SKIPPABLE_CHECK)
    for name in ("hold", "docs", "bad"):
        project.create_branch(name)
    project.start_caller("hold")
    project.wait_for_blocked_check()
    docs = project.start_queued_caller("docs", env={"SKIP_SLOW": "1"})
    bad = project.start_queued_caller("bad")
    project.unblock_checks()
    assert wait_for_result(docs)["merged"]
    assert wait_for_result(bad)["reason"] == "checks-failed"


def test_check_with_paths_runs_only_when_a_matching_path_changes(project):
    project.configure("""
        [merge]
        checks = [{ run = "sh check.sh", paths = ["src/**/*.py", "lib"] }]
    """)
    paths = {"docs": "docs/a.py", "other": "src/a.txt", "nested": "src/a/b.py", "lib": "lib/.a"}
    run_counts = []
    for name, path in paths.items():
        project.create_branch(name, {path: ""})
        (result,) = project.merge_branches(name)
        assert ("No check applies" in result["message"]) == (name in ("docs", "other"))
        run_counts.append(len(project.list_check_runs()))
    assert run_counts == [0, 0, 1, 2]


def test_checks_get_target_commit_and_pass_is_not_reused_for_another(project):
    project.configure_commands('echo "$WTT_BASE" >> "$HOME/bases"')
    project.create_branch("good")
    first_base = project.get_tip()
    project.run_wtt("check")
    project.merge_branches("--dry-run", "good")
    second_base = project.commit()
    project.merge_branches("good")
    assert (project.home / "bases").read_text().split() == [first_base, first_base, second_base]
