"""The rules that keep a worktree, as pure functions of its inspected state.

No state field has a default, and a `RemovalCandidate` needs the state of every stage, so an
inspection that was omitted cannot permit a removal.
"""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.formatting import format_truncated_list
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.caller import format_approval_remedy
from worktree_tools.process.spawning import format_wtt_command


class KeepReason(StrEnum):
    PROTECTED = "protected"
    LOCKED = "locked"
    MISSING = "missing"
    OPERATION_IN_PROGRESS = "operation-in-progress"
    NO_COMMITS = "no-commits"
    UNMERGED = "unmerged"
    CONTAINS_WORKTREE = "contains-worktree"
    DIRTY = "dirty"
    IN_USE = "in-use"
    UNKNOWN = "unknown"


class SkippedWorktree(NamedTuple):
    path: Path
    branch: str | None
    reason: KeepReason
    detail: str
    is_forcible: bool = False  # Whether `wtt remove --force` overrides `reason`.
    is_self_explanatory: bool = False  # Whether `detail` only restates `reason`.

    @property
    def message(self) -> str:
        return f"Kept {self.branch or self.path} ({self.reason}): {self.detail.rstrip('.')}."


class RemovedWorktree(NamedTuple):
    path: Path
    branch: str | None
    message: str
    unique_items: tuple[str, ...] = ()  # What exists only in its trash entry.


class RemovalReport(NamedTuple):
    removed: Sequence[RemovedWorktree] = ()
    skipped: Sequence[SkippedWorktree] = ()


class RemovalOptions(NamedTuple):
    require_merged: bool = True  # False if the user selected the worktree.
    include_gone: bool = False  # Accept a deleted upstream in place of a merge.
    force: bool = False  # Accept uncommitted work and unfinished operations.
    delete_branch: bool = True
    stop_processes: bool = False  # Accept background processes, and terminate them.


class LocationState(NamedTuple):
    """What is known without running git."""

    protection_reason: str | None  # Why no option permits the removal.
    keep_pattern: str | None  # The entry of `cleanup.keep` that matches the branch.
    is_locked: bool
    is_missing: bool
    operation: str | None
    index_lock: Path | None
    is_linked: bool  # False if another checkout has its path, or this repository is a copy.
    nested_path: Path | None


class HistoryState(NamedTuple):
    has_local_work: bool
    merge_commit: str | None  # The target's first commit that contains the work, unless reverted.
    is_reverted: bool
    is_upstream_gone: bool

    @property
    def is_merged(self) -> bool:
        return self.has_local_work and self.merge_commit is not None


class UsageState(NamedTuple):
    is_caller_inside: bool
    users: list[str]  # Descriptions of the sessions and processes that keep it in use.
    stoppable_processes: dict[int, str]  # Descriptions by pid. Empty without `stop_processes`.
    can_see_processes: bool
    dependent_hook: Path | None  # A git hook whose interpreter is inside the worktree.
    is_teardown_approved: bool


class RemovalCandidate(NamedTuple):
    """A worktree that no rule keeps."""

    worktree: Worktree
    location: LocationState
    history: HistoryState | None  # None unless `RemovalOptions.require_merged` is set.
    changed_paths: list[str]
    usage: UsageState


class KeepDecision(NamedTuple):
    """The fields of `SkippedWorktree` that the rules determine."""

    reason: KeepReason
    detail: str
    is_forcible: bool = False
    is_self_explanatory: bool = False


def check_location(
    path: Path, location: LocationState, options: RemovalOptions
) -> KeepDecision | None:
    if detail := location.protection_reason:
        return KeepDecision(KeepReason.PROTECTED, detail, is_self_explanatory=True)
    if location.keep_pattern and not options.force:
        detail = f"`cleanup.keep` lists {location.keep_pattern}"
        return KeepDecision(
            KeepReason.PROTECTED, detail, is_forcible=True, is_self_explanatory=True
        )
    if location.is_locked:
        return KeepDecision(KeepReason.LOCKED, "it is locked; run `git worktree unlock` on it")
    if location.is_missing:
        detail = f"{path} does not exist; if it was deleted, run `git worktree remove` on it"
        return KeepDecision(KeepReason.MISSING, detail)
    if (location.operation or location.index_lock) and not options.force:
        detail = f"{location.index_lock} exists: git is running there, or was killed"
        detail = f"a {location.operation} is in progress" if location.operation else detail
        return KeepDecision(KeepReason.OPERATION_IN_PROGRESS, detail, is_forcible=True)
    if not location.is_linked:
        detail = f"{path} is not linked to this repository; after a move, run `git worktree repair`"
        return KeepDecision(KeepReason.UNKNOWN, detail)
    return None


def check_history(
    history: HistoryState, target: str, options: RemovalOptions
) -> KeepDecision | None:
    if history.is_merged or (options.include_gone and history.is_upstream_gone):
        return None
    if not history.has_local_work:
        detail = "no commit was made in it"
        return KeepDecision(KeepReason.NO_COMMITS, detail, is_self_explanatory=True)
    if history.is_reverted:
        detail = f"its work was merged into {target}, then reverted"
        return KeepDecision(KeepReason.UNMERGED, detail)
    detail = f"its work is not in {target}"
    if history.is_upstream_gone:
        detail += f"; its upstream is gone, so `{format_wtt_command('clean', '--gone')}` removes it"
    return KeepDecision(
        KeepReason.UNMERGED, detail, is_self_explanatory=not history.is_upstream_gone
    )


def check_detached_head(is_unreachable: bool, options: RemovalOptions) -> KeepDecision | None:
    if is_unreachable and not options.force:
        return KeepDecision(KeepReason.UNMERGED, "no branch contains its commits", is_forcible=True)
    return None


def check_nesting(location: LocationState) -> KeepDecision | None:
    if location.nested_path:
        return KeepDecision(KeepReason.CONTAINS_WORKTREE, f"{location.nested_path} is inside it")
    return None


def check_changes(changed_paths: list[str], options: RemovalOptions) -> KeepDecision | None:
    if changed_paths and not options.force:
        detail = f"it has uncommitted changes: {format_truncated_list(changed_paths)}"
        return KeepDecision(KeepReason.DIRTY, detail, is_forcible=True)
    return None


def check_usage(usage: UsageState, options: RemovalOptions) -> KeepDecision | None:
    if usage.is_caller_inside:
        next_step = (
            f"and run `{format_wtt_command('clean')}`" if options.require_merged else "first"
        )
        detail = f"you are inside it; change to another directory {next_step}"
        return KeepDecision(KeepReason.IN_USE, detail)
    if usage.users:
        detail = f"it is in use by {format_truncated_list(usage.users)}"
        return KeepDecision(KeepReason.IN_USE, detail)
    if usage.dependent_hook and not options.force:
        detail = f"the hook {usage.dependent_hook} runs from its virtualenv; "
        detail += "run `pre-commit install` from an environment outside it"
        return KeepDecision(KeepReason.IN_USE, detail, is_forcible=True)
    if not usage.can_see_processes and not options.force:
        detail = "this sandbox hides the processes that may be using it; remove it from outside"
        return KeepDecision(KeepReason.UNKNOWN, detail, is_forcible=True)
    if not usage.is_teardown_approved:
        detail = f"`worktree.teardown` is not approved. {format_approval_remedy()}"
        return KeepDecision(KeepReason.UNKNOWN, detail)
    return None
