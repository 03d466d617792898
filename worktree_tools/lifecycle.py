"""The one path by which commands and agent hooks create a worktree and set it up."""

from collections.abc import Sequence
from pathlib import Path

from worktree_tools.config.settings import Workflow
from worktree_tools.errors import WttError
from worktree_tools.git.runner import GitError
from worktree_tools.git.worktrees import Worktree
from worktree_tools.git_hooks.repair import repair_hooks
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.cleanup.evaluation import inspect_histories, save_local_tips
lazy from worktree_tools.git.remotes import fetch_remote, list_remotes
lazy from worktree_tools.process.caller import format_approval_remedy
lazy from worktree_tools.provision.changes import carry_changes
lazy from worktree_tools.provision.create import AddedWorktree, WorktreeRequest, add_branch_worktree
lazy from worktree_tools.provision.prebuilt.source_comparison import start_source_scan
lazy from worktree_tools.provision.setup import SetupResult, set_up_worktree
lazy from worktree_tools.provision.worker_control import hold_foreground_lock
lazy from worktree_tools.stacks import record_start_commit
lazy from worktree_tools.storage.logs import log_failure
lazy from worktree_tools.storage.sessions import get_current_session_id, record_created_worktree

_FETCH_TIMEOUT_SECONDS = 20


def create_and_set_up_worktree(
    snapshot: RepositorySnapshot,
    name: str,
    *,
    start_point: str | None = None,
    carry_from: Worktree | None = None,
    always_new_branch: bool = False,
    is_stacked: bool = False,
    sparse_directories: Sequence[str] = (),
    progress: ProgressReporter = NULL_REPORTER,
) -> SetupResult:
    """Check out the branch `name`, created if necessary, in a new worktree and set that up.

    `carry_from` supplies the default start point and uncommitted changes. `WorktreeRequest`
    describes the other arguments.
    """
    if carry_from and start_point is None:
        start_point = carry_from.head
    request = WorktreeRequest(name, start_point, always_new_branch, is_stacked, sparse_directories)
    with start_source_scan(snapshot) as source_scan:
        snapshot, worktree, is_resumed, uses_spare_checkouts = add_requested_worktree(
            snapshot, request, progress, should_fetch=not carry_from
        )
        if carry_from and not is_resumed:
            carry_changes(carry_from, worktree)
        result = set_up_worktree(
            snapshot,
            worktree,
            allow_untrusted=False,
            progress=progress,
            source_scan=source_scan,
            uses_spare_checkouts=uses_spare_checkouts,
        )
    run_post_setup_steps(snapshot, worktree.path)
    return result


def add_requested_worktree(
    snapshot: RepositorySnapshot,
    request: WorktreeRequest,
    progress: ProgressReporter,
    *,
    should_fetch: bool = True,
) -> AddedWorktree:
    """Add a worktree that is not yet set up, as one that the calling session has created."""
    if "worktree.root" in snapshot.config.unapproved_keys:
        progress.report_message(f"`worktree.root` is not approved. {format_approval_remedy()}")
    if should_fetch and snapshot.config.workflow is Workflow.PULL_REQUEST:
        _fetch_target_remote(snapshot, progress)
    with hold_foreground_lock(snapshot.paths):
        added = add_branch_worktree(snapshot, request, progress)
    if get_current_session_id():
        record_created_worktree(snapshot.paths, added.worktree.path)
    return added


def run_post_setup_steps(snapshot: RepositorySnapshot, worktree_path: Path) -> None:
    """Do what git hooks may have missed. The worktree exists, so a failure is only logged."""
    try:
        repair_hooks(snapshot.repository)  # Setup commands may have installed another hook manager.
        if worktree := snapshot.find_worktree_at(worktree_path):
            record_start_commit(snapshot, worktree, worktree.head)
            # The commits of a remote branch are distinguishable only until they are merged.
            if (branch := snapshot.branches.get(worktree.branch or "")) and branch.upstream:
                save_local_tips(inspect_histories(snapshot, [worktree]))
    except (WttError, OSError) as error:
        log_failure(snapshot.paths, "setup", error)


def _fetch_target_remote(snapshot: RepositorySnapshot, progress: ProgressReporter) -> None:
    """Pull requests are merged on the server, so only a fetch shows where the target is."""
    git, remote = snapshot.source_git, snapshot.remote
    try:
        if remote in list_remotes(git):
            fetch_remote(git, remote, snapshot.target, timeout=_FETCH_TIMEOUT_SECONDS)
    except GitError as error:
        progress.report_message(
            f"Could not fetch {remote}, so the last fetched state is used: {error.stderr}"
        )
