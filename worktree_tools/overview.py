"""Collect the state of every worktree from each feature, for `wtt list`."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from worktree_tools.cleanup.evaluation import WorktreeSummary, summarize_worktrees
from worktree_tools.cleanup.fork_points import ForkPoint, get_fork_points
from worktree_tools.cleanup.usage import group_sessions_by_worktree
from worktree_tools.errors import WttError, convert_exception
from worktree_tools.git.graph import collect_ancestors, read_unpushed_commits
from worktree_tools.git.status import PendingStatuses
from worktree_tools.git.worktrees import Worktree, get_effective_branch
from worktree_tools.merge.check_history import read_check_states
from worktree_tools.merge.queue_store import get_queue_positions
from worktree_tools.parallel.conflicts import ConflictSummary, summarize_conflicts
from worktree_tools.parallel.forge import PullRequest, read_pull_requests
from worktree_tools.process.inspection import list_listening_ports
from worktree_tools.provision.allocation import load_allocation
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.readiness import find_readiness_problems
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths
from worktree_tools.storage.sessions import Session
lazy from worktree_tools.cleanup.artifacts import WorktreeSize


class WorktreeOverview(NamedTuple):
    summary: WorktreeSummary
    is_current: bool
    findings: tuple[Finding, ...]  # Empty if the worktree is ready.
    base_name: str  # The target, or the branch that it is stacked on.
    fork_point: ForkPoint
    conflicts: ConflictSummary
    check_state: str | None  # "passed" or "failed".
    unpushed_count: int | None  # None if there is no remote-tracking branch at all.
    pull_request: PullRequest | None
    port: int | None
    is_listening: bool  # Whether a process listens on `port`.
    queue_position: int | None
    sessions: list[Session]
    size: WorktreeSize | None = None  # Measured only on request.


def build_overview(
    snapshot: RepositorySnapshot, pending_statuses: PendingStatuses
) -> list[WorktreeOverview]:
    """`pending_statuses` are those of the user worktrees. What does not need them comes first."""
    findings = {tree: _find_problems(snapshot, tree) for tree in snapshot.user_worktrees}
    unpushed_counts = _count_unpushed_commits(snapshot)
    pull_requests = read_pull_requests(snapshot)
    queue_positions = get_queue_positions(snapshot)
    sessions = group_sessions_by_worktree(snapshot)
    fork_points = _read_fork_points(snapshot, snapshot.user_worktrees)
    summaries = summarize_worktrees(snapshot, pending_statuses)
    statuses = {s.worktree: s.status_entries for s in summaries if s.status_entries is not None}
    try:
        conflicts = summarize_conflicts(snapshot, statuses)
    except WttError, OSError:  # `wtt conflicts` reports the cause.
        conflicts = dict.fromkeys(statuses, ConflictSummary(has_base_conflicts=None))
    get_listening_ports = functools.cache(list_listening_ports)
    branch_statuses = {tree.branch: statuses[tree] for tree in statuses if tree.branch}
    check_states = read_check_states(snapshot, branch_statuses)
    overviews = []
    for summary in summaries:
        worktree = summary.worktree
        name = get_effective_branch(worktree) or worktree.name
        allocation = load_allocation(WorktreePaths(worktree.git_directory))
        fork_point = fork_points.get(worktree.name, ForkPoint(None))
        overview = WorktreeOverview(
            summary,
            is_current=worktree.path == snapshot.work_tree,
            findings=findings[worktree],
            base_name=fork_point.base_branch or snapshot.target,
            fork_point=fork_point,
            conflicts=conflicts.get(worktree, ConflictSummary()),
            check_state=check_states.get(name),
            unpushed_count=unpushed_counts.get(worktree),
            pull_request=pull_requests.get(name),
            port=allocation.port if allocation else None,
            is_listening=bool(allocation and allocation.port in get_listening_ports()),
            queue_position=queue_positions.get(name),
            sessions=sessions.get(worktree.path, []),
        )
        overviews.append(overview)
    return overviews


def _find_problems(snapshot: RepositorySnapshot, worktree: Worktree) -> tuple[Finding, ...]:
    try:
        return find_readiness_problems(snapshot, worktree)
    except (WttError, OSError) as error:
        return (Finding(FindingCode.SETUP_FAILED, None, None, convert_exception(error).message),)


def _read_fork_points(
    snapshot: RepositorySnapshot, worktrees: Sequence[Worktree]
) -> dict[str, ForkPoint]:
    with suppress(WttError):  # The summaries report the cause.
        return get_fork_points(snapshot, {w.name: w.head for w in worktrees if w.head})
    # One corrupt tip must not hide the state of the others.
    return {**_read_fork_points(snapshot, [w]) for w in worktrees} if len(worktrees) > 1 else {}


def _count_unpushed_commits(snapshot: RepositorySnapshot) -> dict[Worktree, int]:
    """Count the commits that no remote has. Those of the target count only for the target."""
    tips = {worktree: worktree.head for worktree in snapshot.user_worktrees if worktree.head}
    if not tips or not any(ref.startswith("refs/remotes/") for ref in snapshot.branch_tips):
        return {}
    target_tip = snapshot.branch_tips.get(snapshot.target_ref)
    parents = read_unpushed_commits(snapshot.git, {*tips.values(), *snapshot.target_tips})
    target_commits = collect_ancestors(parents, target_tip)
    task_parents = {commit: parents[commit] for commit in parents.keys() - target_commits}
    return {
        tree: len(
            target_commits
            if tree.branch == snapshot.target
            else collect_ancestors(task_parents, tip)
        )
        for tree, tip in tips.items()
    }
