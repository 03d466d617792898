import click

from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.cli.views.location import build_location_output
from worktree_tools.repository import read_repository_snapshot


@define_command("path", example='code "$(wtt path fix-export)"')
@click.argument("name", required=False, shell_complete=complete_worktree_names)
def print_path(name: str | None) -> CommandOutput:
    """Print a worktree's path.

    NAME is its branch, its path or its directory name. The default is the main checkout.
    """
    snapshot = read_repository_snapshot()
    if name is None and snapshot.source:
        return build_location_output(snapshot.source)
    name = snapshot.target if name is None else name
    return build_location_output(snapshot.resolve_worktree(name))
