import click

from worktree_tools.cleanup import removal
from worktree_tools.cleanup.policy import KeepReason, RemovalOptions, SkippedWorktree
from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.cli.output import (
    CommandOutput,
    define_command,
    is_json_requested,
    serialize_error,
)
from worktree_tools.cli.parameters import complete_worktree_names, repository_option
from worktree_tools.cli.views.removal import serialize_removal_report
from worktree_tools.errors import WttError
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import read_repository_snapshot
lazy from worktree_tools.agents.multi_repository import read_repositories, remove_members


@define_command(
    "remove",
    example="wtt remove fix-export\nwtt remove --stop api web\n"
    "wtt remove fix-login --repo api --repo web",
)
@click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, shell_complete=complete_worktree_names
)
@click.option("-f", "--force", is_flag=True, help="Also remove one with uncommitted work.")
@click.option("--stop", is_flag=True, help="First terminate background processes inside them.")
@repository_option
def remove_worktrees(
    names: tuple[str, ...], force: bool, stop: bool, repository_paths: tuple[str, ...]
) -> CommandOutput:
    """Move worktrees to the trash, and keep their branches.

    NAME is a branch or a path. `wtt restore` restores everything, also after --force. With
    --repo, nothing is removed if one of the worktrees must be kept.
    """
    options = RemovalOptions(
        require_merged=False, force=force, delete_branch=False, stop_processes=stop
    )
    if repository_paths:
        snapshots = read_repositories(repository_paths)
        report = remove_members(snapshots, names, options, ConsoleReporter())
    else:
        snapshot = read_repository_snapshot()
        worktrees = dict.fromkeys(map(snapshot.resolve_worktree, names))
        innermost_first = sorted(worktrees, key=lambda worktree: -len(worktree.path.parts))
        report = removal.remove_worktrees(snapshot, innermost_first, options, ConsoleReporter())
    data = serialize_removal_report(report)
    text = "\n".join(removed.message for removed in report.removed)
    if not (errors := [_build_error(skipped, repository_paths) for skipped in report.skipped]):
        return CommandOutput(data, text)
    if not is_json_requested():
        print_message("\n".join(map(str, errors)))
    return CommandOutput({**data, "error": serialize_error(errors[0])}, text, exit_status=1)


def _build_error(skipped: SkippedWorktree, repository_paths: tuple[str, ...]) -> WttError:
    name = skipped.branch or str(skipped.path)
    arguments = [word for path in repository_paths for word in ("--repo", path)]
    arguments += ["--", name] if name.startswith("-") else [name]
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
    location = f"In {skipped.path}: " if repository_paths else ""
    return WttError(skipped.reason, location + skipped.message, remedy)
