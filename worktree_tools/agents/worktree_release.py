"""The end of a task or a session: the requested merge, and the removal of its worktrees."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from worktree_tools.agents.sessions import SessionScope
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
from worktree_tools.process.inspection import find_processes_in_directories
from worktree_tools.process.spawning import spawn_detached
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import Repository, RepositorySnapshot, read_repository_snapshot
from worktree_tools.storage.logs import create_log_file
from worktree_tools.storage.sessions import open_store
from worktree_tools.trash.entry import set_automatic_cleanup_exemption
lazy from worktree_tools.merge.queue import merge_branches
lazy from worktree_tools.parallel.push import push_branch

_AGENT_EXIT_TIMEOUT_SECONDS = 15
_POLL_INTERVAL_SECONDS = 0.2


def chdir_to_common_directory(repository: Repository) -> RepositorySnapshot:
    """Leave the worktree, which this process would keep in use, and return a new snapshot."""
    main_worktree = repository.read_snapshot().main_worktree
    os.chdir(repository.common_directory)
    return read_repository_snapshot(main_worktree.path if main_worktree else None)


def clean_up_after_session(repository: Repository, path: Path) -> None:
    """Remove the worktree at `path` if it is finished, in the background if it is still in use."""
    report = run_automatic_cleanup(chdir_to_common_directory(repository), only_path=path)
    if _is_kept_in_use(report):  # The agent has not exited yet.
        spawn_detached(["session", "leave", "--", str(path)], repository.common_directory)


def release_worktree(
    snapshot: RepositorySnapshot, worktree: Worktree, session_id: str
) -> RemovalReport:
    """Remove `worktree` if it is clean, and move its session to the source checkout."""
    snapshot = chdir_to_common_directory(snapshot.repository)
    store = open_store(snapshot.paths.state_directory)
    if session := store.get_session(session_id):
        store.release_leases(session.id, worktree.path)
        if session.path == worktree.path and (source := snapshot.source):
            store.update_session(session, path=source.path, reported_directory=source.path)
    report = _remove_with_merged_branch(snapshot, worktree)
    agent_process = session.process if session else None
    if agent_process and _is_kept_in_use(report) and agent_process.pid in _list_pids(worktree.path):
        args = ["session", "leave", "--remove", "--", str(worktree.path)]
        spawn_detached(args, snapshot.common_directory)
        return RemovalReport()
    return report


def remove_unchanged_worktrees(repository: Repository, start_commits: Mapping[Path, str]) -> None:
    """Remove each worktree that is still at its start commit, and has no file of its own."""
    for path, start_commit in start_commits.items():
        snapshot = repository.read_snapshot()
        worktree = snapshot.find_worktree_at(path)
        if not worktree or worktree.is_missing or worktree.head != start_commit:
            continue
        if not list_own_files(snapshot, worktree):
            remove_worktree(snapshot, worktree, delete_branch=True)


def list_own_files(snapshot: RepositorySnapshot, worktree: Worktree) -> list[str]:
    """Return the uncommitted changes, and the ignored files that exist nowhere else."""
    inventory = build_inventory(snapshot, worktree)
    return [*inventory.changed_paths, *inventory.unique_items]


def clean_up_after_agent_exit(
    snapshot: RepositorySnapshot, path: Path, *, remove_if_unmerged: bool
) -> RemovalReport:
    """Complete `clean_up_after_session` or `release_worktree` when no process is in `path`."""
    deadline = time.monotonic() + _AGENT_EXIT_TIMEOUT_SECONDS
    while _list_pids(path) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    if remove_if_unmerged:
        return _remove_with_merged_branch(snapshot, snapshot.resolve_worktree(str(path)))
    return run_automatic_cleanup(snapshot, only_path=path)


def _remove_with_merged_branch(snapshot: RepositorySnapshot, worktree: Worktree) -> RemovalReport:
    """Remove `worktree`, and its branch too if the target contains all of its commits."""
    target = snapshot.branches.get(snapshot.target)
    is_merged = target and worktree.head and is_ancestor(snapshot.git, worktree.head, target.tip)
    return remove_worktree(snapshot, worktree, delete_branch=bool(is_merged))


def _is_kept_in_use(report: RemovalReport) -> bool:
    return any(skipped.reason is KeepReason.IN_USE for skipped in report.skipped)


def _list_pids(directory: Path) -> list[int]:
    return [process.pid for process in find_processes_in_directories([directory])[directory]]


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


def combine_reports(reports: Sequence[RemovalReport]) -> RemovalReport:
    return RemovalReport(
        [removed for report in reports for removed in report.removed],
        [skipped for report in reports for skipped in report.skipped],
    )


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
