"""The event journal. It explains what happened, and no decision depends on it."""

import json
import os
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from worktree_tools.errors import WttError
from worktree_tools.storage.database import Database
lazy from worktree_tools.storage.switch_spool import import_spooled_switches


class EventKind(StrEnum):
    SWITCH = "switch"
    MERGE = "merge"
    UNCHECKED_MERGE = "unchecked-merge"
    REFUSAL = "refusal"
    REMOVAL = "removal"
    RESTORE = "restore"
    TRASH = "trash"


class Event(NamedTuple):
    id: int
    time: float
    kind: str  # The value of an `EventKind`.
    path: Path
    details: dict[str, Any]


def record_event(
    database: Database,
    kind: EventKind,
    path: Path,
    details: Mapping[str, object],
    timestamp: float | None = None,
) -> None:
    """Append an event. `wtt log` prints `details["message"]`, and every key with `--json`."""
    _import_spool(database)
    encoded_details = json.dumps(details, default=os.fspath)
    with suppress(WttError):  # `wtt doctor` reports a database that cannot be written.
        database.execute(
            "INSERT INTO events (time, kind, path, details) VALUES (?, ?, ?, ?)",
            (timestamp or time.time(), kind, os.fsencode(path), encoded_details),
        )


def iterate_events(
    database: Database,
    *,
    after_id: int = 0,
    kinds: Collection[EventKind] = (),
    path: Path | None = None,
    last_count: int | None = None,
) -> Iterator[Event]:
    """Yield the matching events oldest first, limited to the newest `last_count` if given."""
    _import_spool(database)
    query = "SELECT id, time, kind, path, details FROM events WHERE id > ?"
    parameters: list[object] = [after_id]
    if kinds:
        query += f" AND kind IN ({', '.join('?' * len(kinds))})"
        parameters += kinds
    if path:
        query += " AND path = ?"
        parameters.append(os.fsencode(path))
    if last_count is not None:
        query = f"SELECT * FROM ({query} ORDER BY id DESC LIMIT ?)"
        parameters.append(last_count)
    for row in database.iterate_rows(f"{query} ORDER BY id", parameters):
        yield Event(row[0], row[1], row[2], Path(os.fsdecode(row[3])), json.loads(row[4]))


def get_latest_event_id(database: Database) -> int:
    _import_spool(database)
    return int(database.execute("SELECT coalesce(max(id), 0) FROM events")[0][0])


def _import_spool(database: Database) -> None:
    if os.path.exists(database.paths.switch_spool):
        import_spooled_switches(database)
