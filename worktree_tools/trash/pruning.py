"""Deletes the reproducible content of a trash entry, in the background.

Comparisons hold no lock. Every change is made under `Lock.WORKTREES`, in short steps that first
verify that the entry has not been restored, so a restore never waits for more than one step.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.filetree.signature import pack_signature
from worktree_tools.formatting import format_truncated_list
from worktree_tools.fs import acquire_lock, is_directory
from worktree_tools.process.inspection import is_directory_in_use
from worktree_tools.provision.reproducibility import (
    DependencyComparer,
    DirectoryChanges,
    is_dependency_path,
    is_reproducible,
)
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.journal import EventKind, record_event
from worktree_tools.storage.paths import Lock, WorktreePaths
from worktree_tools.trash.entry import (
    EntryPhase,
    TrashEntry,
    add_unreachable_commits,
    generate_entry_id,
    load_entry,
    measure_entry_size,
    save_entry,
)
from worktree_tools.trash.tracked_files import RestorableFile, record_pruned_files, scan_entry_files
from worktree_tools.trash.transaction import purge_entry

_DELETIONS_PER_STEP = 200
_MAX_LISTED_ITEM_COUNT = 20


class _EntryGoneError(Exception):
    """The entry was restored or deleted while it was being pruned."""


def prune_entry(
    snapshot: RepositorySnapshot, entry: TrashEntry, on_progress: ProgressCallback | None
) -> None:
    """Prune `entry` if that has not been done, and mark it for deletion if it has expired."""
    # A process would continue to write into a file that it has open, after its deletion.
    if not entry.is_pruned and is_directory_in_use(entry.files_directory):
        return
    pruner = _EntryPruner(snapshot, entry, on_progress)
    with suppress(_EntryGoneError):
        if entry.pending_directories:
            pruner.prune_directories()
        if not entry.is_pruned:
            pruner.prune_tracked_files()
        pruner.expire_if_due()


class _EntryPruner:
    def __init__(
        self, snapshot: RepositorySnapshot, entry: TrashEntry, on_progress: ProgressCallback | None
    ) -> None:
        self._snapshot, self._entry, self._on_progress = snapshot, entry, on_progress
        self._files = entry.files_directory
        self._worktree_paths = WorktreePaths(entry.git_directory)

    def prune_directories(self) -> None:
        reproducible_paths = []
        for relative_path in self._entry.pending_directories:
            if not is_directory(self._files / relative_path, follow_symlinks=False):
                continue
            changes = self._compare_directory(relative_path)
            if changes is None:
                self._add_unique_items([f"{relative_path}/"])
            elif changes.modified_items:
                self._reduce_directory(relative_path, changes)
            else:
                reproducible_paths.append(relative_path)
        if reproducible_paths:
            self._discard_directories(reproducible_paths)
        self._save(self._entry._replace(pending_directories=()))

    def prune_tracked_files(self) -> None:
        scan = scan_entry_files(self._entry, self._on_progress)
        self._keep_late_writes(scan.other_paths)
        with self._lock_entry():
            record_pruned_files(self._entry, scan.restorable_files)
        self._run_in_steps(self._delete_if_unchanged, scan.restorable_files)
        # A restore recreates directories with the default mode, which the top one has.
        default_mode = self._files.stat().st_mode
        directories = {*list_parent_paths(file.path) for file in scan.restorable_files}

        def delete_if_empty(directory: str) -> None:
            if (self._files / directory).stat().st_mode == default_mode:
                (self._files / directory).rmdir()

        self._run_in_steps(delete_if_empty, sorted(directories, reverse=True))
        size_bytes = measure_entry_size(self._entry._replace(size_bytes=None))
        self._save(self._entry._replace(is_pruned=True, size_bytes=size_bytes))

    def expire_if_due(self) -> None:
        if self._entry.expiry_time and self._entry.expiry_time < time.time():
            self._keep_late_writes(scan_entry_files(self._entry, self._on_progress).other_paths)
            if not add_unreachable_commits(self._snapshot, self._entry).unique_items:
                self._save(self._entry._replace(phase=EntryPhase.DELETING))

    def _compare_directory(self, relative_path: str) -> DirectoryChanges | None:
        """Return None for a directory that must be kept whole."""
        snapshot, paths = self._snapshot, self._worktree_paths
        custom_paths = (custom.path for custom in snapshot.config.custom_dependencies)
        comparer = DependencyComparer(
            snapshot, self._files, self._entry.path, paths, self._on_progress
        )
        with suppress(PermissionError):
            if is_dependency_path(self._files, relative_path) or relative_path in custom_paths:
                return comparer.compare_directory(relative_path, verify_source=True)
        return DirectoryChanges([], [], []) if self._is_reproducible(relative_path) else None

    def _is_reproducible(self, relative_path: str) -> bool:
        return is_reproducible(self._snapshot, self._files, self._worktree_paths, relative_path)

    def _discard_directories(self, relative_paths: list[str]) -> None:
        """Move the directories into an entry of their own, to become spares or be deleted."""
        self._mark_pruned(relative_paths, [])
        discard_id = generate_entry_id()
        discarded = self._entry._replace(
            id=discard_id,
            phase=EntryPhase.DELETING,
            storage_directory=self._entry.storage_directory.with_name(discard_id),
            pending_directories=relative_paths,
        )
        discarded_paths = WorktreePaths(discarded.git_directory)
        with self._lock_entry():
            save_entry(discarded)
            for path in relative_paths:
                for source, destination in (
                    (self._files / path, discarded.files_directory / path),
                    (self._worktree_paths.get_manifest(path), discarded_paths.get_manifest(path)),
                ):
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    with suppress(OSError):  # What cannot be renamed stays in the entry.
                        source.rename(destination)
        purge_entry(self._snapshot, discard_id, self._on_progress)

    def _reduce_directory(self, relative_path: str, changes: DirectoryChanges) -> None:
        """Delete everything in the directory except its modified files."""
        items = [f"{relative_path}/{path}" for path in changes.modified_items]
        kept_paths = {str(self._files / item) for item in items}
        is_long = len(items) > _MAX_LISTED_ITEM_COUNT
        self._add_unique_items([f"part of {relative_path}/"] if is_long else items)
        self._mark_pruned([relative_path], [f"{relative_path}/{p}" for p in changes.deleted_paths])
        directories: list[str] = []

        def iterate_reproducible_files() -> Iterator[str]:
            directories.append(str(self._files / relative_path))
            for directory in directories:  # The list grows during the iteration.
                for child in list(os.scandir(directory)):
                    if child.path in kept_paths:
                        continue
                    if child.is_dir(follow_symlinks=False):
                        directories.append(child.path)
                    else:
                        yield child.path

        self._run_in_steps(os.unlink, iterate_reproducible_files())
        self._run_in_steps(os.rmdir, reversed(directories))
        with self._lock_entry():
            self._worktree_paths.get_manifest(relative_path).unlink(missing_ok=True)

    def _mark_pruned(self, relative_paths: list[str], deleted_paths: list[str]) -> None:
        entry = self._entry
        # After an interruption, the files that we deleted would appear as the user's deletions.
        if new_paths := [path for path in relative_paths if path not in entry.pruned_directories]:
            entry = entry._replace(pruned_directories=[*entry.pruned_directories, *new_paths])
            self._save(entry._replace(deleted_paths=[*entry.deleted_paths, *deleted_paths]))

    def _keep_late_writes(self, paths: list[str]) -> None:
        """Keep the entry if a file was saved during the removal or edited in the trash."""
        if not self._entry.unique_items:
            written_paths = itertools.filterfalse(self._is_reproducible, paths)
            self._add_unique_items(list(itertools.islice(written_paths, _MAX_LISTED_ITEM_COUNT)))

    def _add_unique_items(self, items: list[str]) -> None:
        if items := [item for item in items if item not in self._entry.unique_items]:
            self._save(self._entry._replace(unique_items=[*self._entry.unique_items, *items]))
            message = f"The trash also keeps {format_truncated_list(items)} of {self._entry.name}."
            details = {"message": message, "holds": items}
            record_event(self._snapshot.database, EventKind.TRASH, self._entry.path, details)

    def _delete_if_unchanged(self, file: RestorableFile) -> None:
        path = self._files / file.path
        if pack_signature(path.lstat()) == file.stat_signature:
            path.unlink()

    def _run_in_steps[T](self, delete: Callable[[T], None], items: Iterable[T]) -> None:
        """Call `delete` for each item. What it cannot delete stays in the entry."""
        for batch in itertools.batched(items, _DELETIONS_PER_STEP, strict=False):
            if self._on_progress:
                self._on_progress(len(batch))
            with self._lock_entry():
                for item in batch:
                    with suppress(OSError):
                        delete(item)

    def _save(self, entry: TrashEntry) -> None:
        with self._lock_entry():
            self._entry = save_entry(entry)

    @contextmanager
    def _lock_entry(self) -> Iterator[None]:
        with acquire_lock(self._snapshot.paths.get_lock(Lock.WORKTREES)):
            current = load_entry(self._snapshot, self._entry.id)
            if current is None or current.phase is not EntryPhase.TRASHED:
                raise _EntryGoneError
            yield
