"""Removal of trees, including read-only directories."""

import os
from contextlib import suppress
from pathlib import Path

from worktree_tools.filetree.directory import open_directory_for_writing
from worktree_tools.filetree.pool import ProgressCallback, run_job
from worktree_tools.filetree.subvolume import destroy_subvolume, is_subvolume
from worktree_tools.fs import ABSENT_ERRORS, is_directory


def remove_tree(path: Path, on_progress: ProgressCallback | None = None) -> None:
    """Delete the file, symlink or directory at `path`, if there is one. No symlink is followed."""
    if is_directory(path, follow_symlinks=False):
        if not (is_subvolume(path) and destroy_subvolume(path)):
            _remove_empty_directories(run_job(_UnlinkJob(), [str(path)], on_progress))
    else:
        with suppress(*ABSENT_ERRORS):
            path.unlink()


def remove_directory_serially(path: str) -> None:
    """Delete a directory in this process. Pool workers use it, as they cannot start a pool."""
    pending_paths = [path]
    emptied_paths: list[str] = []
    while pending_paths:
        _UnlinkJob().visit(pending_paths.pop(), pending_paths, emptied_paths)
    _remove_empty_directories(emptied_paths)


class _UnlinkJob:
    """Unlinks everything except directories, whose paths are the results."""

    def visit(self, task: str, pending_tasks: list[str], results: list[str]) -> int:
        try:
            directory = open_directory_for_writing(task)
        except FileNotFoundError:
            return 1
        with directory:
            directory.make_writable()
            subdirectories, file_names = directory.list_entries()
            for name in file_names:
                directory.unlink_if_present(name)
        pending_tasks += [directory.prefix + name for name in subdirectories]
        results.append(task)
        return 1 + len(file_names)


def _remove_empty_directories(paths: list[str]) -> None:
    for path in sorted(paths, key=len, reverse=True):
        with suppress(FileNotFoundError):
            os.rmdir(path)
