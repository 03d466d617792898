"""Moves a worktree into and out of the trash, under `Lock.WORKTREES`, and deletes entries.

The rename of the worktree's directory commits a move. `recover_move` completes or rolls back the
other steps from what is on disk, so the process may be killed at any point. Meanwhile git's own
lock on the worktree stops `git worktree prune` from deleting its index.
"""

import errno
import itertools
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.fs import (
    acquire_lock,
    create_ignored_directory,
    is_directory,
    path_exists,
    read_bytes_if_exists,
    write_atomically,
)
from worktree_tools.git.keep_alive import UsedObjects, delete_keep_alive_refs, protect_objects
from worktree_tools.git.runner import Git
from worktree_tools.git.submodules import link_submodule
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.store import find_store
from worktree_tools.storage.paths import (
    TRASH_DELETED_ENTRY_NAME,
    TRASH_ENTRY_NAME,
    Lock,
    RootPaths,
    WorktreePaths,
)
from worktree_tools.trash.entry import (
    EntryPhase,
    TrashEntry,
    load_entries,
    load_entry,
    mark_entry_deleted,
    save_entry,
)
lazy from worktree_tools.databases.retention import release_databases
lazy from worktree_tools.provision.prebuilt.spares import recycle_directory

_RECORD_NAMES = (TRASH_ENTRY_NAME, TRASH_DELETED_ENTRY_NAME)


def list_storage_directories(snapshot: RepositorySnapshot, path: Path, entry_id: str) -> list[Path]:
    """List where a rename can move the worktree at `path`: under the root, or beside it."""
    root_paths = RootPaths(snapshot.worktree_root)
    beside_worktree = RootPaths(path.parent).trash_directory / entry_id
    with suppress(OSError):
        trash = root_paths.create_private_subdirectory(root_paths.trash_directory)
        if trash.stat().st_dev == path.stat().st_dev and not trash.is_relative_to(path):
            # A rename between two mounts of one device fails too.
            return [trash / entry_id, beside_worktree]
    return [beside_worktree]


def move_to_trash(
    entry: TrashEntry,
    storage_directories: list[Path],
    objects: UsedObjects,
    is_unchanged: Callable[[], bool],
) -> TrashEntry:
    """Move the worktree to the first usable directory, and protect `objects` from `git gc`.

    The move is rolled back if `is_unchanged` returns False after the rename.
    """
    git_directory = entry.registered_git_directory
    lock_reason = f"moving to or from trash entry {entry.id}; see `{format_wtt_command('trash')}`\n"
    try:
        for storage_directory in storage_directories:
            create_ignored_directory(storage_directory.parents[1])
            storage_directory.parent.mkdir(exist_ok=True)
            entry = save_entry(entry._replace(storage_directory=storage_directory))
            storage_directory.mkdir(0o700)
            protect_objects(
                Git(entry.common_directory), entry.ref_name, objects, entry.record_directory
            )
            write_atomically(git_directory / "locked", os.fsencode(lock_reason))
            try:
                entry.path.rename(entry.files_directory)
                break
            except OSError as error:
                if error.errno != errno.EXDEV or storage_directory == storage_directories[-1]:
                    raise
                _remove_record_directory(storage_directory)
        if not is_unchanged():
            entry.files_directory.rename(entry.path)
            message = "git changed it during the removal"
            raise WttError(ErrorCode.CHANGED, message, "Remove it again.")
    finally:
        entry = recover_move(entry)
    return entry


def move_from_trash(entry: TrashEntry) -> Path:
    """Move the worktree back under an unused git directory name, and return that directory."""
    parent = entry.registered_git_directory.parent
    parent.mkdir(exist_ok=True)
    names = (f"{entry.git_directory_name}{number or ''}" for number in itertools.count())
    unused_name = next(name for name in names if not path_exists(parent / name))
    entry = save_entry(entry._replace(phase=EntryPhase.MOVING, git_directory_name=unused_name))
    git_directory, files = entry.registered_git_directory, entry.files_directory
    try:
        for path, module in entry.submodules.items():
            current = (files / path, entry.git_directory / module)
            link_submodule(*current, entry.path / path, git_directory / module)
        # With `worktree.useRelativePaths`, git wrote both links as relative paths.
        backlink_file = entry.git_directory / "gitdir"
        link, backlink = str(git_directory), str(entry.path)
        if not backlink_file.read_bytes().startswith(b"/"):
            link, backlink = os.path.relpath(link, backlink), os.path.relpath(backlink, link)
        write_atomically(backlink_file, os.fsencode(f"{backlink}/.git\n"))
        entry.git_directory.rename(git_directory)
        (files / ".git").write_bytes(os.fsencode(f"gitdir: {link}\n"))
        entry.path.parent.mkdir(parents=True, exist_ok=True)
        files.rename(entry.path)
    finally:
        recover_move(entry)
    return git_directory


def recover_locked_worktrees(snapshot: RepositorySnapshot) -> RepositorySnapshot:
    """Acquire the lock, unlock the worktrees that killed moves left locked, and reload."""
    with acquire_lock(snapshot.paths.get_lock(Lock.WORKTREES)):
        recover_entries(snapshot)
    return snapshot.reload()


def recover_entries(snapshot: RepositorySnapshot) -> list[TrashEntry]:
    """Recover every interrupted move, and return all entries."""
    entries = load_entries(snapshot)
    interrupted_entries = [entry for entry in entries if entry.phase is EntryPhase.MOVING]
    for entry in interrupted_entries:
        # While the trash is unmounted or unreadable, the location of the files is unknown.
        with suppress(PermissionError):
            if is_directory(entry.storage_directory.parent):
                recover_move(entry)
    return load_entries(snapshot) if interrupted_entries else entries


def recover_move(entry: TrashEntry) -> TrashEntry:
    """Move the git directory into or out of the trash, according to where the files are."""
    lock_file = entry.registered_git_directory / "locked"
    is_locked_by_entry = entry.id.encode() in (read_bytes_if_exists(lock_file) or b"")
    if path_exists(entry.files_directory):
        # Git reuses git directory names, so this file would lead to another worktree's.
        (entry.files_directory / ".git").unlink(missing_ok=True)
        if is_locked_by_entry:
            entry.registered_git_directory.rename(entry.git_directory)
        return save_entry(entry._replace(phase=EntryPhase.TRASHED))
    if is_locked_by_entry:
        lock_file.unlink()
    if not path_exists(entry.git_directory):
        entry = save_entry(entry._replace(phase=EntryPhase.DELETING, pending_directories=()))
        _delete_entry_records(entry)
    return entry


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
            _delete_entry_records(entry)


def _delete_entry_records(entry: TrashEntry) -> None:
    """Delete the refs and the records of an entry whose files and git directory are gone."""
    delete_keep_alive_refs(Git(entry.common_directory), entry.ref_name)
    _remove_record_directory(entry.storage_directory)
    _remove_record_directory(entry.record_directory)


def _remove_record_directory(directory: Path) -> None:
    """Remove `directory` and its files, the record last. Fail if it has a subdirectory."""
    with suppress(FileNotFoundError):
        for path in sorted(directory.iterdir(), key=lambda path: path.name in _RECORD_NAMES):
            path.unlink()
        directory.rmdir()
