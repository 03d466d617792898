"""Measures worktrees, and frees the dependencies and caches of those that are not in use."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from worktree_tools.cleanup.policy import KeepReason, SkippedWorktree
from worktree_tools.cleanup.usage import find_worktree_users, select_idle_worktrees
from worktree_tools.filetree.caches import CACHE_NAMES, is_cache_path
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.filetree.scan import measure_tree
from worktree_tools.formatting import format_truncated_list
from worktree_tools.fs import acquire_lock, create_ignored_directory
from worktree_tools.git.index import start_ignored_listing
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.provision import metadata, reproducibility
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import STAGING_DIRECTORY_NAME, WorktreePaths


class WorktreeSize(NamedTuple):
    total_bytes: int
    cloned_bytes: int  # The part in directories that were cloned, and so share their blocks.


class FreedArtifacts(NamedTuple):
    worktree: Worktree
    paths: Sequence[str]
    size_bytes: int
    modified_paths: Sequence[str]  # The dependency directories that were kept.


def measure_worktree(snapshot: RepositorySnapshot, worktree: Worktree) -> WorktreeSize:
    """Measure the files of `worktree`, without the repository and without nested worktrees."""
    record = metadata.load_setup_record(WorktreePaths(worktree.git_directory))
    cloned_paths = [
        worktree.path / entry.path
        for entry in (record or metadata.SetupRecord()).provisioned_paths
        if entry.method is metadata.ProvisionMethod.REFLINK
        and (worktree.path / entry.path).is_dir()
    ]
    cloned_bytes = sum(measure_tree(path).size_bytes for path in cloned_paths)
    excluded_paths = [snapshot.common_directory, snapshot.worktree_root, *cloned_paths]
    excluded_paths += (other.path for other in snapshot.worktrees)
    own_bytes = measure_tree(worktree.path, excluded_paths).size_bytes
    return WorktreeSize(own_bytes + cloned_bytes, cloned_bytes)


def free_artifacts(
    snapshot: RepositorySnapshot, *, max_idle_seconds: float | None, dry_run: bool
) -> Iterator[FreedArtifacts | SkippedWorktree]:
    """Yield what was freed in each task worktree, or why that worktree was skipped."""
    worktrees = [
        worktree
        for worktree in snapshot.user_worktrees
        if not (worktree.is_main or worktree == snapshot.source or worktree.is_missing)
    ]
    if max_idle_seconds is not None:
        worktrees = select_idle_worktrees(snapshot, worktrees, max_idle_seconds)
    for worktree, users in find_worktree_users(snapshot, worktrees).items():
        path, branch = worktree.path, worktree.branch
        with acquire_lock(WorktreePaths(worktree.git_directory).setup_lock, wait=False) as is_idle:
            if worktree.is_locked:
                yield SkippedWorktree(path, branch, KeepReason.LOCKED, "git has locked it")
            elif users or not is_idle:
                detail = f"used by {format_truncated_list(users or ['a running setup'])}"
                yield SkippedWorktree(path, branch, KeepReason.IN_USE, detail)
            else:
                yield _free_worktree_artifacts(snapshot, worktree, dry_run)


def _free_worktree_artifacts(
    snapshot: RepositorySnapshot, worktree: Worktree, dry_run: bool
) -> FreedArtifacts:
    caches: list[str] = []
    dependencies: list[str] = []
    modified_paths: list[str] = []
    for path in (entry.rstrip("/") for entry in start_ignored_listing(worktree.git).wait()):
        if os.path.basename(path) in CACHE_NAMES:
            caches.append(path)
        elif reproducibility.is_dependency_path(worktree.path, path):
            is_unmodified = reproducibility.is_directory_unmodified(snapshot, worktree, path)
            (dependencies if is_unmodified else modified_paths).append(path)
        elif _is_real_directory(worktree.path / path / "cache") and is_cache_path(f"{path}/cache"):
            caches.append(f"{path}/cache")
    paths = [*dependencies, *caches]
    size_bytes = sum(measure_tree(worktree.path / path).size_bytes for path in paths)
    if not dry_run:
        for path in caches:
            remove_tree(worktree.path / path)
        if dependencies:
            _remove_dependencies(worktree, dependencies)
    return FreedArtifacts(worktree, paths, size_bytes, modified_paths)


def _is_real_directory(path: Path) -> bool:
    return path.is_dir() and path.resolve() == path


def _remove_dependencies(worktree: Worktree, relative_paths: Sequence[str]) -> None:
    """Mark every step as due, then remove each directory by a rename that a kill cannot split."""
    paths = WorktreePaths(worktree.git_directory)
    record = metadata.load_setup_record(paths) or metadata.SetupRecord()
    message = f"Its dependencies were freed. Run `{format_wtt_command('setup', worktree.path)}`."
    failures = (Finding(FindingCode.STALE, relative_paths[0], None, message),)
    metadata.save_setup_record(paths, record._replace(step_keys={}, failures=failures))
    staging_directory = create_ignored_directory(worktree.path / STAGING_DIRECTORY_NAME)
    for index, path in enumerate(relative_paths):
        (worktree.path / path).rename(staging_directory / str(index))
    remove_tree(staging_directory)
