"""Moving the target branch. A write-ahead record lets the next leader finish or roll back."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import acquire_lock, open_lock_file, path_exists, try_lock
from worktree_tools.git.checkout import fast_forward, roll_back_fast_forward
from worktree_tools.git.diff import diff_trees
from worktree_tools.git.refs import is_ancestor, resolve_commit, update_ref
from worktree_tools.git.submodules import update_submodules
from worktree_tools.git.worktrees import Worktree, get_effective_branch
from worktree_tools.merge import refusals
from worktree_tools.merge.plain_git import wait_for_plain_merge
from worktree_tools.merge.queue_store import MERGE_REQUEST_CODEC, MergeRequest, QueueStore
from worktree_tools.merge.results import MERGE_RESULT_CODEC, MergeResult
from worktree_tools.merge.upstream import Upstream
from worktree_tools.process.inspection import can_see_other_processes, find_processes_in_directories
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.stacks import record_merge
from worktree_tools.storage import records
from worktree_tools.storage.paths import Lock
from worktree_tools.trash.entry import (
    is_exempt_from_automatic_cleanup,
    set_automatic_cleanup_exemption,
)
lazy from worktree_tools.provision.readiness import describe_outdated_dependencies

_GIT_LOCK_TIMEOUT_SECONDS = 3.0  # An editor's `git status` holds the index for much less.
_MAX_UPDATE_SECONDS = 60.0


class UnpublishedResult(NamedTuple):
    request: MergeRequest
    result: MergeResult


class TargetUpdate(NamedTuple):
    branch: str
    old_commit: str
    new_commit: str
    results: Sequence[UnpublishedResult]  # Published once the branch has moved.

    @property
    def ref(self) -> str:
        return f"refs/heads/{self.branch}"


_RESULT_CODEC = records.define_record(
    UnpublishedResult,
    request=("request", MERGE_REQUEST_CODEC),
    result=("result", MERGE_RESULT_CODEC),
)
_UPDATE_CODEC = records.define_record(
    TargetUpdate,
    branch=("target", records.STRING),
    old_commit=("old", records.STRING),
    new_commit=("new", records.STRING),
    results=("results", records.define_sequence(_RESULT_CODEC)),
)
_UPDATE_FORMAT = records.RecordFormat(_UPDATE_CODEC, version=2)


def update_target(
    snapshot: RepositorySnapshot,
    update: TargetUpdate,
    upstream: Upstream,
    progress: ProgressReporter,
    check_cancelled: Callable[[], None],
) -> bool:
    """Push if configured, move the target, and publish the results of `update`.

    Return False if the merge must be built again, because the repository has changed since
    `snapshot` or the upstream has moved.
    """
    _wait_for_git_locks(snapshot, snapshot.find_worktree_on_branch(update.branch), update)
    checked_config, snapshot = snapshot.config, snapshot.reload()
    if wait_for_plain_merge(snapshot, update.old_commit, progress):
        return False
    if snapshot.config != checked_config or not _is_at_old_commit(snapshot, update):
        return False
    check_cancelled()
    is_pushed = False
    if snapshot.config.push_after_merge:  # First, so that a lost race leaves nothing to undo.
        refusals.require_updatable_target(snapshot)
        if not (push := upstream.push_or_refetch(snapshot, update.new_commit)):
            return False
        results = [
            UnpublishedResult(request, result._replace(pushed=push.is_pushed))
            for request, result in _append_message(update.results, f" {push.message}")
        ]
        snapshot, update, is_pushed = (
            snapshot.reload(),
            update._replace(results=results),
            push.is_pushed,
        )
    # This precedes the move, so that no other caller's cleanup removes a worktree with `--keep`.
    keep_options = {request.branch: request.keeps_worktree for request, _ in update.results}
    previous_exemptions = _set_cleanup_exemptions(snapshot, keep_options)
    cause = "it moved during the push"
    try:
        if _is_at_old_commit(snapshot, update) and _move_target(snapshot, update, progress):
            return True
    except WttError as error:
        cause = error.message
        if not is_pushed:
            _refuse_first_request(snapshot.reload(), update, error)
    if is_pushed:
        problem = f"\nThe local {update.branch} was not updated: {cause}\nRun `git pull` there."
        for request, result in _append_message(update.results, problem):
            QueueStore(snapshot).publish_result(request, result)
    else:
        _set_cleanup_exemptions(snapshot, previous_exemptions)
    return is_pushed


def _refuse_first_request(
    snapshot: RepositorySnapshot, update: TargetUpdate, git_error: WttError
) -> None:
    """Refuse for `git_error`, unless a precondition now fails and gives a more specific reason."""
    try:
        uncommitted_paths = refusals.require_updatable_target(snapshot)
        changes = diff_trees(snapshot.git, update.old_commit, update.new_commit)
        refusals.require_no_overwrite(snapshot, update.branch, changes, uncommitted_paths)
    except WttError:
        return  # The next iteration finds the branch that it applies to.
    QueueStore(snapshot).refuse_request(update.results[0].request, git_error)


def _set_cleanup_exemptions(
    snapshot: RepositorySnapshot, exemptions: Mapping[str, bool]
) -> dict[str, bool]:
    """Set whether each branch's worktree is exempt from cleanup, and return the earlier values."""
    previous_exemptions = {}
    for branch, is_exempt in exemptions.items():
        if worktree := snapshot.find_worktree_on_branch(branch):
            previous_exemptions[branch] = is_exempt_from_automatic_cleanup(worktree)
            set_automatic_cleanup_exemption(worktree, is_exempt)
    return previous_exemptions


def _move_target(
    snapshot: RepositorySnapshot, update: TargetUpdate, progress: ProgressReporter
) -> bool:
    """Move the target and publish the results. Return False if it left `update.old_commit`."""
    paths, checkout = snapshot.paths, snapshot.find_worktree_on_branch(update.branch)
    with (
        open_lock_file(paths.get_lock(Lock.TARGET_UPDATE)) as lock,
        paths.target_update_log.open("w+b") as log,
    ):
        try_lock(lock, wait=True)
        records.save_record(_UPDATE_FORMAT, paths.pending_target_update, update)
        if checkout:
            fast_forward(checkout, update.new_commit, lock=lock, log=log)
            log.seek(0)
            output = log.read().decode(errors="replace").strip()
        else:
            output = update_ref(
                snapshot.git,
                update.ref,
                update.new_commit,
                expected_id=update.old_commit,
                message="wtt merge",
                check=False,
            ).stderr
    if _complete_or_roll_back(snapshot, update):
        progress.report_output(f"{output}\n".lstrip().encode())  # From a post-merge hook.
        return True
    if _is_at_old_commit(snapshot.reload(), update):
        output = output or "it was killed, or the disk is full"
        message = f"git could not move {update.branch}: {output}"
        raise WttError(ErrorCode.NOT_READY, message, "Fix what git reports, then merge again.")
    return False


def recover_target_update(snapshot: RepositorySnapshot) -> None:
    """Complete or roll back the update, if any, that an earlier leader did not finish."""
    if update := records.load_record(_UPDATE_FORMAT, snapshot.paths.pending_target_update):
        with acquire_lock(snapshot.paths.get_lock(Lock.TARGET_UPDATE)):
            pass  # That leader's git holds the lock until it exits.
        _complete_or_roll_back(snapshot, update)


def _complete_or_roll_back(snapshot: RepositorySnapshot, update: TargetUpdate) -> bool:
    """Publish the results and return True if the target has moved. Otherwise roll back."""
    tip = resolve_commit(snapshot.git, update.ref)
    is_applied = tip == update.new_commit or bool(  # A post-merge hook may have added a commit.
        tip not in (None, update.old_commit)
        and resolve_commit(snapshot.git, update.new_commit)
        and is_ancestor(snapshot.git, update.new_commit, update.ref)
    )
    if is_applied:
        for request, result in update.results:
            record_merge(snapshot, request.branch, request.tip, result.commit or update.new_commit)
        checkout = snapshot.find_worktree_on_branch(update.branch)
        notes, timeout = [], snapshot.config.timeout_seconds
        if checkout:
            source = snapshot.source_path
            notes.append(
                update_submodules(checkout.git, source, update.old_commit, timeout=timeout)
            )
        if checkout and checkout == snapshot.source:
            notes.append(
                describe_outdated_dependencies(snapshot, update.old_commit, update.new_commit)
            )
        text = "".join(f"\n{note}" for note in notes if note)
        for request, result in _append_message(update.results, text):
            QueueStore(snapshot).publish_result(request, result)
    if is_applied or _roll_back_update(snapshot.reload(), update):
        snapshot.paths.pending_target_update.unlink()
    return is_applied


def _append_message(results: Sequence[UnpublishedResult], text: str) -> list[UnpublishedResult]:
    return [
        UnpublishedResult(request, result._replace(message=result.message + text))
        for request, result in results
    ]


def _roll_back_update(snapshot: RepositorySnapshot, update: TargetUpdate) -> bool:
    """Revert what `update` wrote. Return False if the next leader must try again."""
    checkout = snapshot.find_worktree_on_branch(update.branch)
    if checkout and (checkout.is_missing or checkout.head != update.old_commit):
        return True
    start_time = snapshot.paths.pending_target_update.stat().st_mtime
    if locks := _wait_for_git_locks(snapshot, checkout, update):
        # In a sandbox that hides the user's git processes, only the age identifies our locks.
        end_time = start_time + (math.inf if can_see_other_processes() else _MAX_UPDATE_SECONDS)
        if not all(start_time <= lock.stat().st_mtime <= end_time for lock in locks):
            return True  # They belong to another git process.
        if _is_git_running(snapshot):
            return False
        for lock in locks:
            lock.unlink(missing_ok=True)
    return not checkout or roll_back_fast_forward(
        checkout, update.old_commit, update.new_commit, start_time=start_time
    )


def _wait_for_git_locks(
    snapshot: RepositorySnapshot, checkout: Worktree | None, update: TargetUpdate
) -> list[Path]:
    """Wait briefly for the git lock files that would block `update`, and return those left."""
    names = ("index", "HEAD", "ORIG_HEAD", "reftable/tables.list")
    paths = {snapshot.common_directory / f"{name}.lock" for name in (update.ref, names[-1])}
    paths |= {checkout.git_directory / f"{name}.lock" for name in names} if checkout else set()
    deadline = time.monotonic() + _GIT_LOCK_TIMEOUT_SECONDS
    while (locks := list(filter(path_exists, paths))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return locks


def _is_git_running(snapshot: RepositorySnapshot) -> bool:
    directories = [snapshot.common_directory, *(worktree.path for worktree in snapshot.worktrees)]
    groups = find_processes_in_directories(directories).values()
    return any(process.name == "git" for processes in groups for process in processes)


def _is_at_old_commit(snapshot: RepositorySnapshot, update: TargetUpdate) -> bool:
    """Return whether the target is at `update.old_commit`, and no rebase has detached it."""
    for worktree in snapshot.worktrees:
        if get_effective_branch(worktree) == update.branch:
            return (worktree.branch, worktree.head) == (update.branch, update.old_commit)
    return resolve_commit(snapshot.git, update.ref) == update.old_commit
