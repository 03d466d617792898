import click

from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.parameters import complete_branch_names
from worktree_tools.config.settings import MergeStrategy
from worktree_tools.merge import queue
from worktree_tools.merge.results import (
    MergeOptions,
    MergeReason,
    MergeResult,
    serialize_merge_result,
)
from worktree_tools.repository import read_repository_snapshot
lazy from worktree_tools.agents.sandbox import format_sandbox_remedy


@define_command(
    "merge",
    example="wtt merge fix-export\nwtt merge --strategy squash -m 'Fix the export' --keep",
)
@click.argument("names", nargs=-1, metavar="[BRANCH]...", shell_complete=complete_branch_names)
@click.option(
    "--strategy",
    type=click.Choice([strategy.value for strategy in MergeStrategy]),
    help="Override `merge.strategy`.",
)
@click.option(
    "-m",
    "--message",
    "paragraphs",
    multiple=True,
    help="The commit message. Repeat it for more paragraphs.",
)
@click.option("--keep", is_flag=True, help="Keep the worktree and the branch.")
@click.option("--dry-run", is_flag=True, help="Run the checks without merging.")
@click.option("--detach", is_flag=True, help="Return immediately; the result goes to the log.")
@click.option("--leave", is_flag=True, hidden=True)  # Passed by the shell function.
@click.option("--ticket", hidden=True)
def merge_branches(
    names: tuple[str, ...],
    strategy: str | None,
    paragraphs: tuple[str, ...],
    keep: bool,
    dry_run: bool,
    detach: bool,
    leave: bool,
    ticket: str | None,
) -> CommandOutput:
    """Check branches and merge them into the target.

    Merges each BRANCH, or the current branch, and removes its worktree. Merges that are queued
    together are checked together, and only a branch that fails is refused.
    """
    snapshot, progress = read_repository_snapshot(), ConsoleReporter()
    options = MergeOptions(
        dry_run=dry_run,
        leaves_worktree=leave,
        strategy=MergeStrategy(strategy) if strategy else None,
        message="\n\n".join(paragraphs) if paragraphs else None,
        keeps_worktree=keep,
        is_detached=detach,
    )
    if ticket:
        results = list(queue.complete_ticket(snapshot, ticket, options).values())
    else:
        results = queue.merge_branches(snapshot, names, options, progress=progress)
    results = list(map(_add_sandbox_remedy, results))
    failures = [result for result in results if result.reason or result.pushed is False]
    print_message("\n".join(result.message for result in failures))
    text = "\n".join(result.message for result in results if result not in failures)
    data = {"results": list(map(serialize_merge_result, results))}
    return CommandOutput(data, text, 1 if failures else 0)


def _add_sandbox_remedy(result: MergeResult) -> MergeResult:
    remedy = result.reason == MergeReason.NOT_READY and format_sandbox_remedy()
    return result._replace(message=f"{result.message}\n{remedy}") if remedy else result
