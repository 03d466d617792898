"""The preconditions of a merge, and the refusals that the queue, the gate and `wtt push` share."""

from collections.abc import Sequence
from contextlib import suppress

from worktree_tools.errors import ErrorCode, WttError, convert_exception
from worktree_tools.formatting import format_truncated_list
from worktree_tools.fs import acquire_lock
from worktree_tools.git.diff import TreeDiffEntry, list_changed_paths
from worktree_tools.git.runner import Git
from worktree_tools.git.status import read_status
from worktree_tools.git.worktrees import get_effective_branch, get_operation_in_progress
from worktree_tools.merge.results import CheckFailure, MergeReason, MergeResult
from worktree_tools.process.spawning import format_wtt_command, quote_shell_word
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME, Lock
lazy from worktree_tools.cleanup.fork_points import ForkPoint, require_known_fork_point
lazy from worktree_tools.git.checkout import find_untracked_conflicts
lazy from worktree_tools.git.index import TrackedPathSet
lazy from worktree_tools.provision.files.copy_plan import describe_uncopied_paths

_DIRTY_TARGET_REMEDY = "Commit or stash them, then merge again."


class ConflictError(WttError):
    """`branch` conflicts with the revision `base_name` in `paths`."""

    def __init__(
        self,
        snapshot: RepositorySnapshot,
        branch: str,
        base_name: str,
        paths: Sequence[str],
        subcommand: str = "merge",
    ) -> None:
        location = f" in {format_truncated_list(paths)}" if paths else ""
        message = f"{branch} conflicts with {base_name}{location}."
        command = f"git {subcommand} {quote_shell_word(base_name)}"
        remedy = f"To resolve it: {format_enter_command(snapshot, branch)} && {command}"
        super().__init__(ErrorCode.CONFLICT, message, remedy)
        self.paths = paths

    def add_predecessors(
        self, git: Git, predecessors: Sequence[tuple[str, str, str, object]]
    ) -> None:
        """Add to the message those of `predecessors` that changed a conflicting path."""
        branches = [
            branch
            for branch, parent, commit, _ in predecessors
            if set(self.paths).intersection(list_changed_paths(git, parent, commit))
        ]
        if branches:
            names = format_truncated_list(branches)
            self.message += f"\nThe other change is from {names}, earlier in the merge queue."


def get_target_commit(snapshot: RepositorySnapshot) -> str:
    """Return the tip of the target branch. Raise `WttError` if that branch does not exist."""
    if snapshot.target not in snapshot.branches:
        message = f"The target branch {snapshot.target!r} does not exist."
        remedy = f"Create it, or set `target` under [merge] in {PROJECT_CONFIG_NAME}."
        raise WttError(ErrorCode.UNKNOWN_BRANCH, message, remedy)
    return snapshot.branches[snapshot.target].tip


def require_updatable_target(snapshot: RepositorySnapshot) -> list[str]:
    """Raise `WttError` if the target may not move now. Return its tolerated uncommitted paths."""
    target = snapshot.target
    _require_no_operation(snapshot, target)
    if not (checkout := snapshot.find_worktree_on_branch(target)):
        return []
    if checkout.is_missing:
        message = f"{target} is checked out at {checkout.path}, which is missing."
        raise WttError(ErrorCode.NOT_READY, message, "Restore it, or run `git worktree prune`.")
    # A dry run must not mistake a fast-forward in progress for the user's changes.
    with acquire_lock(snapshot.paths.get_lock(Lock.TARGET_UPDATE)):
        paths = [entry.path for entry in read_status(checkout.git, untracked="no")]
    if paths and not snapshot.config.allow_dirty_target:
        names = format_truncated_list(paths)
        message = f"{target} has uncommitted changes in {checkout.path}: {names}."
        raise WttError(ErrorCode.TARGET_DIRTY, message, _DIRTY_TARGET_REMEDY)
    return paths


def require_no_overwrite(
    snapshot: RepositorySnapshot,
    branch: str,
    changes: Sequence[TreeDiffEntry],
    uncommitted_paths: Sequence[str] = (),
) -> None:
    """Raise `WttError` if `changes` would overwrite a file in the checkout of the target."""
    if not (checkout := snapshot.find_worktree_on_branch(snapshot.target)):
        return
    if uncommitted_paths:
        changed = TrackedPathSet(change.path for change in changes)
        uncommitted = TrackedPathSet(uncommitted_paths)
        overlap = {path for path in uncommitted.paths if path in changed}
        overlap.update(path for path in changed.paths if path in uncommitted)
        if overlap:
            message = (
                f"{branch} changes files that have uncommitted changes in {checkout.path}: "
                f"{format_truncated_list(sorted(overlap))}."
            )
            raise WttError(ErrorCode.TARGET_DIRTY, message, _DIRTY_TARGET_REMEDY)
    if paths := find_untracked_conflicts(checkout, changes):
        message = (
            f"{branch} would overwrite untracked or ignored files in the checkout of "
            f"{snapshot.target}: {format_truncated_list(paths)}."
        )
        remedy = "Move those files, or untrack them on the branch with `git rm --cached`."
        raise WttError(ErrorCode.TARGET_DIRTY, message, remedy)


def require_committed_branch(snapshot: RepositorySnapshot, branch: str) -> None:
    """Raise `WttError` if `branch` is the target, or its worktree has work that is not in it."""
    if branch == snapshot.target:
        remedy = f"Name another branch: {format_wtt_command('merge', 'BRANCH')}"
        raise WttError(ErrorCode.NOTHING_TO_MERGE, f"{branch} is the target branch.", remedy)
    _require_no_operation(snapshot, branch)
    for worktree in snapshot.worktrees:
        # A detached worktree counts only if the merge was started in it.
        is_current = worktree.git_directory == snapshot.git_directory
        is_merged = worktree.branch == branch or (
            is_current and branch == (worktree.head or "")[:12]
        )
        if is_merged and not worktree.is_missing and (entries := read_status(worktree.git)):
            paths = format_truncated_list([entry.path for entry in entries])
            message = f"{branch} has uncommitted work in {worktree.path}: {paths}."
            remedy = "Commit, delete or ignore it, then merge again."
            raise WttError(ErrorCode.BRANCH_DIRTY, message, remedy)


def _require_no_operation(snapshot: RepositorySnapshot, branch: str) -> None:
    for worktree in snapshot.worktrees:
        with suppress(FileNotFoundError):  # The worktree has just been removed.
            is_on_branch = get_effective_branch(worktree) == branch
            if is_on_branch and (operation := get_operation_in_progress(worktree.git_directory)):
                message = f"A {operation} of {branch} is in progress in {worktree.path}."
                remedy = "Finish or abort it first."
                raise WttError(ErrorCode.OPERATION_IN_PROGRESS, message, remedy)


def require_own_commits(
    snapshot: RepositorySnapshot,
    branch: str,
    tip: str,
    fork_point: ForkPoint,
    *,
    keeps_history: bool,
) -> None:
    """Raise `WttError` unless `fork_point` separates commits to merge from the target's.

    With `keeps_history`, the target would also receive the commits before the fork point.
    """
    target = snapshot.target
    if fork_point.commit is None:
        remedy = "In a shallow clone, fetch the rest of it: git fetch --unshallow"
        raise WttError(ErrorCode.CONFLICT, f"{branch} shares no history with {target}.", remedy)
    if fork_point.excluded_commit == tip:
        raise build_nothing_to_merge_error(branch, target)
    require_known_fork_point(snapshot, branch, tip, fork_point)
    if keeps_history and fork_point.has_dropped_commits:
        message = f"{branch} contains commits that {target} has since removed or rewritten."
        command = f"{format_enter_command(snapshot, branch)} && {format_wtt_command('sync')}"
        remedy = f"To drop them from it: {command}"
        raise WttError(ErrorCode.CONFLICT, message, remedy)


def build_nothing_to_merge_error(branch: str, base_name: str) -> WttError:
    message = f"{base_name} already contains all of {branch}."
    return WttError(
        ErrorCode.NOTHING_TO_MERGE, message, "Commit your work, or name another branch."
    )


def build_unmerged_base_error(branch: str, base_branch: str) -> WttError:
    message = f"{branch} is stacked on {base_branch}, which is not merged."
    remedy = f"To merge both: {format_wtt_command('merge', base_branch, branch)}"
    return WttError(MergeReason.BASE_UNMERGED, message, remedy)


def build_check_failure_error(
    snapshot: RepositorySnapshot, branch: str, failure: CheckFailure, base_name: str | None = None
) -> WttError:
    """Describe the `failure` of `branch` merged with `base_name`, by default the target."""
    base_name = base_name or snapshot.target
    remedy = (
        f"To reproduce: {format_enter_command(snapshot, branch)} && "
        f"git merge {quote_shell_word(base_name)} && {format_wtt_command('check', '--fresh')}"
    )
    return WttError(failure.reason, failure.format_message(f"{base_name} + {branch}"), remedy)


def build_failing_target_error(
    snapshot: RepositorySnapshot, branch: str, failure: CheckFailure
) -> WttError:
    """Describe a `failure` of `branch` that the target has without it too."""
    target = snapshot.target
    message = failure.format_message(f"{target} + {branch}")
    message += f"\n{target} itself fails at this step, without {branch}."
    if uncopied_paths := describe_uncopied_paths(snapshot, output=failure.detail):
        message += f"\n{uncopied_paths}"
    command = (
        f"{format_enter_command(snapshot, target)} && {format_wtt_command('check', '--fresh')}"
    )
    remedy = f"Fix the cause, or merge a branch that fixes it. To reproduce: {command}"
    return WttError(failure.reason, message, remedy)


def build_refusal(branch: str, cause: WttError | OSError) -> MergeResult:
    error = convert_exception(cause)
    reason = MergeReason(error.code) if error.code in MergeReason else MergeReason.NOT_READY
    message = f"Not merged: {error.message}\n{branch} is unchanged. {error.remedy}"
    return MergeResult(branch, reason=reason, message=message)


def format_enter_command(snapshot: RepositorySnapshot, branch: str) -> str:
    """Return a shell command that changes to a worktree of `branch`, creating one if needed."""
    if worktree := snapshot.find_worktree_on_branch(branch):
        return f"cd {quote_shell_word(worktree.path)}"
    arguments = [branch] if branch in snapshot.branches else ["merge-trial", "--from", branch]
    return f'cd "$({format_wtt_command("new", *arguments)})"'
