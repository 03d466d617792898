"""Operations on the trash as a whole."""

from contextlib import suppress

from worktree_tools.errors import WttError
from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.fs import acquire_lock, is_directory
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.store import migrate_stores
from worktree_tools.storage.logs import log_failure
from worktree_tools.storage.paths import Lock
from worktree_tools.trash.entry import (
    EntryPhase,
    TrashEntry,
    load_entries,
    load_entry,
    measure_entry_size,
)
lazy from worktree_tools.trash.pruning import prune_entry
lazy from worktree_tools.trash.transaction import purge_entry, recover_entries


def list_restorable_entries(snapshot: RepositorySnapshot) -> list[TrashEntry]:
    return [e for e in _load_recovered_entries(snapshot) if e.phase is EntryPhase.TRASHED]


def measure_trash_size(snapshot: RepositorySnapshot) -> int:
    return sum(map(measure_entry_size, load_entries(snapshot)))


def prune_trash(snapshot: RepositorySnapshot, on_progress: ProgressCallback | None = None) -> None:
    """Delete the reproducible content of every entry, and the entries that have expired."""
    for entry in _load_recovered_entries(snapshot):
        try:
            if entry.phase is EntryPhase.TRASHED and is_directory(entry.files_directory):
                prune_entry(snapshot, entry, on_progress)
            purge_entry(snapshot, entry.id, on_progress)
        except (WttError, OSError) as error:
            if load_entry(snapshot, entry.id):  # Otherwise a concurrent restore caused the error.
                log_failure(snapshot.paths, f"the trash entry of {entry.name}", error)


def _load_recovered_entries(snapshot: RepositorySnapshot) -> list[TrashEntry]:
    if entries := load_entries(snapshot):
        with suppress(WttError, OSError):  # The disk may be full or read-only.
            migrate_stores(snapshot.common_directory)
    if any(entry.phase is EntryPhase.MOVING for entry in entries):
        with acquire_lock(snapshot.paths.get_lock(Lock.WORKTREES)):
            return recover_entries(snapshot)
    return entries
