import shlex

import click

from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.provision.environment import build_shell_exports
from worktree_tools.repository import read_repository_snapshot


@define_command("env", example='eval "$(wtt env)" && npm run dev -- --port "$WTT_PORT"')
@click.argument("name", required=False, shell_complete=complete_worktree_names)
def print_environment(name: str | None) -> CommandOutput:
    """Print a worktree's variables as `export` lines."""
    snapshot = read_repository_snapshot()
    worktree = snapshot.resolve_worktree(name) if name else snapshot.current_worktree
    variables = build_shell_exports(snapshot, worktree)
    lines = (
        f"unset {key}" if value is None else f"export {key}={shlex.quote(value)}"
        for key, value in variables.items()
    )
    return CommandOutput(variables, "\n".join(lines))
