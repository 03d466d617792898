"""Session records and their SQL."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import is_locked, list_directory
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
    """One conversation or task, as recorded in one store."""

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


def validate_session_id(session_id: str) -> None:
    if not (session_id.isprintable() and 0 < len(session_id) <= _MAX_ID_LENGTH):
        message = f"{quote_text(session_id[:_MAX_ID_LENGTH])} is not a valid session id."
        remedy = f"Use 1 to {_MAX_ID_LENGTH} printable characters."
        raise WttError(ErrorCode.BAD_SESSION, message, remedy)


# File timestamps come from a coarse clock, which is up to one tick behind `time.time()`.
CLOCK_TICK_SECONDS = 0.011
UNKNOWN_AUTHOR_ID = ""  # The session of an edit that was only observed.
# Not every agent reports an interrupted turn.
_TURN_TIMEOUT_SECONDS = 3600


class Evidence(StrEnum):
    TOOL = "tool"  # An edit tool named the file.
    OPERAND = "operand"  # A command named the file as its output.
    TIME = "time"  # The file changed while a command ran, which does not prove its author.


class Baseline(NamedTuple):
    """The state of its directory that a session was last told about."""

    directory: Path
    time: float
    event_id: int  # The last journal event that was read.
    commit: str | None = None
    signatures: Mapping[str, str] = frozendict()  # Of the files that differed from `commit`.
    is_missing: bool = False


class Edit(NamedTuple):
    relative_path: str
    session_id: str
    signature: str
    time: float
    evidence: Evidence = Evidence.TOOL


class Interval(NamedTuple):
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
_DEPENDENT_TABLES = (
    "snapshots",
    "heads",
    "session_commands",
    "edits",
    "session_worktrees",
    "delivered_notes",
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

    def list_sessions(self) -> list[Session]:
        """Return all sessions, the most recently active first."""
        return self._select_sessions("ORDER BY active DESC")

    def list_live_sessions(self) -> list[Session]:
        """Return each live session, and a copy for each other directory that it has leased."""
        sessions = {s.id: s for s in self._select_sessions("WHERE pid IS NOT NULL") if s.is_live()}
        copies = [
            sessions[session_id]._replace(path=decode_path(directory))
            for directory, session_id in self._execute("SELECT directory, session FROM leases")
            if session_id in sessions and sessions[session_id].path != decode_path(directory)
        ]
        return [*sessions.values(), *copies]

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
        self._update_index("INSERT OR IGNORE INTO session_states VALUES (?, ?)", session.id)
        return session

    def update_session(self, session: Session, **changes: Any) -> Session:
        """Write only the columns that `changes` alters, since other hooks write concurrently."""
        updated_session = session._replace(**changes)
        if updated_session.path != session.path:  # It may now be confined to another checkout.
            self.cancel_lease_reservation(session.path)
            self._delete_edit_permit(session.path)
        if row := dict(encode_session(updated_session).items() - encode_session(session).items()):
            assignments = ", ".join(f"{column} = ?" for column in row)
            sql = f"UPDATE sessions SET {assignments} WHERE id = ?"
            self._execute(sql, *row.values(), session.id)
        return updated_session

    def delete_session(self, session_id: str) -> None:
        with self.database.begin_transaction():
            self.release_leases(session_id)
            self._execute("DELETE FROM sessions WHERE id = ?", session_id)
            for table in _DEPENDENT_TABLES:
                self._execute(f"DELETE FROM {table} WHERE session = ?", session_id)
        sql = "DELETE FROM session_states WHERE session = ? AND directory = ?"
        self._update_index(sql, session_id)

    def list_indexed_directories(self, session_id: str) -> list[Path]:
        """Return the state directories that hold the session. Only the user's store has them."""
        rows = self._execute("SELECT directory FROM session_states WHERE session = ?", session_id)
        return [decode_path(directory) for (directory,) in rows]

    def get_lease_owner(self, directory: Path) -> Session | None:
        """Return the session that the lease names, even if expired, unless it is only reserved."""
        clause = "WHERE id = (SELECT session FROM leases WHERE directory = ?)"
        with self.database.begin_transaction():  # A cancelled reservation's row is deleted last.
            owners = self._select_sessions(clause, directory)
            return owners[0] if owners and not self._list_reservations(directory) else None

    def cancel_lease_reservation(self, directory: Path) -> None:
        """Free the lease if it is reserved and not yet claimed. See `agents.edit_permit`."""
        with self.database.begin_transaction():
            for path in self._list_reservations(directory):
                with suppress(OSError):  # The file is absent if an edit has just claimed it.
                    path.unlink()
                    self._execute("DELETE FROM leases WHERE directory = ?", directory)

    def set_lease_owner(self, directory: Path, session_id: str) -> None:
        self._execute("REPLACE INTO leases VALUES (?, ?)", directory, session_id)
        self._delete_edit_permit(directory)

    def release_leases(self, session_id: str, directory: Path | None = None) -> list[Path]:
        """Release the session's lease on `directory`, or all of them. Return the directories."""
        clause = "FROM leases WHERE session = ? AND directory = coalesce(?, directory)"
        with self.database.begin_transaction():
            for row in self._execute(f"SELECT directory {clause}", session_id, directory):
                self.cancel_lease_reservation(decode_path(row[0]))
            rows = self._execute(f"SELECT directory {clause}", session_id, directory)
            self._execute(f"DELETE {clause}", session_id, directory)
            directories = [decode_path(leased_directory) for (leased_directory,) in rows]
            for leased_directory in directories:
                self._delete_edit_permit(leased_directory)
        return directories

    def record_command_start(self, session_id: str, call_id: str, directory: Path | None) -> None:
        """Record a command that may write in `directory`, which is None if it only reads."""
        sql = "INSERT INTO session_commands VALUES (?, ?, ?, ?, NULL)"
        self._execute(sql, session_id, call_id, directory, time.time())

    def record_command_end(self, session_id: str, call_id: str | None = None) -> float | None:
        """End the command `call_id`, or all running ones, and return the latest start time."""
        clause = "WHERE session = ? AND ended IS NULL AND call = coalesce(?, call)"
        rows = self._execute(f"SELECT started FROM session_commands {clause}", session_id, call_id)
        if rows:
            sql = f"UPDATE session_commands SET ended = ? {clause}"
            self._execute(sql, time.time(), session_id, call_id)
        return max((start_time for (start_time,) in rows), default=None)

    def delete_commands(self, session_id: str) -> None:
        self._execute("DELETE FROM session_commands WHERE session = ?", session_id)

    def list_write_intervals(self, session_id: str, directory: Path) -> list[Interval]:
        """Return when the session's completed commands may have written in `directory`."""
        sql = "SELECT started, ended FROM session_commands WHERE session = ? AND directory = ?"
        rows = self._execute(f"{sql} AND ended IS NOT NULL", session_id, directory)
        return [Interval(start_time, end_time) for start_time, end_time in rows]

    def list_running_command_start_times(self, session_id: str) -> list[float]:
        sql = "SELECT started FROM session_commands WHERE session = ? AND ended IS NULL"
        return [start_time for (start_time,) in self._execute(sql, session_id)]

    def record_edit(self, directory: Path, edit: Edit) -> None:
        key = (edit.session_id, directory, os.fsencode(edit.relative_path))
        sql = "REPLACE INTO edits VALUES (?, ?, ?, ?, ?, ?)"
        self._execute(sql, *key, edit.signature, edit.time, edit.evidence)

    def list_edits_since(self, directory: Path, start_time: float) -> list[Edit]:
        """Return each session's last edit of each file, oldest first."""
        clause = "directory = ? AND time >= ? ORDER BY time"
        return self._select_edits(clause, directory, start_time - CLOCK_TICK_SECONDS)

    def list_file_edits(self, directory: Path, relative_path: str) -> list[Edit]:
        return self._select_edits(
            "directory = ? AND path = ?", directory, os.fsencode(relative_path)
        )

    def list_tool_edits(self, directory: Path, session_id: str, max_count: int) -> list[Edit]:
        """Return the last edit of each file by the session's edit tool, newest first."""
        clause = "session = ? AND directory = ? AND evidence = ? ORDER BY time DESC LIMIT ?"
        return self._select_edits(clause, session_id, directory, Evidence.TOOL, max_count)

    def load_baseline(self, session_id: str) -> Baseline | None:
        rows = self._execute("SELECT seen FROM snapshots WHERE session = ?", session_id)
        return BASELINE_CODEC.decode(records.parse_json(rows[0][0])) if rows else None

    def save_baseline(self, session_id: str, baseline: Baseline) -> None:
        text = json.dumps(BASELINE_CODEC.encode(baseline))
        self._execute("REPLACE INTO snapshots VALUES (?, ?)", session_id, text)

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

    def is_recorded_branch(
        self, session_id: str, subagent_id: str, directory: Path, branch: str | None
    ) -> bool:
        """Compare with `load_head` without decoding. Format 1 stored the record as an array."""
        sql = (
            "SELECT coalesce(json_extract(head, '$.branch'), json_extract(head, '$[0]')) FROM heads"
            " WHERE session = ? AND subagent IN (?, '') AND directory = ? ORDER BY subagent DESC"
        )
        rows = self._execute(sql, session_id, subagent_id, directory)
        return bool(rows) and rows[0][0] == branch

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

    def load_delivered_keys(self, session_id: str) -> set[str]:
        rows = self._execute("SELECT keys FROM delivered_notes WHERE session = ?", session_id)
        codec = records.define_sequence(records.STRING)
        return set(codec.decode(records.parse_json(rows[0][0]))) if rows else set()

    def save_delivered_keys(self, session_id: str, keys: set[str]) -> None:
        self._execute("REPLACE INTO delivered_notes VALUES (?, ?)", session_id, json.dumps([*keys]))

    def _execute(self, sql: str, *parameters: object) -> list[Any]:
        values = [os.fsencode(value) if isinstance(value, Path) else value for value in parameters]
        return self.database.execute(sql, values)

    def _list_reservations(self, directory: Path) -> list[Path]:
        parent = self.database.paths.get_lease_reservations_directory(directory)
        return [parent / name for name in list_directory(parent)]

    def _delete_edit_permit(self, directory: Path) -> None:
        with suppress(OSError):
            self.database.paths.get_edit_permit(directory).unlink()

    def _update_index(self, sql: str, session_id: str) -> None:
        with suppress(WttError, OSError):  # An unusable HOME disables only `find_session_records`.
            open_user_store()._execute(sql, session_id, self.state_directory)

    def _select_edits(self, clause: str, *parameters: object) -> list[Edit]:
        sql = f"SELECT path, session, stamp, time, evidence FROM edits WHERE {clause}"
        return [
            Edit(os.fsdecode(path), session_id, signature, edit_time, Evidence(evidence))
            for path, session_id, signature, edit_time, evidence in self._execute(sql, *parameters)
        ]

    def _select_sessions(self, clause: str, *parameters: object) -> list[Session]:
        rows = self._execute(f"SELECT * FROM sessions {clause}", *parameters)
        return [decode_session(self, row) for row in rows]


@cache
def open_store(state_directory: Path) -> SessionStore:
    """Return this process's one store for `state_directory`, so that stores compare by identity."""
    return SessionStore(Database(StatePaths(state_directory)))


def open_user_store() -> SessionStore:
    return open_store(get_user_state_paths().state_directory)


def find_session_records(session_id: str) -> list[Session]:
    """Return the session's record in each store, the most recently active first."""
    sessions = []
    with suppress(WttError, OSError):
        for store in map(open_store, open_user_store().list_indexed_directories(session_id)):
            if store.database.paths.database.exists() and (record := store.get_session(session_id)):
                sessions.append(record)
    return sorted(sessions, key=lambda session: -session.last_activity)


def list_session_replicas(session: Session) -> list[Session]:
    """Return `session`, followed by its records in other stores."""
    return [session, *(s for s in find_session_records(session.id) if s.store is not session.store)]


def record_created_worktree(paths: StatePaths, worktree_path: Path) -> None:
    """Record the session that started this process, if any, as the worktree's creator."""
    if session_id := get_current_session_id():
        with suppress(WttError, OSError):
            open_store(paths.state_directory).record_worktree_creator(worktree_path, session_id)
