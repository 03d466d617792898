"""Moving the submodules of a checkout to the pins that a merge has landed."""

from worktree_tools.git.submodules import update_submodules
from worktree_tools.git.worktrees import Worktree
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot


def update_submodules_to_pins(
    snapshot: RepositorySnapshot, worktree: Worktree, old_commit: str, *, progress: ProgressReporter
) -> str | None:
    """Update the submodules whose pin changed since `old_commit`, and return any error message."""
    timeout = snapshot.config.timeout_seconds
    return update_submodules(worktree.git, snapshot.source_path, old_commit, timeout=timeout)
