"""Files from the trash that replace their counterparts in a newly created dependency directory.

Until setup has created that directory they wait inside the worktree, so that they survive a killed
restore and another removal.
"""

import errno
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
lazy import shutil

from worktree_tools.filetree.removal import remove_tree
from worktree_tools.fs import create_ignored_directory, is_directory, path_exists
from worktree_tools.storage import records
from worktree_tools.storage.paths import (
    RESTORE_DIRECTORY_NAME,
    RESTORE_RECORD_NAME,
    TRASH_FILES_NAME,
)
lazy from worktree_tools.provision.reproducibility import has_same_content


class _RestoreRecord(NamedTuple):
    directories: Sequence[str]
    deleted_paths: Sequence[str]  # What the user had deleted from those directories.


_PATHS = records.define_sequence(records.STRING)
_RECORD_FORMAT = records.RecordFormat(
    records.define_record(
        _RestoreRecord, directories=("directories", _PATHS), deleted_paths=("deleted", _PATHS)
    ),
    version=1,
)


class RestoredFiles:
    """Create this before setup changes the worktree, and call `move_into_place` afterwards."""

    def __init__(self, work_tree: Path, record: _RestoreRecord) -> None:
        self._work_tree, self._record = work_tree, record
        # Only these cannot contain an edit that was made after an interrupted restore.
        self._absent_directories = {d for d in record.directories if not path_exists(work_tree / d)}

    def move_into_place(self, *, is_ready: bool) -> None:
        """Unless `is_ready`, the files of a directory that is still absent keep waiting."""
        staging_directory, is_complete = self._work_tree / RESTORE_DIRECTORY_NAME, True
        for directory in self._record.directories:
            staged = staging_directory / TRASH_FILES_NAME / directory
            destination, is_new = self._work_tree / directory, directory in self._absent_directories
            if not path_exists(staged):
                continue
            if not (is_ready or path_exists(destination)):
                is_complete = False
                continue
            if is_new:
                self._repeat_deletions(directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            _merge_tree(staged, destination, may_overwrite=is_new)
        if is_complete:
            remove_tree(staging_directory / TRASH_FILES_NAME)
            remove_tree(staging_directory)

    def _repeat_deletions(self, directory: str) -> None:
        for relative_path in self._record.deleted_paths:
            path = self._work_tree / relative_path
            if relative_path.startswith(f"{directory}/") and path.parent.resolve() == path.parent:
                remove_tree(path)


def find_restored_files(work_tree: Path) -> RestoredFiles | None:
    record = _load_restore_record(work_tree)
    return RestoredFiles(work_tree, record) if record else None


def stage_restored_files(
    work_tree: Path, directories: Sequence[str], deleted_paths: Sequence[str]
) -> None:
    """Move the incomplete `directories` aside, so that setup creates them again."""
    staging_directory = create_ignored_directory(work_tree / RESTORE_DIRECTORY_NAME)
    previous = _load_restore_record(work_tree) or _RestoreRecord((), ())
    record = _RestoreRecord(
        sorted({*previous.directories, *directories}),
        sorted({*previous.deleted_paths, *deleted_paths}),
    )
    records.save_record(_RECORD_FORMAT, staging_directory / RESTORE_RECORD_NAME, record)
    for directory in directories:
        staged = staging_directory / TRASH_FILES_NAME / directory
        staged.parent.mkdir(parents=True, exist_ok=True)
        _merge_tree(work_tree / directory, staged, may_overwrite=False)


def _load_restore_record(work_tree: Path) -> _RestoreRecord | None:
    path = work_tree / RESTORE_DIRECTORY_NAME / RESTORE_RECORD_NAME
    return records.load_record(_RECORD_FORMAT, path)


def _merge_tree(source: Path, destination: Path, *, may_overwrite: bool) -> None:
    """Move `source` onto `destination`. Without `may_overwrite`, a replaced file is renamed."""
    is_source_directory = is_directory(source, follow_symlinks=False)
    if not (is_source_directory and is_directory(destination, follow_symlinks=False)):
        if may_overwrite or has_same_content(source, destination):
            remove_tree(destination)
        elif path_exists(destination):
            destination.rename(f"{destination}.before-restore-{os.urandom(3).hex()}")
        try:
            source.rename(destination)
            return
        except OSError as error:
            if error.errno != errno.EXDEV:  # A Btrfs subvolume is a separate device.
                raise
        if not is_source_directory:
            shutil.move(source, destination)
            return
        destination.mkdir(source.stat().st_mode)
    for name in os.listdir(source):
        _merge_tree(source / name, destination / name, may_overwrite=may_overwrite)
    source.rmdir()
