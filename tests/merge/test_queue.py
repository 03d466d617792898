import os
import signal

import pytest

from tests.merge.projects import HANG_SCRIPT, Project, wait_for_result
from tests.support import Checkout, has_exited, require_program, wait_until
from worktree_tools.merge.queue_store import get_queue_positions
from worktree_tools.repository import read_repository_snapshot


def test_merge_checks_lands_logs_and_removes_worktree(project):
    start = project.get_tip()
    work = project.create_worktree("work")
    tip = work.commit({"work": ""})
    (result,) = project.merge_branches("work")
    assert (result["merged"], result["reason"], result["cached"]) == (True, None, False)
    assert project.run_git("rev-parse", "main", "main^1", "main^2").split() == [
        result["commit"],
        start,
        tip,
    ]
    assert (project / "work").exists()
    assert not work.path.exists()
    assert "merge" in [event["kind"] for event in project.run_json("log")["events"]]


def test_worktree_edited_during_check_is_kept(project):
    work = project.add_worktree("work")
    work.commit({"hold": ""})
    caller = project.start_caller("work")
    project.wait_for_blocked_check()
    work.write_files({"README": "edited"})
    project.unblock_checks()
    assert wait_for_result(caller)["merged"]
    assert "(dirty)" in caller.stderr_path.read_text()
    assert (work / "README").read_text() == "edited"


def test_merge_without_name_uses_current_branch_and_keeps_its_worktree(project):
    work = project.create_worktree("work")
    work.commit({"work": ""})
    assert "Merged work into main" in work.run_wtt("merge").stdout
    assert work.path.exists()
    assert project.merge_for_reasons() == ["nothing-to-merge"]
    assert project.merge_for_reasons(str(work.path)) == ["nothing-to-merge"]


def test_refusal_has_output_and_reproduction_and_changes_nothing(project):
    project.add_worktree("work").commit({"bad": ""})
    before = project.read_state()
    stderr = project.run_wtt("merge", "work", status=1).stderr
    assert "`sh check.sh` failed (exit 3) on main + work" in stderr
    assert "the file is bad" in stderr
    assert project.read_state() == before
    reproduction = project.run_shell(stderr.partition("To reproduce: ")[2], status=1)
    assert "the file is bad" in reproduction.stderr
    assert project.run_json("log")["events"][-1]["kind"] == "refusal"


def test_batch_returns_one_result_for_each_branch(project):
    for name in ("left", "a", "bad", "right", "b"):
        project.create_branch(name)
    project.create_branch("one", {"README": "one"})
    project.create_branch("two", {"README": "two"})
    reasons = project.merge_for_reasons("left", "a", "one", "bad", "main", "two", "right", "b")
    failed = "checks-failed"
    assert reasons == [None, None, None, failed, "nothing-to-merge", "conflict", failed, None]
    subjects = project.run_git("log", "--first-parent", "--merges", "--reverse", "--format=%s")
    assert subjects.split("\n") == [f"Merge branch '{n}'" for n in ("left", "a", "one", "b")]


def test_eight_branches_with_one_bad_cost_at_most_five_runs(project):
    run_counts = []
    for bad_index in (0, 3, 4, 7):
        names = [f"b{bad_index}-{index}" for index in range(8)]
        for index, name in enumerate(names):
            project.create_branch(name, {name: "", "bad" if index == bad_index else name: ""})
        expected = ["checks-failed" if index == bad_index else None for index in range(8)]
        assert project.merge_for_reasons(*names) == expected
        run_counts.append(len(project.list_check_runs()) - sum(run_counts))
    assert run_counts == [5, 4, 5, 4]


def test_conflict_with_refused_branch_does_not_refuse(project):
    project.create_branch("one", {"README": "one", "bad": ""})
    project.create_branch("two", {"README": "two"})
    assert project.merge_for_reasons("one", "two") == ["checks-failed", None]


def test_twenty_callers_report_positions_and_share_one_run(project):
    names = [f"b{number}" for number in range(20)]
    for name in ["hold", *names]:
        project.create_branch(name)
    first = project.start_caller("hold")
    project.wait_for_blocked_check()
    callers = [project.start_queued_caller(names[0]), *map(project.start_caller, names[1:])]
    wait_until(lambda: len(get_queue_positions(read_repository_snapshot(project.path))) == 21)
    assert get_queue_positions(read_repository_snapshot(project.path))["b0"] == 2
    assert "b0 is at position 2" in callers[0].stderr_path.read_text()
    project.unblock_checks()
    assert wait_for_result(first)["merged"]
    for name, result in zip(names, map(wait_for_result, callers), strict=True):
        assert result["branch"] == name
        assert project.run_git("log", "-1", "--format=%s", f"{result['commit']}^2") == name
    assert set(names) <= project.list_files()
    assert len(project.list_check_runs()) == 2


def test_target_moved_during_check_is_checked_again(project):
    project.create_branch("left", {"left": "", "hold": ""})
    caller = project.start_caller("left")
    project.wait_for_blocked_check()
    moved = project.commit({"right": ""})
    project.unblock_checks()
    assert wait_for_result(caller)["reason"] == "checks-failed"
    assert project.get_tip() == moved


def test_pass_is_cached_by_tree_and_commands_and_failure_is_not(project):
    project.create_branch("good")
    project.create_branch("bad")
    before = project.read_state()
    first, second = project.merge_branches("--dry-run", "good", "bad", status=1)
    assert (first["merged"], first["reason"], second["reason"]) == (False, None, "checks-failed")
    assert project.read_state() == before
    assert project.merge_branches("--dry-run", "good")[0]["cached"]
    project.write_files({".git/worktree-tools/config.toml": '[merge]\nchecks = ["false"]\n'})
    assert project.merge_for_reasons("good") == ["checks-failed"]
    (project / ".git/worktree-tools/config.toml").unlink()
    runs = len(project.list_check_runs())
    assert project.merge_branches("good")[0]["cached"]
    assert project.merge_for_reasons("bad") == ["checks-failed"]
    assert len(project.list_check_runs()) == runs + 1


def test_check_command_uses_working_files_and_caches_no_pass(project):
    work = project.add_worktree("work")
    work.commit({"bad": ""})
    assert work.run_json("check", status=1)["passed"] is False
    (work / "bad").unlink()
    assert work.run_json("check")["passed"] is True
    work.run_git("restore", "bad")
    assert project.merge_for_reasons("work") == ["checks-failed"]


def test_missing_checks_are_reported(unconfigured_project):
    unconfigured_project.create_branch("good")
    assert "No checks are configured" in unconfigured_project.run_wtt("check").stdout
    assert "No checks are configured" in unconfigured_project.run_wtt("merge", "good").stdout


def test_unknown_branch_fails_before_any_merge(project):
    project.create_branch("good")
    error = project.run_json("merge", "good", "goood", status=1)["error"]
    assert (error["code"], error["remedy"]) == ("unknown-branch", "Did you mean good?")
    assert "good" not in project.list_files()


def test_branch_name_with_shell_syntax_or_ambiguous_tag_merges_literally(project):
    name = "café/$(touch${IFS}ran)'\""
    project.create_branch(name, {"odd": ""})
    project.create_branch("bad")
    project.run_git("tag", name, "bad")
    project.run_git("tag", "main", "bad")
    assert project.merge_for_reasons(name) == [None]
    assert {"odd", "bad"} & project.list_files() == {"odd"}
    assert not list(project.path.parent.rglob("ran"))


@pytest.mark.parametrize("name", ["README", "forgotten"])
def test_uncommitted_work_in_branch_worktree_refuses_merge(project, name):
    work = project.add_worktree("work")
    work.commit({"work": ""})
    work.write_files({name: "edited"})
    assert project.merge_for_reasons("work") == ["branch-dirty"]


def test_detached_merge_writes_result_to_log(project):
    project.create_branch("hold")
    project.create_branch("bad")
    project.run_wtt("merge", "--detach", "hold", env={"WTT_SESSION": "s1"})
    project.run_wtt("merge", "--detach", "bad")
    assert get_queue_positions(read_repository_snapshot(project.path)) == {"hold": 1, "bad": 2}
    project.unblock_checks()

    def read_detached_results():
        events = [event for event in project.run_json("log")["events"] if event.get("detached")]
        return len(events) == 2 and [(e["kind"], e["branch"], e["session"]) for e in events]

    assert wait_until(read_detached_results) == [("merge", "hold", "s1"), ("refusal", "bad", None)]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_signalled_leader_terminates_its_check_and_does_not_land(project, signal_number):
    project.create_branch("hold")
    project.create_branch("good")
    leader = project.start_caller("hold")
    check = project.wait_for_blocked_check()
    follower = project.start_queued_caller("good")
    leader.send_signal(signal_number)
    assert wait_for_result(follower)["merged"]
    assert has_exited(check)
    assert "hold" not in project.list_files()


def test_queue_cancels_check_when_waiting_caller_is_killed(project):
    project.create_branch("first", {"hold": "", "bad": ""})
    project.create_branch("good")
    project.create_branch("hold")
    first = project.start_caller("first")
    project.wait_for_blocked_check()
    good, hanging = project.start_queued_caller("good"), project.start_queued_caller("hold")
    hanging.send_signal(signal.SIGSTOP)  # The other caller must become the leader.
    os.waitpid(hanging.pid, os.WUNTRACED)
    first.kill()
    project.wait_for_blocked_check()
    hanging.kill()
    assert wait_for_result(good)["merged"]
    assert "hold" not in project.list_files()


def test_check_timeout_refuses_branch_and_queue_continues(unconfigured_project):
    project = unconfigured_project
    project.configure_commands(f"test ! -e hang || {HANG_SCRIPT}", merge_toml="timeout = 900")
    project.create_branch("hang")
    project.create_branch("good")
    timed_out, good = project.merge_with_simulated_clock("hang", "good")
    assert timed_out["reason"] == "checks-failed"
    assert "timed out after 900 s" in timed_out["message"]
    assert good["merged"]
    assert has_exited(int((project.home / "pid").read_text()))


def test_merge_commit_has_identity_of_its_caller(project):
    for name in ("hold", "a", "b"):
        project.create_branch(name)
    project.start_caller("hold")
    project.wait_for_blocked_check()
    callers = [project.start_queued_caller(n, env={"GIT_AUTHOR_NAME": f"Agent {n}"}) for n in "ab"]
    project.unblock_checks()
    commits = [wait_for_result(caller)["commit"] for caller in callers]
    assert [project.run_git("log", "-1", "--format=%an", c) for c in commits] == [
        "Agent a",
        "Agent b",
    ]


def test_squash_creates_one_commit_with_all_messages(unconfigured_project):
    project = unconfigured_project.configure_check('strategy = "squash"')
    start = project.get_tip()
    work = project.create_worktree("work")
    work.commit({"a": ""}, "Add a")
    tip = work.commit({"b": ""}, "Add b")
    project.merge_branches("work")
    assert project.run_git("log", "-1", "--format=%P") == start
    assert project.run_git("log", "-1", "--format=%B") == "Add a\n\n* Add b"
    assert not work.path.exists()
    assert project.merge_for_reasons(tip) == ["nothing-to-merge"]


def test_merge_commit_is_signed_when_configured(project, home):
    project.run(require_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", home / "key")
    project.run_shell("git config gpg.format ssh; git config commit.gpgsign true")
    project.create_branch("good")
    project.run_git("config", "user.signingkey", home / "absent")
    assert project.merge_for_reasons("good") == ["not-ready"]
    project.run_git("config", "user.signingkey", home / "key")
    project.merge_branches("good")
    assert "BEGIN SSH SIGNATURE" in project.run_git("cat-file", "commit", "main")


@pytest.mark.parametrize("checked_out", [True, False])
def test_merge_drivers_of_target_are_used(project, checked_out):
    project.run_git("branch", "old")
    project.run_git("config", "merge.both.driver", "sh both.sh %A %B")
    project.create_branch("theirs", {"README": "theirs\n"})
    project.commit(
        {"README": "ours\n", ".gitattributes": "README merge=both\n", "both.sh": 'cat "$2" >> "$1"'}
    )
    if not checked_out:
        project.run_git("switch", "old")
    project.merge_branches("theirs")
    assert project.run_git("show", "main:README") == "ours\ntheirs"


def test_merge_works_in_bare_sha256_repository(tmp_path, home):
    Project(Checkout.init(tmp_path / "seed", "--object-format=sha256"), home).configure_check()
    Checkout(tmp_path).run_git("clone", "-q", "--bare", "seed", "app.git")
    project = Project(Checkout(tmp_path / "app.git"), home)
    project.run_wtt("trust")
    project.create_branch("good")
    project.create_branch("bad")
    assert project.merge_for_reasons("bad", "good") == ["checks-failed", None]
    assert "good" in project.list_files()


def test_merge_accepts_worktree_directory_name(project):
    worktree = project.create_worktree("feat/x")
    worktree.commit({"x": ""})
    assert worktree.path.name == "feat-x"
    (result,) = project.merge_branches("feat-x")
    assert (result["branch"], result["merged"]) == ("feat/x", True)


def test_leave_flag_removes_worktree_that_merge_started_in(project):
    worktree = project.create_worktree("work")
    worktree.commit({"work": ""})
    worktree.run_wtt("merge", "--leave")
    assert not worktree.path.exists()


def test_unapproved_new_clone_is_not_reported_as_a_change(project):
    project.create_branch("good")
    (project / ".git/worktree-tools/approved.json").unlink()
    (result,) = project.merge_branches("good", status=1)
    assert result["reason"] == "untrusted"
    assert "has not been approved in this clone" in result["message"]
