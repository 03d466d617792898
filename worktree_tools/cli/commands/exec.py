import signal

import click

from worktree_tools.cli.console import print_message
from worktree_tools.cli.output import CommandOutput, define_command, is_json_requested
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import run_in_foreground
from worktree_tools.provision.environment import build_command_environment
from worktree_tools.provision.findings import FindingCode
from worktree_tools.provision.metadata import SetupRecord, load_setup_record
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
from worktree_tools.storage.paths import WorktreePaths

_INTERRUPTED_STATUSES = (128 + signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGHUP)


@define_command("exec", example="wtt exec fix-export -- npm test\nwtt exec --all -- git status -s")
@click.argument(
    "arguments", nargs=-1, metavar="[NAME] -- CMD...", shell_complete=complete_worktree_names
)
@click.option("--all", "in_all", is_flag=True, help="Run it in every worktree, one after another.")
def execute_in_worktrees(arguments: tuple[str, ...], in_all: bool) -> CommandOutput:
    """Run a command in a worktree, with that worktree's environment.

    The exit status is the command's. With --all it is 1 if the command failed anywhere.
    """
    command = arguments if in_all else arguments[1:]
    if not command:
        raise click.UsageError("Give NAME or --all, and then the command after `--`.")
    snapshot = read_repository_snapshot()
    worktrees = _select_all(snapshot) if in_all else [snapshot.resolve_worktree(arguments[0])]
    statuses = {}
    for worktree in worktrees:
        print_message(f"== {worktree.name}" if in_all else "")
        statuses[worktree] = _run_command(snapshot, worktree, command)
        if statuses[worktree] in _INTERRUPTED_STATUSES:
            break
    failed_names = [worktree.name for worktree, status in statuses.items() if status]
    print_message(f"Failed in: {', '.join(failed_names)}" if in_all and failed_names else "")
    results = [
        {"path": w.path, "branch": w.branch, "status": status} for w, status in statuses.items()
    ]
    exit_status = int(bool(failed_names)) if in_all else statuses[worktrees[0]]
    return CommandOutput({"results": results}, exit_status=exit_status)


def _select_all(snapshot: RepositorySnapshot) -> list[Worktree]:
    worktrees = []
    for worktree in snapshot.user_worktrees:
        record = load_setup_record(WorktreePaths(worktree.git_directory)) or SetupRecord()
        if worktree.is_missing:
            print_message(f"Skipped {worktree.name}: its directory is missing.")
        elif any(failure.code is FindingCode.UNTRUSTED for failure in record.failures):
            print_message(f"Skipped {worktree.name}: its commit is untrusted.")
        else:
            worktrees.append(worktree)
    return worktrees


def _run_command(snapshot: RepositorySnapshot, worktree: Worktree, command: tuple[str, ...]) -> int:
    if worktree.is_missing:
        message = f"The directory {worktree.path} is missing."
        raise WttError(ErrorCode.DIRECTORY_MISSING, message, "Mount its disk, or move it back.")
    environment = build_command_environment(snapshot, worktree)
    try:
        return run_in_foreground(
            command, worktree.path, environment, stdout_to_stderr=is_json_requested()
        )
    except OSError as error:  # The statuses are those of a shell.
        print_message(f"Cannot run {command[0]!r} in {worktree.path}: {error.strerror}.")
        return 127 if isinstance(error, FileNotFoundError) else 126
