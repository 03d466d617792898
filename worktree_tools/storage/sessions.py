"""Session records, and all SQL for them.

A session has one row, in the database of its directory's repository, or else in the user's. Its
leases and edits are in the database of the checkout that they concern. The user's database has an
index of the databases that mention each session.
"""

import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import is_locked
from worktree_tools.process.inspection import ProcessId, get_pid_namespace, is_running
from worktree_tools.storage import records
from worktree_tools.storage.database import Database
from worktree_tools.storage.paths import Lock, StatePaths, get_user_state_paths

_LIVENESS_TIMEOUT_SECONDS = 86400
_MAX_ID_LENGTH = 200
_MAX_TITLE_LENGTH = 72


class Activity(StrEnum):
    WORKING = "working"  # A turn or a task is running.
    WAITING = "waiting"  # A turn is blocked on the user's approval.
    IDLE = "idle"


class Session(NamedTuple):
    """One conversation or task."""

    store: "SessionStore"  # noqa: UP037 (a NamedTuple evaluates its annotations)
    id: str
    title: str
    path: Path
    last_activity: float = 0.0
    agent: str | None = None
    conversation_id: str | None = None  # The agent's own id for the session.
    parent_id: str | None = None  # The session that this one was forked from.
    is_read_only: bool = False
    is_task: bool = False  # True while `wtt run` is running it.
    reported_directory: Path | None = None  # The directory that the agent last reported.
    process: ProcessId | None = None  # None after the session has ended.
    activity: Activity = Activity.IDLE
    has_background_tasks: bool = False  # The last turn left subagents or commands running.

    @property
    def label(self) -> str:
        title = f" ({quote_text(self.title)})" if self.title else ""
        return f"{self.agent + ' ' if self.agent else ''}session {quote_text(self.id)}{title}"

    @property
    def task_lock(self) -> Path:
        return self.store.database.paths.get_lock(Lock.TASK, self.id)

    def list_stores(self) -> list[SessionStore]:
        """Return its own store, and those of the other repositories that it has worked in."""
        stores = _list_indexed_stores(self.id)
        return [self.store, *(store for store in stores if not store.get_session(self.id))]

    def release_leases(self) -> list[Path]:
        return [path for store in self.list_stores() for path in store.release_leases(self.id)]

    def is_live(self) -> bool:
        # An editor's process outlives its conversations, and may never report their end.
        is_recent = self.is_task or time.time() - self.last_activity < _LIVENESS_TIMEOUT_SECONDS
        return is_recent and self.is_process_running()

    def is_process_running(self) -> bool:
        # A process in another PID namespace, such as a sandbox, is not visible. A lock is.
        if (
            self.process
            and self.is_task
            and self.process.namespace not in (None, get_pid_namespace())
        ):
            return is_locked(self.task_lock)
        return self.process is not None and is_running(self.process)


def quote_text(text: str | Path) -> str:
    """Quote `text` for a model, so that no character in it can end the quotation or the line."""
    quoted = json.dumps(os.fspath(text), ensure_ascii=False)
    return "".join(c if c.isprintable() and c not in "<>" else f"\\u{ord(c):04x}" for c in quoted)


def derive_title(text: str) -> str:
    """Return the first line of `text`, made printable and truncated."""
    line = text.lstrip()[:1000].partition("\n")[0]
    title = " ".join("".join(c if c.isprintable() else " " for c in line).split())
    return title if len(title) <= _MAX_TITLE_LENGTH else title[: _MAX_TITLE_LENGTH - 3] + "..."


def get_current_session_id() -> str | None:
    """Return the id of the session that started this process, according to the environment."""
    names = ("WTT_SESSION", "CLAUDE_CODE_SESSION_ID", "CODEX_THREAD_ID")
    return next(filter(None, map(os.environ.get, names)), None)


def generate_session_id() -> str:
    return os.urandom(4).hex()


def validate_session_id(session_id: str) -> str:
    if not (session_id.isprintable() and 0 < len(session_id) <= _MAX_ID_LENGTH):
        message = f"{quote_text(session_id[:_MAX_ID_LENGTH])} is not a valid session id."
        remedy = f"Use 1 to {_MAX_ID_LENGTH} printable characters."
        raise WttError(ErrorCode.BAD_SESSION, message, remedy)
    return session_id


# File timestamps come from a coarse clock, which is up to one tick behind `time.time()`.
CLOCK_TICK_SECONDS = 0.011
UNKNOWN_AUTHOR_ID = ""  # The session of an edit that was only observed.
# Not every agent reports an interrupted turn.
_TURN_TIMEOUT_SECONDS = 3600


class Baseline(NamedTuple):
    """The state of its directory that a session was last told about."""

    directory: Path
    time: float
    event_id: int  # The last journal event that was read.
    commit: str | None = None
    signatures: Mapping[str, str] = frozendict()  # Of the files that differed from `commit`.
    is_missing: bool = False
    ignored_paths: Sequence[str] = ()


class Edit(NamedTuple):
    """A change to a file that an edit tool or a command named as its output."""

    relative_path: str
    session_id: str
    signature: str
    time: float


class Interval(NamedTuple):
    """The run of a command that may have written."""

    session_id: str
    start_time: float
    end_time: float


_OPTIONAL_STRING = records.define_optional(records.STRING)
BASELINE_CODEC = records.define_record(
    Baseline,
    directory=("directory", records.PATH),
    time=("time", records.NUMBER),
    event_id=("event", records.INTEGER),
    commit=("commit", _OPTIONAL_STRING),
    signatures=("files", records.define_mapping(records.STRING)),
    is_missing=("missing", records.BOOLEAN),
    ignored_paths=("ignored", records.define_sequence(records.STRING)),
)


class RecordedHead(NamedTuple):
    branch: str | None
    commit: str | None


_HEAD_CODEC = records.define_record(
    RecordedHead, branch=("branch", _OPTIONAL_STRING), commit=("commit", _OPTIONAL_STRING)
)


def decode_session(store: SessionStore, row: Any) -> Session:
    activity = Activity(row["activity"])
    if activity is Activity.WORKING and time.time() - row["active"] > _TURN_TIMEOUT_SECONDS:
        activity = activity if row["task"] else Activity.IDLE
    return Session(
        store=store,
        id=row["id"],
        title=row["title"],
        path=decode_path(row["path"]),
        last_activity=row["active"],
        agent=row["agent"],
        conversation_id=row["conversation"],
        parent_id=row["parent"],
        is_read_only=bool(row["read_only"]),
        is_task=bool(row["task"]),
        reported_directory=row["reported"] and decode_path(row["reported"]),
        process=row["pid"] and ProcessId(row["pid"], row["started"], row["pid_namespace"]),
        activity=activity,
        has_background_tasks=bool(row["background_tasks"]),
    )


def encode_session(session: Session) -> dict[str, object]:
    return {
        "id": session.id,
        "title": session.title,
        "path": session.path,
        "active": session.last_activity,
        "agent": session.agent,
        "conversation": session.conversation_id,
        "parent": session.parent_id,
        "read_only": session.is_read_only,
        "task": session.is_task,
        "reported": session.reported_directory,
        "pid": session.process and session.process.pid,
        "started": session.process and session.process.start_time,
        "pid_namespace": session.process and session.process.namespace,
        "activity": session.activity,
        "background_tasks": session.has_background_tasks,
    }


def decode_path(data: bytes) -> Path:
    return Path(os.fsdecode(data))


_RETENTION_SECONDS = 90 * 86400
_ADD_TO_INDEX = "INSERT OR IGNORE INTO session_states VALUES (?, ?)"
_COMMAND_RETENTION_SECONDS = 7 * 86400
_DEPENDENT_TABLES = (
    "leases snapshots heads session_commands edits session_worktrees delivered_notes"
)


class SessionStore:
    """The sessions in one database, with their leases, commands, edits and baselines."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.state_directory = database.paths.state_directory

    def is_user_store(self) -> bool:
        return self.state_directory == get_user_state_paths().state_directory

    def get_session(self, session_id: str) -> Session | None:
        return next(iter(self._select_sessions("WHERE id = ?", session_id)), None)

    def find_session(self, session_id: str) -> Session | None:
        """Return the session from this store, or else from the one that holds it."""
        if session := self.get_session(session_id):
            return session
        sessions = filter(
            None, (s.get_session(session_id) for s in _list_indexed_stores(session_id))
        )
        return max(sessions, key=lambda session: session.last_activity, default=None)

    def list_sessions(self) -> list[Session]:
        """Return all sessions, the most recently active first."""
        return self._select_sessions("ORDER BY active DESC")

    def list_live_sessions(self) -> list[Session]:
        """Return each live session once for each directory that it has leased or gets notes on."""
        sessions = self._select_sessions("WHERE pid IS NOT NULL")
        sql = (
            "SELECT session, directory FROM leases UNION SELECT session, NULL FROM snapshots"
            " WHERE session NOT IN (SELECT id FROM sessions)"
        )
        for session_id, directory in self._execute(sql):
            baseline = None if directory else self.load_baseline(session_id)
            path = baseline.directory if baseline else decode_path(directory)
            if (session := self.find_session(session_id)) and session.path != path:
                sessions.append(session._replace(path=path))
        return [session for session in sessions if session.is_live()]

    def add_session(self, session: Session) -> Session:
        """Insert `session` unless a concurrent hook has, and delete the expired sessions."""
        session = session._replace(store=self, last_activity=time.time())
        row = encode_session(session)
        columns, placeholders = ", ".join(row), ", ".join("?" * len(row))
        sql = f"INSERT OR IGNORE INTO sessions ({columns}) VALUES ({placeholders})"
        self._execute(sql, *row.values())
        expiry_time = time.time() - _RETENTION_SECONDS
        for expired_session in self._select_sessions("WHERE active < ? AND NOT task", expiry_time):
            self.delete_session(expired_session.id)
        sql = "DELETE FROM edits WHERE session = ? AND time < ?"
        self._execute(sql, UNKNOWN_AUTHOR_ID, expiry_time)
        self._update_index(_ADD_TO_INDEX, session.id)
        return session

    def update_session(self, session: Session, **changes: Any) -> Session:
        """Write only the columns that `changes` alters, since other hooks write concurrently."""
        updated_session = session._replace(**changes)
        if row := dict(encode_session(updated_session).items() - encode_session(session).items()):
            assignments = ", ".join(f"{column} = ?" for column in row)
            sql = f"UPDATE sessions SET {assignments} WHERE id = ?"
            self._execute(sql, *row.values(), session.id)
        return updated_session

    def adopt_session(self, session: Session) -> Session:
        """Move the row of `session` to this store. Its leases and edits stay where they are."""
        if session.store is self:
            return session
        adopted_session = self.add_session(session)
        session.store._execute("DELETE FROM snapshots WHERE session = ?", session.id)
        session.store._execute("DELETE FROM sessions WHERE id = ?", session.id)
        return adopted_session

    def delete_session(self, session_id: str) -> None:
        with self.database.begin_transaction():
            self._execute("DELETE FROM sessions WHERE id = ?", session_id)
            for table in _DEPENDENT_TABLES.split():
                self._execute(f"DELETE FROM {table} WHERE session = ?", session_id)
        sql = "DELETE FROM session_states WHERE session = ? AND directory = ?"
        self._update_index(sql, session_id)

    def get_lease_owner(self, directory: Path) -> Session | None:
        """Return the session that the lease names, even if the lease has expired."""
        rows = self._execute("SELECT session FROM leases WHERE directory = ?", directory)
        return self.find_session(rows[0][0]) if rows else None

    def set_lease_owner(self, directory: Path, session_id: str) -> None:
        self._execute("REPLACE INTO leases VALUES (?, ?)", directory, session_id)
        self._index_foreign_session(session_id)

    def release_leases(self, session_id: str, directory: Path | None = None) -> list[Path]:
        """Release the session's lease on `directory`, or all of them. Return the directories."""
        clause = "FROM leases WHERE session = ? AND directory = coalesce(?, directory)"
        rows = self._execute(f"SELECT directory {clause}", session_id, directory)
        self._execute(f"DELETE {clause}", session_id, directory)
        return [decode_path(row[0]) for row in rows]

    def record_command_start(
        self, session_id: str, call_id: str, directory: Path | None, start_time: float = 0
    ) -> None:
        """Record a running command, which may write in `directory` unless that is None."""
        sql = "INSERT INTO session_commands VALUES (?, ?, ?, ?, NULL)"
        self._execute(sql, session_id, call_id, directory, start_time or time.time())
        self._index_foreign_session(session_id)

    def end_commands(self, session_id: str, call_id: str | None = None) -> dict[Path | None, float]:
        """End the command `call_id`, or all running ones. Return start times by directory."""
        clause = "WHERE session = ? AND ended IS NULL AND call = coalesce(?, call)"
        sql = f"SELECT directory, started FROM session_commands {clause}"
        if rows := self._execute(sql, session_id, call_id):
            sql = f"UPDATE session_commands SET ended = ? {clause}"
            self._execute(sql, time.time(), session_id, call_id)
        return {directory and decode_path(directory): start_time for directory, start_time in rows}

    def prune_commands(self, session_id: str) -> None:
        """Delete the commands that explain no change: the unfinished, the reading and the old."""
        condition = "session = ? AND (ended IS NULL OR directory IS NULL) OR started < ?"
        expiry_time = time.time() - _COMMAND_RETENTION_SECONDS
        self._execute(f"DELETE FROM session_commands WHERE {condition}", session_id, expiry_time)

    def list_write_intervals(self, directory: Path, start_time: float) -> list[Interval]:
        """Return the commands in `directory` that ended after `start_time`, the latest first."""
        sql = "SELECT session, started, ended FROM session_commands WHERE directory = ?"
        rows = self._execute(f"{sql} AND ended >= ? ORDER BY started DESC", directory, start_time)
        return [Interval(*row) for row in rows]

    def list_running_command_start_times(self, session_id: str) -> list[float]:
        sql = "SELECT started FROM session_commands WHERE session = ? AND ended IS NULL"
        return [start_time for (start_time,) in self._execute(sql, session_id)]

    def record_edit(self, directory: Path, edit: Edit) -> None:
        key = (edit.session_id, directory, os.fsencode(edit.relative_path))
        self._execute("REPLACE INTO edits VALUES (?, ?, ?, ?, ?)", *key, edit.signature, edit.time)

    def list_edits_since(self, directory: Path, start_time: float) -> list[Edit]:
        """Return each session's last edit of each file, oldest first."""
        clause = "directory = ? AND time >= ? ORDER BY time"
        return self._select_edits(clause, directory, start_time - CLOCK_TICK_SECONDS)

    def list_file_edits(self, directory: Path, path: str) -> list[Edit]:
        return self._select_edits("directory = ? AND path = ?", directory, os.fsencode(path))

    def load_baseline(self, session_id: str) -> Baseline | None:
        rows = self._execute("SELECT seen FROM snapshots WHERE session = ?", session_id)
        return BASELINE_CODEC.decode(records.parse_json(rows[0][0])) if rows else None

    def save_baseline(self, session_id: str, baseline: Baseline) -> None:
        text = json.dumps(BASELINE_CODEC.encode(baseline))
        self._execute("REPLACE INTO snapshots VALUES (?, ?)", session_id, text)
        self._index_foreign_session(session_id)

    def load_head(self, session_id: str, subagent_id: str, directory: Path) -> RecordedHead | None:
        """Return the HEAD last reported to a subagent, or else to its session (id "")."""
        sql = "SELECT head FROM heads WHERE session = ? AND subagent IN (?, '') AND directory = ?"
        rows = self._execute(f"{sql} ORDER BY subagent DESC", session_id, subagent_id, directory)
        return _HEAD_CODEC.decode(records.parse_json(rows[0][0])) if rows else None

    def save_head(
        self, session_id: str, subagent_id: str, directory: Path, head: RecordedHead
    ) -> None:
        values = (session_id, subagent_id, directory, json.dumps(_HEAD_CODEC.encode(head)))
        self._execute("REPLACE INTO heads VALUES (?, ?, ?, ?)", *values)

    def record_worktree_creator(
        self, directory: Path, session_id: str, start_commit: str | None = None
    ) -> None:
        """Record the creator. With `start_commit`, the worktree is temporary until it changes."""
        sql = "REPLACE INTO session_worktrees VALUES (?, ?, ?)"
        self._execute(sql, directory, session_id, start_commit)

    def get_worktree_creator(self, directory: Path) -> str | None:
        rows = self._execute("SELECT session FROM session_worktrees WHERE directory = ?", directory)
        return rows[0][0] if rows else None

    def list_temporary_worktrees(self, session_id: str) -> dict[Path, str]:
        """Return the start commit of each temporary worktree that the session created."""
        sql = "SELECT directory, start_commit FROM session_worktrees WHERE session = ?"
        return {
            decode_path(path): commit for path, commit in self._execute(sql, session_id) if commit
        }

    def replace_delivered_keys(
        self, session_id: str, prefixes: tuple[str, ...], keys: set[str], *, peek: bool
    ) -> set[str]:
        """Store `keys`, unless `peek`, in place of those with `prefixes`. Return the new ones."""
        with self.database.begin_transaction():
            rows = self._execute("SELECT keys FROM delivered_notes WHERE session = ?", session_id)
            old_keys = set(json.loads(rows[0][0]) if rows else ())
            all_keys = keys | {key for key in old_keys if not key.startswith(prefixes)}
            if all_keys != old_keys and not peek:
                sql = "REPLACE INTO delivered_notes VALUES (?, ?)"
                self._execute(sql, session_id, json.dumps([*all_keys]))
        return keys - old_keys

    def _execute(self, sql: str, *parameters: object) -> list[Any]:
        values = [os.fsencode(value) if isinstance(value, Path) else value for value in parameters]
        return self.database.execute(sql, values)

    def _index_foreign_session(self, session_id: str) -> None:
        if not self.get_session(session_id):
            self._update_index(_ADD_TO_INDEX, session_id)

    def _update_index(self, sql: str, session_id: str) -> None:
        with suppress(WttError, OSError):  # This disables only the search of other stores.
            open_user_store()._execute(sql, session_id, self.state_directory)

    def _select_edits(self, clause: str, *parameters: object) -> list[Edit]:
        sql = f"SELECT path, session, stamp, time FROM edits WHERE {clause}"
        return [Edit(os.fsdecode(path), *rest) for path, *rest in self._execute(sql, *parameters)]

    def _select_sessions(self, clause: str, *parameters: object) -> list[Session]:
        rows = self._execute(f"SELECT * FROM sessions {clause}", *parameters)
        return [decode_session(self, row) for row in rows]


@cache
def open_store(state_directory: Path) -> SessionStore:
    """Return this process's one store for `state_directory`, so that stores compare by identity."""
    return SessionStore(Database(StatePaths(state_directory)))


def open_user_store() -> SessionStore:
    return open_store(get_user_state_paths().state_directory)


def _list_indexed_stores(session_id: str) -> list[SessionStore]:
    stores = []
    with suppress(WttError, OSError):
        sql = "SELECT directory FROM session_states WHERE session = ?"
        stores = [
            open_store(decode_path(row[0])) for row in open_user_store()._execute(sql, session_id)
        ]
    return [store for store in stores if store.database.paths.database.exists()]


def record_created_worktree(paths: StatePaths, worktree_path: Path) -> None:
    """Record the session that started this process, if any, as the worktree's creator."""
    if session_id := get_current_session_id():
        with suppress(WttError, OSError):
            open_store(paths.state_directory).record_worktree_creator(worktree_path, session_id)
