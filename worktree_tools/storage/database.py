"""The SQLite database that holds the journal, the sessions and cached results."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
lazy import sqlite3

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import acquire_lock, path_exists
from worktree_tools.storage.paths import Lock, StatePaths
from worktree_tools.storage.records import require_supported_version

# The script at index N converts format N to format N + 1.
MIGRATIONS = (
    "001_initial.sql",
    "002_result_cache.sql",
    "003_session_activity.sql",
    "004_edit_authors.sql",
)
_BUSY_TIMEOUT_SECONDS = 5.0


class Database:
    """Opens and migrates on first use. A failure is a `WttError` with a `state-` code.

    In a read-only directory it is an in-memory copy of the file, and changes are not saved.
    """

    def __init__(self, paths: StatePaths) -> None:
        self.paths = paths
        self._connection: sqlite3.Connection | None = None
        self._retry_time = 0.0
        self.is_in_memory = False  # Known after the first statement.

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        """Run one statement and return its rows, which index by position and by column name."""
        return list(self.iterate_rows(sql, parameters))

    def iterate_rows(self, sql: str, parameters: Sequence[object] = ()) -> Iterator[Any]:
        if time.monotonic() < self._retry_time:  # Wait for a lock once, not for each statement.
            raise self._build_error(sqlite3.SQLITE_BUSY, "database is locked")
        try:
            self._connection = self._connection or self._connect()
            yield from self._connection.execute(sql, parameters)
        except sqlite3.IntegrityError, sqlite3.ProgrammingError:
            raise
        except sqlite3.DatabaseError as error:
            result_code = error.sqlite_errorcode & 0xFF
            if result_code == sqlite3.SQLITE_BUSY:
                self._retry_time = time.monotonic() + 1
            raise self._build_error(result_code, str(error)) from error

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Run the block as one write transaction. Nested calls join the outer transaction."""
        if self._connection and self._connection.in_transaction:
            yield
            return
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            if self._connection:
                self._connection.rollback()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    __del__ = close

    def switch_to_memory(self) -> None:
        """Continue with an empty database that is not saved, and leave the file as it is."""
        self.close()
        self._connection = sqlite3.connect(":memory:", isolation_level=None)
        self._connection.row_factory = sqlite3.Row
        self._migrate(self._connection)
        self._retry_time, self.is_in_memory = 0.0, True

    def _connect(self) -> sqlite3.Connection:
        directory = self.paths.state_directory
        is_writable = os.access(next(filter(path_exists, (directory, *directory.parents))), os.W_OK)
        self.is_in_memory = not is_writable
        if is_writable:
            directory.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(
            self.paths.database if is_writable else ":memory:",
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            connection.row_factory = sqlite3.Row
            connection.execute("PRAGMA synchronous = NORMAL")
            # Agents' hooks exit without a checkpoint, and each next process reads the whole log.
            connection.execute("PRAGMA wal_autocheckpoint = 100")
            if not is_writable:
                self._load_read_only_file(connection)
                self._migrate(connection)
            elif self._read_version(connection) < len(MIGRATIONS):
                # SQLite does not wait for its own lock while it changes the journal mode.
                with acquire_lock(self.paths.get_lock(Lock.DATABASE)):
                    connection.execute("PRAGMA journal_mode = WAL")
                    self._migrate(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _load_read_only_file(self, connection: sqlite3.Connection) -> None:
        if path_exists(path := self.paths.database):
            # A reader must create the write-ahead log's index unless the file is `immutable`.
            option = "mode=ro" if path_exists(f"{path}-shm") else "immutable=1"
            with closing(sqlite3.connect(f"{path.as_uri()}?{option}", uri=True)) as source:
                source.backup(connection)

    def _read_version(self, connection: sqlite3.Connection) -> int:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        require_supported_version(self.paths.database, version, len(MIGRATIONS))
        return version

    def _migrate(self, connection: sqlite3.Connection) -> None:
        directory = Path(__file__).with_name("migrations")
        pending_names = MIGRATIONS[self._read_version(connection) :]
        script = "".join((directory / name).read_text() for name in pending_names)
        connection.executescript(
            f"BEGIN IMMEDIATE; {script} PRAGMA user_version = {len(MIGRATIONS)}; COMMIT;"
        )

    def _build_error(self, result_code: int, reason: str) -> WttError:
        message = f"Cannot use {self.paths.database}: {reason}."
        if result_code == sqlite3.SQLITE_BUSY:
            return WttError(ErrorCode.STATE_LOCKED, message, "Close the program that locks it.")
        if result_code in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            remedy = "Delete it. That loses the journal and sessions, but no worktree or trash."
            return WttError(ErrorCode.STATE_DAMAGED, message, remedy)
        return WttError(ErrorCode.STATE_UNUSABLE, message, "Check its permissions and disk space.")
