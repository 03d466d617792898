import json
import os
import pty
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.agents.hook_client import HookClient
from tests.support import BIN_DIRECTORY, Checkout, wait_until

COMMIT = "echo 1 > a; git add a; git commit -qm a"
IN_PLACE = '[policy]\nworkflow = "current-branch"'


def run_task(checkout, script, *options, **settings):
    return checkout.run_wtt("run", *options, "--", "sh", "-ec", script, **settings)


def start_task(checkout, script, *options):
    args = [BIN_DIRECTORY / "wtt", "run", *options, "--", "sh", "-ec", script]
    return subprocess.Popen(args, cwd=checkout, text=True, stdin=-1, stdout=-1, stderr=-1)


def list_branches(repo):
    return repo.run_git("branch", "--format=%(refname:short)").split()


def test_task_runs_in_ready_worktree_and_reports_keep_reason(repo):
    repo.commit({"sub/file": ""})
    repo.write_files({".env": "A=1\n"})
    script = (
        f"cat ../.env; git branch --show-current; echo ${{PWD#$WTT_PATH}}; cat; {COMMIT}; exit 7"
    )
    options = ("--task", "42", "--name", "Fix l'été $(x)", "--merge")
    result = run_task(Checkout(repo / "sub"), script, *options, input="typed\n", status=7)
    assert result.stdout == "A=1\ntask-42-fix-l-ete-x\n/sub\ntyped\n"
    assert "Kept task-42-fix-l-ete-x (unmerged)" in result.stderr
    assert not (repo / "sub/a").exists()
    [session] = repo.run_json("session", "list")["sessions"]
    assert (session["title"], session["live"]) == ("Fix l'été $(x)", False)


def test_task_without_changes_deletes_only_its_own_branch(repo):
    repo.run_git("branch", "mine")
    run_task(repo, "mkdir __pycache__; echo '*' > __pycache__/.gitignore", "--name", "mine")
    assert "No such file" in repo.run_wtt("run", "--", "./absent", status=127).stderr
    assert list_branches(repo) == ["main", "mine"]
    assert len(repo.run_json("list")["worktrees"]) == 1


@pytest.mark.parametrize("name", ["untracked", ".env.ignored"])
def test_task_that_leaves_file_keeps_worktree(repo, name):
    result = repo.run_wtt("run", "--json", "--", "sh", "-c", f"echo noise; touch {name}")
    assert "noise" in result.stderr
    assert f"the task left {name}" in result.stdout


def test_concurrent_tasks_with_same_name_get_separate_worktrees(repo):
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(lambda _: run_task(repo, "touch a; pwd", "--name", "same").stdout, range(4))
        assert len(set(runs)) == 4


@pytest.mark.parametrize(
    ("script", "expected_text"),
    [
        (f"{COMMIT}; touch broken; git add .; git commit -qm b", "failed"),
        ("touch a", "uncommitted"),
    ],
)
def test_task_with_refused_merge_exits_1_and_keeps_worktree(repo, script, expected_text):
    repo.configure('[merge]\nchecks = ["test ! -e broken"]')
    before = repo.run_git("rev-parse", "main")
    assert expected_text in run_task(repo, script, "--merge", "--name", "work", status=1).stderr
    assert repo.run_git("rev-parse", "main") == before
    assert (repo / "../app-worktrees/work/a").exists()


def test_successful_task_is_merged_and_cleaned_up(repo):
    run_task(repo, COMMIT, "--merge")
    assert (repo / "a").exists()
    assert list_branches(repo) == ["main"]


def test_inplace_task_requires_policy(repo):
    refusal = run_task(repo, "touch a", "--isolation", "inplace", status=1).stderr
    assert "allow_inplace_write" in refusal
    assert not (repo / "a").exists()
    repo.configure("[policy]\nallow_inplace_write = true")
    repo.run_wtt("notes", "--session", "watcher")
    session = run_task(repo, "touch a; printf $WTT_SESSION", "--isolation", "inplace").stdout
    [note] = repo.run_json("notes", "--session", "watcher")["notes"]
    assert (note["paths"], note["session"]) == (["a"], session)


@pytest.mark.parametrize("kind", ["current-branch", "no commit", "no repository"])
def test_second_inplace_task_waits_for_lease(tmp_path, kind):
    directory = Checkout(tmp_path / "app")
    directory.path.mkdir()
    if kind == "current-branch":
        Checkout.init(directory.path).configure(IN_PLACE)
    elif kind == "no commit":
        directory.run_git("init", "-q")
    with start_task(directory, "echo up; cat; echo first >> order", "--name", "Slow one") as first:
        assert first.stdout.readline() == "up\n"
        assert "Slow one" in HookClient(directory, "agent").edit_file("a")
        with start_task(directory, "echo second >> order") as second:
            assert "Slow one" in second.stderr.readline()
            first.stdin.close()
    assert (directory / "order").read_text() == "first\nsecond\n"


def test_task_started_by_lease_holder_does_not_wait(repo):
    repo.configure(IN_PLACE)
    HookClient(repo, "parent").edit_file("a")
    run_task(repo, "touch b", env={"CLAUDE_CODE_SESSION_ID": "parent"}, timeout=60)
    assert '"parent"' in HookClient(repo, "other").edit_file("c")


def test_task_lease_outlasts_agent_turns_and_workflow_change(repo):
    with start_task(repo, "echo $WTT_SESSION $PWD; cat", "--name", "job") as process:
        session, path = process.stdout.readline().split()
        agent = HookClient(Checkout(path), "own-id", env={"WTT_SESSION": session})
        assert (
            agent.start_turn()
            == agent.edit_file("a")
            == agent.end_turn()
            == agent.end_session()
            == ""
        )
        assert '"job"' in HookClient(Checkout(path), "other").edit_file("b")
        assert (
            repo.run_json("session", "delete", session, status=1)["error"]["code"]
            == "session-running"
        )
        repo.configure(IN_PLACE)
        assert "Kept job (dirty)" in process.communicate()[1]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_task_forwards_signals_to_command(repo, signal_number):
    args = [BIN_DIRECTORY / "wtt", "run", "--", "sh", "-c", "echo up; exec cat"]
    with subprocess.Popen(args, cwd=repo, stdin=-1, stdout=-1, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        assert process.wait() == 128 + signal_number
    assert list_branches(repo) == ["main"]


def test_task_command_keeps_terminal_and_receives_one_sigint(repo):
    program = (
        # A handler would not run if the signal arrived just before `input` blocks.
        "import os, signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]);"
        "print('up', os.tcgetpgrp(0) == os.getpgrp()); signal.sigwait([signal.SIGINT]);"
        "print('got'); input(); sys.exit(41 + len(signal.sigpending()))"
    )
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    controller, terminal = pty.openpty()
    args = [
        sys.executable,
        "-c",
        login,
        BIN_DIRECTORY / "wtt",
        "run",
        "--",
        sys.executable,
        "-c",
        program,
    ]
    with (
        subprocess.Popen(args, cwd=repo, stdin=terminal) as process,
        open(controller, "r+b", 0) as screen,
    ):
        assert wait_until(lambda: screen.readline().partition(b"up ")[2]) == b"True\r\n"
        screen.write(b"\x03")
        wait_until(lambda: b"got" in screen.readline())
        screen.write(b"\n")
        assert process.wait() == 41
    os.close(terminal)


def test_read_only_task_is_refused_unless_hooks_enforce_it(repo, tmp_path):
    claude = tmp_path / "claude"
    claude.write_text("#!/bin/sh\nwtt agent claude\n")
    claude.chmod(0o755)

    def get_refusal(*args):
        error = repo.run_wtt("run", "--read-only", "--", *args, status=1)
        assert "Read-only mode cannot be enforced" in error.stderr
        return error.stderr

    assert "does not run our hooks" in get_refusal("touch", "a")
    assert "wtt install --agent claude" in get_refusal(claude)
    repo.run_wtt("install", "--agent", "claude")
    assert "--bare" in get_refusal(claude, "--bare")
    agent = HookClient(repo, "own-id")
    payload = agent.build_payload("PreToolUse", **agent.build_edit_call("a"))
    assert "read-only" in repo.run_wtt("run", "--read-only", "--", claude, input=payload).stdout
    assert list_branches(repo) == ["main"]


def test_task_runs_and_merges_in_bare_repository(repo, tmp_path):
    repo.run_git("clone", "-q", "--bare", ".", tmp_path / "bare.git")
    bare = Checkout(tmp_path / "bare.git")
    run_task(bare, COMMIT, "--merge")
    assert bare.run_git("show", "main:a") == "1"
    assert len(bare.run_json("session", "list", "--all")["sessions"]) == 1


def test_task_named_like_remote_branch_starts_from_target(repo, origin):
    repo.run_shell("git switch -qc develop; touch unreleased; git add .; git commit -qm develop")
    repo.run_shell("git push -q origin develop; git switch -q main; git branch -qD develop")
    run_task(repo, COMMIT, "--name", "develop", "--merge")
    assert (repo / "a").exists()
    assert not (repo / "unreleased").exists()


def test_task_runs_in_existing_worktree_under_its_lease_and_keeps_it(repo):
    worktree = repo.create_worktree("own")
    with start_task(repo, "echo $PWD; cat", "--in", "own") as process:
        assert process.stdout.readline() == f"{worktree.path}\n"
        assert "is writing" in HookClient(worktree, "other").edit_file("a")
    assert worktree.path.exists()
    assert "allow_inplace_write" in run_task(worktree, "true", "--in", "main", status=1).stderr
    assert "No worktree" in run_task(repo, "true", "--in", "absent", status=1).stderr
    run_task(repo, COMMIT, "--in", "own", "--merge")
    assert (repo / "a").exists()


def test_task_in_existing_worktree_can_be_undone(repo):
    worktree = repo.add_worktree("own")
    worktree.write_files({"draft": "1"})
    run_task(repo, "git clean -fdq", "--in", "own")
    worktree.run_wtt("undo")
    assert (worktree / "draft").read_text() == "1"


def test_refused_merge_is_retried_with_feedback_file_and_note(repo, tmp_path):
    repo.configure('[merge]\nchecks = ["echo $((6 * 7)) errors; test ! -e broken"]')
    script = f"""
        if [ -z "${{WTT_FEEDBACK-}}" ]; then touch broken a; else
            cp "$WTT_FEEDBACK" {tmp_path}/feedback; git rm -q broken
            wtt notes --json > {tmp_path}/notes; wtt notes > {tmp_path}/later
        fi
        git add .; git commit -qm work
    """
    run_task(repo, script, "--merge", "--retries", "3", env={"WTT_FEEDBACK": "/inherited"})
    assert ((repo / "a").exists(), (repo / "broken").exists()) == (True, False)
    feedback = (tmp_path / "feedback").read_text()
    assert "checks-failed" in feedback
    assert "42 errors" in feedback
    note = json.loads((tmp_path / "notes").read_text())["notes"][0]
    assert (note["kind"], note["text"]) == ("feedback", feedback.strip())
    assert "42 errors" in note["message"]
    assert (tmp_path / "later").read_text() == ""


@pytest.mark.parametrize(("ending", "status", "run_count"), [("true", 1, 3), ("exit 7", 7, 1)])
def test_retries_stop_at_limit_or_when_command_fails(repo, ending, status, run_count):
    script = f"echo run; touch uncommitted; {ending}"
    result = run_task(repo, script, "--merge", "--retries", "2", status=status)
    assert result.stdout == "run\n" * run_count


@pytest.mark.parametrize("options", [["--retries", "1"], ["--in", "main", "--task", "1"]])
def test_contradictory_options_are_refused(repo, options):
    run_task(repo, "touch a", *options, status=2)
    assert list_branches(repo) == ["main"]


def test_session_list_hides_merged_task_unless_all(repo):
    run_task(repo, COMMIT, "--merge", "--name", "done")
    assert repo.run_json("session", "list")["sessions"] == []
    assert "done  [now, not running]" in repo.run_wtt("session", "list", "--all").stdout


def test_pull_request_workflow_pushes_task_and_advises_push(repo, origin):
    repo.configure('[merge]\nchecks = ["test -e a"]\n[policy]\nworkflow = "pull-request"')
    repo.run_git("push", "-q")
    script = (
        f'if [ -n "${{WTT_FEEDBACK-}}" ]; then {COMMIT}; else git commit --allow-empty -qm b; fi'
    )
    run_task(repo, script, "--name", "job", "--merge", "--retries", "1")
    assert origin.run_git("show", "job:a") == "1"
    assert not (repo / "a").exists()
    advice = HookClient(repo.path.parent / "app-worktrees/job", "s").start_session()
    assert "`wtt push --pr`" in advice
    assert "wtt merge" not in advice
