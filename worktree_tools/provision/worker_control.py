"""Start the background worker, and pause it while a user is waiting."""

import os
import time
from contextlib import AbstractContextManager, suppress

from worktree_tools.fs import acquire_lock, is_locked, stat_if_exists
from worktree_tools.process.spawning import spawn_detached
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import Lock, RepositoryPaths

_POLL_INTERVAL_SECONDS = 0.25
_LOWEST_PRIORITY = 19
# A tenth of a busy core. With less, the worker could hold a lock for minutes.
_SESSION_PRIORITY = 10
_QUIET_PERIOD_SECONDS = 3


def request_worker_run(snapshot: RepositorySnapshot) -> None:
    """Ensure that the worker runs one more round, starting it if necessary."""
    paths = snapshot.paths
    paths.state_directory.mkdir(exist_ok=True)
    paths.worker_request.touch()
    # A running worker checks for a request again after it releases this lock.
    if not is_locked(paths.get_lock(Lock.WORKER_STARTED)):
        pid = spawn_detached(["worker"], snapshot.common_directory)
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, pid, _LOWEST_PRIORITY)
            # Linux divides CPU time between sessions first, and the worker has its own.
            with open(f"/proc/{pid}/autogroup", "w") as autogroup:
                autogroup.write(str(_SESSION_PRIORITY))


def hold_foreground_lock(paths: RepositoryPaths) -> AbstractContextManager[bool]:
    """Pause the worker for the block. A low priority alone does not free the disk."""
    return acquire_lock(paths.get_lock(Lock.FOREGROUND), shared=True)


def wait_for_foreground_idle(paths: RepositoryPaths) -> None:
    while True:
        with acquire_lock(paths.get_lock(Lock.FOREGROUND), wait=False) as is_idle:
            if is_idle:
                return
        time.sleep(_POLL_INTERVAL_SECONDS)


def wait_for_creations_to_end(paths: RepositoryPaths) -> None:
    """A new worktree is usually followed at once by its first command, or by more worktrees."""
    while (status := stat_if_exists(paths.creation_log)) and (
        0 <= time.time() - status.st_mtime < _QUIET_PERIOD_SECONDS
    ):
        time.sleep(_POLL_INTERVAL_SECONDS)
    wait_for_foreground_idle(paths)
