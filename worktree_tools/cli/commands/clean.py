import re

import click

from worktree_tools.cleanup import selection
from worktree_tools.cli.console import ConsoleReporter
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.views.removal import serialize_removal_report
from worktree_tools.repository import read_repository_snapshot

_SECONDS_BY_UNIT = frozendict(s=1, m=60, h=3600, d=86400, w=7 * 86400)


def _parse_duration(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if match := re.fullmatch(r"([0-9]{1,9})([smhdw])", text):
        return int(match[1]) * _SECONDS_BY_UNIT[match[2]]
    raise click.BadParameter(
        f"{text!r} is not a whole number followed by s, m, h, d or w, as in 14d."
    )


@define_command("clean", example="wtt clean --fetch --dry-run\nwtt clean --older-than 14d --stop")
@click.option("-n", "--dry-run", is_flag=True, help="Only report what would be removed.")
@click.option("--fetch", is_flag=True, help="Fetch first, to see what was merged on the server.")
@click.option("--gone", is_flag=True, help="Also remove clean ones whose upstream was deleted.")
@click.option(
    "--older-than",
    "max_idle_seconds",
    metavar="DURATION",
    callback=_parse_duration,
    help="Also remove clean ones idle for this long (14d, 2w, 12h), and keep their branches.",
)
@click.option("--stop", is_flag=True, help="First terminate background processes inside them.")
def clean_worktrees(
    dry_run: bool, fetch: bool, gone: bool, max_idle_seconds: int | None, stop: bool
) -> CommandOutput:
    """Remove every finished worktree and its branch.

    A worktree is finished when the target contains its commits, by merge, squash or rebase, it has
    no uncommitted changes, and no process uses it. `wtt restore` undoes a removal.
    """
    report = selection.clean_worktrees(
        read_repository_snapshot(),
        dry_run=dry_run,
        fetch=fetch,
        include_gone=gone,
        max_idle_seconds=max_idle_seconds,
        stop_processes=stop,
        progress=ConsoleReporter(),
    )
    lines = [r.message for r in report.removed] + [skipped.message for skipped in report.skipped]
    text = "\n".join(lines) or "There are no worktrees to clean up."
    return CommandOutput(serialize_removal_report(report), text)
