from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.views.approval import format_approval, serialize_approval
from worktree_tools.git_hooks.installer import refresh_hooks
from worktree_tools.repository import read_repository_snapshot


@define_command("trust", example="wtt trust")
def trust_config() -> CommandOutput:
    """Show the project's config and approve it.

    Keys that run a command or affect the merge checks need approval, again after every change.
    """
    snapshot = read_repository_snapshot()
    approved_layer = snapshot.approve_config()
    refresh_hooks(snapshot.reload())
    data = {"approved": serialize_approval(approved_layer)}
    return CommandOutput(data, format_approval(approved_layer))
