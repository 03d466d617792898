"""Starting `wtt` and other programs in the background or the foreground."""

import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
lazy import shlex
lazy import subprocess

from worktree_tools.fs import StrPath

# -P keeps the working directory, which may hold an untrusted commit, off the import path.
WTT_ARGV = (sys.executable, "-P", "-m", "worktree_tools")

# The names from `git rev-parse --local-env-vars`, except the two that carry `git -c`, and the
# names through which git passes one command's options and state to its hooks.
_GIT_COMMAND_VARIABLES = frozenset(
    {
        "GIT_ALTERNATE_OBJECT_DIRECTORIES",
        "GIT_CHERRY_PICK_HELP",
        "GIT_COMMON_DIR",
        "GIT_CONFIG",
        "GIT_DIR",
        "GIT_GLOB_PATHSPECS",
        "GIT_GRAFT_FILE",
        "GIT_ICASE_PATHSPECS",
        "GIT_IMPLICIT_WORK_TREE",
        "GIT_INDEX_FILE",
        "GIT_INTERNAL_SUPER_PREFIX",
        "GIT_LITERAL_PATHSPECS",
        "GIT_NAMESPACE",
        "GIT_NOGLOB_PATHSPECS",
        "GIT_NO_REPLACE_OBJECTS",
        "GIT_OBJECT_DIRECTORY",
        "GIT_PREFIX",
        "GIT_PROTOCOL",
        "GIT_QUARANTINE_PATH",
        "GIT_REFLOG_ACTION",
        "GIT_REPLACE_REF_BASE",
        "GIT_SHALLOW_FILE",
        "GIT_WORK_TREE",
    }
)
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_OTHER_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def get_child_environment() -> dict[str, str]:
    """Return the environment without the variables that bind git to one repository or command."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _GIT_COMMAND_VARIABLES and not name.startswith("GITHEAD_")
    }


def format_wtt_command(*args: StrPath) -> str:
    """Return `wtt ARGS` as a line for the user's shell, where `wtt` may not be on PATH."""
    program = _find_wtt_program(os.environ.get("PATH", ""), bool(os.environ.get("PRE_COMMIT")))
    return " ".join(map(quote_shell_word, [*program, *args]))


def quote_shell_word(word: StrPath) -> str:
    """Quote `word` for a shell. Bytes that a terminal cannot display become `printf` escapes."""
    text = os.fspath(word)
    if text.isprintable():
        return shlex.quote(text)
    escaped = (chr(b) if bytes([b]).isalnum() else f"\\{b:03o}" for b in os.fsencode(text))
    return f"\"$(printf '{''.join(escaped)}')\""


@cache
def _find_wtt_program(search_path: str, is_under_pre_commit: bool) -> tuple[str, ...]:
    own_directory = os.path.dirname(sys.executable)
    for directory in search_path.split(os.pathsep):
        # pre-commit puts our virtualenv on PATH only for the duration of the hook.
        is_temporary = is_under_pre_commit and directory == own_directory
        if not is_temporary and os.access(f"{directory}/wtt", os.X_OK):
            return ("wtt",)
    return (f"{own_directory}/wtt",) if os.access(f"{own_directory}/wtt", os.X_OK) else WTT_ARGV


def spawn_detached(
    args: Sequence[str],
    cwd: Path,
    env: Mapping[str, str] | None = None,
    inherited_descriptors: Sequence[int] = (),
) -> int:
    """Start `wtt ARGS` in a new session with no standard streams, and return its pid."""
    child = subprocess.Popen(
        [*WTT_ARGV, *args],
        cwd=cwd,
        env=get_child_environment() if env is None else env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        pass_fds=inherited_descriptors,
    )
    child.returncode = 0  # Prevents Popen's warning about a child that is never waited for.
    return child.pid


def run_in_foreground(
    args: Sequence[str],
    cwd: Path,
    env: Mapping[str, str],
    *,
    stdout_to_stderr: bool = False,
    on_start: Callable[[int], object] | None = None,
) -> int:
    """Run a program on this terminal with signals forwarded, and return its shell exit status.

    `on_start` receives the pid of the child.
    """
    child: subprocess.Popen[bytes] | None = None
    pending_signals: list[int] = []

    def forward_signal(signal_number: int, frame: object) -> None:
        if child is None:
            pending_signals.append(signal_number)
        # The terminal has signalled the child too, and a second Ctrl-C quits most agents.
        elif signal_number not in _KEYBOARD_SIGNALS or not _is_foreground_process_group():
            child.send_signal(signal_number)

    previous_handlers = {
        signal_number: signal.signal(signal_number, forward_signal)
        for signal_number in (*_KEYBOARD_SIGNALS, *_OTHER_FORWARDED_SIGNALS)
        if signal.getsignal(signal_number) != signal.SIG_IGN
    }
    try:
        stdout = sys.stderr if stdout_to_stderr else None
        with subprocess.Popen(args, cwd=cwd, env=env, stdout=stdout, close_fds=False) as child:
            for pending_signal in pending_signals:
                child.send_signal(pending_signal)
            if on_start:
                on_start(child.pid)
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _is_foreground_process_group() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
