"""A refresh of the hooks that is cheap enough for every command and agent hook."""

import os
from pathlib import Path

from worktree_tools.errors import WttError
from worktree_tools.fs import read_ctime_ns
from worktree_tools.git_hooks.record import load_installation
from worktree_tools.storage.paths import RepositoryPaths
lazy from worktree_tools.git_hooks.installer import refresh_hooks
lazy from worktree_tools.merge.plain_git import remove_abandoned_git_locks
lazy from worktree_tools.repository import Repository, RepositorySnapshot
lazy from worktree_tools.storage.logs import log_failure


def is_repair_needed(common_directory: Path) -> bool:
    """Return whether a file that affects the installed hooks has changed since their refresh."""
    paths = RepositoryPaths(common_directory)
    try:
        installation = load_installation(paths)
    except WttError, OSError:
        return False
    if not installation:
        return False
    ctimes = installation.watched_ctimes
    # The key is absent after an upgrade, and in a copy of the repository.
    is_current = str(common_directory / "config") in ctimes and all(
        read_ctime_ns(path) == ctime for path, ctime in ctimes.items()
    )
    return not is_current and os.access(paths.hooks_directory, os.W_OK)


def repair_hooks(
    repository: Repository, *, force: bool = False, snapshot: RepositorySnapshot | None = None
) -> None:
    """Refresh the hooks if that is needed, and remove the locks of a killed gate. Never raise.

    A caller that has a new `snapshot` passes it, so that the repository is read only once.
    """
    try:
        if os.path.exists(repository.paths.held_git_locks):
            remove_abandoned_git_locks(repository.paths)
        if force or is_repair_needed(repository.common_directory):
            refresh_hooks(snapshot or repository.read_snapshot())
    except (WttError, OSError) as error:
        log_failure(repository.paths, "hook repair", error)
