import os
from pathlib import Path

import click

from worktree_tools.cli.console import ConsoleReporter
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.cli.views.setup import report_setup_result, serialize_setup_result
from worktree_tools.lifecycle import run_post_setup_steps
from worktree_tools.provision import setup
from worktree_tools.provision.prebuilt.spares import record_spare_demand, request_spares
from worktree_tools.repository import read_repository_snapshot
lazy from worktree_tools.maintenance import run_maintenance_round


@define_command("setup", example="wtt setup ../app-worktrees/fix-export")
@click.argument("path", required=False, shell_complete=complete_worktree_names)
@click.option("--wait", is_flag=True, help="Also finish the background work: spares, deletions.")
@click.option("--rerun", is_flag=True, help="Run the setup commands even if they have passed.")
@click.option("--refresh", is_flag=True, help="Copy unedited files again, and add new .env keys.")
def set_up_worktree(path: str | None, wait: bool, rerun: bool, refresh: bool) -> CommandOutput:
    """Make an existing worktree ready. Safe to repeat.

    PATH is a directory or a branch; the default is the current worktree. In the main checkout
    only the background work is done.
    """
    is_checkout = path is not None and os.path.lexists(Path(path, ".git"))
    snapshot = read_repository_snapshot(Path(path).resolve() if path and is_checkout else None)
    is_name = path and not is_checkout
    worktree = snapshot.resolve_worktree(path) if path and is_name else snapshot.current_worktree
    result = setup.set_up_worktree(
        snapshot, worktree, rerun=rerun, refresh=refresh, progress=ConsoleReporter()
    )
    run_post_setup_steps(snapshot, worktree.path)
    if wait:
        record_spare_demand(snapshot)
        run_maintenance_round(snapshot)
    elif worktree == snapshot.source:
        request_spares(snapshot)
    report_setup_result(result, lists_skipped_paths=True)
    return CommandOutput(serialize_setup_result(result), str(result.path))
