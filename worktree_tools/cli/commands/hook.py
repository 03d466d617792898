import click

from worktree_tools.cli.git_hook import HOOK_NAMES, run_git_hook
from worktree_tools.cli.output import CommandOutput, define_command


@define_command(
    "hook",
    example='wtt hook post-checkout "$@"',
    context_settings={"ignore_unknown_options": True},
)
@click.argument("hook_name", type=click.Choice(HOOK_NAMES), metavar="HOOK")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def handle_git_hook(hook_name: str, args: tuple[str, ...]) -> CommandOutput:
    """Handle a git hook (called by the installed hooks).

    HOOK is the name of a git hook, followed by git's arguments, or one of our pre-commit ids.
    The exit status is 1 only if a merge is refused.
    """
    exit_status = run_git_hook(hook_name, args)
    return CommandOutput({"hook": hook_name, "refused": bool(exit_status)}, exit_status=exit_status)
