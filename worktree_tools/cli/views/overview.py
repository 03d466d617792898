"""The output of `wtt list`: a table, tab-separated lines, or JSON."""

import time
from collections.abc import Sequence

from worktree_tools.cleanup.policy import KeepReason
from worktree_tools.cli.output import JsonObject
from worktree_tools.cli.table import Cell, Column, TableRow, format_tab_separated, format_table
from worktree_tools.cli.views.parallel import serialize_pull_request
from worktree_tools.formatting import format_duration, format_size, format_truncated_list
from worktree_tools.overview import WorktreeOverview
from worktree_tools.storage.sessions import Activity
lazy from worktree_tools.cli.views.setup import serialize_finding

_COLUMNS = (
    Column("  BRANCH", min_width=12),
    Column("AHEAD", "right"),
    Column("BEHIND", "right"),
    Column("PUSH", "right"),
    Column("PORT"),
    Column("STATE", min_width=15),
    Column("CHECKS"),
    Column("AGENT"),
    Column("SIZE", "right"),
    Column("CLONED", "right"),
)
# In order of precedence, for a worktree with several sessions.
_ACTIVITY_STYLES = frozendict(
    {Activity.WAITING: "bold yellow", Activity.WORKING: "green", Activity.IDLE: "dim"}
)


def serialize_overview(overview: WorktreeOverview) -> JsonObject:
    summary, size = overview.summary, overview.size
    return {
        "path": summary.worktree.path,
        "branch": summary.worktree.branch,
        "current": overview.is_current,
        "ready": not overview.findings,
        "findings": [serialize_finding(finding) for finding in overview.findings],
        "dirty": summary.is_dirty,
        "base": overview.base_name,
        "ahead": len(overview.fork_point.own_commits),
        "behind": overview.fork_point.behind_count,
        "landed": summary.is_merged,
        "conflicts": overview.conflicts.has_base_conflicts,
        "conflicts_with": overview.conflicts.siblings,
        "conflicts_complete": overview.conflicts.is_complete,
        "checks": overview.check_state,
        "unpushed": overview.unpushed_count,
        "pull_request": serialize_pull_request(overview.pull_request),
        "kept": summary.skipped and summary.skipped.reason,
        "detail": summary.skipped and summary.skipped.detail,
        "port": overview.port,
        "listening": overview.is_listening,
        "queue": overview.queue_position,
        "activity": _get_activity(overview),
        "last_activity": max((s.last_activity for s in overview.sessions), default=None),
        "sessions": [
            {"id": session.id, "title": session.title, "agent": session.agent}
            for session in overview.sessions
        ],
        **({"size": size.total_bytes, "size_cloned": size.cloned_bytes} if size else {}),
    }


def format_overview_lines(overviews: Sequence[WorktreeOverview]) -> str:
    return format_tab_separated(
        [
            _get_display_name(overview),
            str(len(overview.fork_point.own_commits)),
            str(overview.fork_point.behind_count),
            str(overview.port or "-"),
            " ".join(
                word for word, _ in _list_states(overview, overview.conflicts.has_base_conflicts)
            ),
            str(overview.summary.worktree.path),
            "; ".join([_get_keep_detail(overview), *_describe_sessions(overview)]),
            *map(str, overview.size or ()),
        ]
        for overview in overviews
    )


def format_overview_table(overviews: Sequence[WorktreeOverview]) -> str:
    """Return the table without the columns that are empty for every worktree."""
    cell_rows = list(map(_build_cells, overviews))
    indexes = [index for index in range(len(_COLUMNS)) if any(row[index] for row in cell_rows)]
    rows = [
        TableRow([cells[index] for index in indexes], _list_notes(overview))
        for overview, cells in zip(overviews, cell_rows, strict=True)
    ]
    table = format_table([_COLUMNS[index] for index in indexes], rows) if rows else "No worktrees."
    if all(overview.conflicts.is_complete for overview in overviews):
        return table
    return f"{table}\nSome pairs of worktrees were not compared. `wtt conflicts` compares all."


def _build_cells(overview: WorktreeOverview) -> list[Cell]:
    check_state, activity, size = overview.check_state, _get_activity(overview), overview.size
    has_conflicts = overview.conflicts.has_base_conflicts or bool(overview.conflicts.siblings)
    states = _list_states(overview, has_conflicts)
    return [
        f"{'*' if overview.is_current else ' '} {_get_display_name(overview)}",
        str(len(overview.fork_point.own_commits)),
        str(overview.fork_point.behind_count),
        str(overview.unpushed_count or ""),
        [(f"{overview.port} up", "green")] if overview.is_listening else str(overview.port or ""),
        states if overview.findings else states[1:] or states,  # Any other word implies `ready`.
        [(check_state, "green" if check_state == "passed" else "red")] if check_state else "",
        [(activity, _ACTIVITY_STYLES[activity])] if activity else "",
        format_size(size.total_bytes) if size else "",
        format_size(size.cloned_bytes) if size and size.cloned_bytes else "",
    ]


def _list_notes(overview: WorktreeOverview) -> list[str]:
    base, skipped, request = overview.base_name, overview.summary.skipped, overview.pull_request
    conflicts = [base] if overview.conflicts.has_base_conflicts else []
    conflicts += [name for name in overview.conflicts.siblings if name not in conflicts]
    facts = [f"on {base}"] if overview.fork_point.base_branch else []
    facts += [f"conflicts with {format_truncated_list(conflicts)}"] if conflicts else []
    facts += [f"pull request #{request.number} {request.state}"] if request else []
    facts += [] if skipped and skipped.is_self_explanatory else [_get_keep_detail(overview)]
    notes = ["; ".join(facts)] if facts else []
    for session, description in zip(overview.sessions, _describe_sessions(overview), strict=True):
        age = time.time() - session.last_activity
        notes.append(f"{description} ({format_duration(age)} ago)" if age >= 60 else description)
    return notes + [finding.message for finding in overview.findings[:1]]


def _list_states(overview: WorktreeOverview, has_conflicts: bool | None) -> list[tuple[str, str]]:
    """Return each word of the STATE column with its color."""
    summary = overview.summary
    is_missing = summary.skipped and summary.skipped.reason == KeepReason.MISSING
    problem = overview.findings and ("missing" if is_missing else overview.findings[0].code)
    states = (
        (True, problem or "ready", "red" if problem else "green"),
        (summary.is_dirty, "dirty", "yellow"),
        (has_conflicts, "conflicts", "red"),
        (summary.is_merged, "landed", "cyan"),
        (overview.queue_position, f"queued#{overview.queue_position}", "cyan"),
    )
    return [(word, color) for applies, word, color in states if applies]


def _get_activity(overview: WorktreeOverview) -> Activity | None:
    activities = {session.activity for session in overview.sessions}
    return next((activity for activity in _ACTIVITY_STYLES if activity in activities), None)


def _get_display_name(overview: WorktreeOverview) -> str:
    worktree = overview.summary.worktree
    return worktree.branch or f"({worktree.path.name})"


def _get_keep_detail(overview: WorktreeOverview) -> str:
    skipped = overview.summary.skipped
    return skipped.detail if skipped else "finished: `clean` removes it"


def _describe_sessions(overview: WorktreeOverview) -> list[str]:
    return [
        f"{session.agent or 'session'}: {session.title or session.id}"
        for session in overview.sessions
    ]
