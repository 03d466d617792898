"""Taking a checkpoint for `wtt undo` before an agent or a task writes."""

from worktree_tools.agents.sessions import SessionScope
from worktree_tools.errors import WttError
from worktree_tools.git.runner import Git
from worktree_tools.snapshots.capture import create_checkpoint
lazy from worktree_tools.storage.logs import log_failure


def checkpoint_scope(scope: SessionScope, command: str) -> None:
    """Checkpoint a checkout before `command`. A failure is logged, and does not block it."""
    if scope.git_directory:
        try:
            create_checkpoint(scope.git, command)
        except (WttError, OSError) as error:
            log_failure(scope.store.database.paths, "a checkpoint", error)


def start_command(git: Git, command: str, session_id: str) -> str | None:
    """Record a checkpoint before `command`. If that fails, return a message for the agent."""
    try:
        create_checkpoint(git, command)
    except (WttError, OSError) as error:
        return f"No checkpoint could be recorded in {git.directory}: {error}"
    return None


def finish_command(git: Git, session_id: str) -> None:
    """Mark the end of the session's command. A checkpoint now lasts until the next one."""
