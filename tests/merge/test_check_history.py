"""The `checks` column of `wtt list`."""

import os


def get_check_state(project, branch):
    rows = project.run_json("list")["worktrees"]
    return next(row["checks"] for row in rows if row["branch"] == branch)


def test_result_of_check_command_applies_until_a_file_changes(project):
    worktree = project.add_worktree("work")
    worktree.write_files({"bad": "", "new/file": "1"})
    worktree.run_wtt("check", status=1)
    assert get_check_state(project, "work") == "failed"
    (worktree / "bad").unlink()
    worktree.run_wtt("check")
    assert get_check_state(project, "work") == "passed"
    worktree.write_files({"new/file": "22"})
    assert get_check_state(project, "work") is None


def test_pass_of_merge_applies_until_target_moves_and_failure_until_branch_does(project):
    project.add_worktree("good").commit({"good": ""})
    bad = project.add_worktree("bad")
    bad.commit({"bad": ""})
    project.merge_branches("--dry-run", "good", "bad", status=1)
    assert get_check_state(project, "good") == "passed"
    project.commit({"other": ""})
    assert (get_check_state(project, "good"), get_check_state(project, "bad")) == (None, "failed")
    bad.commit({"attempt": ""})
    assert get_check_state(project, "bad") is None


def test_result_is_recorded_for_branch_name_that_is_not_utf_8(project):
    name = os.fsdecode(b"caf\xe9")
    project.add_worktree(name).commit({"good": ""})
    project.merge_branches("--keep", name)
    assert get_check_state(project, name) == "passed"
