import re

import click

from worktree_tools.cleanup import selection
from worktree_tools.cleanup.policy import SkippedWorktree
from worktree_tools.cli.console import ConsoleReporter
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.views.removal import serialize_removal_report, serialize_skipped_worktree
from worktree_tools.formatting import format_size, format_truncated_list
from worktree_tools.repository import read_repository_snapshot
lazy from worktree_tools.cleanup.artifacts import free_artifacts

_SECONDS_BY_UNIT = frozendict(s=1, m=60, h=3600, d=86400, w=7 * 86400)


def _parse_duration(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if match := re.fullmatch(r"([0-9]{1,9})([smhdw])", text):
        return int(match[1]) * _SECONDS_BY_UNIT[match[2]]
    raise click.BadParameter(
        f"{text!r} is not a whole number followed by s, m, h, d or w, as in 14d."
    )


@define_command(
    "clean",
    example="wtt clean --fetch --dry-run\nwtt clean --older-than 14d --stop\nwtt clean --artifacts",
)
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
@click.option(
    "--artifacts",
    is_flag=True,
    help="Remove no worktree. Free the unmodified dependencies and caches of unused ones.",
)
def clean_worktrees(
    dry_run: bool,
    fetch: bool,
    gone: bool,
    max_idle_seconds: int | None,
    stop: bool,
    artifacts: bool,
) -> CommandOutput:
    """Remove every finished worktree and its branch.

    A worktree is finished when the target contains its commits, by merge, squash or rebase, it has
    no uncommitted changes, and no process uses it. `wtt restore` undoes a removal.
    """
    if artifacts:
        if fetch or gone or stop:
            raise click.UsageError("--artifacts removes no worktree. Omit --fetch, --gone, --stop.")
        return _free_artifacts(max_idle_seconds, dry_run)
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


def _free_artifacts(max_idle_seconds: int | None, dry_run: bool) -> CommandOutput:
    lines, freed, kept = [], [], []
    snapshot = read_repository_snapshot()
    for result in free_artifacts(snapshot, max_idle_seconds=max_idle_seconds, dry_run=dry_run):
        if isinstance(result, SkippedWorktree):
            lines.append(result.message)
            kept.append(serialize_skipped_worktree(result))
            continue
        worktree, paths, size_bytes, modified_paths = result
        if paths:
            verb, names = "Would free" if dry_run else "Freed", format_truncated_list(paths)
            lines.append(f"{verb} up to {format_size(size_bytes)} in {worktree.name}: {names}.")
        lines += (f"Kept {path} in {worktree.name}: it is modified." for path in modified_paths)
        freed.append(
            {
                "path": worktree.path,
                "branch": worktree.branch,
                "paths": paths,
                "size": size_bytes,
                "modified": modified_paths,
            }
        )
    data = {"removed": [], "freed": freed, "kept": kept}
    return CommandOutput(data, "\n".join(lines) or "There is nothing to free.")
