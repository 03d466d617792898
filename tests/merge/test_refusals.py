"""A refusal names the real cause: the target, another branch, or the branch itself."""

from pathlib import Path

import pytest

from tests.merge.projects import wait_for_result

NAMES = ("a", "b", "c")


def list_outcomes(results):
    return [(result["reason"], result["target_failing"]) for result in results]


@pytest.fixture
def failing_project(project):
    project.commit({"bad": ""})
    for name in NAMES:
        project.create_branch(name)
    project.create_branch("fix", {"bad": None})
    return project


def test_each_branch_on_failing_target_is_checked_alone(failing_project):
    results = failing_project.merge_branches(*NAMES, status=1)
    assert list_outcomes(results) == [("checks-failed", True)] * 3
    assert all("main itself fails" in result["message"] for result in results)
    runs = [run & set(NAMES) for run in failing_project.list_check_runs()]
    assert runs == [{"a", "b", "c"}, {"a"}, set(), {"b"}, {"c"}]
    assert failing_project.merge_for_reasons("fix") == [None]


def test_later_leader_reuses_failure_of_target(failing_project):
    results = [*failing_project.merge_branches(name, status=1) for name in "ab"]
    assert list_outcomes(results) == [("checks-failed", True)] * 2
    assert len(failing_project.list_check_runs()) == 3


def test_branches_to_which_failing_check_does_not_apply_are_merged(project):
    project.configure('[merge]\nchecks = ["true", { run = "false", paths = ["server*"] }]')
    names = ("server1", "docs1", "server2", "docs2")
    for name in names:
        project.create_branch(name)
    expected = [("checks-failed", True), (None, False)] * 2
    assert list_outcomes(project.merge_branches(*names, status=1)) == expected


def test_failing_target_names_ignored_file_that_was_not_copied(project):
    project.commit({".gitignore": "licence.bin\n"})
    project.write_files({"licence.bin": ""})
    project.configure_commands("test -e licence.*")
    project.create_branch("good")
    (result,) = project.merge_branches("good", status=1)
    assert "licence.bin" in result["message"]
    assert ".worktreeinclude" in result["message"]


@pytest.mark.parametrize("is_setup", [True, False])
def test_reproduction_fails_like_the_merge(project, is_setup):
    command = "test ! -e bad || test -e local || { echo no-$((40 + 2)); exit 1; }"
    project.commit({".gitignore": "local\n"})
    setup_toml = f"setup = ['{command}']" if is_setup else ""
    project.configure_commands("true" if is_setup else command, worktree_toml=setup_toml)
    worktree = project.create_worktree("work")
    worktree.write_files({"local": "This hides the failure in the branch's own worktree."})
    worktree.commit({"bad": ""})
    (result,) = project.merge_branches("work", status=1)
    reproduction = project.run_shell(result["message"].partition("To reproduce: ")[2], status=1)
    assert "no-42" in reproduction.stderr


@pytest.fixture
def silently_failing_project(unconfigured_project):
    """The target fails without output until `required` has content. `broken` fails identically."""
    project = unconfigured_project
    project.commit({"verify.sh": "sh check.sh; test -s required && test ! -e broken"})
    project.configure_check().configure_commands("sh verify.sh")
    for name in ("a", "broken", "required"):
        project.create_branch(name)
    return project


def test_fix_that_another_branch_hides_is_merged_at_once(silently_failing_project):
    results = silently_failing_project.merge_branches("broken", "a", "required", status=1)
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
