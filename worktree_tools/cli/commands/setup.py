import os
from pathlib import Path

import click

from worktree_tools.cli.console import ConsoleReporter
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.cli.views.setup import report_setup_result, serialize_setup_result
from worktree_tools.git.worktrees import Worktree
from worktree_tools.lifecycle import run_post_setup_steps
from worktree_tools.provision import setup
from worktree_tools.provision.prebuilt.spares import record_spare_demand, request_spares
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
lazy from worktree_tools.maintenance import run_maintenance_round


@define_command("setup", example="wtt setup ../app-worktrees/fix-export")
@click.argument("path", required=False, shell_complete=complete_worktree_names)
@click.option("--all", "all_worktrees", is_flag=True, help="Set up every linked worktree.")
@click.option("--wait", is_flag=True, help="Also finish the background work: spares, deletions.")
@click.option("--rerun", is_flag=True, help="Run the setup commands even if they have passed.")
@click.option("--refresh", is_flag=True, help="Copy unedited files again, and add new .env keys.")
def set_up_worktree(
    path: str | None, all_worktrees: bool, wait: bool, rerun: bool, refresh: bool
) -> CommandOutput:
    """Make an existing worktree ready. Safe to repeat.

    PATH is a directory or a branch; the default is the current worktree. In the main checkout
    only the background work is done.
    """
    if path and all_worktrees:
        raise click.UsageError("Give either PATH or --all.")
    is_checkout = path is not None and os.path.lexists(Path(path, ".git"))
    snapshot = read_repository_snapshot(Path(path).resolve() if path and is_checkout else None)
    if all_worktrees:
        worktrees = _list_task_worktrees(snapshot)
    elif path and not is_checkout:
        worktrees = [snapshot.resolve_worktree(path)]
    else:
        worktrees = [snapshot.current_worktree]
    results = []
    for worktree in worktrees:
        result = setup.set_up_worktree(
            snapshot,
            worktree,
            allow_untrusted=not all_worktrees,  # Only naming a worktree is consent to its commits.
            rerun=rerun,
            refresh=refresh,
            progress=ConsoleReporter(),
        )
        run_post_setup_steps(snapshot, worktree.path)
        report_setup_result(result, lists_skipped_paths=not all_worktrees)
        results.append(result)
    if wait:
        record_spare_demand(snapshot)
        run_maintenance_round(snapshot)
    elif worktrees == [snapshot.source]:
        request_spares(snapshot)
    rows = list(map(serialize_setup_result, results))
    text = "\n".join(str(result.path) for result in results)
    return CommandOutput({"worktrees": rows} if all_worktrees else rows[0], text)


def _list_task_worktrees(snapshot: RepositorySnapshot) -> list[Worktree]:
    return [
        worktree
        for worktree in snapshot.worktrees
        if not (worktree.is_main or worktree.is_missing or worktree == snapshot.source)
        and not snapshot.is_check_worktree(worktree)
    ]
