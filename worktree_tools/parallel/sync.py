"""Bring worktrees up to date with their bases. A skipped worktree is not touched."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError, convert_exception
from worktree_tools.formatting import format_truncated_list
from worktree_tools.fs import acquire_lock
from worktree_tools.git.checkout import find_untracked_conflicts, roll_back_fast_forward
from worktree_tools.git.diff import GITLINK_MODE, TreeDiffEntry
from worktree_tools.git.patches import DiffSpec, convert_to_diff_entries, read_changed_files
from worktree_tools.git.rebase import move_head
from worktree_tools.git.refs import HeadState, read_head
from worktree_tools.git.runner import GitError
from worktree_tools.git.status import read_status
from worktree_tools.git.submodules import update_submodules
from worktree_tools.git.worktrees import Worktree, get_effective_branch, get_operation_in_progress
from worktree_tools.merge.stack_bases import StackBase, get_stack_bases
from worktree_tools.parallel.activity import find_busy_sessions
from worktree_tools.parallel.sync_plan import SyncAction, SyncPlan, SyncPlanner, SyncRequest
from worktree_tools.process.spawning import quote_shell_word
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.provision.dependencies.projects import list_install_input_pathspecs
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.capture import capture_work_state, create_checkpoint
from worktree_tools.snapshots.store import CheckpointStore
from worktree_tools.stacks import record_base_commit, record_base_merged
from worktree_tools.storage.paths import WorktreePaths
lazy from worktree_tools.provision.setup import update_dependencies

_COMMAND = "wtt sync"
_TIMESTAMP_TOLERANCE_SECONDS = 2
# `classify_entry` reads these as a commit that was created here, or as none.
_REFLOG_ACTIONS = frozendict(
    {
        SyncAction.FAST_FORWARD: "merge {}: Fast-forward by wtt sync",
        SyncAction.REBASE: "rebase (pick): wtt sync onto {}",
        SyncAction.MERGE: "merge {}: Merge made by wtt sync",
    }
)
_SUMMARIES = frozendict(
    {
        None: "Up to date with {}.",
        SyncAction.FAST_FORWARD: "Fast-forwarded to {}.",
        SyncAction.REBASE: "Rebased onto {}.",
        SyncAction.MERGE: "Merged {}.",
    }
)


class SyncReason(StrEnum):
    DIRTY = "dirty"
    CONFLICT = "conflict"
    IN_USE = "in-use"
    OPERATION_IN_PROGRESS = "operation-in-progress"
    FAILED = "failed"  # Git or the system reported an error.


class SyncResult(NamedTuple):
    worktree: Worktree  # With its new HEAD.
    base_name: str
    message: str
    reason: SyncReason | None = None
    action: SyncAction | None = None  # None unless the branch has moved.
    findings: Sequence[Finding] = ()  # Of the dependency update.


def synchronize_worktrees(
    snapshot: RepositorySnapshot,
    worktrees: Sequence[Worktree],
    *,
    progress: ProgressReporter = NULL_REPORTER,
) -> list[SyncResult]:
    """Update each worktree, a stack's base before the branches on it. Each must have a branch."""
    if not (target_commit := snapshot.latest_target_commit):
        message = f"The target branch, {snapshot.target}, does not exist."
        raise WttError(ErrorCode.NO_TARGET, message, "Set `merge.target` in the config.")
    bases, planner = get_stack_bases(snapshot), SyncPlanner(snapshot)
    tips = {name: branch.tip for name, branch in snapshot.branches.items()}
    results: dict[Worktree, SyncResult] = {}
    while pending := [worktree for worktree in worktrees if worktree not in results]:
        pending_branches = {worktree.branch for worktree in pending}
        ready = [w for w in pending if _get_base_branch(bases, w) not in pending_branches - {None}]
        requests = []
        for worktree in ready or pending:  # None is ready if the recorded bases form a cycle.
            base_branch, base = _get_base_branch(bases, worktree), bases.get(worktree.branch or "")
            base_name = base_branch or _get_target_name(snapshot)
            if operation := get_operation_in_progress(worktree.git_directory):
                message = f"A {operation} is in progress. Finish or abort it first."
                reason = SyncReason.OPERATION_IN_PROGRESS
                results[worktree] = SyncResult(worktree, base_name, message, reason)
            else:
                assert worktree.head
                onto = tips[base_branch] if base_branch else target_commit
                fork_point = base.fork_point if base else None
                requests.append(SyncRequest(worktree, worktree.head, base_name, onto, fork_point))
        for request, result in _run_requests(snapshot, planner, requests).items():
            worktree = result.worktree
            results[request.worktree] = result
            if result.action and worktree.branch and worktree.head:
                tips[worktree.branch] = worktree.head
                if (base := bases.get(worktree.branch)) and base.is_merged:
                    record_base_merged(snapshot, base.branch)
                elif base:
                    record_base_commit(snapshot, worktree.branch, request.base_commit)
    # Installs start last: they fork, which is unsafe while threads are running.
    for worktree in _select_with_new_install_inputs(snapshot, results):
        result = results[worktree]
        try:
            setup = update_dependencies(snapshot.reload(), result.worktree, progress=progress)
            findings = setup.findings if setup else ()
        except (WttError, OSError) as error:  # The other worktrees still need their update.
            findings = (
                Finding(FindingCode.SETUP_FAILED, None, None, str(convert_exception(error))),
            )
        results[worktree] = result._replace(findings=findings)
    return [results[worktree] for worktree in worktrees]


def _get_base_branch(bases: Mapping[str, StackBase], worktree: Worktree) -> str | None:
    base = bases.get(get_effective_branch(worktree) or "")
    return base.branch if base and not base.is_merged else None


def _get_target_name(snapshot: RepositorySnapshot) -> str:
    is_local = snapshot.latest_target_commit == snapshot.branch_tips.get(snapshot.target_ref)
    return snapshot.target if is_local else snapshot.target_upstream.split("/", 2)[2]


def _run_requests(
    snapshot: RepositorySnapshot, planner: SyncPlanner, requests: Sequence[SyncRequest]
) -> dict[SyncRequest, SyncResult]:
    if not requests:
        return {}
    plans = planner.build_plans(requests)
    specs = {r: DiffSpec(p.new_tip, r.tip) for r, p in plans.items() if p.action and p.new_tip}
    files = read_changed_files(snapshot.git, specs.values())
    changes = {request: convert_to_diff_entries(files[spec]) for request, spec in specs.items()}
    busy_sessions = find_busy_sessions(snapshot)

    def run_request(request: SyncRequest) -> SyncResult:
        worktree, plan = request.worktree, plans[request]
        try:
            if plan.action and (session := busy_sessions.get(worktree.path)):
                message = f"The turn of {session.label} is running. Wait for it to end."
                return SyncResult(worktree, request.base_name, message, SyncReason.IN_USE)
            return _apply_plan(request, plan, changes.get(request, ()))
        except (WttError, OSError) as error:
            message = convert_exception(error).message
            return SyncResult(worktree, request.base_name, message, SyncReason.FAILED)

    with ThreadPoolExecutor() as executor:
        return dict(zip(requests, executor.map(run_request, requests), strict=True))


def _apply_plan(
    request: SyncRequest, plan: SyncPlan, changes: Sequence[TreeDiffEntry]
) -> SyncResult:
    worktree, base_name, git = request.worktree, request.base_name, request.worktree.git
    result = SyncResult(worktree, base_name, _SUMMARIES[plan.action].format(base_name))
    if plan.action is None:
        return result
    # One scan serves as the test for changes and as the checkpoint, unless it finds something.
    state = capture_work_state(git, content_sink=lambda content: "")
    is_clean = not any(state[1:]) and not (worktree.path / ".gitmodules").exists()
    if not is_clean and (paths := [entry.path for entry in read_status(git)]):
        message = f"It has uncommitted changes: {format_truncated_list(paths)}. Commit them first."
        return result._replace(message=message, reason=SyncReason.DIRTY)
    if plan.new_tip is None:
        return result._replace(
            message=_describe_conflict(request, plan), reason=SyncReason.CONFLICT
        )
    if paths := find_untracked_conflicts(worktree, changes):
        message = f"Ignored files would be overwritten: {format_truncated_list(paths)}. Move them."
        return result._replace(message=message, reason=SyncReason.DIRTY)
    if state.head != HeadState(worktree.branch, request.tip):
        message = "Its HEAD moved during the sync. Run the command again."
        return result._replace(message=message, reason=SyncReason.IN_USE)
    if is_clean:
        store = CheckpointStore(git)
        with acquire_lock(store.lock_path):
            store.add_checkpoint(_COMMAND, state)
    else:
        create_checkpoint(git, _COMMAND)
    reflog_action = _REFLOG_ACTIONS[plan.action] if plan.is_trusted else "wtt sync with {}"
    _move_worktree(worktree, request.tip, plan.new_tip, reflog_action.format(base_name))
    result = result._replace(worktree=worktree._replace(head=plan.new_tip), action=plan.action)
    if any(change.mode == GITLINK_MODE for change in changes) and (
        error := update_submodules(git, None, request.tip)
    ):
        return result._replace(message=f"{result.message} `git submodule update` failed: {error}")
    return result


def _move_worktree(worktree: Worktree, old_tip: str, new_tip: str, reflog_action: str) -> None:
    """Move a clean worktree. If a locked ref or a full disk stops git, restore its files."""
    git, start_time = worktree.git, time.time() - _TIMESTAMP_TOLERANCE_SECONDS
    try:
        move_head(git, new_tip, reflog_action)
    except GitError:
        if read_head(git).commit == old_tip and read_status(git):
            roll_back_fast_forward(worktree, old_tip, new_tip, start_time=start_time)
        raise


def _describe_conflict(request: SyncRequest, plan: SyncPlan) -> str:
    if not plan.conflicts:
        return f"It has no commit in common with {request.base_name}."
    base = quote_shell_word(request.base_name)
    if plan.action is SyncAction.REBASE and request.fork_point:
        base = f"--onto {base} {request.fork_point[:12]}"
    return (
        f"It conflicts with {request.base_name} in {format_truncated_list(plan.conflicts)}.\n"
        f"To resolve that: cd {quote_shell_word(request.worktree.path)} && git {plan.action} {base}"
    )


def _select_with_new_install_inputs(
    snapshot: RepositorySnapshot, results: Mapping[Worktree, SyncResult]
) -> list[Worktree]:
    specs = {
        worktree: DiffSpec(result.worktree.head, worktree.head)
        for worktree, result in results.items()
        if result.action and result.worktree.head
    }
    pathspecs = list_install_input_pathspecs(snapshot.config)
    changed_inputs = read_changed_files(snapshot.git, specs.values(), pathspecs)
    # Any file may be an input of a lifecycle script.
    return [
        worktree
        for worktree, spec in specs.items()
        if changed_inputs[spec] or WorktreePaths(worktree.git_directory).lifecycle_marker.exists()
    ]
