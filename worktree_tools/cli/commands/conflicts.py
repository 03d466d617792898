import sys

import click

from worktree_tools.cli.output import CommandOutput, JsonObject, define_command, is_json_requested
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.parallel.conflicts import find_all_conflicts
from worktree_tools.parallel.trial_merges import Conflict, ConflictKind
from worktree_tools.repository import read_repository_snapshot
lazy from worktree_tools.cli.table import Column, TableRow, format_tab_separated, format_table


@define_command("conflicts", example="wtt conflicts\nwtt conflicts fix-export")
@click.argument("name", required=False, shell_complete=complete_worktree_names)
def show_conflicts(name: str | None) -> CommandOutput:
    """Show where worktrees conflict with each other and with the target.

    Uncommitted and untracked files count. A `conflict` would stop git's merge, and an `overlap` is
    a file that both sides changed but that merges cleanly. NAME limits this to one worktree.
    """
    snapshot = read_repository_snapshot()
    conflicts = find_all_conflicts(snapshot, snapshot.resolve_worktree(name) if name else None)
    if is_json_requested():
        return CommandOutput({"conflicts": list(map(_serialize_conflict, conflicts))})
    # An inherited conflict repeats one with the target or with a stack's base.
    conflicts = sorted((c for c in conflicts if not c.is_inherited), key=lambda c: c.kind)
    if not sys.stdout.isatty():
        lines = ([c.kind, *c.branches, c.path, c.line_summary] for c in conflicts)
        return CommandOutput({}, format_tab_separated(lines))
    return CommandOutput({}, _format_conflict_table(conflicts) if conflicts else "No conflicts.")


def _format_conflict_table(conflicts: list[Conflict]) -> str:
    columns = (
        Column("KIND"),
        Column("BRANCH", min_width=12),
        Column("WITH", min_width=12),
        Column("FILE", min_width=34),
    )
    rows = [
        TableRow(
            [
                [(c.kind, "red" if c.kind is ConflictKind.CONFLICT else "yellow")],
                *c.branches,
                c.location,
            ]
        )
        for c in conflicts
    ]
    return format_table(columns, rows)


def _serialize_conflict(conflict: Conflict) -> JsonObject:
    return {
        "branches": conflict.branches,
        "path": conflict.path,
        "kind": conflict.kind,
        "lines": conflict.lines,
        "inherited": conflict.is_inherited,
    }
