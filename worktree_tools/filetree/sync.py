"""Synchronization of a directory with its source, which writes only the entries that differ."""

import errno
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from worktree_tools.filetree.copy import can_clone_between
from worktree_tools.filetree.directory import finalize_directory, open_directory
from worktree_tools.filetree.manifest import (
    EMPTY_MANIFEST,
    UNKNOWN_DIRECTORY,
    DirectoryRecord,
    Manifest,
    Side,
)
from worktree_tools.filetree.pool import ProgressCallback, run_job
from worktree_tools.filetree.scan import ChangeKind, diff_tree, find_changed_source_directories
from worktree_tools.filetree.signature import UNKNOWN_SIGNATURE
from worktree_tools.filetree.sqlite_files import find_sqlite_file
from worktree_tools.filetree.sync_job import (
    DirectoryUpdate,
    GroupUpdate,
    SyncJob,
    SyncTask,
    SyncUpdate,
)

_MAX_PASS_COUNT = 3
_TIMESTAMP_TIMEOUT_SECONDS = 2.5


class SourceChangedError(OSError):
    """The source changed during every pass, so the copy may mix several states of it."""


def sync_tree(
    source: Path,
    destination: Path,
    previous: Manifest | None = None,
    *,
    changed_prefixes: Collection[str] | None = None,
    on_progress: ProgressCallback | None = None,
) -> Manifest:
    """Make `destination` equal to `source` in one pass. Return `previous` if nothing differed.

    With `changed_prefixes`, from `find_changed_source_directories`, only those directories and the
    new ones are visited, so the rest of `destination` must be known to equal `previous`.
    """
    os.close(open_directory(str(source)).fd)
    destination.mkdir(0o700, exist_ok=True)
    base = previous or EMPTY_MANIFEST
    scope = None if changed_prefixes is None else _add_ancestor_prefixes(changed_prefixes)
    job = SyncJob(str(source), str(destination), base, scope)
    tasks: list[SyncTask] = [""]
    updates = run_job(job, tasks, on_progress)
    if previous and not updates:
        return previous
    records = _merge_updates(base, updates)
    for prefix, record in records.items():
        was_deferred = record.copy_signature == UNKNOWN_SIGNATURE and record != UNKNOWN_DIRECTORY
        if was_deferred or len(record.groups) > 1:  # Several workers wrote to it.
            signature = _finalize_by_path(source / prefix, destination / prefix)
            records[prefix] = record._replace(copy_signature=signature)
    _wait_for_timestamp_change(destination.parent)
    clone_results = {update.can_clone for update in updates} - {None}
    clone_results |= {previous.is_cloned} if previous else set()
    clone_results = clone_results or {can_clone_between(destination.parent, destination.parent)}
    return base.replace_directories(records, is_cloned=all(clone_results))


def sync_tree_until_stable(
    source: Path,
    destination: Path,
    previous: Manifest | None = None,
    *,
    changed_prefixes: Collection[str] | None = None,
    is_volatile: Callable[[str], bool] = lambda relative_path: False,
    on_progress: ProgressCallback | None = None,
) -> Manifest:
    """Synchronize until the copy equals one state of `source`, or raise `SourceChangedError`.

    Continuous changes are tolerated in the paths that `is_volatile` accepts, such as caches, and
    in a ctime alone, which is the effect of a new hard link to a package store. They are also
    tolerated in a SQLite file, which the caller must then copy with SQLite's backup API.
    """
    manifest = previous or EMPTY_MANIFEST
    for pass_index in range(_MAX_PASS_COUNT):
        manifest = sync_tree(
            source,
            destination,
            manifest if pass_index else previous,
            changed_prefixes=changed_prefixes,
            on_progress=on_progress,
        )
        if manifest is previous and changed_prefixes is None:
            return manifest
        if not (changed_prefixes := find_changed_source_directories(source, manifest, on_progress)):
            return manifest
    with suppress(FileNotFoundError, NotADirectoryError):  # An entry was removed during the scan.
        changes = diff_tree(source, manifest, Side.SOURCE)
        paths = (c.path for c in changes if c.kind is not ChangeKind.CTIME_CHANGED)
        if all(is_volatile(path) or find_sqlite_file(source, path) for path in paths):
            return manifest
    message = "Another process kept changing the directory during the copy"
    raise SourceChangedError(errno.EBUSY, message, str(source))


def _add_ancestor_prefixes(prefixes: Collection[str]) -> set[str]:
    return {
        prefix[: index + 1]
        for prefix in prefixes
        for index, character in enumerate(prefix)
        if character == "/"
    }


def _merge_updates(base: Manifest, updates: list[SyncUpdate]) -> dict[str, DirectoryRecord]:
    records: dict[str, DirectoryRecord] = {}
    for update in updates:
        if isinstance(update, DirectoryUpdate) and records.get(update.prefix) != UNKNOWN_DIRECTORY:
            records[update.prefix] = update.record
    for update in updates:
        if isinstance(update, GroupUpdate):
            record = records.setdefault(update.prefix, base.get_directory(update.prefix))
            if record != UNKNOWN_DIRECTORY:  # The source directory was removed during the pass.
                record.groups[update.group_index] = update.group
    return records


def _finalize_by_path(source: Path, destination: Path) -> bytes:
    with open_directory(str(destination)) as directory:
        try:
            return finalize_directory(source.lstat(), directory.fd)
        except FileNotFoundError, NotADirectoryError:
            return UNKNOWN_SIGNATURE


def _wait_for_timestamp_change(directory: Path) -> None:
    """Return once any later write must get a newer ctime than the ones just recorded."""
    os.utime(directory)
    initial_ctime_ns = directory.stat().st_ctime_ns
    deadline = time.monotonic() + _TIMESTAMP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        os.utime(directory)
        if directory.stat().st_ctime_ns != initial_ctime_ns:
            return
        time.sleep(0.001)
