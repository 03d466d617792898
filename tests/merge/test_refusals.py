"""A refusal names the real cause: the target, another branch, or the branch itself."""

from pathlib import Path

import pytest

from tests.merge.projects import wait_for_result

NAMES = ("a", "b", "c", "d", "e")


def list_outcomes(results):
    return [(result["reason"], result["target_failing"]) for result in results]


@pytest.fixture
def failing_project(project):
    project.commit({"bad": ""})
    for name in NAMES:
        project.create_branch(name)
    project.create_branch("fix", {"bad": None})
    return project


def test_five_branches_on_failing_target_cost_two_runs(failing_project):
    results = failing_project.merge_branches(*NAMES, status=1)
    assert list_outcomes(results) == [("checks-failed", True)] * 5
    assert all("main itself fails" in result["message"] for result in results)
    assert len(failing_project.list_check_runs()) == 2
    assert failing_project.merge_for_reasons("fix") == [None]


def test_later_leader_reuses_failure_of_target(failing_project):
    results = failing_project.merge_branches("a", status=1)
    results += failing_project.merge_branches(*NAMES[1:], status=1)
    assert list_outcomes(results) == [("checks-failed", True)] * 5
    assert len(failing_project.list_check_runs()) == 3


def test_five_branches_that_edit_suspected_files_cost_three_runs(project):
    project.commit(dict.fromkeys([*NAMES, "bad"], "old"))
    for name in NAMES:
        project.create_branch(name)
    assert list_outcomes(project.merge_branches(*NAMES, status=1)) == [("checks-failed", True)] * 5
    assert len(project.list_check_runs()) == 3


@pytest.fixture
def silently_failing_project(unconfigured_project):
    """The target fails without output until `required` has content. `broken` fails identically."""
    project = unconfigured_project
    project.commit({"verify.sh": "sh check.sh; test -s required && test ! -e broken"})
    project.configure_check().configure_commands("sh verify.sh")
    for name in ("a", "broken", "required"):
        project.create_branch(name)
    return project


def test_only_branch_that_edits_a_file_lands_as_the_fix(silently_failing_project):
    project = silently_failing_project
    project.create_branch("fix", {"verify.sh": "test ! -e broken"})
    assert project.merge_for_reasons("broken", "a", "fix") == ["checks-failed", None, None]


def test_hidden_fix_is_told_so_and_lands_when_its_batch_is_resubmitted(silently_failing_project):
    project, names = silently_failing_project, ("broken", "a", "required")
    message = project.merge_branches(*names, status=1)[2]["message"]
    assert "required was checked only together with other branches" in message
    assert "wtt merge required` now checks it alone" in message
    results = project.merge_branches(*names, status=1)
    assert list_outcomes(results) == [("checks-failed", False), (None, False), (None, False)]


def test_stacked_fix_lands_with_its_base_from_failing_batch(silently_failing_project):
    project = silently_failing_project
    project.create_worktree("child", "--base", "a").commit({"required": "1", "README": "edited"})
    assert project.merge_for_reasons("broken", "a", "child") == ["checks-failed", None, None]


def test_joint_fix_of_one_caller_lands_from_failing_batch(project):
    project.configure_commands("sh check.sh; ! ls | grep ^broken")
    project.commit({"broken-first": "", "broken-second": ""})
    for name in ("first", "second"):
        project.create_branch(name, {f"broken-{name}": None})
    project.create_branch("hold")
    project.create_branch("broken-third")
    project.start_caller("hold")
    project.wait_for_blocked_check()
    broken = project.start_queued_caller("broken-third")
    fix = project.start_queued_caller("first", "second")
    project.unblock_checks()
    assert wait_for_result(broken)["reason"] == "checks-failed"
    assert fix.wait() == 0
    assert not {"broken-first", "broken-second"} & project.list_files()


@pytest.mark.parametrize("is_output_distinct", [True, False])
def test_fix_lands_from_batch_that_another_branch_fails(project, is_output_distinct):
    check = "! ls | grep broken" if is_output_distinct else "! ls | grep -q broken"
    project.configure_commands(check)
    project.commit({"broken-1st": ""})
    if is_output_distinct:
        project.commit({"unrelated": ""})
    project.create_branch("a")
    project.create_branch("fix", {"broken-1st": None})
    project.create_branch("broken-2nd")
    results = project.merge_branches("a", "fix", "broken-2nd", status=1)
    assert list_outcomes(results) == [(None, False), (None, False), ("checks-failed", False)]


def test_branch_that_fails_an_earlier_check_than_target_is_at_fault(project):
    project.configure_commands("test ! -e unformatted", "sh check.sh")
    project.commit({"bad": ""})
    project.create_branch("unformatted")
    results = project.merge_branches("unformatted", status=1)
    assert list_outcomes(results) == [("checks-failed", False)]


def test_refusal_has_path_of_full_output(project):
    project.create_branch("bad")
    (result,) = project.merge_branches("bad", status=1)
    assert result["target_failing"] is False
    assert "the file is bad" in Path(result["log"]).read_text()


@pytest.mark.parametrize("options", [(), ("--dry-run",)])
def test_conflict_names_only_the_queued_branch_that_caused_it(project, options):
    project.create_branch("unrelated")
    project.create_branch("first", {"README": "1"})
    project.create_branch("second", {"README": "2"})
    result = project.merge_branches(*options, "unrelated", "first", "second", status=1)[2]
    assert result["reason"] == "conflict"
    assert "The other change is from first," in result["message"]


def test_conflict_names_branch_of_earlier_batch(project):
    project.create_branch("first", {"README": "1", "hold": ""})
    project.create_branch("second", {"README": "2"})
    project.start_caller("first")
    project.wait_for_blocked_check()
    second = project.start_queued_caller("second")
    project.unblock_checks()
    assert "The other change is from first," in wait_for_result(second)["message"]


def test_allow_dirty_target_refuses_only_overlapping_changes(unconfigured_project):
    project = unconfigured_project.configure_check("allow_dirty_target = true")
    project.create_branch("overlapping", {"README": "theirs"})
    project.create_branch("directory", {"staged/file": ""})
    project.create_branch("good")
    project.write_files({"README": "mine", "staged": "mine"})
    project.run_git("add", "staged")
    status = project.run_git("status", "--porcelain")
    reasons = project.merge_for_reasons("overlapping", "directory", "good")
    assert reasons == ["target-dirty", "target-dirty", None]
    assert project.run_git("status", "--porcelain") == status
    assert (project / "README").read_text() == "mine"
