import click

from worktree_tools.agents.tasks import Isolation, TaskOptions, execute_task
from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.cli.output import CommandOutput, define_command, is_json_requested
from worktree_tools.cli.parameters import (
    SparseCommand,
    complete_worktree_names,
    repository_option,
    sparse_option,
)
from worktree_tools.cli.views.removal import serialize_removal_report
from worktree_tools.cli.views.setup import report_setup_result
from worktree_tools.merge.results import serialize_merge_result
from worktree_tools.provision.setup import SetupResult


@define_command(
    "run",
    example='wtt run --task 42 --name "Fix export" --merge --retries 2 -- claude\n'
    "wtt run --in fix-export -- codex\nwtt run --read-only -- codex\n"
    "wtt run --repo api --repo web --merge -- claude",
    cls=SparseCommand,
    context_settings={"allow_interspersed_args": False},
)
@click.option("--name", metavar="TITLE", help="The task's title, which also names its branch.")
@click.option("--task", "task_id", metavar="ID", help="Name the branch task-ID-TITLE.")
@click.option(
    "--isolation",
    type=click.Choice(Isolation, case_sensitive=False),
    help="Where it runs. By default a task that writes gets a worktree.",
)
@click.option(
    "--in",
    "worktree_name",
    metavar="NAME",
    shell_complete=complete_worktree_names,
    help="Run it in an existing worktree, under the lease.",
)
@click.option("--read-only", is_flag=True, help="Refuse its edits. Only for agents with our hooks.")
@click.option("--merge", is_flag=True, help="Merge its commits if it exits 0.")
@click.option(
    "--retries",
    "retry_count",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="If the merge is refused, run it again up to N times, with WTT_FEEDBACK set.",
)
@sparse_option
@repository_option
@click.argument("args", nargs=-1, required=True, metavar="-- CMD...", type=click.UNPROCESSED)
def run_task(
    name: str | None,
    task_id: str | None,
    isolation: Isolation | None,
    worktree_name: str | None,
    read_only: bool,
    merge: bool,
    retry_count: int,
    sparse_directories: tuple[str, ...],
    repository_paths: tuple[str, ...],
    args: tuple[str, ...],
) -> CommandOutput:
    """Run an agent or any command as a task.

    The command keeps the terminal, and `wtt run` exits with its status. If it leaves no commit and
    no file, its worktree and branch are removed. With --repo, --merge merges the repositories in
    the given order, and stops at the first refusal.
    """
    if read_only and merge:
        raise click.UsageError("A --read-only task has nothing to --merge.")
    if retry_count and not merge:
        raise click.UsageError("--retries repeats a task whose merge is refused, so add --merge.")
    if worktree_name is not None and (isolation or task_id):
        raise click.UsageError("--in uses an existing worktree, so omit --isolation and --task.")
    if repository_paths and (sparse_directories or isolation is Isolation.INPLACE):
        raise click.UsageError("--repo creates full worktrees, so omit --sparse and --isolation.")
    if repository_paths and read_only and worktree_name is None:
        raise click.UsageError("--read-only creates no task directory, so name one with --in.")
    if sparse_directories:
        if worktree_name is not None or isolation is Isolation.INPLACE:
            raise click.UsageError("--sparse creates a worktree, so omit --in and --isolation.")
        isolation = Isolation.WORKTREE
    options = TaskOptions(
        args,
        name,
        task_id,
        isolation,
        worktree_name,
        read_only,
        merge,
        retry_count,
        is_json_requested(),
        sparse_directories,
        repository_paths,
    )
    result = execute_task(options, on_setup=_report_worktree, progress=ConsoleReporter())
    data = {
        "session": result.session_id,
        "path": result.path,
        "branch": result.branch,
        "status": result.exit_status,
        "results": list(map(serialize_merge_result, result.merge_results)),
        **serialize_removal_report(result.removal_report),
    }
    return CommandOutput(data, exit_status=result.exit_status)


def _report_worktree(setup: SetupResult) -> None:
    print_message(f"Running on {setup.branch}, in {setup.path}")
    report_setup_result(setup)
