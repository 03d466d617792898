import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

import click

from worktree_tools.cli.output import (
    CommandOutput,
    define_command,
    format_json,
    is_json_requested,
    serialize_error,
)
from worktree_tools.errors import WttError, convert_exception
from worktree_tools.git.status import PendingStatuses
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
lazy from worktree_tools.cleanup.artifacts import measure_worktree
lazy from worktree_tools.cli.console import ConsoleReporter
lazy from worktree_tools.cli.table import show_live_frames
lazy from worktree_tools.cli.views.overview import (
    format_overview_lines,
    format_overview_table,
    serialize_overview,
)
lazy from worktree_tools.overview import build_overview
lazy from worktree_tools.parallel.push import fetch_updates

_MIN_REFRESH_INTERVAL_SECONDS = 1.5


@define_command("list", example="wtt list\nwtt list --watch\nwtt list --size")
@click.option("--watch", is_flag=True, help="Keep the list up to date until Ctrl-C.")
@click.option("--fetch", is_flag=True, help="Fetch, and update the pull requests' state, first.")
@click.option(
    "--size", "with_sizes", is_flag=True, help="Add each size, and the part that shares its blocks."
)
def list_worktrees(watch: bool, fetch: bool, with_sizes: bool) -> CommandOutput:
    """Show every worktree and its state.

    Ahead, behind and conflicts are relative to the target, or to a stacked branch's base. In a
    pipe, each worktree is one line of tab-separated fields.
    """
    snapshot = read_repository_snapshot()
    if fetch:
        snapshot = fetch_updates(snapshot, ConsoleReporter())
    text = _build_output(snapshot, with_sizes)
    if not watch:
        return CommandOutput(None, text)
    with suppress(KeyboardInterrupt):
        if sys.stdout.isatty() and not is_json_requested():
            show_live_frames(_iterate_frames(snapshot, text, with_sizes))
        else:
            for frame in _iterate_frames(snapshot, text, with_sizes):
                click.echo(frame)
    return CommandOutput(None)


def _build_output(snapshot: RepositorySnapshot, with_sizes: bool) -> str:
    pending_statuses = PendingStatuses(snapshot.user_worktrees)  # They run during the imports.
    overviews = build_overview(snapshot, pending_statuses)
    if with_sizes:
        overviews = [
            o._replace(size=measure_worktree(snapshot, o.summary.worktree)) for o in overviews
        ]
    if is_json_requested():
        return format_json({"worktrees": list(map(serialize_overview, overviews))})
    return (format_overview_table if sys.stdout.isatty() else format_overview_lines)(overviews)


def _iterate_frames(snapshot: RepositorySnapshot, frame: str, with_sizes: bool) -> Iterator[str]:
    """Yield `frame`, then the output each time that it changes."""
    # Cleanup may remove the working directory, and must not keep a worktree for our sake.
    os.chdir(snapshot.common_directory)
    previous_frame, duration = None, 0.0
    while True:
        if frame != previous_frame:
            yield (previous_frame := frame)
        time.sleep(max(_MIN_REFRESH_INTERVAL_SECONDS, 3 * duration))  # Leaves the CPU to the tasks.
        start_time = time.monotonic()
        try:
            frame = _build_output(snapshot.reload(), with_sizes)
        except (WttError, OSError) as error:  # Such as a config file that is being edited.
            if is_json_requested():
                frame = format_json({"error": serialize_error(convert_exception(error))})
            else:
                frame = str(convert_exception(error))
        duration = time.monotonic() - start_time
