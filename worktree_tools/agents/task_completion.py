"""After a task's command has exited: the requested merge, and the cleanup of its worktree."""

from collections.abc import Sequence
from pathlib import Path

from worktree_tools.agents.multi_repository import combine_reports
from worktree_tools.agents.sessions import SessionScope
from worktree_tools.agents.worktree_release import chdir_to_common_directory, list_own_files
from worktree_tools.cleanup.inventory import build_inventory
from worktree_tools.cleanup.policy import (
    KeepReason,
    RemovalReport,
    RemovedWorktree,
    SkippedWorktree,
)
from worktree_tools.cleanup.removal import remove_worktree
from worktree_tools.cleanup.selection import run_automatic_cleanup
from worktree_tools.config.settings import Workflow
from worktree_tools.errors import WttError, convert_exception
from worktree_tools.formatting import format_truncated_list
from worktree_tools.git.refs import is_ancestor
from worktree_tools.git.worktrees import Worktree
from worktree_tools.merge.results import MergeOptions, MergeReason, MergeResult
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import Repository, RepositorySnapshot
from worktree_tools.storage.logs import create_log_file
from worktree_tools.trash.exemption import set_automatic_cleanup_exemption
lazy from worktree_tools.merge.queue import merge_branches
lazy from worktree_tools.parallel.push import push_branch


class Member:
    """One of a task's worktrees."""

    def __init__(self, repository: Repository, initial_worktree: Worktree) -> None:
        self.repository = repository
        self.initial_worktree = initial_worktree
        self.merged_head: str | None = None

    def read_state(self) -> tuple[RepositorySnapshot, Worktree | None]:
        snapshot = chdir_to_common_directory(self.repository)
        git_directory = self.initial_worktree.git_directory
        worktrees = (w for w in snapshot.worktrees if w.git_directory == git_directory)
        return snapshot, next(worktrees, None)

    def has_unmerged_work(self) -> bool:
        snapshot, worktree = self.read_state()
        if not worktree or worktree.is_missing:
            return False
        is_merged = worktree.head == self.merged_head or any(
            is_ancestor(snapshot.git, worktree.head or "", tip) for tip in snapshot.target_tips
        )
        return not is_merged or bool(build_inventory(snapshot, worktree).changed_paths)


def merge_members(members: Sequence[Member], progress: ProgressReporter) -> list[MergeResult]:
    """Merge each member that has work, in order, until one is refused."""
    if len(members) == 1:
        return _merge_or_push(members[0], MergeOptions(), progress)
    results: list[MergeResult] = []
    for member in filter(Member.has_unmerged_work, members):
        progress.report_message(f"In {member.initial_worktree.path}:")
        # A later member may have a path dependency on this one, and may be refused.
        [result] = _merge_or_push(member, MergeOptions(keeps_worktree=True), progress)
        if result.reason is MergeReason.NOTHING_TO_MERGE and not member.has_unmerged_work():
            continue  # An earlier task squashed it.
        results.append(result)
        if is_refused(result):
            break
    return results or _merge_or_push(members[0], MergeOptions(), progress)


def is_refused(result: MergeResult) -> bool:
    return bool(result.reason) or result.pushed is False


def _merge_or_push(
    member: Member, options: MergeOptions, progress: ProgressReporter
) -> list[MergeResult]:
    """Merge the member's branch or, in the pull-request workflow, push it."""
    snapshot, worktree = member.read_state()
    worktree = worktree or member.initial_worktree
    name = worktree.branch or worktree.head or ""
    if snapshot.config.workflow is not Workflow.PULL_REQUEST:
        results = merge_branches(snapshot, [name], options, progress=progress)
    elif name in snapshot.branches:
        push = push_branch(snapshot, name, progress=progress)
        reason = push.reason if isinstance(push.reason, MergeReason) else None
        results = [MergeResult(name, reason=reason, message=push.message, pushed=push.pushed)]
    else:
        message = f"The task left {worktree.path} with no branch, so there is nothing to push."
        results = [MergeResult(name, reason=MergeReason.NOTHING_TO_MERGE, message=message)]
    for result in results:
        progress.report_message(result.message)
        if result.merged or (
            options.keeps_worktree and result.reason is MergeReason.NOTHING_TO_MERGE
        ):
            member.merged_head = worktree.head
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


def clean_up_members(
    members: Sequence[Member], progress: ProgressReporter, *, is_owned: bool
) -> RemovalReport:
    """Remove the worktrees that are finished or unchanged. Those of a task directory go together.

    If the task did not create them (`is_owned`), they are removed only after a merge.
    """
    is_blocked = len(members) > 1 and any(map(Member.has_unmerged_work, members))
    is_owned |= len(members) > 1 and any(member.merged_head for member in members)
    reports = [_clean_up_member(member, progress, is_owned, is_blocked) for member in members]
    return combine_reports(reports)


def _clean_up_member(
    member: Member, progress: ProgressReporter, is_owned: bool, is_blocked: bool
) -> RemovalReport:
    (snapshot, worktree), initial_worktree = member.read_state(), member.initial_worktree
    if not worktree:  # The merge has removed it and has reported that.
        return RemovalReport([RemovedWorktree(initial_worktree.path, initial_worktree.branch, "")])
    if not is_owned:
        return RemovalReport()
    try:
        if is_blocked:
            report = _build_skip_report(worktree, KeepReason.UNMERGED, "its task has unmerged work")
        else:
            report = _remove_if_finished(snapshot, member, worktree, progress)
    except (WttError, OSError) as error:  # It must not replace the task's exit status.
        report = _build_skip_report(worktree, KeepReason.UNKNOWN, convert_exception(error).message)
    for removed in report.removed:
        progress.report_message(removed.message)
    for skipped in report.skipped:
        progress.report_message(f"{skipped.message} Its worktree is {skipped.path}")
    return report


def _remove_if_finished(
    snapshot: RepositorySnapshot, member: Member, worktree: Worktree, progress: ProgressReporter
) -> RemovalReport:
    initial_worktree = member.initial_worktree
    has_moved = (worktree.branch, worktree.head) != (initial_worktree.branch, initial_worktree.head)
    if has_moved or member.merged_head or worktree.is_missing:
        if member.merged_head:  # `merge_members` has exempted it.
            set_automatic_cleanup_exemption(worktree, False)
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
