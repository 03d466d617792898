"""Add worktrees. `lifecycle` combines this with their setup."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import acquire_lock, create_ignored_directory
from worktree_tools.git import prepared_checkout
from worktree_tools.git.branches import create_branch
from worktree_tools.git.hooks import get_hook_path
from worktree_tools.git.names import fold_name
from worktree_tools.git.prepared_checkout import add_locked_empty_worktree
from worktree_tools.git.refs import delete_ref, resolve_commit
from worktree_tools.git.runner import GitResult
from worktree_tools.git.worktrees import Worktree, add_worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.branch_selection import (
    BranchSelection,
    iterate_numbered_names,
    select_branch,
    select_unused_branch,
)
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import Lock, WorktreePaths
lazy from worktree_tools.git.config import remove_branch_config
lazy from worktree_tools.provision.findings import FindingCode
lazy from worktree_tools.provision.metadata import load_setup_record
lazy from worktree_tools.provision.prebuilt import spare_checkouts
lazy from worktree_tools.provision.setup import set_up_worktree
lazy from worktree_tools.stacks import record_stack_base


class AddedWorktree(NamedTuple):
    snapshot: RepositorySnapshot  # Contains the worktree.
    worktree: Worktree
    is_resumed: bool = False  # An earlier command added it, and its setup failed.
    uses_spare_checkouts: bool = False  # It took one, or would have if one had been ready.


def add_branch_worktree(
    snapshot: RepositorySnapshot,
    name: str,
    start_point: str | None,
    *,
    always_new_branch: bool,
    is_stacked: bool,
    progress: ProgressReporter,
) -> AddedWorktree:
    """Check out the branch for `name`, created if necessary, in a new worktree.

    With `is_stacked`, `start_point` is recorded as the base of the branch.
    """
    is_large = prepared_checkout.has_large_index(snapshot.source_git.git_directory)
    uses_spare_checkouts = is_large and spare_checkouts.can_use_spare_checkouts(snapshot)
    with ExitStack() as rollback:
        with acquire_lock(snapshot.paths.get_lock(Lock.WORKTREES)):
            snapshot = snapshot.reload(snapshot.config)
            select = select_unused_branch if always_new_branch else select_branch
            branch = select(snapshot, name, start_point)
            if existing_worktree := snapshot.find_worktree_on_branch(branch.name):
                _require_failed_setup(existing_worktree)
                return AddedWorktree(snapshot, existing_worktree, is_resumed=True)
            path = _prepare_worktree_path(snapshot, branch.name)
            rollback.enter_context(_create_branch_with_rollback(snapshot, branch))
            if is_stacked and start_point:
                record_stack_base(snapshot, branch.name, start_point)
            if uses_spare_checkouts:
                result = add_locked_empty_worktree(snapshot.git, path, branch.name)
            else:
                result = add_worktree(snapshot.git, path, branch.name, while_running=_import_setup)
            added = _find_added_worktree(snapshot, path, result)
        if uses_spare_checkouts:
            result = _complete_checkout(added.snapshot, added.worktree)
            added = _find_added_worktree(snapshot, path, result)  # It is no longer locked.
    if result.stderr:  # The output of the user's post-checkout hook.
        progress.report_message(result.stderr)
    return added._replace(uses_spare_checkouts=uses_spare_checkouts)


def _import_setup() -> object:
    """Resolve the lazy import of the next step, which takes about as long as a small checkout."""
    return set_up_worktree


def _require_failed_setup(worktree: Worktree) -> None:
    record = load_setup_record(WorktreePaths(worktree.git_directory))
    failure_codes = [failure.code for failure in record.failures] if record else []
    if worktree.is_missing or FindingCode.SETUP_FAILED not in failure_codes:
        message = f"{worktree.branch} is already checked out in {worktree.path}."
        setup_command = format_wtt_command("setup", worktree.path)
        remedy = f"Work there, or choose another name. `{setup_command}` sets it up."
        raise WttError(ErrorCode.ALREADY_CHECKED_OUT, message, remedy)


def _prepare_worktree_path(snapshot: RepositorySnapshot, branch_name: str) -> Path:
    """Return an unused path. A worktree root inside the main checkout is created as ignored."""
    root, main_worktree = snapshot.worktree_root, snapshot.main_worktree
    if main_worktree and root.is_relative_to(main_worktree.path) and not root.exists():
        create_ignored_directory(root, mode=0o777)
    used_paths = [snapshot.check_worktree_path, *(worktree.path for worktree in snapshot.worktrees)]
    used_keys = {fold_name(str(path)) for path in used_paths}
    paths = (root / name for name in iterate_numbered_names(branch_name.replace("/", "-")))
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


def _find_added_worktree(
    snapshot: RepositorySnapshot, path: Path, result: GitResult
) -> AddedWorktree:
    snapshot = snapshot.reload(snapshot.config)
    worktree = snapshot.find_worktree_at(path)
    if worktree is None or worktree.is_missing:
        message = f"Git could not create the worktree {path}: {result.stderr}"
        remedy = "Fix the problem that git reports, then run the command again."
        raise WttError(ErrorCode.GIT_FAILED, message, remedy)
    return AddedWorktree(snapshot, worktree)


def _complete_checkout(snapshot: RepositorySnapshot, worktree: Worktree) -> GitResult:
    """Do the rest of `git worktree add`, and return the result of the post-checkout hook."""
    commit = worktree.head or ""
    try:
        spare_checkouts.populate_worktree(snapshot, worktree, commit, while_running=_import_setup)
    except BaseException:
        prepared_checkout.remove_incomplete_worktree(snapshot.git, worktree.path)
        raise
    prepared_checkout.unlock_worktree(worktree.git_directory)
    # Resolved outside the worktree, because its commit may be untrusted and contain a hook.
    hooks_directory = get_hook_path(snapshot.git, "post-checkout").parent
    return prepared_checkout.run_initial_checkout_hook(worktree.git, hooks_directory, commit)
