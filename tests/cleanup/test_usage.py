"""Processes and hooks that use a worktree. Every process here is started by the test."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from tests.cleanup.scenarios import create_merged_worktree, get_keep_reasons, read_snapshot
from tests.support import BIN_DIRECTORY, require_program, skip_or_fail, wait_until
from worktree_tools.process.inspection import identify_process
from worktree_tools.storage.sessions import Session, SessionStore

pytestmark = pytest.mark.usefixtures("no_worker")


@contextmanager
def run_server(directory):
    """Start a process tree without a terminal, and yield it with the pid of its child."""
    script = "sleep 600 & echo $!; wait"
    options = {"cwd": directory, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(["sh", "-c", script], **options) as process:
        try:
            yield process, int(process.stdout.readline())
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def run_terminal_shell(directory, line, marker):
    """Type `line` into an interactive shell, and wait until it has written `marker`."""
    controller, terminal = os.openpty()
    login = "import os; os.login_tty(0); os.execlp('bash', 'bash', '--norc', '-i')"
    with subprocess.Popen([sys.executable, "-c", login], cwd=directory, stdin=terminal) as shell:
        os.close(terminal)
        try:
            os.write(controller, f"{line}\n".encode())
            wait_until(lambda: marker.exists() and marker.read_text())
            yield shell
        finally:
            os.close(controller)
            shell.send_signal(signal.SIGHUP)


@pytest.mark.parametrize("command", [["remove", "fix"], ["clean"]])
def test_stop_terminates_background_process_tree(repo, command):
    worktree = create_merged_worktree(repo)
    with run_server(worktree) as (server, child_pid):
        assert repo.run_json(*command, status=None)["kept"][0]["reason"] == "in-use"
        assert len(repo.run_json("clean", "--stop", "--dry-run")["removed"]) == 1
        assert server.poll() is None
        assert len(repo.run_json(*command, "--stop")["removed"]) == 1
        assert (server.wait(60), identify_process(child_pid)) == (-signal.SIGTERM, None)


def test_stop_terminates_nothing_in_worktree_that_is_kept_for_another_reason(repo):
    worktree = create_merged_worktree(repo)
    worktree.write_files({"draft": "x"})
    with run_server(worktree) as (server, _):
        assert repo.run_json("remove", "--stop", "fix", status=1)["error"]["code"] == "dirty"
        assert server.poll() is None


def test_stop_does_not_terminate_agent_whose_session_is_elsewhere(repo):
    with run_server(create_merged_worktree(repo)) as (agent, _):
        store = SessionStore(read_snapshot(repo).database)
        store.add_session(
            Session(store, "s1", "Task", repo.path, process=identify_process(agent.pid))
        )
        assert repo.run_json("remove", "--stop", "fix", status=1)["error"]["code"] == "in-use"
        assert agent.poll() is None


@pytest.mark.parametrize(
    ("line", "is_stopped"),
    [
        ("cd $W; echo $$ > $M", False),
        ("sh -c 'cd $W; echo $$ > $M; exec sleep 600'", False),
        ("sh -c 'cd $W; echo $$ > $M; exec sleep 600' &", True),
    ],
    ids=["shell", "foreground-job", "background-job"],
)
def test_stop_terminates_only_background_jobs_of_terminal(
    repo, tmp_path, monkeypatch, line, is_stopped
):
    require_program("ps")
    monkeypatch.setenv("W", str(create_merged_worktree(repo).path))
    monkeypatch.setenv("M", str(marker := tmp_path / "pid"))
    with run_terminal_shell(repo, line, marker) as shell:
        assert bool(repo.run_json("clean", "--stop")["removed"]) == is_stopped
        assert (identify_process(int(marker.read_text())) is None) == is_stopped
        assert shell.poll() is None


def test_worktree_whose_virtualenv_runs_pre_commit_hook_is_kept(repo):
    worktree = create_merged_worktree(repo)
    worktree.run(sys.executable, "-m", "venv", "--without-pip", ".venv")
    search_path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    worktree.run(worktree / ".venv/bin/python", "-m", "pre_commit", "install", env=search_path)
    [kept] = repo.run_json("clean")["kept"]
    assert (kept["reason"], "pre-commit install" in kept["detail"]) == ("in-use", True)
    repo.run(require_program("pre-commit"), "install")
    assert get_keep_reasons(repo) == {"fix": None}


def test_clean_in_pid_namespace_keeps_worktree(repo):
    worktree = create_merged_worktree(repo)
    sandbox = [require_program("bwrap"), "--dev-bind", "/", "/", "--unshare-pid", "--proc", "/proc"]
    if repo.run(*sandbox, "true", status=None).returncode:
        skip_or_fail("needs permission to create a PID namespace")
    assert "sandbox hides" in repo.run(*sandbox, BIN_DIRECTORY / "wtt", "clean").stdout
    assert worktree.path.exists()
    assert len(repo.run_json("clean")["removed"]) == 1


def test_worktree_is_kept_if_sandbox_denies_working_directories(repo):
    sandbox = (require_program("unshare"), "--user", "--map-root-user")
    if repo.run(*sandbox, "true", status=None).returncode:
        skip_or_fail("needs user namespaces")
    create_merged_worktree(repo)
    output = repo.run(*sandbox, BIN_DIRECTORY / "wtt", "clean").stdout
    assert "hides the processes" in output
    assert get_keep_reasons(repo) == {"fix": None}
