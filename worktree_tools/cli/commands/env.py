import shlex
import sys

import click

from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.databases.detection import mask_password
from worktree_tools.provision.environment import build_shell_exports, get_project_variables
from worktree_tools.repository import read_repository_snapshot


@define_command("env", example='eval "$(wtt env)" && npm run dev -- --port "$WTT_PORT"')
@click.argument("name", required=False, shell_complete=complete_worktree_names)
@click.option(
    "--exports", "only_exports", is_flag=True, help="Only `worktree.env` and the databases."
)
def print_environment(name: str | None, only_exports: bool) -> CommandOutput:
    """Print a worktree's variables as `export` lines.

    On a terminal, the password in a database URL is masked.
    """
    snapshot = read_repository_snapshot()
    worktree = snapshot.resolve_worktree(name) if name else snapshot.current_worktree
    list_variables = get_project_variables if only_exports else build_shell_exports
    variables = {
        key: mask_password(value) if value and sys.stdout.isatty() else value
        for key, value in list_variables(snapshot, worktree).items()
    }
    lines = (
        f"unset {key}" if value is None else f"export {key}={shlex.quote(value)}"
        for key, value in variables.items()
    )
    return CommandOutput(variables, "\n".join(lines))
