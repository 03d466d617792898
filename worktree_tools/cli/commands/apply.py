import click

from worktree_tools.cleanup.fork_points import get_worktree_fork_commit
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.cli.views.changes import serialize_file_changes
from worktree_tools.parallel.transfer import apply_worktree_changes
from worktree_tools.repository import read_repository_snapshot


@define_command("apply", example="wtt apply fix-export")
@click.argument("name", shell_complete=complete_worktree_names)
def apply_changes(name: str) -> CommandOutput:
    """Apply a worktree's changes to this checkout's files, all or nothing.

    The changes that `wtt diff NAME` shows are merged with your own edits and left unstaged.
    """
    snapshot = read_repository_snapshot()
    origin, destination = snapshot.resolve_worktree(name), snapshot.current_worktree
    fork_commit = get_worktree_fork_commit(snapshot, origin)
    changes = apply_worktree_changes(snapshot, origin, destination, fork_commit)
    listing = "".join(f"\n  {change.change_type:8} {change.path}" for change in changes)
    empty_text = f"All changes of {origin.name} are already here."
    data = {"path": destination.path, "files": serialize_file_changes(changes)}
    return CommandOutput(data, f"Applied {origin.name}:{listing}" if changes else empty_text)
