"""The gate for rebases, pushes and fetches, for upstreams, and after a kill."""

import os
import re
import signal
import subprocess

import pytest

from tests.git_hooks.helpers import list_events
from tests.merge.projects import Project
from tests.support import Checkout, run_program, skip_or_fail, wait_until
from worktree_tools.git_hooks.installer import install_hooks
from worktree_tools.git_hooks.repair import InstallationKind
from worktree_tools.repository import read_repository_snapshot


@pytest.fixture
def gated_project(any_git, project):
    project.create_branch("bad")
    project.create_branch("good")
    project.run_wtt("install")
    return project


def assert_refused(project, script, expected_text="the file is bad"):
    state = project.read_state(), project.run_git("branch", "--show-current")
    result = project.run_shell(script, status=None)
    assert result.returncode != 0, script
    assert expected_text in result.stderr, result.stderr
    assert (project.read_state(), project.run_git("branch", "--show-current")) == state, script


def test_rebase_onto_failing_branch_is_refused_before_files_change(gated_project):
    project = gated_project
    assert_refused(project, "git rebase bad")
    project.commit({"local": ""})
    assert_refused(project, "git pull --rebase . bad")
    project.run_git("switch", "-qc", "side")
    assert_refused(project, "git -c alias.rb=rebase -C . rb bad main")
    run_count = len(project.list_check_runs())
    project.run_git("rebase", "good", "main")
    assert {"good", "local"} <= project.list_files()
    assert len(project.list_check_runs()) == run_count + 1


@pytest.mark.parametrize("option", ["--no-verify", "--interactive", "--apply --no-verify"])
def test_unpredictable_rebase_is_refused_before_target_moves(option, gated_project):
    project = gated_project
    tip = project.commit({"local": ""})
    result = project.run_shell(f"git rebase {option} bad", status=None)
    assert project.get_tip() == tip
    project.run_shell(re.search(r"run `(git rebase --(abort|quit).*?)`", result.stderr)[1])
    assert (project.run_git("branch", "--show-current"), project.get_tip()) == ("main", tip)


def test_refused_rebase_keeps_autostash_and_can_be_fixed(gated_project):
    project = gated_project
    project.commit({"local": ""})
    project.write_files({"README": "edited"})
    project.run_git("rebase", "--autostash", "bad", status=128)
    project.run_shell("git rm -q bad; git commit -qm fix; git rebase --continue")
    assert project.run_git("merge-base", "main", "bad") == project.get_tip("bad")
    assert (project / "README").read_text() == "edited"


def test_push_and_fetch_into_target_are_checked(gated_project):
    project = gated_project
    worktree = project.add_worktree("task", "bad")
    project.run_git("config", "receive.denyCurrentBranch", "updateInstead")
    assert_refused(project, f"git -C '{worktree.path}' push --no-verify . HEAD:main")
    assert_refused(project, "git fetch --update-head-ok . bad:main")
    project.run_git("switch", "-qc", "side")
    assert_refused(project, "git fetch . +bad:refs/heads/main")
    project.run_git("push", ".", "good:main")
    assert project.get_tip() == project.get_tip("good")
    assert len(project.list_check_runs()) == 4


def test_own_history_resets_and_upstream_are_not_checked(gated_project, origin, tmp_path):
    project = gated_project
    project.run_git("clone", "-q", origin, tmp_path / "laptop")
    laptop = Checkout(tmp_path / "laptop")
    laptop.commit({"bad": "upstream"})
    laptop.run_git("push")
    project.run_shell("""
        git switch -qc side; git fetch origin main:main; git branch -f main bad
        git pack-refs --all; git checkout -B main side
        touch one; git add one; git commit -m one; git commit --amend -m two
        git rebase --force-rebase HEAD^; git rebase --apply origin/main
        git pull --rebase; git reset --hard origin/main
        git switch side
    """)
    laptop.commit({"more": ""})
    laptop.run_git("push", project, "main")
    assert {"bad", "more"} <= project.list_files()
    assert not project.list_check_runs()


def test_other_branch_of_remote_is_checked(gated_project, origin):
    gated_project.run_git("switch", "-qc", "side")
    assert_refused(gated_project, "git fetch origin bad:main")


def test_remote_named_upstream_is_trusted_like_origin(project, origin, tmp_path):
    project.run_git("clone", "-q", origin, tmp_path / "original")
    original = Checkout(tmp_path / "original")
    original.commit({"news": ""})
    original.run_git("switch", "-qc", "feature")
    original.commit({"feature": ""})
    project.run_wtt("install")
    project.run_git("remote", "add", "--fetch", "upstream", original)
    project.run_git("merge", "--ff-only", "upstream/main")
    assert not project.list_check_runs()
    project.run_git("merge", "upstream/feature")
    assert len(project.list_check_runs()) == 1


def test_bare_clone_pulls_from_its_remote_without_checks(project, home, tmp_path):
    bare = tmp_path / "clone.git"
    project.run_git("clone", "-q", "--bare", "--origin=server", f"{project.path}/.git", bare)
    Checkout(bare).run_git("worktree", "add", "../main", "main")
    main = Project(Checkout(tmp_path / "main"), home)
    main.run_wtt("install")
    project.commit({"bad": ""})
    main.run_git("pull", "server", "main")
    main.commit({"local": ""})
    project.commit({"news": ""})
    main.run_git("pull", "--rebase", "server", "main")
    assert {"bad", "news", "local"} <= main.list_files()
    assert not main.list_check_runs()


def assert_one_event_for_each_skipped_route(project, env):
    start = project.get_tip()
    scripts = [
        "git merge bad",
        "git merge --no-ff bad",
        "git merge --no-ff --no-commit bad; git merge --continue",
        "git merge --squash bad; git commit -m squashed",
        "git rebase bad",
        "git switch --detach; git push . bad:main; git switch main",
        "git switch --detach; git fetch . bad:main; git switch main",
    ]
    for script in scripts:
        project.run_shell(f"{script}; git reset --hard {start}", env=env)
    project.run_shell("git merge --no-ff --no-commit bad; git merge --abort", env=env)
    project.run_shell("git switch -c side; git merge bad; git switch main", env=env)
    project.run_git("commit", "--allow-empty", "-m", "direct", env=env)
    project.merge_branches("good", env=env)
    events = list_events(project, "unchecked-merge")
    assert [event["branch"] for event in events] == ["bad"] * len(scripts)


def test_skipped_gate_records_one_event_for_each_route(gated_project):
    assert_one_event_for_each_skipped_route(gated_project, {"WTT_SKIP": "1"})


def test_skipped_pre_commit_id_records_one_event_for_each_route(any_git, project):
    """pre-commit would run no skipped id, so only the gate's own hooks are installed."""
    project.commit({".pre-commit-config.yaml": "- id: merge-checks\n"})
    install_hooks(read_repository_snapshot(project.path), InstallationKind.GATE_ONLY)
    project.create_branch("bad")
    project.create_branch("good")
    assert_one_event_for_each_skipped_route(project, {"SKIP": "ruff, merge-checks"})


@pytest.mark.parametrize(
    ("agent_variable", "has_hint"), [("UNRELATED", True), ("CLAUDE_CODE_CHILD_SESSION", False)]
)
def test_refusal_mentions_bypass_only_to_person(agent_variable, has_hint, project):
    project.create_branch("bad")
    project.run_wtt("install")
    controller, terminal = os.openpty()
    env = os.environ | {agent_variable: "1"}
    subprocess.run(["git", "merge", "bad"], cwd=project, env=env, stderr=terminal, check=False)
    os.close(terminal)
    output = b""
    while b"aborted by" not in output:
        output += os.read(controller, 65536)
    os.close(controller)
    assert (b"WTT_SKIP" in output) == has_hint


@pytest.mark.parametrize(
    "script", ["git merge hold", "git switch -q --detach; git fetch . hold:main"]
)
def test_killed_gate_leaves_no_lock(script, project):
    project.create_branch("hold")
    project.create_branch("good")
    project.run_wtt("install")
    options = {"cwd": project, "start_new_session": True, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["sh", "-c", script], **options) as process:
        project.wait_for_blocked_check()
        assert list(project.path.glob(".git/**/*.lock"))
        os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: not list(project.path.glob(".git/**/*.lock")))
    project.run_shell("git switch -q main; git merge good")


def test_next_command_removes_lock_if_watchdog_was_killed_too(project):
    project.create_branch("hold")
    project.create_branch("good")
    project.run_wtt("install")
    # Killing the first process of a PID namespace kills all the others at once, as a reboot does.
    prefix = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if run_program(*prefix, "true", cwd="/", status=None).returncode:
        skip_or_fail("needs permission to create a PID namespace")
    caller = project.start_caller("merge", "hold", program=[*prefix, "git"])
    project.wait_for_blocked_check()
    project.run_wtt("log")
    assert (project / ".git/ORIG_HEAD.lock").exists()
    caller.kill()
    wait_until(lambda: project.run_wtt("log") and not (project / ".git/ORIG_HEAD.lock").exists())
    project.run_git("merge", "good")


@pytest.mark.parametrize(
    "script", ["git merge pin", "git rebase pin", "git merge --squash pin; git commit -m pin"]
)
def test_submodule_follows_pin_landed_by_plain_git(script, project, tmp_path):
    project.run_git("config", "--global", "protocol.file.allow", "always")
    library = Checkout.init(tmp_path / "library")
    project.run_git("submodule", "add", library, "library")
    project.commit()
    pin = library.commit({"version": "2"})
    project.run_shell("""
        git switch -qc pin; git submodule update --remote; git commit -qam pin
        git switch -q main; git submodule update
    """)
    project.run_wtt("install")
    project.run_shell(script)
    assert project.run_git("-C", "library", "rev-parse", "HEAD") == pin
    assert project.run_git("status", "--porcelain") == ""


def test_rebase_in_bare_layout_is_checked_once_with_env_file(any_git, project, home, tmp_path):
    project.configure_commands("test -e .env", "sh check.sh")
    project.run_git("clone", "-q", "--bare", ".", tmp_path / "clone.git")
    Checkout(tmp_path / "clone.git").run_git("worktree", "add", "../main", "main")
    main = Project(Checkout(tmp_path / "main"), home)
    main.write_files({".env": "KEY=1\n"})
    main.run_wtt("install")
    main.create_branch("bad")
    main.create_branch("good")
    main.commit({"local": ""})
    assert_refused(main, "git rebase bad")
    main.run_git("rebase", "good")
    assert {"good", "local"} <= main.list_files()
    assert len(main.list_check_runs()) == 2
