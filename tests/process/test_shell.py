import os
import shlex
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from tests.support import has_exited, run_program, wait_until
from worktree_tools.process import inspection
from worktree_tools.process.inspection import find_processes_in_directories
from worktree_tools.process.shell import run_shell_command, terminate_command_processes
from worktree_tools.process.spawning import quote_shell_word
from worktree_tools.progress import ProgressReporter


def build_spawn_command(popen_options):
    code = f"import subprocess; print(subprocess.Popen(['/bin/sleep', '600'], {popen_options}).pid)"
    return shlex.join([sys.executable, "-c", code]) + " >> pids"


START_BACKGROUND_PROCESSES = "; ".join(
    [
        "sleep 600 & echo $! >> pids",
        build_spawn_command("start_new_session=True"),
        build_spawn_command("env={}, process_group=0"),
    ]
)


def run_command(directory, command, **options):
    log_path = directory / f"{os.urandom(4).hex()}.log"
    return run_shell_command(command, cwd=directory, env=os.environ, log_path=log_path, **options)


def read_pids(directory):
    return list(map(int, (directory / "pids").read_text().split()))


def test_output_is_logged_and_streamed(tmp_path):
    chunks = []

    class RecordingReporter(ProgressReporter):
        report_output = staticmethod(chunks.append)

    command = "seq 100000; echo oops > /dev/stderr; exit 4"
    result = run_command(tmp_path, command, progress=RecordingReporter())
    assert (result.format_status(), result.read_output_tail(2)) == ("exit 4", "100000\noops")
    assert len(b"".join(chunks).split()) == 100001
    assert result.log_path.read_bytes().endswith(b"".join(chunks))


@pytest.mark.parametrize("last_command", ["true", "false"])
def test_finished_command_leaves_no_process(tmp_path, last_command):
    command = f"{START_BACKGROUND_PROCESSES}; {last_command}"
    run_command(tmp_path, command, keep_background_processes=last_command == "false")
    assert list(map(has_exited, read_pids(tmp_path))) == [True] * 3


def test_timeout_sends_sigterm_and_then_sigkill(tmp_path):
    command = "trap '' TERM; sleep 600 & echo $! > pids; trap ': > trapped' TERM; : > ready; wait"
    result = run_command(
        tmp_path,
        command,
        timeout=1,
        check_cancelled=lambda: wait_until((tmp_path / "ready").exists),
    )
    assert result.format_status() == "timed out"
    assert (tmp_path / "trapped").exists()
    assert has_exited(*read_pids(tmp_path))


def test_command_that_a_trap_starts_is_not_sent_sigterm(tmp_path, monkeypatch):
    def identify_and_record(pid):
        (tmp_path / f"found-{pid}").touch()
        return identify_process(pid)

    def release_cleanup(seconds):
        if (tmp_path / "pids").exists() and (tmp_path / f"found-{read_pids(tmp_path)[0]}").exists():
            (tmp_path / "go").touch()
        time.sleep(seconds)

    def interrupt_when_ready():
        if (tmp_path / "ready").exists():
            raise KeyboardInterrupt

    # The cleanup command completes only after a search has found it and has sent its signals.
    identify_process = inspection.identify_process
    monkeypatch.setattr(inspection, "identify_process", identify_and_record)
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=release_cleanup)
    monkeypatch.setattr(inspection, "time", clock)
    monkeypatch.setattr(inspection, "TERMINATION_TIMEOUT_SECONDS", 60)
    (tmp_path / "cleanup").write_text(
        "echo $$ > new; mv new pids; until [ -e go ]; do sleep 0.02; done; : > completed"
    )
    command = "trap 'sh cleanup; exit' TERM; : > ready; while :; do sleep 0.02; done"
    with pytest.raises(KeyboardInterrupt):
        run_command(tmp_path, command, check_cancelled=interrupt_when_ready)
    assert (tmp_path / "completed").exists()


def test_cancellation_terminates_process_tree(tmp_path):
    def interrupt_when_ready():
        if (tmp_path / "ready").exists():
            raise KeyboardInterrupt

    command = f"{START_BACKGROUND_PROCESSES}; touch ready; sleep 600"
    with pytest.raises(KeyboardInterrupt):
        run_command(tmp_path, command, check_cancelled=interrupt_when_ready)
    assert list(map(has_exited, read_pids(tmp_path))) == [True] * 3


def test_kept_daemon_writes_to_log_and_outlives_later_commands(tmp_path):
    daemon = "(until [ -e go ]; do sleep 0.02; done; echo $((6 * 7)); sleep 600; :) &"
    result = run_command(tmp_path, f"{daemon} echo $! > pids", keep_background_processes=True)
    run_command(tmp_path, "touch go")
    wait_until(lambda: result.read_output_tail(1) == "42")
    assert not has_exited(*read_pids(tmp_path))
    terminate_command_processes(tmp_path)
    assert has_exited(*read_pids(tmp_path))


def test_log_over_size_limit_keeps_end_of_output(tmp_path):
    result = run_command(tmp_path, "head -c 80000000 /dev/zero; echo; echo end")
    assert result.log_path.stat().st_size < 20_000_000
    assert result.read_output_tail(1) == "end"
    result.log_path.unlink()


@pytest.mark.parametrize("error", [SystemError, OSError])
def test_process_that_exits_during_query_is_skipped(tmp_path, monkeypatch, error):
    def raise_error(process):
        raise error

    monkeypatch.setattr(psutil.Process, "environ", raise_error)
    monkeypatch.setattr(psutil.Process, "cwd", raise_error)
    assert run_command(tmp_path, "true").succeeded
    assert find_processes_in_directories([tmp_path]) == {tmp_path: []}


def test_command_succeeds_and_group_is_killed_when_process_list_is_denied(tmp_path, monkeypatch):
    def deny_listing():
        raise PermissionError

    monkeypatch.setattr(psutil, "pids", deny_listing)
    assert run_command(tmp_path, "sleep 600 & echo $! > pids").succeeded
    wait_until(lambda: has_exited(*read_pids(tmp_path)))


@pytest.mark.parametrize("word", ["-x y", "it's $(pwd)", "caf\udce9", "a\tb%s\\n'1", "\x1b[2J"])
def test_quoted_word_reaches_program_unchanged(tmp_path, word):
    quoted = quote_shell_word(word)
    assert quoted.isprintable()
    assert run_program("sh", "-c", f"printf %s {quoted}", cwd=tmp_path).stdout == word


def test_loader_variables_reach_the_command_although_the_shell_drops_them(tmp_path, monkeypatch):
    start_process = subprocess.Popen

    def start_like_macos(args, env=None, **options):
        env = env and {name: value for name, value in env.items() if not name.startswith("DYLD_")}
        return start_process(args, env=env, **options)

    monkeypatch.setattr(subprocess, "Popen", start_like_macos)
    monkeypatch.setenv("DYLD_LIBRARY_PATH", "/it's a/$path")
    result = run_command(tmp_path, "printenv DYLD_LIBRARY_PATH")
    assert result.read_output_tail(1) == "/it's a/$path"


def test_lowering_the_priority_continues_if_a_sandbox_denies_it(tmp_path):
    code = """if True:
        import os
        from unittest.mock import Mock
        from worktree_tools.process.inspection import lower_own_priority
        os.nice = Mock(side_effect=PermissionError)
        lower_own_priority()
        print(os.nice.call_count)
    """
    assert run_program(sys.executable, "-c", code, cwd=tmp_path).stdout == "1\n"
