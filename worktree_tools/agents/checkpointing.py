"""Taking a checkpoint for `wtt undo` before an agent or a task writes."""

from worktree_tools.agents.sessions import SessionScope
from worktree_tools.checkpoints.capture import create_checkpoint
from worktree_tools.errors import WttError
lazy from worktree_tools.storage.logs import log_failure


def checkpoint_scope(scope: SessionScope, command: str) -> None:
    """Checkpoint a checkout before `command`. A failure is logged, and does not block it."""
    if scope.git_directory:
        try:
            create_checkpoint(scope.git, command)
        except (WttError, OSError) as error:
            log_failure(scope.store.database.paths, "a checkpoint", error)
