"""Collect the state of every worktree from each feature, for `wtt list`."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from worktree_tools.cleanup.inspection import WorktreeSummary, summarize_worktrees
from worktree_tools.errors import WttError, convert_exception
from worktree_tools.git.graph import CommitGraph, collect_ancestors, read_unpushed_commits
from worktree_tools.git.pending_statuses import PendingStatuses
from worktree_tools.git.status import StatusEntry
from worktree_tools.git.worktrees import Worktree, get_effective_branch
from worktree_tools.hashing import hash_values
from worktree_tools.merge.check_history import read_check_states
from worktree_tools.merge.queue_store import get_queue_positions
from worktree_tools.merge.stack_bases import StackBase, get_stack_bases
from worktree_tools.parallel.activity import group_sessions_by_worktree
from worktree_tools.parallel.conflicts import find_sibling_conflicts
from worktree_tools.parallel.fingerprints import FingerprintCache
from worktree_tools.parallel.forge import PullRequest, read_pull_requests
from worktree_tools.provision.allocation import load_allocation
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.readiness import find_readiness_problems
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths
from worktree_tools.storage.records import BOOLEAN
from worktree_tools.storage.sessions import Session
lazy from worktree_tools.git.merge import add_parent, merge_commit_pairs


class BaseComparison(NamedTuple):
    """A worktree's commits relative to its base: the target, or the branch it is stacked on."""

    name: str
    is_stacked: bool
    ahead_count: int
    behind_count: int
    has_conflicts: bool | None  # None if git cannot determine it.


class WorktreeOverview(NamedTuple):
    summary: WorktreeSummary
    is_current: bool
    findings: tuple[Finding, ...]  # Empty if the worktree is ready.
    base: BaseComparison
    conflicting_siblings: Sequence[str]
    check_state: str | None  # "passed" or "failed".
    unpushed_count: int | None  # None if there is no remote-tracking branch at all.
    pull_request: PullRequest | None
    port: int | None
    queue_position: int | None
    sessions: list[Session]


def build_overview(
    snapshot: RepositorySnapshot, pending_statuses: PendingStatuses
) -> list[WorktreeOverview]:
    """`pending_statuses` are those of the user worktrees. What does not need them comes first."""
    findings = {tree: _find_problems(snapshot, tree) for tree in snapshot.user_worktrees}
    unpushed_counts = _count_unpushed_commits(snapshot)
    pull_requests = read_pull_requests(snapshot)
    queue_positions = get_queue_positions(snapshot)
    sessions = group_sessions_by_worktree(snapshot)
    summaries = summarize_worktrees(snapshot, pending_statuses)
    bases = _compare_with_bases(snapshot, summaries)
    statuses = {s.worktree: s.status_entries for s in summaries if s.status_entries is not None}
    conflicting_siblings = _find_conflicting_siblings(snapshot, statuses)
    branch_statuses = {tree.branch: statuses[tree] for tree in statuses if tree.branch}
    check_states = read_check_states(snapshot, branch_statuses)
    overviews = []
    for summary in summaries:
        worktree = summary.worktree
        name = get_effective_branch(worktree) or worktree.name
        allocation = load_allocation(WorktreePaths(worktree.git_directory))
        overview = WorktreeOverview(
            summary,
            is_current=worktree.path == snapshot.work_tree,
            findings=findings[worktree],
            base=bases[worktree],
            conflicting_siblings=sorted(conflicting_siblings.get(name, ())),
            check_state=check_states.get(name),
            unpushed_count=unpushed_counts.get(worktree),
            pull_request=pull_requests.get(name),
            port=allocation.port if allocation else None,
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


def _compare_with_bases(
    snapshot: RepositorySnapshot, summaries: Sequence[WorktreeSummary]
) -> dict[Worktree, BaseComparison]:
    stack_bases, comparisons, merges = get_stack_bases(snapshot), {}, {}
    tips = {name: branch.tip for name, branch in snapshot.branches.items()}
    local_target_tip = tips.get(snapshot.target)
    if latest_target_commit := snapshot.latest_target_commit:
        tips[snapshot.target] = latest_target_commit
    # The summaries count against the local target, so only other bases need the graph.
    get_graph = functools.cache(lambda: _read_base_graph(snapshot, stack_bases.values(), tips))
    for summary in summaries:
        worktree, stack_base = summary.worktree, stack_bases.get(summary.worktree.branch or "")
        is_stacked = bool(stack_base and not stack_base.is_merged)
        name = stack_base.branch if stack_base and is_stacked else snapshot.target
        tip, base_tip, fork_point = (
            worktree.head,
            tips.get(name),
            stack_base and stack_base.fork_point,
        )
        counts = (summary.ahead_count, summary.behind_count)
        if tip and base_tip and (stack_base or base_tip != local_target_tip):
            graph = get_graph()
            commits = graph.list_exclusive_commits(tip, [base_tip])
            ahead_count = sum(not graph.contains(fork_point or base_tip, c) for c in commits)
            counts = (ahead_count, graph.count_exclusive_commits(base_tip, tip))
        comparisons[worktree] = BaseComparison(name, is_stacked, *counts, has_conflicts=False)
        if tip and base_tip and all(counts) and not summary.is_merged:
            merges[worktree] = (tip, base_tip, fork_point)
    for worktree, has_conflicts in _predict_conflicts(snapshot, merges).items():
        comparisons[worktree] = comparisons[worktree]._replace(has_conflicts=has_conflicts)
    return comparisons


def _read_base_graph(
    snapshot: RepositorySnapshot, stack_bases: Iterable[StackBase], tips: Mapping[str, str]
) -> CommitGraph:
    commits = [tips.get(snapshot.target), *(worktree.head for worktree in snapshot.user_worktrees)]
    commits += [*(tips.get(base.branch), base.fork_point) for base in stack_bases]
    return CommitGraph(snapshot.git, filter(None, commits))


def _predict_conflicts(
    snapshot: RepositorySnapshot, merges: Mapping[Worktree, tuple[str, str, str | None]]
) -> dict[Worktree, bool | None]:
    """Return whether each merge of (tip, base tip, stack fork point) would conflict."""
    cache = FingerprintCache(snapshot.database, "base-conflicts", BOOLEAN)
    fingerprints = {worktree: hash_values(merge) for worktree, merge in merges.items()}
    results = {worktree: cache.get(worktree.name, fingerprints[worktree]) for worktree in merges}
    if uncached := {tree: merges[tree] for tree, result in results.items() if result is None}:
        with suppress(OSError), snapshot.source_git.temporary_objects() as git:
            pairs = [(add_parent(git, base, fork), tip) for tip, base, fork in uncached.values()]
            trees = zip(uncached, merge_commit_pairs(git, pairs, allow_fetch=False), strict=True)
            computed = {worktree: not merge.is_clean for worktree, merge in trees if merge}
            cache.put_all({tree.name: (fingerprints[tree], computed[tree]) for tree in computed})
            results.update(computed)
    return results


def _find_conflicting_siblings(
    snapshot: RepositorySnapshot, statuses: Mapping[Worktree, Sequence[StatusEntry]]
) -> dict[str, set[str]]:
    siblings = defaultdict(set)
    with suppress(WttError, OSError):  # `wtt conflicts` reports the cause.
        for first, second in (c.branches for c in find_sibling_conflicts(snapshot, statuses)):
            siblings[first].add(second)
            siblings[second].add(first)
    return siblings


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
