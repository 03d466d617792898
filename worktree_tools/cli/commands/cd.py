import os
import shlex
import sys
from pathlib import Path

import click

from worktree_tools.cli.console import print_message
from worktree_tools.cli.output import CommandOutput, define_command, is_json_requested
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.cli.views.location import build_location_output
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.provision.environment import get_project_variables
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot


@define_command("cd", example="wtt cd fix-export\nwtt cd -")
@click.argument("name", required=False, shell_complete=complete_worktree_names)
def change_directory(name: str | None) -> CommandOutput:
    """Change to a worktree.

    NAME is a branch, a path, a unique prefix, or - for the previous worktree. Without NAME, choose
    from a list. This needs the shell function from `wtt shell-init`; otherwise it prints the path.
    """
    snapshot = read_repository_snapshot()
    if name == "-":
        worktree = _find_previous_worktree(snapshot)
    elif name:
        worktree = snapshot.resolve_worktree(name, allow_prefix=True)
    else:
        worktree = _prompt_for_worktree(snapshot)
    if sys.stdout.isatty() and not is_json_requested():  # The shell function captures stdout.
        help_command = format_wtt_command("shell-init", "--help")
        print_message(f"Only your shell can change its directory. See `{help_command}`.")
    output = build_location_output(worktree)
    if shell := os.environ.get("WTT_SHELL"):  # Set by the shell function, which runs the script.
        return output._replace(text=_build_shell_script(snapshot, worktree, shell))
    return output


def _build_shell_script(snapshot: RepositorySnapshot, worktree: Worktree, shell: str) -> str:
    """Return commands that enter `worktree` and export its variables until the shell leaves it."""

    def quote(text: str) -> str:
        # Unlike sh, fish treats a backslash in single quotes as an escape character.
        return shlex.quote(text.replace("\\", "\\\\") if shell == "fish" else text)

    def format_assignment(key: str, value: str | None) -> str:
        if value is None:
            return f"set --erase {key}" if shell == "fish" else f"unset {key}"
        return f"export {key}={quote(value)}"

    variables = get_project_variables(snapshot, worktree)
    variables = {key: value for key, value in variables.items() if key.isidentifier()}
    restore_script = "; ".join(format_assignment(key, os.environ.get(key)) for key in variables)
    commands = [f"_wtt_enter {quote(str(worktree.path))} {quote(restore_script)}"]
    commands += [format_assignment(key, value) for key, value in variables.items()]
    return " && ".join(commands)


def _find_previous_worktree(snapshot: RepositorySnapshot) -> Worktree:
    directory = os.environ.get("WTT_PREVIOUS_DIRECTORY") or os.environ.get("OLDPWD")
    if directory and (worktree := snapshot.find_containing_worktree(Path(directory).resolve())):
        return worktree
    message = "This shell has no previous worktree in this repository."
    raise WttError(ErrorCode.UNKNOWN_WORKTREE, message, "Run `wtt cd NAME` first.")


def _prompt_for_worktree(snapshot: RepositorySnapshot) -> Worktree:
    """Prompt on stderr, because the shell function captures stdout."""
    labels = {
        worktree: worktree.branch or f"{worktree.path.name} (detached)"
        for worktree in snapshot.user_worktrees
        if not worktree.is_missing
    }
    if not (labels and sys.stdin.isatty() and sys.stderr.isatty()):
        raise click.UsageError(f"Give a NAME; `{format_wtt_command('list')}` shows them.")
    choices, width = list(labels), max(map(len, labels.values()))
    while True:
        for number, worktree in enumerate(choices, 1):
            marker = "*" if worktree.path == snapshot.work_tree else " "
            print_message(f"{number:>3} {marker} {labels[worktree]:<{width}}  {worktree.path}")
        click.echo("Number, or part of a name: ", nl=False, err=True)
        if not (response := sys.stdin.readline().strip().casefold()):
            raise click.Abort
        matches = (
            [choice for number, choice in enumerate(choices, 1) if str(number) == response]
            or [choice for choice in choices if response == labels[choice].casefold()]
            or [choice for choice in choices if response in labels[choice].casefold()]
        )
        if len(matches) == 1:
            return matches[0]
        choices = matches or choices
