"""Running the user's shell commands with a log, a timeout and process-tree termination."""

import os
import selectors
import shlex
import signal
import subprocess
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from worktree_tools.process.inspection import get_process_environment, terminate_process_trees
from worktree_tools.progress import NULL_REPORTER, ProgressReporter

# Called repeatedly during a long operation, which it cancels by raising an exception.
type CancellationCheck = Callable[[], None]

_MAX_LOG_BYTES = 64 << 20
_POLL_INTERVAL_SECONDS = 0.05


class ShellResult(NamedTuple):
    command: str
    exit_status: int | None  # None after a timeout.
    log_path: Path
    log_offset: int  # Where the output of this command starts.

    @property
    def succeeded(self) -> bool:
        return self.exit_status == 0

    def format_status(self) -> str:
        return "timed out" if self.exit_status is None else f"exit {self.exit_status}"

    def read_output_tail(self, line_count: int = 20) -> str:
        with self.log_path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(self.log_offset if self.log_offset < size else 0, size - 8192))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-line_count:])


def run_shell_command(
    command: str,
    *,
    cwd: Path,
    env: Mapping[str, str],
    log_path: Path,
    timeout: float | None = None,
    progress: ProgressReporter = NULL_REPORTER,
    check_cancelled: CancellationCheck | None = None,
    keep_background_processes: bool = False,
) -> ShellResult:
    """Run `command` with /bin/sh, and append its output to `log_path`.

    Processes that it leaves are terminated, unless it succeeds with `keep_background_processes`.
    """
    deadline = time.monotonic() + (timeout or float("inf"))
    token = os.urandom(8).hex()
    with (
        log_path.open("ab", buffering=0) as log_file,
        subprocess.Popen(
            ["/bin/sh", "-c", _format_loader_exports(env) + command],
            cwd=cwd,
            env={**env, get_marker_variable(cwd): token},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as child,
    ):
        assert child.stdout
        output = _OutputCopier(child.stdout.fileno(), log_file, progress)
        exit_status, log_offset = None, log_file.tell()
        try:
            log_file.write(os.fsencode(f"$ {command}\n"))
            with _kill_group_on_parent_exit(child.pid):
                while exit_status is None and time.monotonic() < deadline:
                    if check_cancelled:
                        check_cancelled()
                    output.copy_available(_POLL_INTERVAL_SECONDS)
                    with suppress(subprocess.TimeoutExpired):
                        exit_status = child.wait(_POLL_INTERVAL_SECONDS if output.is_closed else 0)
        finally:
            if exit_status != 0 or not keep_background_processes:
                terminate_command_processes(cwd, token, child.pid)
                with suppress(OSError):  # Reaches the group where processes cannot be listed.
                    os.killpg(child.pid, signal.SIGKILL)
        output.copy_remaining()
    return ShellResult(command, exit_status, log_path, log_offset)


def get_marker_variable(cwd: Path) -> str:
    """Return the name of the variable that every process of a command run in `cwd` inherits.

    Nothing else links a daemon to the command once it has a new session and a new parent.
    """
    return f"WTT_COMMAND_{zlib.crc32(os.fsencode(cwd)):08X}"


def terminate_command_processes(
    cwd: Path, token: str | None = None, session_id: int | None = None
) -> None:
    """Terminate the processes of one command run in `cwd`, or of all if `token` is None."""
    marker_variable = get_marker_variable(cwd)

    def is_from_command(pid: int) -> bool:
        with suppress(OSError):
            if os.getsid(pid) == session_id:
                return True
        value = (get_process_environment(pid) or {}).get(marker_variable)
        return value is not None and token in (None, value)

    terminate_process_trees(is_from_command)


def _format_loader_exports(env: Mapping[str, str]) -> str:
    """Return commands that restore `DYLD_*`, which macOS removes when it starts /bin/sh."""
    names = (name for name in env if name.startswith("DYLD_") and name.isidentifier())
    return "".join(f"export {name}={shlex.quote(env[name])}; " for name in names)


class _OutputCopier:
    """Copies the output of a command to its log and to a progress reporter."""

    def __init__(self, pipe: int, log_file: BinaryIO, progress: ProgressReporter) -> None:
        self._pipe, self._log_file, self._progress = pipe, log_file, progress
        self._selector = selectors.PollSelector()
        self._selector.register(pipe, selectors.EVENT_READ)
        self.is_closed = False

    def copy_available(self, timeout: float) -> bool:
        """Copy one chunk, and return whether the pipe became readable within `timeout`."""
        if self.is_closed or not self._selector.select(timeout):
            return False
        chunk = os.read(self._pipe, 1 << 20)
        self.is_closed = not chunk
        if self._log_file.tell() > _MAX_LOG_BYTES:
            self._log_file.truncate(0)
            self._log_file.write(b"[Earlier output was dropped: the log reached its size limit.]\n")
        self._log_file.write(chunk)
        self._progress.report_output(chunk)
        return True

    def copy_remaining(self) -> None:
        deadline = time.monotonic() + _POLL_INTERVAL_SECONDS
        while self.copy_available(0) and time.monotonic() < deadline:
            pass
        if not self.is_closed:  # A daemon holds the pipe, and closing it would cause SIGPIPE.
            subprocess.Popen(
                ["cat"],
                cwd="/",
                stdin=self._pipe,
                stdout=self._log_file,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ).returncode = 0  # Prevents Popen's warning about a child that is never waited for.


@contextmanager
def _kill_group_on_parent_exit(process_group: int) -> Iterator[None]:
    with subprocess.Popen(
        ["/bin/sh", "-c", f"read line || kill -s KILL -- -{process_group}"],
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        try:
            yield
        finally:
            watcher.communicate(b"\n")
