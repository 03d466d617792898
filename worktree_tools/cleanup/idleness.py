"""Determines how long a worktree has been unused."""

import time
from collections.abc import Iterable

from worktree_tools.fs import stat_if_exists
from worktree_tools.git.worktrees import Worktree
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths
from worktree_tools.storage.sessions import SessionStore

# The reflog is not among these, because `git gc` rewrites it in every worktree.
_GIT_ACTIVITY_FILES = ("HEAD", "index", "COMMIT_EDITMSG")


def select_idle_worktrees(
    snapshot: RepositorySnapshot, worktrees: Iterable[Worktree], max_idle_seconds: float
) -> list[Worktree]:
    """Select those without git activity, a restore or a session in the last `max_idle_seconds`."""
    sessions = SessionStore(snapshot.database).list_sessions()

    def get_last_activity_time(worktree: Worktree) -> float:
        paths = [worktree.git_directory / name for name in _GIT_ACTIVITY_FILES]
        paths.append(WorktreePaths(worktree.git_directory).restore_record)
        times = [status.st_mtime for status in map(stat_if_exists, paths) if status]
        times += [s.last_activity for s in sessions if s.path.is_relative_to(worktree.path)]
        return max(times, default=time.time())

    cutoff_time = time.time() - max_idle_seconds
    return [worktree for worktree in worktrees if get_last_activity_time(worktree) <= cutoff_time]
