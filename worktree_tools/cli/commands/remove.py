import click

from worktree_tools.cleanup import removal
from worktree_tools.cleanup.policy import RemovalOptions
from worktree_tools.cleanup.results import KeepReason, SkippedWorktree
from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.cli.output import (
    CommandOutput,
    define_command,
    is_json_requested,
    serialize_error,
)
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.cli.views.removal import serialize_removal_report
from worktree_tools.errors import WttError
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import read_repository_snapshot


@define_command("remove", example="wtt remove fix-export\nwtt remove --stop api web")
@click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, shell_complete=complete_worktree_names
)
@click.option("-f", "--force", is_flag=True, help="Also remove one with uncommitted work.")
@click.option("--stop", is_flag=True, help="First terminate background processes inside them.")
def remove_worktrees(names: tuple[str, ...], force: bool, stop: bool) -> CommandOutput:
    """Move worktrees to the trash, and keep their branches.

    NAME is a branch or a path. `wtt restore` restores everything, also after --force.
    """
    snapshot = read_repository_snapshot()
    worktrees = dict.fromkeys(map(snapshot.resolve_worktree, names))
    innermost_first = sorted(worktrees, key=lambda worktree: -len(worktree.path.parts))
    options = RemovalOptions(
        require_merged=False, force=force, delete_branch=False, stop_processes=stop
    )
    report = removal.remove_worktrees(snapshot, innermost_first, options, ConsoleReporter())
    data = serialize_removal_report(report)
    text = "\n".join(removed.message for removed in report.removed)
    if not (errors := list(map(_build_error, report.skipped))):
        return CommandOutput(data, text)
    if not is_json_requested():
        print_message("\n".join(map(str, errors)))
    return CommandOutput({**data, "error": serialize_error(errors[0])}, text, exit_status=1)


def _build_error(skipped: SkippedWorktree) -> WttError:
    name = skipped.branch or str(skipped.path)
    arguments = ["--", name] if name.startswith("-") else [name]
    if skipped.is_forcible:
        command = format_wtt_command("remove", "--force", *arguments)
        remedy = f"To move it to the trash as it is: {command}"
    elif skipped.reason is KeepReason.PROTECTED:
        remedy = f"`{format_wtt_command('list')}` shows the other worktrees."
    elif skipped.reason is KeepReason.IN_USE:
        command = format_wtt_command("remove", *arguments)
        remedy = f"When nothing uses it, run `{command}`. --stop terminates background processes."
    else:
        remedy = f"Then run: {format_wtt_command('remove', *arguments)}"
    return WttError(skipped.reason, skipped.message, remedy)
