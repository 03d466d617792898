"""What the leader, the caller that holds the queue lock, does: merge, check, bisect, update.

A batch is a list of candidates, each built on the one before it. Every iteration starts from the
repository and the recorded failures, so a target that moves, a caller that exits and a new leader
need no special case.
"""

import time
from collections.abc import Sequence
from functools import partial

from worktree_tools.config.settings import MergeStrategy
from worktree_tools.errors import WttError
from worktree_tools.formatting import format_truncated_list
from worktree_tools.git.diff import diff_trees
from worktree_tools.hashing import hash_values
from worktree_tools.merge import refusals
from worktree_tools.merge.candidates import Candidate, CandidateBuilder
from worktree_tools.merge.check import (
    NO_CHECKS_MESSAGE,
    CheckResult,
    Merge,
    check_merge,
    check_target,
    require_approved_checks,
)
from worktree_tools.merge.check_history import record_commit_state
from worktree_tools.merge.pass_cache import select_check_commands
from worktree_tools.merge.plain_git import wait_for_plain_merge
from worktree_tools.merge.queue_store import MergeRequest, Predecessor, QueueStore
from worktree_tools.merge.results import CheckFailure, MergeReason, MergeResult
from worktree_tools.merge.target_update import (
    TargetUpdate,
    UnpublishedResult,
    recover_target_update,
    update_target,
)
from worktree_tools.merge.upstream import Upstream
from worktree_tools.process.caller import format_approval_remedy
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot

type Batch = Sequence[Candidate]

# A batch stays open while requests arrive at most this far apart, up to the limit below.
_ARRIVAL_GAP_SECONDS = 0.25
_MAX_GATHER_SECONDS = 3.0
_ACTION_BY_STRATEGY = frozendict(
    merge="Merged {} into", squash="Squashed {} into", rebase="Rebased {} onto"
)


class _CallerExitedError(Exception):
    """A caller whose branch is being checked has left the queue."""


class BatchProcessor:
    def __init__(self, snapshot: RepositorySnapshot, progress: ProgressReporter) -> None:
        self._snapshot, self._progress = snapshot, progress
        self._store, self._upstream = QueueStore(snapshot), Upstream(progress)
        # Signing and package managers run once for each candidate.
        self._candidates: dict[tuple[object, ...], Candidate | refusals.ConflictError] = {}
        self._target_failures: dict[tuple[object, ...], CheckFailure | None] = {}
        self._dry_run_commit: str | None = None  # Where a dry run would have moved the target.

    def process_requests(self, requests: Sequence[MergeRequest]) -> None:
        """Merge, select by bisection, check, and update the target if the check passes.

        The caller repeats this until its own requests have results. After a failure, the next
        iteration selects a smaller part of the batch.
        """
        try:
            batch = self._merge_requests(requests)
            if not batch or self._wait_for_more_requests(requests):
                return
            if not (batch := self._bisect_batch(batch)):
                return
            result = self._check_batch(batch)
            if not result.failure:
                self._update_target(batch, result)
        except _CallerExitedError:
            self._progress.report_message("A caller left the queue; restarting without its branch")
        except (WttError, OSError) as error:
            if not requests[0].is_dry_run:  # A branch that is merged must not be refused.
                recover_target_update(self._snapshot)
            for request in requests:
                self._store.refuse_request(request, error)
        finally:
            self._snapshot = self._snapshot.reload()

    def _merge_requests(self, requests: Sequence[MergeRequest]) -> Batch:
        """Return the batch of the `requests` that can be merged, or refuse the first ones."""
        snapshot, is_dry_run = self._snapshot, requests[0].is_dry_run
        require_approved_checks(snapshot)
        base = target_commit = refusals.get_target_commit(snapshot)
        if not is_dry_run and wait_for_plain_merge(snapshot, target_commit, self._progress):
            return []
        uncommitted_paths = refusals.require_updatable_target(snapshot)
        if snapshot.config.push_after_merge:
            base = self._upstream.merge_with_target(snapshot, target_commit, requests[0])
        if base != target_commit and not is_dry_run:
            changes = diff_trees(snapshot.git, target_commit, base)
            refusals.require_no_overwrite(snapshot, "The upstream", changes, uncommitted_paths)
        batch: list[Candidate] = []
        for request in requests:
            try:
                candidate = self._get_candidate(request, self._dry_run_commit or base, batch)
                changes = candidate.changes
                refusals.require_no_overwrite(snapshot, request.branch, changes, uncommitted_paths)
                batch.append(candidate)
            except WttError as error:
                if batch:  # The branch that it conflicts with may yet be refused.
                    continue
                if isinstance(error, refusals.ConflictError):
                    predecessors = self._store.read_state(request).predecessors
                    error.add_predecessors(snapshot.git, predecessors)
                self._store.refuse_request(request, error)
        return batch

    def _merge_subset(self, base: str, requests: Sequence[MergeRequest]) -> Batch:
        """Return the batch of all `requests`, or an empty one if they need another branch."""
        batch: list[Candidate] = []
        try:
            for request in requests:
                batch.append(self._get_candidate(request, base, batch))
        except WttError:
            return []
        return batch

    def _get_candidate(self, request: MergeRequest, base: str, batch: Batch) -> Candidate:
        """Merge `request` into the last commit of `batch`, or into `base` if that is empty."""
        base_request = self._store.find_unmerged_base(request)
        if base_request and all(candidate.request != base_request for candidate in batch):
            raise refusals.build_unmerged_base_error(request.branch, base_request.branch)
        snapshot, parent = self._snapshot, batch[-1].commit if batch else base
        key = (parent, request.ticket, request.number, snapshot.target)
        if key not in self._candidates:
            builder = CandidateBuilder(snapshot, request, parent, self._progress)
            merges = [
                *self._store.read_state(request).predecessors,
                *map(_build_predecessor, batch),
            ]
            try:
                self._candidates[key] = builder.create_candidate(merges)
            except refusals.ConflictError as error:
                self._candidates[key] = error
        if isinstance(candidate := self._candidates[key], refusals.ConflictError):
            raise candidate
        return candidate

    def _wait_for_more_requests(self, requests: Sequence[MergeRequest]) -> bool:
        """Return whether a request has arrived that can share a run. A lone caller never waits."""
        first, last = requests[0], requests[-1]
        while not first.is_dry_run and 0 <= first.age_seconds < _MAX_GATHER_SECONDS:
            is_arriving = self._store.is_caller_arriving()
            queued = self._store.list_queued_requests(first.environment_key)
            if any(request not in requests for request in queued):
                return True
            is_burst = first.ticket != last.ticket and last.age_seconds < _ARRIVAL_GAP_SECONDS
            if not (is_arriving or is_burst):
                break
            time.sleep(0.02)
        return False

    def _bisect_batch(self, batch: Batch) -> Batch:
        """Return the part of `batch` to check next. If that is empty, branches were refused."""
        for length in range(1, len(batch) + 1):
            if failure := self._find_failure(batch[:length]):
                break
        else:
            return batch
        if length == 1:
            return self._blame_first_branch(batch, failure)
        if length == 2:
            # One of these two fails. A pass without it also merges the rest, which saves a run.
            for suspect in (batch[1], batch[0]):
                others = [candidate.request for candidate in batch if candidate is not suspect]
                subset = self._merge_subset(batch[0].parent, others)
                if subset and not self._find_failure(subset):
                    return subset
        return batch[: length // 2]

    def _blame_first_branch(self, batch: Batch, failure: CheckFailure) -> Batch:
        """Refuse the first branch, unless the target fails too. Then check each branch alone."""
        snapshot, base = self._snapshot, batch[0].parent
        if (key := (base, failure.step)) not in self._target_failures:
            merge = self._describe_merge(batch[:1])
            check_cancelled = partial(self._require_callers, batch)
            self._target_failures[key] = check_target(
                snapshot, merge, failure, self._progress, check_cancelled
            )
        if not self._target_failures[key]:
            self._refuse_branch(batch[0].request, base, failure, is_target_failing=False)
            return []
        # No branch is refused before all have been checked, because a later one may be the fix.
        # Those to which the check does not apply, or those of one caller, may pass together.
        stacks = _list_stacks(batch)
        tickets = dict.fromkeys(candidate.request.ticket for candidate in batch)
        by_caller = [[c.request for c in batch if c.request.ticket == ticket] for ticket in tickets]
        unaffected = [
            c.request
            for c in batch
            if failure.command not in (None, *select_check_commands(snapshot, c.parent, c.tree))
        ]
        for requests in (unaffected, *stacks, *by_caller):
            if (subset := self._merge_subset(base, requests)) and not self._find_failure(subset):
                return subset
        subsets = [subset for stack in stacks if (subset := self._merge_subset(base, stack))]
        for subset in subsets:
            if own_failure := self._find_failure(subset):
                is_same_step = own_failure.step == failure.step
                self._refuse_branch(
                    subset[-1].request, base, own_failure, is_target_failing=is_same_step
                )
        return []

    def _refuse_branch(
        self, request: MergeRequest, base: str, failure: CheckFailure, *, is_target_failing: bool
    ) -> None:
        snapshot, branch = self._snapshot, request.branch
        target_commit = refusals.get_target_commit(snapshot)
        error = refusals.build_check_failure_error(snapshot, branch, failure)
        if is_target_failing:
            error = refusals.build_failing_target_error(snapshot, branch, failure)
        elif base != target_commit:  # It has the upstream's commits, or those of a dry run.
            merges = self._store.read_state(request).predecessors if request.is_dry_run else ()
            command = format_wtt_command("merge", "--dry-run", *(m.branch for m in merges), branch)
            error.remedy = f"To reproduce: {command}"
        if failure.reason == MergeReason.CHECKS_FAILED:
            valid_at = target_commit if is_target_failing else None
            record_commit_state(
                snapshot, branch, request.tip, is_passed=False, target_commit=valid_at
            )
        result = refusals.build_refusal(branch, error)
        result = result._replace(target_failing=is_target_failing, log_path=failure.log_path)
        self._store.publish_result(request, result)

    def _check_batch(self, batch: Batch) -> CheckResult:
        """Check the last commit of `batch`, and record a failure for the bisection."""
        merge, requests = self._describe_merge(batch), [candidate.request for candidate in batch]
        for request in requests:
            self._store.update_state(request, subject=merge.subject)
        check_cancelled = partial(self._require_callers, batch)
        result = check_merge(self._snapshot, merge, self._progress, check_cancelled=check_cancelled)
        if result.failure:
            for request in requests:
                state = self._store.read_state(request)
                key = self._compute_failure_key(batch, state.predecessors)
                self._store.update_state(request, failures={**state.failures, key: result.failure})
        return result

    def _find_failure(self, batch: Batch) -> CheckFailure | None:
        """Return the failure that this leader or an earlier one saw for `batch`."""
        state = self._store.read_state(batch[-1].request)
        if failure := state.failures.get(self._compute_failure_key(batch, state.predecessors)):
            commands = select_check_commands(self._snapshot, batch[0].parent, batch[-1].tree)
            if commands and failure.command in (None, *commands):
                return failure
        return None

    def _compute_failure_key(self, batch: Batch, predecessors: Sequence[Predecessor]) -> str:
        """Return a key that stays equal when the target takes in a part of `batch`."""
        branches = [merge.branch for merge in predecessors] + [c.request.branch for c in batch]
        config = self._snapshot.config
        return hash_values(batch[-1].tree, sorted(branches), config.setup_commands, config.checks)

    def _describe_merge(self, batch: Batch) -> Merge:
        requests = [candidate.request for candidate in batch]
        names = format_truncated_list([request.branch for request in requests])
        # A default merge has the same history as one by plain git, so the two share a pass.
        merged_commits = [
            request.tip
            if request.strategy == MergeStrategy.MERGE and not request.message
            else hash_values(request.tip, request.fork_point, request.strategy, request.message)
            for request in requests
        ]
        subject, last = f"{self._snapshot.target} + {names}", batch[-1]
        return Merge(subject, batch[0].parent, last.commit, last.tree, merged_commits)

    def _require_callers(self, batch: Batch) -> None:
        if not all(map(self._store.is_ticket_held, {c.request.ticket for c in batch})):
            raise _CallerExitedError  # Its branch may be the one that hangs.

    def _update_target(self, batch: Batch, check: CheckResult) -> None:
        """Move the target to `batch` and publish its results, unless the target has moved."""
        snapshot, first = self._snapshot, batch[0].request
        target_commit = refusals.get_target_commit(snapshot)
        results = [UnpublishedResult(c.request, _build_success(snapshot, c, check)) for c in batch]
        if first.is_dry_run:
            self._dry_run_commit = batch[-1].commit
            for request, result in results:
                self._store.publish_result(request, result)
            waiting_requests = self._store.list_pending_requests(first.ticket)
        else:
            update = TargetUpdate(snapshot.target, target_commit, batch[-1].commit, results)
            require_callers = partial(self._require_callers, batch)
            if not update_target(snapshot, update, self._upstream, self._progress, require_callers):
                return
            target_commit, waiting_requests = update.new_commit, self._store.list_queued_requests()
        merges = list(map(_build_predecessor, batch))
        for request in waiting_requests:
            earlier_merges = self._store.read_state(request).predecessors
            self._store.update_state(request, predecessors=[*earlier_merges, *merges])
        if check.commands:
            for request, _ in results:
                record_commit_state(
                    snapshot,
                    request.branch,
                    request.tip,
                    is_passed=True,
                    target_commit=target_commit,
                )


def _build_predecessor(candidate: Candidate) -> Predecessor:
    request = candidate.request
    replaced_tip = None if request.strategy == MergeStrategy.MERGE else request.tip
    return Predecessor(request.branch, candidate.parent, candidate.commit, replaced_tip)


def _list_stacks(batch: Batch) -> list[list[MergeRequest]]:
    """Return for each branch of `batch` the bases that it is stacked on, followed by itself."""
    stacks: dict[tuple[str, int | None], list[MergeRequest]] = {}
    for request in (candidate.request for candidate in batch):
        bases = stacks.get((request.ticket, request.base_number), [])
        stacks[request.ticket, request.number] = [*bases, request]
    return list(stacks.values())


def _build_success(
    snapshot: RepositorySnapshot, candidate: Candidate, check: CheckResult
) -> MergeResult:
    request, target, config = candidate.request, snapshot.target, snapshot.config
    outcome = (
        "This result had already passed the checks." if check.is_cached else "The checks passed."
    )
    if not check.commands:
        outcome = "No check applies to the changed paths." if config.checks else NO_CHECKS_MESSAGE
    if paths := format_truncated_list(candidate.regenerated_paths):
        outcome = f"A conflict in {paths} was regenerated. {outcome}"
    if request.is_dry_run:
        message = f"Would merge {request.branch} into {target}. {outcome}"
        return MergeResult(request.branch, cached=check.is_cached, message=message)
    action = _ACTION_BY_STRATEGY[request.strategy].format(request.branch)
    message = f"{action} {target} as {candidate.commit[:10]}. {outcome}"
    if "merge.push" in config.unapproved_keys:
        message += f" The change to `merge.push` is not approved. {format_approval_remedy()}"
    return MergeResult(request.branch, True, None, candidate.commit, check.is_cached, message)
