"""The one pipeline that decides removals. A stage inspects only what earlier stages accepted."""

import os
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from worktree_tools.cleanup import policy
from worktree_tools.cleanup.fork_points import get_fork_points
from worktree_tools.cleanup.policy import (
    HistoryState,
    KeepDecision,
    KeepReason,
    LocationState,
    RemovalCandidate,
    RemovalOptions,
    SkippedWorktree,
)
from worktree_tools.cleanup.pull_requests import load_merged_head
from worktree_tools.errors import ErrorCode, WttError, convert_exception
from worktree_tools.fs import is_same_path, path_exists
from worktree_tools.git.gitfile import read_gitfile
from worktree_tools.git.index import list_hidden_edits, list_index_entries
from worktree_tools.git.reflog import list_local_commits
from worktree_tools.git.refs import is_ancestor, is_reachable_from_refs
from worktree_tools.git.status import PendingStatuses, StatusEntry, Statuses
from worktree_tools.git.submodules import exclude_outdated_submodules
from worktree_tools.git.worktrees import (
    Worktree,
    get_effective_branch,
    get_operation_in_progress,
)
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.stacks import (
    load_branch_record,
    load_local_tip,
    save_local_tip,
)
lazy from worktree_tools.cleanup.usage import inspect_usage

type Histories = Mapping[Worktree, HistoryState | WttError]
type ChangedPaths = Mapping[Worktree, list[str] | WttError]


class WorktreeSummary(NamedTuple):
    worktree: Worktree
    is_dirty: bool
    is_merged: bool
    skipped: SkippedWorktree | None  # None if `wtt clean` would remove it.
    status_entries: list[StatusEntry] | None  # None if `git status` failed.


def summarize_worktrees(
    snapshot: RepositorySnapshot, pending_statuses: PendingStatuses | None = None
) -> list[WorktreeSummary]:
    """`pending_statuses` are those of the user worktrees, if the caller has started them."""
    worktrees = snapshot.user_worktrees
    pending_statuses = pending_statuses or PendingStatuses(worktrees)
    histories = inspect_histories(snapshot, worktrees)
    statuses = collect_statuses(pending_statuses)
    results = evaluate_worktrees(
        snapshot,
        worktrees,
        RemovalOptions(),
        histories,
        lambda merged: list_changed_paths({worktree: statuses[worktree] for worktree in merged}),
    )
    summaries = []
    for worktree, result in results.items():
        skipped = result if isinstance(result, SkippedWorktree) else None
        status, history = statuses[worktree], histories[worktree]
        entries = None if isinstance(status, WttError) else status
        is_dirty = bool(entries) or bool(skipped and skipped.reason is KeepReason.DIRTY)
        is_merged = isinstance(history, HistoryState) and history.is_merged
        summaries.append(WorktreeSummary(worktree, is_dirty, is_merged, skipped, entries))
    return summaries


def evaluate_worktrees(
    snapshot: RepositorySnapshot,
    worktrees: Iterable[Worktree],
    options: RemovalOptions,
    histories: Histories,
    read_changes: Callable[[list[Worktree]], ChangedPaths],
) -> dict[Worktree, RemovalCandidate | SkippedWorktree]:
    """Apply every rule to each worktree. Only `options.require_merged` needs `histories`."""
    worktrees = list(worktrees)
    results: dict[Worktree, RemovalCandidate | SkippedWorktree] = {}

    def run_stage[T](
        states: Mapping[Worktree, T | WttError], check: Callable[[Worktree, T], KeepDecision | None]
    ) -> dict[Worktree, T]:
        accepted = {}
        for worktree, state in states.items():
            if isinstance(state, WttError):
                results[worktree] = build_skipped_for_error(worktree, state)
            elif decision := check(worktree, state):
                results[worktree] = SkippedWorktree(worktree.path, worktree.branch, *decision)
            else:
                accepted[worktree] = state
        return accepted

    locations = run_stage(
        {w: try_inspection(_inspect_location, snapshot, w) for w in worktrees},
        lambda worktree, location: policy.check_location(worktree.path, location, options),
    )
    merged = run_stage(
        {w: histories[w] for w in locations if options.require_merged},
        lambda _, history: policy.check_history(history, snapshot.target, options),
    )
    selected = run_stage(
        {
            w: try_inspection(is_head_unreachable, snapshot, w)
            for w in locations
            if not options.require_merged
        },
        lambda _, is_unreachable: policy.check_detached_head(is_unreachable, options),
    )
    unnested = run_stage(
        {w: locations[w] for w in (*merged, *selected)},
        lambda _, location: policy.check_nesting(location),
    )
    changes = run_stage(
        read_changes(list(unnested)), lambda _, paths: policy.check_changes(paths, options)
    )
    # This stage is last because our own git processes in the worktrees must have exited.
    usages = try_inspection(inspect_usage, snapshot, list(changes), options) if changes else {}
    unused = run_stage(
        dict.fromkeys(changes, usages) if isinstance(usages, WttError) else usages,
        lambda _, usage: policy.check_usage(usage, options),
    )
    for w, usage in unused.items():
        results[w] = RemovalCandidate(w, locations[w], merged.get(w), changes[w], usage)
    return {worktree: results[worktree] for worktree in worktrees}


def try_inspection[**P, T](
    inspect: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T | WttError:
    """Return the result of `inspect`, or its expected failure as a value."""
    try:
        return inspect(*args, **kwargs)
    except (WttError, OSError) as error:
        return convert_exception(error)


def build_skipped_for_error(worktree: Worktree, error: WttError) -> SkippedWorktree:
    detail = error.message.partition("\n")[0]
    return SkippedWorktree(worktree.path, worktree.branch, KeepReason.UNKNOWN, detail)


def is_head_unreachable(snapshot: RepositorySnapshot, worktree: Worktree) -> bool:
    """Return whether HEAD is detached at a commit that no branch or tag contains."""
    head = None if worktree.branch else worktree.head
    return head is not None and not is_reachable_from_refs(snapshot.git, head)


def collect_statuses(pending_statuses: PendingStatuses) -> Statuses:
    """Wait for the statuses, and omit the submodules that only lag behind their pins."""
    return {
        worktree: status
        if isinstance(status, WttError)
        else try_inspection(exclude_outdated_submodules, worktree.git, status)
        for worktree, status in pending_statuses.wait().items()
    }


def list_changed_paths(statuses: Statuses) -> ChangedPaths:
    """Return the paths in each status, or if it is empty the edits that index flags hide."""

    def list_paths(worktree: Worktree, status: list[StatusEntry] | WttError) -> list[str]:
        if isinstance(status, WttError):
            raise status
        if status:
            return [entry.path for entry in status]
        return list_hidden_edits(worktree.git, list_index_entries(worktree.git))

    return {w: try_inspection(list_paths, w, status) for w, status in statuses.items()}


def _inspect_location(snapshot: RepositorySnapshot, worktree: Worktree) -> LocationState:
    prefix, branch = os.path.join(worktree.path, ""), worktree.branch
    other_paths = (snapshot.common_directory, *(other.path for other in snapshot.worktrees))
    patterns = (p for p in snapshot.config.keep_patterns if branch and fnmatchcase(branch, p))
    index_lock, is_missing = worktree.git_directory / "index.lock", worktree.is_missing
    linked_directory = None if is_missing else read_gitfile(worktree.path)
    return LocationState(
        protection_reason=_find_protection_reason(snapshot, worktree),
        keep_pattern=next(patterns, None),
        is_locked=worktree.is_locked,
        is_missing=is_missing,
        operation=get_operation_in_progress(worktree.git_directory),
        index_lock=index_lock if path_exists(index_lock) else None,
        is_linked=bool(linked_directory and is_same_path(linked_directory, worktree.git_directory)),
        nested_path=next((path for path in other_paths if str(path).startswith(prefix)), None),
    )


def _find_protection_reason(snapshot: RepositorySnapshot, worktree: Worktree) -> str | None:
    if worktree.is_main:
        return "it is the main checkout"
    if snapshot.is_check_worktree(worktree):
        return "merges are checked there"
    if get_effective_branch(worktree) == snapshot.target:
        return f"the target, {snapshot.target}, is checked out there"
    return None


def inspect_histories(snapshot: RepositorySnapshot, worktrees: Iterable[Worktree]) -> Histories:
    """Return whether each worktree has local work, and whether the target contains it."""
    worktrees = list(worktrees)
    histories = try_inspection(_inspect_in_one_batch, snapshot, worktrees)
    if not isinstance(histories, WttError):
        return histories
    if len(worktrees) == 1 or histories.code is ErrorCode.NO_TARGET:
        return dict.fromkeys(worktrees, histories)
    # One corrupt tip must not hide the state of the others.
    return {w: inspect_histories(snapshot, [w])[w] for w in worktrees}


def save_local_tips(histories: Histories) -> None:
    """Record the local work in `histories`, which may be undetectable after it is merged."""
    for worktree, history in histories.items():
        if isinstance(history, HistoryState) and history.has_local_work:
            save_local_tip(worktree)


def _inspect_in_one_batch(
    snapshot: RepositorySnapshot, worktrees: list[Worktree]
) -> dict[Worktree, HistoryState]:
    histories, tips, remote_tips = {}, {}, {}
    for worktree in worktrees:
        history = HistoryState(False, None, False, _is_upstream_gone(snapshot, worktree.branch))
        if worktree.head and not worktree.is_main and worktree.branch != snapshot.target:
            has_local_work = bool(list_local_commits(worktree, load_local_tip(worktree)))
            history = history._replace(has_local_work=has_local_work)
            merge_commit = load_branch_record(worktree).merges.get(worktree.head)
            remote_tip = load_merged_head(snapshot, worktree) or _find_remote_tip(
                snapshot, worktree
            )
            if merge_commit and merge_commit == snapshot.branch_tips.get(snapshot.target_ref):
                history = history._replace(merge_commit=merge_commit)
            elif has_local_work or remote_tip:
                tips[worktree.name], remote_tips[worktree] = worktree.head, remote_tip
        histories[worktree] = history
    tips |= {tip: tip for worktree, tip in remote_tips.items() if tip and tip != worktree.head}
    fork_points = get_fork_points(snapshot, tips) if tips else {}
    for worktree, remote_tip in remote_tips.items():
        fork_point, history = fork_points[worktree.name], histories[worktree]
        remote = fork_points.get(remote_tip or "", fork_point)
        if (
            remote_tip
            and not (fork_point.is_merged or fork_point.is_reverted)
            and (remote.is_merged or not history.has_local_work)
            and (remote is fork_point or is_ancestor(snapshot.git, tips[worktree.name], remote_tip))
        ):
            # Being ahead of the target on its own remote branch counts as local work.
            has_local_work = history.has_local_work or not (remote.is_merged or remote.is_reverted)
            fork_point, history = remote, history._replace(has_local_work=has_local_work)
        merge_commit = fork_point.merge_commit if fork_point.is_merged else None
        histories[worktree] = history._replace(
            merge_commit=merge_commit, is_reverted=fork_point.is_reverted
        )
    return histories


def _find_remote_tip(snapshot: RepositorySnapshot, worktree: Worktree) -> str | None:
    """Return the tip of the remote branch that has the same name."""
    if (branch_name := worktree.branch) is None:
        return None
    branch = snapshot.branches.get(branch_name)
    remotes = ((branch and branch.remote) or "origin", "origin")
    tips = (snapshot.branch_tips.get(f"refs/remotes/{remote}/{branch_name}") for remote in remotes)
    return next(filter(None, tips), None)


def _is_upstream_gone(snapshot: RepositorySnapshot, branch_name: str | None) -> bool:
    branch = snapshot.branches.get(branch_name or "")
    upstream = (branch and branch.upstream) or ""
    is_own_upstream = upstream.startswith("refs/remotes/") and upstream != snapshot.target_upstream
    return is_own_upstream and upstream not in snapshot.branch_tips
