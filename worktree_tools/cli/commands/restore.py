import click

from worktree_tools.agents.multi_repository import restore_task_directory
from worktree_tools.cli.console import ConsoleReporter
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.trash_completion import complete_trash_names
from worktree_tools.cli.views.setup import report_setup_result, serialize_setup_result
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.trash.restore import restore_from_trash


@define_command("restore", example="wtt restore fix-export")
@click.argument("name", required=False, shell_complete=complete_trash_names)
def restore_worktree(name: str | None) -> CommandOutput:
    """Restore a removed worktree at its old path, and print that path.

    NAME is a branch, a path or an id from `wtt trash`. Without it, the last removal is undone.
    """
    restored = restore_from_trash(read_repository_snapshot(), name, progress=ConsoleReporter())
    restore_task_directory(restored.path)
    if restored.setup is None:
        return CommandOutput({"path": restored.path, "branch": restored.branch}, str(restored.path))
    report_setup_result(restored.setup)
    return CommandOutput(serialize_setup_result(restored.setup), str(restored.path))
