import json
import os
import signal

import psutil
import pytest

from tests.merge.projects import Project, wait_for_result
from tests.support import Checkout, has_exited, wait_until


def test_tracked_change_in_target_refuses_merge_and_untracked_file_does_not(project):
    project.create_branch("good")
    project.write_files({"README": "edited", "notes": "mine"})
    assert project.merge_for_reasons("good") == ["target-dirty"]
    assert (project / "README").read_text() == "edited"
    project.run_git("restore", "README")
    assert project.merge_for_reasons("good") == [None]


@pytest.mark.parametrize("name", [".env", "untracked"])
def test_untracked_file_at_merged_path_refuses_only_that_branch(project, name):
    project.create_branch("theirs", {name: "theirs"})
    project.create_branch("good")
    project.write_files({name: "mine"})
    assert project.merge_for_reasons("theirs", "good") == ["target-dirty", None]
    assert (project / name).read_text() == "mine"


def test_merge_replaces_file_with_directory_and_directory_with_file(project):
    project.commit({"directory/a": "a", "file": "b"})
    project.create_branch(
        "swap", {"directory/a": None, "file": None, "directory": "c", "file/d": "d"}
    )
    assert project.merge_for_reasons("swap") == [None]


def test_file_created_in_target_during_check_is_not_overwritten(project):
    project.create_branch("hold", {"hold": "", ".env": "theirs"})
    caller = project.start_caller("hold")
    project.wait_for_blocked_check()
    project.write_files({".env": "mine"})
    project.unblock_checks()
    assert wait_for_result(caller)["reason"] == "target-dirty"
    assert (project / ".env").read_text() == "mine"


def test_merge_is_refused_during_rebase_of_target(project):
    project.create_branch("good")
    project.create_branch("clash", {"README": "theirs"})
    project.commit({"README": "ours"})
    project.run_git("rebase", "clash", status=1)
    before = project.read_state()
    assert project.merge_for_reasons("good") == ["operation-in-progress"]
    assert project.read_state() == before
    project.run_git("rebase", "--abort")


@pytest.mark.parametrize("linked", [True, False])
def test_target_moves_when_in_linked_worktree_or_not_checked_out(project, linked):
    project.create_branch("good")
    project.run_git("switch", "-c", "elsewhere")
    if linked:
        project.run_git("worktree", "add", "../target", "main")
    project.merge_branches("good")
    assert "good" in project.list_files()
    assert not project.run_git("status", "--porcelain")
    assert (project / "../target/good").exists() == linked


def test_merge_settings_of_user_do_not_affect_fast_forward(any_git, project):
    project.create_branch("good")
    project.run_git("config", "branch.main.mergeOptions", "--squash --no-commit --no-ff")
    project.run_shell("git config merge.ff false; git config merge.autostash true")
    assert project.merge_branches("good")[0]["commit"] == project.get_tip()
    assert not project.run_git("status", "--porcelain")


def test_index_lock_of_another_process_is_not_deleted(project):
    project.create_branch("good")
    (project / ".git/index.lock").touch()
    (result,) = project.merge_branches("good", status=1)
    assert "index.lock" in result["message"]
    assert (project / ".git/index.lock").exists()


def test_push_updates_remote_and_rejected_push_keeps_merge_local(unconfigured_project, origin):
    project = unconfigured_project.configure_check("push = true")
    project.create_branch("a")
    project.create_branch("b")
    assert project.merge_branches("a")[0]["pushed"]
    pushed = project.get_tip()
    assert origin.run_git("rev-parse", "main") == pushed
    origin.write_files({"hooks/pre-receive": "#!/bin/sh\necho protected >&2; exit 1\n"})
    (origin / "hooks/pre-receive").chmod(0o755)
    (result,) = project.merge_branches("b", status=1)
    assert (result["merged"], result["pushed"]) == (True, False)
    assert "only local" in result["message"]
    assert "protected" in result["message"]
    assert (project.get_tip(), origin.run_git("rev-parse", "main")) == (result["commit"], pushed)


def test_push_timeout_keeps_merge_local(unconfigured_project, origin):
    project = unconfigured_project
    # With no check and no new commit, no step that must succeed is under the timeout.
    project.configure('[merge]\npush = true\ntimeout = 1\nstrategy = "rebase"')
    project.create_branch("a")
    wait = 'while [ -d "$HOME" ] && [ ! -e "$HOME/go" ]; do sleep 0.02; done'
    origin.write_files({"hooks/pre-receive": f"#!/bin/sh\n{wait}; exit 1\n"})
    (origin / "hooks/pre-receive").chmod(0o755)
    (result,) = project.merge_branches("a", status=1)
    assert (result["merged"], result["pushed"]) == (True, False)
    assert "timed out" in result["message"]


def test_unapproved_push_setting_does_not_push(project, origin):
    before = origin.run_git("rev-parse", "main")
    project.run_shell("echo 'push = true' >> .worktree-tools.toml; git commit -qam push")
    project.create_branch("good")
    assert "wtt trust" in project.merge_branches("good")[0]["message"]
    assert origin.run_git("rev-parse", "main") == before


@pytest.fixture
def blocked_git_pid(project, home):
    """The git process of a killed leader. It has written `a` and README, but not `z`."""
    pause = f"""
        if [ "$PWD" = '{project.path}' ] && [ ! -e "$HOME/go" ]; then
            echo $PPID > "$HOME/pid.new" && mv "$HOME/pid.new" "$HOME/holding"
            until [ -e "$HOME/go" ]; do sleep 0.02; done
        fi
        echo chatter >&2; cat
    """
    project.run_git("config", "filter.slow.smudge", pause)
    project.commit({".gitattributes": "z filter=slow\n", "deleted": "old"})
    project.create_branch("work", {"README": "new", "a": "a", "z": "z", "deleted": None})
    project.create_branch("good")
    leader = project.start_caller("work")
    git = project.wait_for_blocked_check()
    assert (project / "a").exists()
    leader.kill()
    return git


def test_fast_forward_completes_after_leader_is_killed(project, blocked_git_pid):
    follower = project.start_caller("good")
    project.unblock_checks()
    assert wait_for_result(follower)["merged"]
    assert {"a", "z", "good"} <= project.list_files()
    assert not project.run_git("status", "--porcelain")
    logged = [
        event["branch"] for event in project.run_json("log")["events"] if event["kind"] == "merge"
    ]
    assert logged == ["work", "good"]


@pytest.mark.parametrize("edited", [False, True])
def test_killed_fast_forward_is_rolled_back_except_for_user_edits(project, blocked_git_pid, edited):
    assert psutil.Process(blocked_git_pid).name() == "git"
    os.killpg(blocked_git_pid, signal.SIGKILL)
    wait_until(lambda: has_exited(blocked_git_pid))
    project.unblock_checks()
    if edited:
        project.write_files({"README": "the user's edit"})
    assert project.merge_for_reasons("good") == ["target-dirty" if edited else None]
    assert project.run_git("status", "--porcelain") == ("M README" if edited else "")
    assert (project / "README").read_text() == ("the user's edit" if edited else "hello\n")
    assert "a" not in project.list_files()


def test_infinite_timeout_does_not_break_push(unconfigured_project, origin):
    project = unconfigured_project.configure_check("push = true\ntimeout = inf")
    project.create_branch("good")
    assert project.merge_branches("good")[0]["pushed"]


def test_pending_update_of_earlier_release_is_recovered(project):
    old_commit, tip = project.get_tip(), project.create_branch("work")
    project.create_branch("good")
    project.run_git("merge", "--ff-only", "work")
    request = {"number": 0, "branch": "work", "tip": tip, "path": str(project.path), "identity": {}}
    request |= {"dry_run": False, "detached": True, "session": "s1", "ticket": "17-abcdef"}
    results = [{"request": request, "result": {"branch": "work", "merged": True, "commit": tip}}]
    update = {"format": 2, "target": "main", "old": old_commit, "new": tip, "push": False}
    document = json.dumps(update | {"results": results})
    project.write_files({".git/worktree-tools/landing.json": document})
    project.merge_branches("good")
    events = [event for event in project.run_json("log")["events"] if event["kind"] == "merge"]
    assert [(e["branch"], e.get("session")) for e in events] == [("work", "s1"), ("good", None)]


def test_update_that_fills_the_disk_is_rolled_back(small_disk, tmp_path, home):
    project = Project(Checkout.init(tmp_path / "app-worktrees/app"), home)
    files = {f"large{digit}": str(digit) * 400_000 for digit in range(3)}
    project.create_branch("work", files | {"README": "changed"})
    disk = os.statvfs(project)
    small_disk((disk.f_blocks - disk.f_bfree) * disk.f_frsize + 700_000)
    assert project.merge_for_reasons("work") == ["not-ready"]
    assert not project.run_git("status", "--porcelain")
    small_disk("20m")
    assert project.merge_for_reasons("work") == [None]
    assert not project.run_git("status", "--porcelain")
