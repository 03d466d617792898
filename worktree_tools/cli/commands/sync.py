from collections.abc import Sequence
from fnmatch import fnmatchcase

import click

from worktree_tools.cli.console import ConsoleReporter
from worktree_tools.cli.output import CommandOutput, JsonObject, define_command
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.worktrees import Worktree, get_effective_branch
from worktree_tools.parallel.sync import SyncResult, synchronize_worktrees
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
lazy from worktree_tools.cli.views.setup import serialize_finding
lazy from worktree_tools.parallel.push import fetch_updates


@define_command("sync", example="wtt sync\nwtt sync --all --fetch")
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=complete_worktree_names)
@click.option("--all", "selects_all", is_flag=True, help="Update every task's worktree.")
@click.option("--fetch", is_flag=True, help="Fetch the target's remote first.")
def sync_worktrees(names: Sequence[str], selects_all: bool, fetch: bool) -> CommandOutput:
    """Bring worktrees and their dependencies up to date with their base.

    An unpushed branch is rebased, and a pushed one gets a merge commit. A worktree that has
    uncommitted changes, would conflict or is in use is left as it is. `wtt undo` reverses a sync.
    """
    if names and selects_all:
        raise click.UsageError("Give either NAME or --all, not both.")
    snapshot, progress = read_repository_snapshot(), ConsoleReporter()
    if fetch:
        _select_worktrees(snapshot, names, selects_all)  # Reject a wrong name before fetching.
        snapshot = fetch_updates(snapshot, progress)
    worktrees = _select_worktrees(snapshot, names, selects_all)
    results = synchronize_worktrees(snapshot, worktrees, progress=progress)
    has_failure = any(r.reason or any(f.blocks_readiness for f in r.findings) for r in results)
    text = "\n".join(map(_format_result, results)) or "There is no worktree to update."
    return CommandOutput({"results": list(map(_serialize_result, results))}, text, int(has_failure))


def _select_worktrees(
    snapshot: RepositorySnapshot, names: Sequence[str], selects_all: bool
) -> list[Worktree]:
    if selects_all:  # The target must not be merged into a long-lived branch by accident.
        return [
            worktree
            for worktree in snapshot.user_worktrees
            if not _find_obstacle(snapshot, worktree)
            and not any(fnmatchcase(worktree.name, glob) for glob in snapshot.config.keep_patterns)
        ]
    worktrees = [snapshot.resolve_worktree(name) for name in names] or [snapshot.current_worktree]
    for worktree in worktrees:
        if obstacle := _find_obstacle(snapshot, worktree):
            remedy = f"Name another worktree, or run `{format_wtt_command('sync', '--all')}`."
            message = f"{worktree.name} cannot be synced, because it {obstacle}."
            raise WttError(ErrorCode.NOT_APPLICABLE, message, remedy)
    return list(dict.fromkeys(worktrees))


def _find_obstacle(snapshot: RepositorySnapshot, worktree: Worktree) -> str | None:
    branch = get_effective_branch(worktree)
    if branch == snapshot.target:
        return "is the target, which `git pull` updates"
    if worktree.is_missing:
        return f"is missing from {worktree.path}"
    return None if branch and worktree.head else "is not on a branch that has commits"


def _format_result(result: SyncResult) -> str:
    status = f"skipped ({result.reason}). " if result.reason else ""
    lines = [f"{get_effective_branch(result.worktree)}: {status}{result.message}"]
    lines += [finding.message for finding in result.findings]
    return "\n".join(lines).replace("\n", "\n  ")


def _serialize_result(result: SyncResult) -> JsonObject:
    return {
        "branch": get_effective_branch(result.worktree),
        "path": result.worktree.path,
        "synced": result.reason is None,
        "reason": result.reason,
        "action": result.action,
        "base": result.base_name,
        "commit": result.worktree.head,
        "message": result.message,
        "findings": [serialize_finding(finding) for finding in result.findings],
    }
