"""Selects the finished worktrees, for `wtt clean` and for automatic cleanup."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from worktree_tools.cleanup.evaluation import (
    ChangedPaths,
    Histories,
    collect_statuses,
    evaluate_worktrees,
    inspect_histories,
    list_changed_paths,
    save_local_tips,
)
from worktree_tools.cleanup.policy import (
    HistoryState,
    KeepReason,
    RemovalCandidate,
    RemovalOptions,
    RemovalReport,
    RemovedWorktree,
    SkippedWorktree,
)
from worktree_tools.cleanup.pull_requests import look_up_merged_head
from worktree_tools.git.graph import list_commits_after
from worktree_tools.git.runner import Git
from worktree_tools.git.status import PendingStatuses
from worktree_tools.git.worktrees import Worktree
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.provision.metadata import load_setup_record
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths
from worktree_tools.trash.entry import is_exempt_from_automatic_cleanup
lazy from worktree_tools.cleanup.removal import remove_worktrees
lazy from worktree_tools.cleanup.usage import select_idle_worktrees
lazy from worktree_tools.git.remotes import fetch_remote, list_remotes
lazy from worktree_tools.trash.transaction import recover_locked_worktrees


def clean_worktrees(
    snapshot: RepositorySnapshot,
    *,
    dry_run: bool = False,
    fetch: bool = False,
    include_gone: bool = False,
    max_idle_seconds: float | None = None,
    stop_processes: bool = False,
    progress: ProgressReporter = NULL_REPORTER,
) -> RemovalReport:
    """Remove every finished worktree and its branch.

    With `max_idle_seconds`, also remove the unfinished ones that have been idle for longer, and
    keep their branches.
    """
    if any(worktree.is_locked for worktree in snapshot.worktrees):
        snapshot = recover_locked_worktrees(snapshot)
    if fetch:
        _fetch_used_remotes(snapshot, progress)
        snapshot = snapshot.reload()
    histories = inspect_histories(snapshot, (w for w in snapshot.user_worktrees if not w.is_main))
    if fetch or not dry_run:
        histories = _add_pull_request_merges(snapshot, histories, is_fetch_requested=fetch)
    if not dry_run:
        save_local_tips(histories)
    options = RemovalOptions(include_gone=include_gone, stop_processes=stop_processes)
    report = _remove_eligible(snapshot, histories, histories, options, progress, dry_run=dry_run)
    if max_idle_seconds is None:
        return report
    snapshot = snapshot.reload()
    unfinished_paths = {
        skipped.path
        for skipped in report.skipped
        if skipped.reason in (KeepReason.NO_COMMITS, KeepReason.UNMERGED)
    }
    unfinished = [worktree for worktree in snapshot.worktrees if worktree.path in unfinished_paths]
    idle = select_idle_worktrees(snapshot, unfinished, max_idle_seconds)
    options = options._replace(require_merged=False, delete_branch=False)
    idle_report = _remove_eligible(snapshot, idle, {}, options, progress, dry_run=dry_run)
    idle_paths = {worktree.path for worktree in idle}
    return RemovalReport(
        [*report.removed, *idle_report.removed],
        [*(s for s in report.skipped if s.path not in idle_paths), *idle_report.skipped],
    )


def run_automatic_cleanup(
    snapshot: RepositorySnapshot,
    *,
    merged_commits: Sequence[str] = (),
    only_path: Path | None = None,
    progress: ProgressReporter = NULL_REPORTER,
) -> RemovalReport:
    """Remove the finished worktrees that have a setup record or that the last merge finished.

    Without `merged_commits` or `only_path`, the last merge is the one that set ORIG_HEAD.
    """
    worktrees = [w for w in snapshot.user_worktrees if not w.is_main]
    if only_path:
        only_worktree = snapshot.find_worktree_at(only_path)
        worktrees = [worktree for worktree in worktrees if worktree == only_worktree]
    if not worktrees or not snapshot.config.auto_cleanup:
        return RemovalReport()
    worktrees = [
        worktree for worktree in worktrees if not is_exempt_from_automatic_cleanup(worktree)
    ]
    managed = {
        worktree
        for worktree in worktrees
        if worktree.head in merged_commits
        or load_setup_record(WorktreePaths(worktree.git_directory))
    }
    current = snapshot.find_worktree_at(snapshot.work_tree) if snapshot.work_tree else None
    is_on_target = current is not None and current.branch == snapshot.target
    uses_orig_head = is_on_target and not merged_commits and only_path is None
    histories = inspect_histories(
        snapshot, (w for w in worktrees if uses_orig_head or w in managed)
    )
    histories = _add_pull_request_merges(snapshot, histories, is_fetch_requested=False)
    save_local_tips(histories)
    merge_commits = {
        worktree: history.merge_commit
        for worktree, history in histories.items()
        if worktree not in managed and isinstance(history, HistoryState) and history.is_merged
    }
    if merge_commits:
        new_commits = list_commits_after(Git(snapshot.git_directory), "ORIG_HEAD")
        managed |= {worktree for worktree, commit in merge_commits.items() if commit in new_commits}
    selected = [worktree for worktree in histories if worktree in managed]
    return _remove_eligible(
        *(snapshot, selected, histories, RemovalOptions(), progress),
        dry_run=False,
        # The merge required these to be clean, and the removal reads their status under its lock.
        presumed_clean=[worktree for worktree in selected if worktree.head in merged_commits],
    )


def _add_pull_request_merges(
    snapshot: RepositorySnapshot, histories: Histories, *, is_fetch_requested: bool
) -> Histories:
    """Ask the remote about unmerged branches: on request, or if their upstream was deleted."""
    merged_worktrees = [
        worktree
        for worktree, history in histories.items()
        if isinstance(history, HistoryState)
        and history.has_local_work
        and not (history.merge_commit or history.is_reverted)
        and (history.is_upstream_gone or is_fetch_requested)
        and f"refs/remotes/{snapshot.remote}/{worktree.branch}" not in snapshot.branch_tips
        and look_up_merged_head(snapshot, worktree, repeat=is_fetch_requested)
    ]
    return {**histories, **inspect_histories(snapshot, merged_worktrees)}


def _remove_eligible(
    snapshot: RepositorySnapshot,
    worktrees: Iterable[Worktree],
    histories: Histories,
    options: RemovalOptions,
    progress: ProgressReporter,
    *,
    dry_run: bool,
    presumed_clean: Sequence[Worktree] = (),
) -> RemovalReport:
    def read_changes(accepted: list[Worktree]) -> ChangedPaths:
        pending_statuses = PendingStatuses(w for w in accepted if w not in presumed_clean)
        changes = list_changed_paths(collect_statuses(pending_statuses))
        return {worktree: changes.get(worktree, []) for worktree in accepted}

    results = evaluate_worktrees(snapshot, worktrees, options, histories, read_changes).values()
    eligible = [result.worktree for result in results if isinstance(result, RemovalCandidate)]
    skipped = [result for result in results if isinstance(result, SkippedWorktree)]
    if dry_run or not eligible:
        planned = [RemovedWorktree(w.path, w.branch, f"Would remove {w.name}.") for w in eligible]
        return RemovalReport(planned, skipped)
    report = remove_worktrees(snapshot, eligible, options, progress)
    return RemovalReport(report.removed, [*skipped, *report.skipped])


def _fetch_used_remotes(snapshot: RepositorySnapshot, progress: ProgressReporter) -> None:
    names = {snapshot.target, *(worktree.branch for worktree in snapshot.worktrees)}
    used_remotes = {branch.remote for name, branch in snapshot.branches.items() if name in names}
    for remote in list_remotes(snapshot.git):
        if remote == "origin" or remote in used_remotes:
            progress.report_message(f"Fetching {remote}")
            fetch_remote(snapshot.source_git, remote, snapshot.target)
