"""The background worker, which prunes the trash and builds spares. It may be killed at any time."""

from functools import partial

from worktree_tools.fs import acquire_lock
from worktree_tools.process.inspection import lower_own_priority
from worktree_tools.provision.worker_control import (
    wait_for_creations_to_end,
    wait_for_foreground_idle,
)
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.logs import BACKGROUND_WORK_SOURCE, clear_failures, log_failure
from worktree_tools.storage.paths import Lock
lazy from worktree_tools.databases.retention import expire_databases
lazy from worktree_tools.filetree.pool import ProgressCallback
lazy from worktree_tools.provision.check_setup import delete_discarded_installs
lazy from worktree_tools.provision.files.copy_plan import build_source_plan
lazy from worktree_tools.provision.prebuilt.spare_refill import refill_spare_pools
lazy from worktree_tools.snapshots.store import expire_checkpoints
lazy from worktree_tools.trash.entry import load_entries
lazy from worktree_tools.trash.retention import prune_trash


def run_worker(snapshot: RepositorySnapshot) -> None:
    """Run rounds until no request is pending. Return at once if another worker is running."""
    lower_own_priority()
    paths = snapshot.paths
    while paths.worker_request.exists():
        with acquire_lock(paths.get_lock(Lock.WORKER_STARTED), wait=False) as is_only_worker:
            if not is_only_worker:
                return
            wait_for_creations_to_end(paths)
            run_maintenance_round(snapshot.reload(), only_if_requested=True)


def run_maintenance_round(snapshot: RepositorySnapshot, *, only_if_requested: bool = False) -> None:
    """Run each step once. A failure is logged for `wtt doctor` and does not stop the next step."""
    paths = snapshot.paths
    with acquire_lock(paths.get_lock(Lock.WORKER)):
        if only_if_requested and not paths.worker_request.exists():
            return
        paths.worker_request.unlink(missing_ok=True)
        clear_failures(paths, BACKGROUND_WORK_SOURCE)  # A persistent failure is logged again.

        def on_progress(entry_count: int) -> None:
            wait_for_foreground_idle(paths)

        for run_step in (
            partial(delete_discarded_installs, snapshot),
            partial(expire_checkpoints, snapshot.common_directory),
            partial(prune_trash, snapshot, on_progress),
            partial(_expire_databases, snapshot),
            partial(_refill_spares, snapshot, on_progress),
        ):
            try:
                run_step()
            except Exception as error:
                log_failure(paths, BACKGROUND_WORK_SOURCE, error)


def _expire_databases(snapshot: RepositorySnapshot) -> None:
    expire_databases(snapshot, {e.git_directory: e.removal_time for e in load_entries(snapshot)})


def _refill_spares(snapshot: RepositorySnapshot, on_progress: ProgressCallback) -> None:
    relative_paths = [
        entry.path
        for entry in build_source_plan(snapshot).entries
        if not entry.is_link and (snapshot.source_directory / entry.path).is_dir()
    ]
    refill_spare_pools(snapshot, relative_paths, on_progress)
