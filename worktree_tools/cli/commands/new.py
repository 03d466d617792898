import click

from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.parameters import (
    SparseCommand,
    complete_branch_names,
    repository_option,
    sparse_option,
)
from worktree_tools.cli.views.setup import report_setup_result, serialize_setup_result
from worktree_tools.lifecycle import create_and_set_up_worktree
from worktree_tools.provision.branch_selection import (
    build_task_branch_name,
    fetch_pull_request_head,
)
from worktree_tools.repository import read_repository_snapshot
lazy from worktree_tools.agents.multi_repository import create_task_directory, read_repositories
lazy from worktree_tools.provision.create import WorktreeRequest


@define_command(
    "new",
    example='cd "$(wtt new fix-export)"\nwtt new --pr 128\nwtt new fix-login --sparse api web\n'
    "wtt new fix-login --repo api --repo web",
    cls=SparseCommand,
)
@click.argument("name", required=False, shell_complete=complete_branch_names)
@click.option("--from", "start_point", metavar="REF", help="Start at REF, not at the target.")
@click.option(
    "--base",
    metavar="BRANCH",
    shell_complete=complete_branch_names,
    help="Start at BRANCH, and stack on it.",
)
@click.option("--task", "task_id", metavar="ID", help="Name the branch task-ID-NAME.")
@click.option("--carry", is_flag=True, help="Start at HEAD, with a copy of the uncommitted work.")
@click.option(
    "--pr", "pull_request", type=click.IntRange(1), metavar="N", help="Check out pull request N."
)
@sparse_option
@repository_option
def create_worktree(
    name: str | None,
    start_point: str | None,
    base: str | None,
    task_id: str | None,
    carry: bool,
    pull_request: int | None,
    sparse_directories: tuple[str, ...],
    repository_paths: tuple[str, ...],
) -> CommandOutput:
    """Create a branch and a ready worktree, and print its path.

    A branch that exists locally or on a remote is checked out as it is. With --repo, the path
    is that of a task directory, which has a worktree of each repository.
    """
    if [start_point is not None, base is not None, carry, pull_request is not None].count(True) > 1:
        raise click.UsageError("Give only one of --from, --base, --carry and --pr.")
    if carry and sparse_directories:
        raise click.UsageError("--carry copies changes in any directory, so omit --sparse.")
    if name is None and pull_request is None and not task_id:
        raise click.UsageError("Give the NAME of the branch, or --pr N.")
    if repository_paths and (carry or pull_request or sparse_directories):
        raise click.UsageError(
            "--carry, --pr and --sparse apply to one repository, so omit --repo."
        )
    if pull_request:
        name = name or f"pr-{pull_request}"
    name = build_task_branch_name(task_id, name or "") if task_id else name or ""
    start_point = start_point if base is None else base
    if repository_paths:
        request = WorktreeRequest(name, start_point, is_stacked=base is not None)
        return _create_in_repositories(repository_paths, request)
    snapshot = read_repository_snapshot()
    result = create_and_set_up_worktree(
        snapshot,
        name,
        start_point=fetch_pull_request_head(snapshot, pull_request)
        if pull_request
        else start_point,
        is_stacked=base is not None,
        sparse_directories=sparse_directories,
        carry_from=snapshot.current_worktree if carry else None,
        progress=ConsoleReporter(),
    )
    report_setup_result(result)
    return CommandOutput(serialize_setup_result(result), str(result.path))


def _create_in_repositories(paths: tuple[str, ...], request: WorktreeRequest) -> CommandOutput:
    task = create_task_directory(read_repositories(paths), request, ConsoleReporter())
    for member in task.members:
        print_message(f"{member.path.name} is on {member.branch}.")
        report_setup_result(member)
    data = {
        "path": task.path,
        "branch": task.members[0].branch,
        "ready": all(member.is_ready for member in task.members),
        "worktrees": list(map(serialize_setup_result, task.members)),
    }
    return CommandOutput(data, str(task.path))
