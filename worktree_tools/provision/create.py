"""Add worktrees, and complete those whose creation was killed. `lifecycle` sets them up."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import acquire_lock, create_ignored_directory
from worktree_tools.git import prepared_checkout
from worktree_tools.git.hooks import get_hook_path
from worktree_tools.git.names import fold_name
from worktree_tools.git.refs import create_branch, delete_ref, resolve_commit
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.provision.branch_selection import (
    BranchSelection,
    iterate_numbered_names,
    select_branch,
    select_unused_branch,
)
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import AGENT_SETTINGS_PATHS, Lock, WorktreePaths
lazy from worktree_tools.git import sparse
lazy from worktree_tools.git.config import remove_branch_config
lazy from worktree_tools.process import inspection
lazy from worktree_tools.provision.findings import FindingCode
lazy from worktree_tools.provision.metadata import load_setup_record
lazy from worktree_tools.provision.prebuilt import spare_checkouts
lazy from worktree_tools.stacks import record_stack_base

_GIT_EXIT_TIMEOUT_SECONDS = 60
_CHECKOUT_SUBCOMMANDS = frozenset({"worktree", "reset", "checkout-index", "sparse-checkout"})


class WorktreeRequest(NamedTuple):
    name: str  # Of a branch, which is created if necessary.
    start_point: str | None = None
    always_new_branch: bool = False  # `name` may be a title, and gets a number if it is in use.
    is_stacked: bool = False  # `start_point` is recorded as the base of the branch.
    sparse_directories: Sequence[str] = ()  # Relative to the top of the repository.
    path: Path | None = None  # By default, a new directory in the worktree root.


class AddedWorktree(NamedTuple):
    snapshot: RepositorySnapshot  # Contains the worktree.
    worktree: Worktree
    is_resumed: bool = False  # An earlier command added it, and its setup failed.
    uses_spare_checkouts: bool = False  # It took one, or would have if one had been ready.


def add_branch_worktree(
    snapshot: RepositorySnapshot,
    request: WorktreeRequest,
    progress: ProgressReporter = NULL_REPORTER,
) -> AddedWorktree:
    """Do what `git worktree add` does. Only the registration blocks other creations."""
    with ExitStack() as stack:
        with acquire_lock(snapshot.paths.get_lock(Lock.WORKTREES)):
            snapshot = snapshot.reload(snapshot.config)
            select = select_unused_branch if request.always_new_branch else select_branch
            branch = select(snapshot, request.name, request.start_point)
            # A worktree without HEAD breaks `git fetch`, and may be the one for this branch.
            repaired_paths = [
                worktree.path
                for worktree in snapshot.worktrees
                if worktree.branch == branch.name or not worktree.head
                if complete_interrupted_checkout(snapshot, worktree)
            ]
            snapshot = snapshot.reload() if repaired_paths else snapshot
            if existing_worktree := snapshot.find_worktree_on_branch(branch.name):
                if request.path:
                    raise _build_checked_out_error(existing_worktree)
                if existing_worktree.path in repaired_paths:
                    return AddedWorktree(snapshot, existing_worktree)
                _require_failed_setup(existing_worktree)
                return AddedWorktree(snapshot, existing_worktree, is_resumed=True)
            commit = branch.start_point or snapshot.branches[branch.name].tip
            directories = _select_sparse_directories(snapshot, commit, request.sparse_directories)
            path = request.path or prepare_worktree_path(snapshot, branch.name)
            stack.enter_context(_create_branch_with_rollback(snapshot, branch))
            if request.is_stacked and request.start_point:
                record_stack_base(snapshot, branch.name, request.start_point)
            prepared_checkout.add_locked_empty_worktree(snapshot.git, path, branch.name)
            snapshot = snapshot.reload()
            worktree = snapshot.resolve_worktree(str(path))
            stack.enter_context(acquire_lock(WorktreePaths(worktree.git_directory).setup_lock))
        uses_spare_checkouts = _check_out_files(snapshot, worktree, directories)
    # Resolved outside the worktree, because its commit may be untrusted and contain a hook.
    hooks_directory = get_hook_path(snapshot.git, "post-checkout").parent
    if output := prepared_checkout.run_initial_checkout_hook(worktree, hooks_directory):
        progress.report_message(output)
    snapshot = snapshot.reload()
    worktree = snapshot.resolve_worktree(str(path))
    return AddedWorktree(snapshot, worktree, uses_spare_checkouts=uses_spare_checkouts)


def complete_interrupted_checkout(snapshot: RepositorySnapshot, worktree: Worktree) -> bool:
    """Finish a killed `wtt new` or `git worktree add`. Return whether `worktree` needed that."""
    git_directory = worktree.git_directory
    if not prepared_checkout.is_initializing(worktree) or not worktree.path.is_dir():
        return False
    with acquire_lock(WorktreePaths(git_directory).setup_lock):  # Held by a running `wtt new`.
        if not _wait_for_checkout_processes(snapshot):
            return False
        if not prepared_checkout.is_initializing(worktree):
            return False
        unused_branches = (
            name
            for name in snapshot.branches
            if _get_directory_name(snapshot, name) == worktree.path.name
            and not snapshot.find_worktree_on_branch(name)
        )
        branch = next(unused_branches, None)
        prepared_checkout.repair_worktree_links(worktree, branch, snapshot.target_ref)
        prepared_checkout.check_out_missing_files(worktree.git)
        prepared_checkout.unlock_worktree(git_directory)
    return True


def _wait_for_checkout_processes(snapshot: RepositorySnapshot) -> bool:
    """Wait for each git that may be writing a new worktree. Return False after a timeout."""
    directories = [snapshot.common_directory, *(worktree.path for worktree in snapshot.worktrees)]
    ancestor_pids = set(inspection.iterate_ancestor_pids())
    deadline = time.monotonic() + _GIT_EXIT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if not any(
            process.name == "git"
            and process.pid not in ancestor_pids
            and _CHECKOUT_SUBCOMMANDS.intersection(inspection.get_command_line(process.pid))
            for processes in inspection.find_processes_in_directories(directories).values()
            for process in processes
        ):
            return True
        time.sleep(0.1)
    return False


def _check_out_files(
    snapshot: RepositorySnapshot, worktree: Worktree, sparse_directories: Sequence[str]
) -> bool:
    """Fill and unlock `worktree`, or remove it. Return whether it can take a spare checkout."""
    uses_spare_checkouts = (
        not sparse_directories
        and prepared_checkout.has_large_index(snapshot.source_git.git_directory)
        and spare_checkouts.can_use_spare_checkouts(snapshot)
    )
    try:
        if sparse_directories:
            sparse.set_sparse_directories(worktree.git, sparse_directories)
        if not (uses_spare_checkouts and spare_checkouts.take_spare_checkout(snapshot, worktree)):
            prepared_checkout.reset_files(worktree.git)
    except BaseException:
        prepared_checkout.remove_incomplete_worktree(snapshot.git, worktree.path)
        raise
    prepared_checkout.unlock_worktree(worktree.git_directory)
    return uses_spare_checkouts


def _select_sparse_directories(
    snapshot: RepositorySnapshot, commit: str, requested_paths: Sequence[str]
) -> list[str]:
    """Return `requested_paths`, which must be directories of `commit`, and the agents' settings."""
    directories = [os.path.normpath(path) for path in requested_paths]
    for path in directories:
        is_inside = not os.path.isabs(path) and path.split("/")[0] not in (".", "..")
        if not (is_inside and path in sparse.list_tree_directories(snapshot.git, commit, path)):
            message = f"The branch has no directory {path!r} to check out. Nothing was created."
            remedy = "Give `--sparse` tracked directories, relative to the top of the repository."
            raise WttError(ErrorCode.BAD_PATH, message, remedy)
    settings_directories = [os.path.dirname(path) for path in AGENT_SETTINGS_PATHS.values()]
    return [*directories, *filter(None, settings_directories)] if directories else []


def _require_failed_setup(worktree: Worktree) -> None:
    record = load_setup_record(WorktreePaths(worktree.git_directory))
    failure_codes = [failure.code for failure in record.failures] if record else []
    if worktree.is_missing or FindingCode.SETUP_FAILED not in failure_codes:
        raise _build_checked_out_error(worktree)


def _build_checked_out_error(worktree: Worktree) -> WttError:
    message = f"{worktree.branch} is already checked out in {worktree.path}."
    setup_command = format_wtt_command("setup", worktree.path)
    remedy = f"Work there, or choose another name. `{setup_command}` sets it up."
    return WttError(ErrorCode.ALREADY_CHECKED_OUT, message, remedy)


def _get_directory_name(snapshot: RepositorySnapshot, branch_name: str) -> str:
    short_name = branch_name.removeprefix(snapshot.config.branch_prefix) or branch_name
    return short_name.replace("/", "-")


def prepare_worktree_path(snapshot: RepositorySnapshot, branch_name: str) -> Path:
    """Return an unused path. A worktree root inside the main checkout is created as ignored."""
    root, main_worktree = snapshot.worktree_root, snapshot.main_worktree
    if main_worktree and root.is_relative_to(main_worktree.path) and not root.exists():
        create_ignored_directory(root, mode=0o777)
    used_paths = [snapshot.check_worktree_path, *(worktree.path for worktree in snapshot.worktrees)]
    used_keys = {fold_name(str(path)) for path in used_paths}
    names = iterate_numbered_names(_get_directory_name(snapshot, branch_name))
    paths = (root / name for name in names)
    return next(p for p in paths if fold_name(str(p)) not in used_keys and not os.path.lexists(p))


@contextmanager
def _create_branch_with_rollback(
    snapshot: RepositorySnapshot, branch: BranchSelection
) -> Iterator[None]:
    """Create the branch if it is new, and delete it again if the block fails.

    After a failed `git worktree add -b`, nothing would tell whether git had created the branch.
    """
    if branch.start_point:
        create_branch(snapshot.git, branch.name, branch.start_point, track=branch.is_tracking)
    try:
        yield
    except WttError, OSError:
        if branch.start_point and (tip := resolve_commit(snapshot.git, branch.start_point)):
            delete_ref(snapshot.git, f"refs/heads/{branch.name}", expected_id=tip, check=False)
            remove_branch_config(snapshot.git, branch.name)
        raise
