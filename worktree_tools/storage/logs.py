"""Log files: command output, tracebacks, and failures that no user was present to see."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
lazy import tempfile
lazy import traceback

from worktree_tools.errors import ErrorCode, ParseError, WttError, convert_exception
from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.storage.paths import StatePaths, get_user_state_paths
from worktree_tools.storage.records import NUMBER, STRING, define_record, parse_json

# A stored `Failure.source`. `wtt doctor` treats it as a fault, and the worker clears it.
BACKGROUND_WORK_SOURCE = "background work"

_MAX_LOG_COUNT = 200
_MAX_FAILURE_LOG_BYTES = 1 << 20


class Failure(NamedTuple):
    time: float
    source: str  # The operation that failed.
    message: str


_FAILURE_CODEC = define_record(
    Failure, time=("time", NUMBER), source=("where", STRING), message=("message", STRING)
)


def create_log_file(paths: StatePaths, kind: str) -> Path:
    """Create an empty log and delete the oldest. If that fails, use the temporary directory."""
    prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{kind}-"
    try:
        paths.log_directory.mkdir(parents=True, exist_ok=True)
        for old_log in sorted(paths.log_directory.iterdir())[:-_MAX_LOG_COUNT]:
            old_log.unlink(missing_ok=True)
        descriptor, name = tempfile.mkstemp(".log", prefix, paths.log_directory)
    except OSError:
        descriptor, name = tempfile.mkstemp(".log", f"wtt-{prefix}")
    os.close(descriptor)
    return Path(name)


def diagnose_exception(error: Exception) -> WttError:
    """Return any exception as a `WttError`, and log the traceback of an unexpected one.

    With WTT_DEBUG=1 the traceback also goes to stderr.
    """
    if isinstance(error, WttError | OSError):
        return convert_exception(error)
    text = "".join(traceback.format_exception(error))
    remedy = "Run the command again with WTT_DEBUG=1, and report the traceback."
    with suppress(OSError):
        if os.environ.get("WTT_DEBUG", "") not in ("", "0"):
            sys.stderr.write(text)
        log_path = create_log_file(get_user_state_paths(), "error")
        log_path.write_text(text, errors="backslashreplace")
        remedy = f"Please report it, with the traceback in {log_path}"
    message = f"worktree-tools failed unexpectedly: {type(error).__name__}: {error}"
    return WttError(ErrorCode.INTERNAL, message, remedy)


def log_failure(paths: StatePaths, source: str, error: Exception) -> None:
    """Record `error` for `wtt doctor`, in a plain file because the database may be the cause."""
    failure = Failure(time.time(), source, str(diagnose_exception(error))[:2000])
    with suppress(OSError):
        paths.state_directory.mkdir(parents=True, exist_ok=True)
        with paths.failure_log.open("a") as file:
            if file.tell() > _MAX_FAILURE_LOG_BYTES:
                file.truncate(0)
            file.write(_encode_failure(failure))


def read_failures(paths: StatePaths) -> list[Failure]:
    failures = []
    for line in (read_bytes_if_exists(paths.failure_log) or b"").splitlines():
        with suppress(ParseError):  # A killed writer leaves a partial line.
            failures.append(_FAILURE_CODEC.decode(parse_json(line)))
    return failures


def clear_failures(paths: StatePaths, source: str) -> None:
    with suppress(OSError):
        if failures := read_failures(paths):
            lines = (_encode_failure(failure) for failure in failures if failure.source != source)
            paths.failure_log.write_text("".join(lines))


def _encode_failure(failure: Failure) -> str:
    return json.dumps(_FAILURE_CODEC.encode(failure)) + "\n"
