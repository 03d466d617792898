"""The one pipeline that decides removals. A stage inspects only what earlier stages accepted."""

import os
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from worktree_tools.cleanup import policy
from worktree_tools.cleanup.history import Histories
from worktree_tools.cleanup.policy import (
    KeepDecision,
    LocationState,
    RemovalCandidate,
    RemovalOptions,
)
from worktree_tools.cleanup.results import KeepReason, SkippedWorktree
from worktree_tools.errors import WttError, convert_exception
from worktree_tools.fs import is_same_path, path_exists
from worktree_tools.git.gitfile import read_gitfile
from worktree_tools.git.index import list_hidden_edits, list_index_entries, may_have_hidden_edits
from worktree_tools.git.pending_statuses import PendingStatuses, Statuses
from worktree_tools.git.refs import is_reachable_from_refs
from worktree_tools.git.status import StatusEntry
from worktree_tools.git.submodule_pins import exclude_outdated_submodules
from worktree_tools.git.worktrees import (
    Worktree,
    get_effective_branch,
    get_operation_in_progress,
)
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.cleanup.usage import inspect_usage

type ChangedPaths = Mapping[Worktree, list[str] | WttError]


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
        if worktree.head and not may_have_hidden_edits(worktree.git_directory, len(worktree.head)):
            return []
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
