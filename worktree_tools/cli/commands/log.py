import itertools
import sys
import time

import click

from worktree_tools.cli.output import CommandOutput, define_command, format_json, is_json_requested
from worktree_tools.formatting import escape_control_characters
from worktree_tools.repository import find_repository
from worktree_tools.storage.journal import Event, iterate_events


@define_command("log", example="wtt log -n 20")
@click.option("-n", "--last", type=click.IntRange(0, 2**31), help="Show only the newest events.")
def show_log(last: int | None) -> CommandOutput:
    """Show switches, merges, refusals and removals, oldest first."""
    events = iterate_events(find_repository().database, last_count=last)
    # Reading the first event raises any database error before output has started.
    events = itertools.chain(list(itertools.islice(events, 1)), events)
    if is_json_requested():
        sys.stdout.write('{"events": [')
        for index, event in enumerate(events):
            data = {**event.details, "kind": event.kind, "time": event.time, "path": event.path}
            sys.stdout.write(", " * (index > 0) + format_json(data))
        sys.stdout.write("]}\n")
    else:
        sys.stdout.writelines(map(_format_event, events))
    sys.stdout.flush()
    return CommandOutput(None)


def _format_event(event: Event) -> str:
    timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time))
    summary = event.details.get("message", "").partition("\n")[0]
    line = f"{timestamp}  {event.kind:<8} {event.path.name}: {summary}"
    return escape_control_characters(line) + "\n"
