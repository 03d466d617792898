"""Removing a worktree that its session no longer uses."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from worktree_tools.cleanup.inventory import build_inventory
from worktree_tools.cleanup.policy import KeepReason, RemovalReport
from worktree_tools.cleanup.removal import remove_worktree
from worktree_tools.cleanup.selection import run_automatic_cleanup
from worktree_tools.git.refs import is_ancestor
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.inspection import find_processes_in_directories
from worktree_tools.process.spawning import spawn_detached
from worktree_tools.repository import Repository, RepositorySnapshot, read_repository_snapshot
from worktree_tools.storage.sessions import open_store

_AGENT_EXIT_TIMEOUT_SECONDS = 15
_POLL_INTERVAL_SECONDS = 0.2


def chdir_to_common_directory(repository: Repository) -> RepositorySnapshot:
    """Leave the worktree, which this process would keep in use, and return a new snapshot."""
    main_worktree = repository.read_snapshot().main_worktree
    os.chdir(repository.common_directory)
    return read_repository_snapshot(main_worktree.path if main_worktree else None)


def clean_up_after_session(repository: Repository, path: Path) -> None:
    """Remove the worktree at `path` if it is finished, in the background if it is still in use."""
    report = run_automatic_cleanup(chdir_to_common_directory(repository), only_path=path)
    if _is_kept_in_use(report):  # The agent has not exited yet.
        spawn_detached(["session", "leave", "--", str(path)], repository.common_directory)


def release_worktree(
    snapshot: RepositorySnapshot, worktree: Worktree, session_id: str
) -> RemovalReport:
    """Remove `worktree` if it is clean, and move its session to the source checkout."""
    snapshot = chdir_to_common_directory(snapshot.repository)
    store = open_store(snapshot.paths.state_directory)
    if session := store.get_session(session_id):
        store.release_leases(session.id, worktree.path)
        if session.path == worktree.path and (source := snapshot.source):
            store.update_session(session, path=source.path, reported_directory=source.path)
    report = _remove_with_merged_branch(snapshot, worktree)
    agent_process = session.process if session else None
    if agent_process and _is_kept_in_use(report) and agent_process.pid in _list_pids(worktree.path):
        args = ["session", "leave", "--remove", "--", str(worktree.path)]
        spawn_detached(args, snapshot.common_directory)
        return RemovalReport()
    return report


def remove_unchanged_worktrees(repository: Repository, start_commits: Mapping[Path, str]) -> None:
    """Remove each worktree that is still at its start commit, and has no file of its own."""
    for path, start_commit in start_commits.items():
        snapshot = repository.read_snapshot()
        worktree = snapshot.find_worktree_at(path)
        if not worktree or worktree.is_missing or worktree.head != start_commit:
            continue
        if not list_own_files(snapshot, worktree):
            remove_worktree(snapshot, worktree, delete_branch=True)


def list_own_files(snapshot: RepositorySnapshot, worktree: Worktree) -> list[str]:
    """Return the uncommitted changes, and the ignored files that exist nowhere else."""
    inventory = build_inventory(snapshot, worktree)
    return [*inventory.changed_paths, *inventory.unique_items]


def clean_up_after_agent_exit(
    snapshot: RepositorySnapshot, path: Path, *, remove_if_unmerged: bool
) -> RemovalReport:
    """Complete `clean_up_after_session` or `release_worktree` when no process is in `path`."""
    deadline = time.monotonic() + _AGENT_EXIT_TIMEOUT_SECONDS
    while _list_pids(path) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    if remove_if_unmerged:
        return _remove_with_merged_branch(snapshot, snapshot.resolve_worktree(str(path)))
    return run_automatic_cleanup(snapshot, only_path=path)


def _remove_with_merged_branch(snapshot: RepositorySnapshot, worktree: Worktree) -> RemovalReport:
    """Remove `worktree`, and its branch too if the target contains all of its commits."""
    target = snapshot.branches.get(snapshot.target)
    is_merged = target and worktree.head and is_ancestor(snapshot.git, worktree.head, target.tip)
    return remove_worktree(snapshot, worktree, delete_branch=bool(is_merged))


def _is_kept_in_use(report: RemovalReport) -> bool:
    return any(skipped.reason is KeepReason.IN_USE for skipped in report.skipped)


def _list_pids(directory: Path) -> list[int]:
    return [process.pid for process in find_processes_in_directories([directory])[directory]]
