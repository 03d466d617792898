"""Deletes trash entries permanently."""

from collections.abc import Iterable

from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.fs import acquire_lock, is_directory
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.store import find_store
from worktree_tools.storage.paths import Lock, WorktreePaths
from worktree_tools.trash.entry import EntryPhase, TrashEntry, load_entry, mark_entry_deleted
from worktree_tools.trash.transaction import delete_entry_records, recover_entries
lazy from worktree_tools.provision.database_retention import release_databases
lazy from worktree_tools.provision.prebuilt.spares import recycle_directory


def delete_entries(snapshot: RepositorySnapshot, entry_ids: Iterable[str]) -> list[TrashEntry]:
    """Delete these entries and any whose deletion was interrupted, and return the former.

    Of an entry on an unmounted disk, only the record is deleted.
    """
    entry_ids = set(entry_ids)
    with acquire_lock(snapshot.paths.get_lock(Lock.WORKTREES)):
        entries = recover_entries(snapshot)
        deleted = [e for e in entries if e.phase is EntryPhase.TRASHED and e.id in entry_ids]
        for entry in (*deleted, *(e for e in entries if e.phase is EntryPhase.DELETING)):
            mark_entry_deleted(entry)
    for entry in entries:
        purge_entry(snapshot, entry.id, None)
    return deleted


def purge_entry(
    snapshot: RepositorySnapshot, entry_id: str, on_progress: ProgressCallback | None
) -> None:
    """Delete the entry if its phase is `DELETING`. Its pending directories may become spares."""
    with acquire_lock(snapshot.paths.get_lock(Lock.PURGE)):
        entry = load_entry(snapshot, entry_id)
        if entry is None or entry.phase is not EntryPhase.DELETING:
            return
        try:
            release_databases(snapshot, entry.git_directory, entry.files_directory)
            for path in entry.pending_directories:
                if is_directory(entry.files_directory / path, follow_symlinks=False):
                    manifest = WorktreePaths(entry.git_directory).get_manifest(path)
                    recycle_directory(snapshot, path, entry.files_directory / path, manifest)
        finally:
            remove_tree(entry.files_directory, on_progress)
            if store := find_store(snapshot.common_directory, entry.git_directory):
                remove_tree(store.directory)
            remove_tree(entry.git_directory)
            delete_entry_records(entry)
