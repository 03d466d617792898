"""Recording branch switches, including those that the post-checkout shim has appended to a file.

Each entry of the file ends with NUL and has three lines: the ref that HEAD names (empty if it is
detached), the path of the work tree, and the last line of HEAD's reflog.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import WttError
from worktree_tools.storage.database import Database
from worktree_tools.storage.journal import EventKind, iterate_events, record_event

_ENTRY_PATTERN = (
    r"(?:refs/heads/(.+))?\n(.+)\n(\w+) (\w+) .* (\d+) \S+\tcheckout: moving from (\S+) to .*"
)


class BranchSwitch(NamedTuple):
    work_tree: Path
    old_branch: str | None  # None for a detached HEAD.
    new_branch: str | None
    old_commit: str
    new_commit: str


def record_switch(database: Database, switch: BranchSwitch, timestamp: float | None = None) -> None:
    """Append `switch` to the journal, unless HEAD has not changed."""
    old_name = switch.old_branch or switch.old_commit[:12]
    new_name = switch.new_branch or switch.new_commit[:12]
    if old_name == new_name:
        return
    # `git checkout` without arguments runs the hook again, with the reflog unchanged.
    if switch.old_commit == switch.new_commit:
        kinds = [EventKind.SWITCH]
        events = iterate_events(database, kinds=kinds, path=switch.work_tree, last_count=1)
        if [event.details["to"] for event in events] == [switch.new_branch]:
            return
    message = f"Switched from {old_name} to {new_name}."
    details = {"from": switch.old_branch, "to": switch.new_branch, "message": message}
    record_event(database, EventKind.SWITCH, switch.work_tree, details, timestamp=timestamp)


def import_spooled_switches(database: Database) -> None:
    """Move the spooled switches into the journal. They stay spooled if it cannot be written."""
    spool_path = database.paths.switch_spool
    with suppress(WttError, OSError), database.begin_transaction():
        # After the rename, a concurrent shim starts a new file.
        claimed_path = spool_path.replace(spool_path.with_suffix(".claimed"))
        content = os.fsdecode(claimed_path.read_bytes())
        claimed_path.unlink()
        for entry in content.split("\0"):
            if match := re.fullmatch(_ENTRY_PATTERN, entry):  # A full disk truncates an entry.
                new_branch, path, old_commit, new_commit, timestamp, old_name = match.groups()
                old_branch = None if old_name == old_commit else old_name
                switch = BranchSwitch(Path(path), old_branch, new_branch, old_commit, new_commit)
                record_switch(database, switch, float(timestamp))
