"""`wtt merge`. The queue has no daemon: a caller that finds it idle leads it."""

import os
import time
from collections.abc import Mapping, Sequence
lazy import difflib

from worktree_tools.cleanup.fork_points import ForkPoint, get_fork_points
from worktree_tools.config.settings import MergeStrategy
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import acquire_lock
from worktree_tools.git.merge import read_identity
from worktree_tools.git.refs import resolve_commit
from worktree_tools.merge import refusals
from worktree_tools.merge.check import require_outside_check
from worktree_tools.merge.pass_cache import compute_environment_key
from worktree_tools.merge.queue_store import MergeRequest, QueueStore
from worktree_tools.merge.results import DEFAULT_OPTIONS, MergeOptions, MergeResult
from worktree_tools.process.inspection import can_see_other_processes
from worktree_tools.process.spawning import format_wtt_command, spawn_detached
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
from worktree_tools.storage.logs import log_failure
from worktree_tools.storage.paths import Lock
from worktree_tools.storage.sessions import get_current_session_id
lazy from worktree_tools.cleanup.selection import run_automatic_cleanup
lazy from worktree_tools.merge.batch import BatchProcessor
lazy from worktree_tools.merge.target_update import recover_target_update

_POLL_INTERVAL_SECONDS = 0.03
_POSITION_POLL_INTERVAL_SECONDS = 0.5
_TURN_TIMEOUT_SECONDS = 0.5


def merge_branches(
    snapshot: RepositorySnapshot,
    names: Sequence[str],
    options: MergeOptions = DEFAULT_OPTIONS,
    *,
    progress: ProgressReporter = NULL_REPORTER,
) -> list[MergeResult]:
    """Check and merge each of `names`, or the current branch, and remove the merged worktrees."""
    if options.is_detached and not can_see_other_processes():
        progress.report_message("This sandbox would kill a detached merge, so it runs now")
        options = options._replace(is_detached=False)
    store = QueueStore(snapshot)
    with store.announce_caller():
        requests, results = _build_requests(snapshot, names, options)
    if requests:
        with store.enqueue_requests(requests) as (ticket, lock):
            if options.is_detached:
                results |= _detach_ticket(snapshot, requests, ticket, lock)
            else:
                results |= complete_ticket(snapshot, ticket, options, progress)
    return [results[number] for number in sorted(results)]


def complete_ticket(
    snapshot: RepositorySnapshot,
    ticket: str,
    options: MergeOptions,
    progress: ProgressReporter = NULL_REPORTER,
) -> dict[int, MergeResult]:
    """Return the results of a `ticket` that this process holds, by request number."""
    store = QueueStore(snapshot)
    requests = store.read_requests(ticket)
    try:
        was_leader = _wait_or_lead(snapshot, store, ticket, progress)
        results = {r.number: result for r in requests if (result := store.read_result(r))}
    finally:
        store.delete_ticket(ticket)
    if merged := [request for request in requests if results[request.number].merged]:
        if options.leaves_worktree:
            os.chdir(snapshot.source_directory)
            snapshot = read_repository_snapshot()
        _clean_merged_worktrees(snapshot, merged, was_leader, progress)
    return results


def _detach_ticket(
    snapshot: RepositorySnapshot, requests: Sequence[MergeRequest], ticket: str, lock: int
) -> dict[int, MergeResult]:
    # In the branch's own worktree, that process would prevent the cleanup.
    cwd = snapshot.source_directory
    spawn_detached(["merge", "--ticket", ticket], cwd, inherited_descriptors=[lock])
    note = f"The result will be in `{format_wtt_command('log')}`."
    return {r.number: MergeResult(r.branch, message=f"Queued {r.branch}. {note}") for r in requests}


def _build_requests(
    snapshot: RepositorySnapshot, names: Sequence[str], options: MergeOptions
) -> tuple[list[MergeRequest], dict[int, MergeResult]]:
    """Return the requests to enqueue, and the immediate refusals by the index of their name."""
    require_outside_check(snapshot)
    refusals.get_target_commit(snapshot)
    tips = dict(_resolve_name(snapshot, name) for name in names or [snapshot.current_worktree.name])
    strategy = options.strategy or snapshot.config.merge_strategy
    _validate_message(options.message, strategy, len(tips))
    template = MergeRequest(
        number=0,
        branch="",
        tip="",
        caller_path=snapshot.work_tree or snapshot.common_directory,
        identity=read_identity(snapshot.current_git),
        is_dry_run=options.dry_run,
        is_detached=options.is_detached,
        session_id=get_current_session_id(),
        environment_key=compute_environment_key(snapshot),
        strategy=strategy,
        message=options.message,
        keeps_worktree=options.keeps_worktree,
    )
    fork_points = get_fork_points(snapshot, tips)
    requests: dict[str, MergeRequest] = {}
    results = {}
    for branch in _sort_bases_first({branch: fork_points[branch] for branch in tips}):
        number, tip, fork_point = list(tips).index(branch), tips[branch], fork_points[branch]
        request = template._replace(
            number=number, branch=branch, tip=tip, fork_point=fork_point.excluded_commit
        )
        try:
            refusals.require_committed_branch(snapshot, branch)
            if base := fork_point.base_branch:
                if base not in requests:
                    raise refusals.build_unmerged_base_error(branch, base)
                request = request._replace(base_number=requests[base].number)
            keeps_history = strategy == MergeStrategy.MERGE
            refusals.require_own_commits(
                snapshot, branch, tip, fork_point, keeps_history=keeps_history
            )
            requests[branch] = request
        except WttError as error:
            results[request.number] = refusals.build_refusal(branch, error)
            QueueStore(snapshot).log_result(request, results[request.number])
    return list(requests.values()), results


def _sort_bases_first(fork_points: Mapping[str, ForkPoint]) -> list[str]:
    """Return the branches of `fork_points` in order, but each after those that it is stacked on."""
    branches: list[str] = []
    for branch in fork_points:
        stack = [branch]
        while (
            base := fork_points[stack[-1]].base_branch or ""
        ) in fork_points and base not in stack:
            stack.append(base)
        branches += reversed(stack)
    return list(dict.fromkeys(branches))


def _validate_message(message: str | None, strategy: MergeStrategy, branch_count: int) -> None:
    if message is None:
        return
    if not message.strip():
        raise WttError(ErrorCode.USAGE, "The --message is empty.", "Give a text, or omit it.")
    if strategy == MergeStrategy.REBASE:
        cause = "The rebase strategy keeps each commit's message, so --message does not apply."
        raise WttError(ErrorCode.USAGE, cause, "Add `--strategy squash`, or omit --message.")
    if branch_count > 1:
        cause = f"--message applies to one branch, but {branch_count} were named."
        raise WttError(ErrorCode.USAGE, cause, "Merge them one at a time.")


def _resolve_name(snapshot: RepositorySnapshot, name: str) -> tuple[str, str]:
    """Return the display name and the commit of a branch, a worktree or any other revision."""
    if branch := snapshot.find_branch(name):
        return branch.name, branch.tip
    if name and (worktree := snapshot.find_worktree(name)) and worktree.head:
        return worktree.branch or worktree.head[:12], worktree.head
    if commit := resolve_commit(snapshot.current_git, name):
        return name, commit
    similar = difflib.get_close_matches(name, snapshot.branches, n=1)
    remedy = f"Did you mean {similar[0]}?" if similar else "`git branch --all` lists the branches."
    raise WttError(ErrorCode.UNKNOWN_BRANCH, f"No branch or commit has the name {name!r}.", remedy)


def _wait_or_lead(
    snapshot: RepositorySnapshot, store: QueueStore, ticket: str, progress: ProgressReporter
) -> bool:
    """Block until every request of `ticket` has a result. Return whether this process led."""
    last_report, next_report_time, last_modification = "", 0.0, 0
    deadline_by_ticket: dict[str, float] = {}

    def is_own_turn(environment_key: str) -> bool:
        """Let an earlier caller with another environment lead first, unless it is suspended."""
        first = next(iter(store.list_queued_requests()), None)
        if not first or first.environment_key == environment_key:
            return True
        now = time.monotonic()
        return now > deadline_by_ticket.setdefault(first.ticket, now + _TURN_TIMEOUT_SECONDS)

    while pending := store.list_pending_requests(ticket):
        if pending[0].is_dry_run:  # It moves no ref, so it does not need the queue lock.
            processor = BatchProcessor(snapshot, progress)
            while pending := store.list_pending_requests(ticket):
                processor.process_requests(pending)
            break
        with acquire_lock(snapshot.paths.get_lock(Lock.QUEUE), wait=False) as has_lock:
            if has_lock and is_own_turn(pending[0].environment_key):
                _lead_queue(snapshot, store, ticket, progress)
                return True
        # If every caller read every ticket on each poll, the checks would get less CPU time.
        modification = store.get_modification_time_ns()
        if time.monotonic() > next_report_time and modification != last_modification:
            next_report_time = time.monotonic() + _POSITION_POLL_INTERVAL_SECONDS
            last_modification = modification
            if (report := _format_position(store, pending[0])) and report != last_report:
                progress.report_message(last_report := report)
        time.sleep(_POLL_INTERVAL_SECONDS)
        snapshot = snapshot.reload()
    return False


def _format_position(store: QueueStore, request: MergeRequest) -> str | None:
    if request not in (queued := store.list_queued_requests()):
        return None
    position = f"{request.branch} is at position {queued.index(request) + 1} in the merge queue"
    subject = store.read_state(request).subject
    return f"{position}; checking {subject}" if subject else position


def _lead_queue(
    snapshot: RepositorySnapshot, store: QueueStore, ticket: str, progress: ProgressReporter
) -> None:
    recover_target_update(snapshot)
    processor = BatchProcessor(snapshot, progress)
    while pending := store.list_pending_requests(ticket):
        for request in store.delete_abandoned_tickets():
            if request.is_detached:  # No other process would report its result.
                message = "Its background process was killed."
                error = WttError(ErrorCode.NOT_READY, message, "Merge it again.")
                store.log_result(request, refusals.build_refusal(request.branch, error))
        processor.process_requests(store.list_queued_requests(pending[0].environment_key))


def _clean_merged_worktrees(
    snapshot: RepositorySnapshot,
    merged: Sequence[MergeRequest],
    was_leader: bool,
    progress: ProgressReporter,
) -> None:
    # Of the callers in a batch, only the leader inspects every worktree.
    worktree = snapshot.find_worktree_on_branch(merged[0].branch)
    only_path = worktree.path if worktree and len(merged) == 1 and not was_leader else None
    tips = [request.tip for request in merged]
    try:
        report = run_automatic_cleanup(
            snapshot.reload(), merged_commits=tips, only_path=only_path, progress=progress
        )
    except (WttError, OSError) as error:  # The merge itself has succeeded.
        log_failure(snapshot.paths, "cleanup after a merge", error)
        progress.report_message(f"The cleanup failed: {error}")
        return
    for removed in report.removed:
        progress.report_message(removed.message)
    for skipped in report.skipped:
        if any(skipped.branch == request.branch for request in merged):
            progress.report_message(f"Kept {skipped.path} ({skipped.reason}): {skipped.detail}")
