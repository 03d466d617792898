"""After a task's command has exited: the requested merge, and the cleanup of its worktree."""

from collections.abc import Sequence
from pathlib import Path

from worktree_tools.agents.sessions import SessionScope
from worktree_tools.agents.worktree_release import chdir_to_common_directory, list_own_files
from worktree_tools.cleanup.removal import remove_worktree
from worktree_tools.cleanup.results import (
    KeepReason,
    RemovalReport,
    RemovedWorktree,
    SkippedWorktree,
)
from worktree_tools.cleanup.selection import run_automatic_cleanup
from worktree_tools.config.settings import Workflow
from worktree_tools.errors import WttError, convert_exception
from worktree_tools.formatting import format_truncated_list
from worktree_tools.git.worktrees import Worktree
from worktree_tools.merge.results import MergeReason, MergeResult
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import Repository, RepositorySnapshot
from worktree_tools.storage.logs import create_log_file
lazy from worktree_tools.merge.queue import merge_branches
lazy from worktree_tools.parallel.push import push_branch


def deliver_branch(
    repository: Repository, initial_worktree: Worktree, progress: ProgressReporter
) -> list[MergeResult]:
    """Merge the task's branch or, in the pull-request workflow, push it."""
    snapshot = chdir_to_common_directory(repository)
    worktree = _find_current_state(snapshot, initial_worktree) or initial_worktree
    name = worktree.branch or worktree.head or ""
    if snapshot.config.workflow is not Workflow.PULL_REQUEST:
        results = merge_branches(snapshot, [name], progress=progress)
    elif name in snapshot.branches:
        push = push_branch(snapshot, name, progress=progress)
        reason = push.reason if isinstance(push.reason, MergeReason) else None
        results = [MergeResult(name, reason=reason, message=push.message, pushed=push.pushed)]
    else:
        message = f"The task left {worktree.path} with no branch, so there is nothing to push."
        results = [MergeResult(name, reason=MergeReason.NOTHING_TO_MERGE, message=message)]
    for result in results:
        progress.report_message(result.message)
    return results


def write_feedback(scope: SessionScope, results: Sequence[MergeResult]) -> Path | None:
    """Write the reason for a refusal to a file. Return None if another run cannot resolve it."""
    for result in results:
        if result.reason and result.reason not in (MergeReason.UNTRUSTED, MergeReason.TARGET_DIRTY):
            path = create_log_file(scope.store.database.paths, "feedback")
            text = f"The branch {result.branch} was refused ({result.reason}).\n{result.message}\n"
            path.write_text(text, errors="backslashreplace")
            return path
    return None


def clean_up_task_worktree(
    repository: Repository,
    initial_worktree: Worktree,
    progress: ProgressReporter,
    *,
    is_owned: bool,
) -> RemovalReport:
    """Remove the worktree if the task created it (`is_owned`) and it is finished or unchanged."""
    snapshot = chdir_to_common_directory(repository)
    if not (worktree := _find_current_state(snapshot, initial_worktree)):
        # The merge has removed it and has reported that.
        return RemovalReport([RemovedWorktree(initial_worktree.path, initial_worktree.branch, "")])
    if not is_owned:
        return RemovalReport()
    try:
        report = _remove_if_finished(snapshot, initial_worktree, worktree, progress)
    except (WttError, OSError) as error:  # It must not replace the task's exit status.
        report = _build_skip_report(worktree, KeepReason.UNKNOWN, convert_exception(error).message)
    for removed in report.removed:
        progress.report_message(removed.message)
    for skipped in report.skipped:
        progress.report_message(f"{skipped.message} Its worktree is {skipped.path}")
    return report


def _find_current_state(snapshot: RepositorySnapshot, worktree: Worktree) -> Worktree | None:
    return next((w for w in snapshot.worktrees if w.git_directory == worktree.git_directory), None)


def _remove_if_finished(
    snapshot: RepositorySnapshot,
    initial_worktree: Worktree,
    worktree: Worktree,
    progress: ProgressReporter,
) -> RemovalReport:
    has_moved = (worktree.branch, worktree.head) != (initial_worktree.branch, initial_worktree.head)
    if has_moved or worktree.is_missing:
        report = run_automatic_cleanup(snapshot, only_path=worktree.path, progress=progress)
        if report.removed or report.skipped:
            return report
        return _build_skip_report(worktree, KeepReason.PROTECTED, "`cleanup.auto` is off")
    if remaining_paths := list_own_files(snapshot, worktree):
        detail = f"the task left {format_truncated_list(remaining_paths)}"
        return _build_skip_report(worktree, KeepReason.DIRTY, detail)
    return remove_worktree(snapshot, worktree, delete_branch=True, progress=progress)


def _build_skip_report(worktree: Worktree, reason: KeepReason, detail: str) -> RemovalReport:
    return RemovalReport(skipped=[SkippedWorktree(worktree.path, worktree.branch, reason, detail)])
