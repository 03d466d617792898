"""The JSON form of removal results."""

from worktree_tools.cleanup.policy import RemovalReport, RemovedWorktree, SkippedWorktree
from worktree_tools.cli.output import JsonObject


def serialize_removal_report(report: RemovalReport) -> JsonObject:
    return {
        "removed": list(map(serialize_removed_worktree, report.removed)),
        "kept": list(map(serialize_skipped_worktree, report.skipped)),
    }


def serialize_removed_worktree(removed: RemovedWorktree) -> JsonObject:
    return {
        "path": removed.path,
        "branch": removed.branch,
        "message": removed.message,
        "holds": removed.unique_items,
    }


def serialize_skipped_worktree(skipped: SkippedWorktree) -> JsonObject:
    return {
        "path": skipped.path,
        "branch": skipped.branch,
        "reason": skipped.reason,
        "detail": skipped.detail,
    }
