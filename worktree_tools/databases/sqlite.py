"""Consistent copies of SQLite files that may be in use."""

import errno
import os
import stat
import time
from contextlib import closing
from pathlib import Path
lazy import sqlite3

from worktree_tools.filetree.sqlite_files import SIDECAR_SUFFIXES
from worktree_tools.fs import path_exists


def copy_sqlite_file(source: Path, destination: Path, timeout_seconds: float = 30) -> None:
    """Replace `destination` with the committed state of `source`, or raise `OSError`.

    The copy is one file: it includes the transactions in the write-ahead log of `source`.
    """
    source, deadline = source.resolve(), time.monotonic() + timeout_seconds

    def check_deadline(status: int, remaining_page_count: int, page_count: int) -> None:
        # The backup retries without limit while a writer has locked the file.
        if status != sqlite3.SQLITE_DONE and time.monotonic() > deadline:
            raise OSError(errno.EBUSY, "Another process has locked the database", str(source))

    # A read-only connection would leave behind the log that it creates, and a writable one
    # would checkpoint a log that exists.
    mode = "ro" if path_exists(f"{source}-wal") else "rw"
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = destination.with_name(f".wtt-partial-{destination.name}")
    try:
        _remove_database(temporary_path)
        temporary_path.touch(0o600)
        with (
            closing(sqlite3.connect(f"{source.as_uri()}?mode={mode}", uri=True)) as reader,
            closing(sqlite3.connect(temporary_path)) as writer,
        ):
            writer.execute("PRAGMA synchronous = OFF")
            reader.backup(writer, progress=check_deadline)
        temporary_path.chmod(stat.S_IMODE(os.stat(source).st_mode))
        _remove_sidecar_files(destination)  # SQLite would apply an earlier log to the copy.
        temporary_path.replace(destination)
    except sqlite3.Error as error:
        raise OSError(errno.EIO, f"SQLite cannot copy it ({error})", str(source)) from error
    finally:
        _remove_database(temporary_path)


def _remove_database(path: Path) -> None:
    path.unlink(missing_ok=True)
    _remove_sidecar_files(path)


def _remove_sidecar_files(path: Path) -> None:
    for suffix in SIDECAR_SUFFIXES:
        Path(f"{path}{suffix}").unlink(missing_ok=True)
