"""Taking a checkpoint for `wtt undo` before an agent or a task writes."""

from contextlib import suppress

from worktree_tools.errors import WttError, convert_exception
from worktree_tools.fs import path_exists
from worktree_tools.git.gitfile import get_common_directory
from worktree_tools.git.runner import Git
from worktree_tools.snapshots.capture import create_checkpoint, finish_checkpoint
from worktree_tools.snapshots.store import is_expiry_due
from worktree_tools.storage.paths import RepositoryPaths
lazy from worktree_tools.provision.worker_control import request_worker_run
lazy from worktree_tools.repository import Repository
lazy from worktree_tools.storage.logs import log_failure


def start_command(git: Git, command: str, session_id: str) -> str | None:
    """Record a checkpoint before `command`. If that fails, return a message for the agent."""
    common_directory = get_common_directory(git.git_directory)
    try:
        create_checkpoint(git, command, session_id)
    except (WttError, OSError) as error:
        log_failure(RepositoryPaths(common_directory), "a checkpoint", error)
        cause = convert_exception(error).message.rstrip(".")
        return (
            f"No checkpoint could be recorded in {git.directory}: {cause}. "
            "`wtt undo` cannot reverse what this command changes there."
        )
    finally:
        with suppress(WttError, OSError):
            if is_expiry_due(common_directory):
                repository = Repository(common_directory, git.git_directory, git.work_tree)
                request_worker_run(repository.read_snapshot())
    return None


def finish_command(git: Git, session_id: str) -> None:
    """Mark the end of the session's command. Without that, it lasts until the next checkpoint."""
    with suppress(WttError, OSError):
        if path_exists(git.directory / ".git"):
            finish_checkpoint(git, session_id)
