"""The worktree in which merges are checked. It is reused, and reset before each run."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.fs import acquire_lock, is_locked, is_same_path, list_directory, path_exists
from worktree_tools.git.forced_checkout import ForcedCheckout
from worktree_tools.git.gitfile import read_gitfile
from worktree_tools.git.index import start_untracked_listing
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.shell import get_marker_variable, terminate_command_processes
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
from worktree_tools.storage.paths import CHECK_WORKTREE_NAME, Lock, WorktreePaths


class _CacheRecord(NamedTuple):
    """The state of `merge.cache`. Build state is only consistent as a whole."""

    is_complete: bool = False  # Whether every command of the last run exited by itself.
    checkout_time: float = 0.0


# The file also marks the check worktree as ours.
_CACHE_FORMAT = records.RecordFormat(
    records.define_record(
        _CacheRecord,
        is_complete=("complete", records.BOOLEAN),
        checkout_time=("checkout_time", records.NUMBER),
    ),
    version=2,
)


@contextmanager
def lock_check_worktree(
    snapshot: RepositorySnapshot, progress: ProgressReporter
) -> Iterator[RepositorySnapshot]:
    """Hold the check worktree exclusively, with no process of an earlier run left in it.

    Yield `snapshot`, or a new one with the same config if the lock was not free.
    """
    lock_path, marker = snapshot.paths.get_lock(Lock.CHECK), snapshot.paths.check_in_progress_marker
    if is_locked(lock_path):
        progress.report_message("Waiting for the checks of another merge to finish")
        snapshot = snapshot.reload(snapshot.config)
    with acquire_lock(lock_path):
        if path_exists(marker):  # The previous holder was killed.
            terminate_command_processes(snapshot.check_worktree_path)
        marker.touch()
        try:
            yield snapshot
        finally:  # A server that the setup started would keep serving the old tree.
            terminate_command_processes(snapshot.check_worktree_path)
            marker.unlink()


def reset_check_worktree(
    snapshot: RepositorySnapshot, commit: str, *, keeps_cache: bool = False
) -> tuple[Worktree, ForcedCheckout]:
    """Make the tracked files of the check worktree equal to `commit`, creating it if needed.

    Untracked files remain. Unless `keeps_cache` is set, the next run deletes `merge.cache` too.
    """
    path = snapshot.check_worktree_path
    env = {get_marker_variable(path): "git"}

    def check_out(worktree: Worktree) -> tuple[Worktree, ForcedCheckout]:
        _initialize_build_cache(worktree, is_kept=keeps_cache)
        checkout = ForcedCheckout(worktree.git, env)
        checkout.check_out_commit(commit, snapshot.source_path)
        return worktree._replace(head=commit, branch=None), checkout

    worktree = snapshot.find_worktree_at(path) or snapshot.reload().find_worktree_at(path)
    if _has_foreign_content(path, worktree):
        message = f"{path} is reserved for merge checks, but it contains other files."
        remedy = "Move it, or give each project its own `worktree.root`."
        raise WttError(ErrorCode.PATH_TAKEN, message, remedy)
    # Without its `.git` file, git in a check would find a parent directory's repository.
    if worktree and read_gitfile(path):
        with suppress(WttError, OSError):  # If it is incomplete or damaged, it is recreated.
            return check_out(worktree)
    _delete_check_worktrees(snapshot.reload(snapshot.config))
    with acquire_lock(snapshot.paths.get_lock(Lock.WORKTREES)):
        ForcedCheckout(snapshot.git, env).add_empty_worktree(path, commit)
    if not (worktree := snapshot.reload().find_worktree_at(path)):
        raise WttError(ErrorCode.NOT_READY, f"{path} was deleted.", "Run the merge again.")
    return check_out(worktree)


def list_untracked_paths(worktree: Worktree) -> list[str]:
    """Return every untracked path, including the sockets, pipes and `.git` that git never lists."""
    paths = start_untracked_listing(worktree.git).wait()
    skipped_directories, prefixes = set(paths), [""]
    for prefix in prefixes:
        with os.scandir(worktree.path / prefix) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    if not (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
                        paths.append(prefix + entry.name)
                elif entry.name == ".git":  # Our own and those of submodules are files.
                    paths.append(prefix + entry.name)
                elif (directory := f"{prefix}{entry.name}/") not in skipped_directories:
                    prefixes.append(directory)
    return paths


def remove_check_worktree(snapshot: RepositorySnapshot) -> None:
    """Delete the check worktree, with its copies of secrets and dependencies."""
    with lock_check_worktree(snapshot, NULL_REPORTER):
        _delete_check_worktrees(snapshot.reload(snapshot.config))


def _delete_check_worktrees(snapshot: RepositorySnapshot) -> None:
    """Delete the check worktree, and any that earlier settings placed elsewhere."""
    earlier_paths = [
        worktree.path
        for worktree in snapshot.worktrees
        if snapshot.is_check_worktree(worktree)
        and path_exists(WorktreePaths(worktree.git_directory).check_record)
    ]
    for path in dict.fromkeys([snapshot.check_worktree_path, *earlier_paths]):
        worktree = snapshot.find_worktree_at(path)
        if not _has_foreign_content(path, worktree):
            remove_tree(path)
            if worktree:
                with acquire_lock(snapshot.paths.get_lock(Lock.WORKTREES)):
                    remove_tree(worktree.git_directory)


def _has_foreign_content(path: Path, registered: Worktree | None) -> bool:
    """Return whether `path` holds anything other than a check worktree of this repository."""
    git_directory = read_gitfile(path)
    if registered and (not git_directory or is_same_path(git_directory, registered.git_directory)):
        is_marked = path_exists(WorktreePaths(registered.git_directory).check_record)
        return bool(registered.branch) and not is_marked
    if git_directory:  # It is ours if the repository was moved, or deleted and cloned again.
        return path_exists(git_directory) or not git_directory.name.startswith(CHECK_WORKTREE_NAME)
    return bool(list_directory(path))


def _initialize_build_cache(worktree: Worktree, *, is_kept: bool) -> None:
    """Prepare for the checkout of another commit, and invalidate the cache unless `is_kept`."""
    record = _load_cache_record(worktree)
    if not (is_kept and record.is_complete):
        _save_cache_record(worktree, _CacheRecord())
        return
    # Python and mypy treat a file as unchanged if its size and whole-second mtime are equal.
    delay = math.floor(record.checkout_time) + 1.02 - time.time()
    time.sleep(min(max(delay, 0), 1.02))


def claim_cached_paths(worktree: Worktree, patterns: tuple[str, ...]) -> list[str]:
    """Return the paths to keep for this run. They are invalid until `complete_build_cache`."""
    is_complete = _load_cache_record(worktree).is_complete
    _save_cache_record(worktree, _CacheRecord(False, time.time()))
    matches = (path for pattern in patterns if is_complete for path in worktree.path.glob(pattern))
    return sorted({str(path.relative_to(worktree.path)) for path in matches})


def complete_build_cache(worktree: Worktree) -> None:
    _save_cache_record(worktree, _load_cache_record(worktree)._replace(is_complete=True))


def _load_cache_record(worktree: Worktree) -> _CacheRecord:
    path = WorktreePaths(worktree.git_directory).check_record
    return records.load_record(_CACHE_FORMAT, path) or _CacheRecord()


def _save_cache_record(worktree: Worktree, record: _CacheRecord) -> None:
    records.save_record(_CACHE_FORMAT, WorktreePaths(worktree.git_directory).check_record, record)
