"""Removes worktrees: teardown, a final evaluation, the move to the trash, then the branch."""

import time
from collections.abc import Iterable, Iterator

from worktree_tools.cleanup.evaluation import (
    ChangedPaths,
    build_skipped_for_error,
    evaluate_worktrees,
    inspect_histories,
    is_head_unreachable,
    try_inspection,
)
from worktree_tools.cleanup.fork_points import record_merged_base
from worktree_tools.cleanup.inventory import Inventory, build_inventory
from worktree_tools.cleanup.policy import (
    KeepReason,
    RemovalCandidate,
    RemovalOptions,
    RemovalReport,
    RemovedWorktree,
    SkippedWorktree,
)
from worktree_tools.databases.retention import describe_kept_databases
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.formatting import format_truncated_list
from worktree_tools.fs import acquire_lock, stat_if_exists
from worktree_tools.git.config import read_branch_config, remove_branch_config
from worktree_tools.git.keep_alive import find_keep_alive_commits
from worktree_tools.git.reflog import read_reflog
from worktree_tools.git.refs import delete_ref, is_reachable_from_refs
from worktree_tools.git.runner import Git
from worktree_tools.git.worktrees import Worktree
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.provision.commit_trust import is_trusted_worktree
from worktree_tools.provision.worker_control import request_worker_run
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.journal import EventKind, record_event
from worktree_tools.storage.paths import Lock
from worktree_tools.storage.task_directory import remove_empty_task_directory
from worktree_tools.trash.entry import EntryPhase, TrashEntry, generate_entry_id
from worktree_tools.trash.transaction import (
    list_storage_directories,
    move_to_trash,
    recover_locked_worktrees,
)
lazy from worktree_tools.process.inspection import terminate_process_trees
lazy from worktree_tools.process.shell import run_shell_command
lazy from worktree_tools.provision.environment import build_command_environment
lazy from worktree_tools.storage.logs import create_log_file, log_failure


def remove_worktree(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    *,
    force: bool = False,
    delete_branch: bool = False,
    progress: ProgressReporter = NULL_REPORTER,
) -> RemovalReport:
    """Remove one worktree, whether or not its work is merged."""
    options = RemovalOptions(require_merged=False, force=force, delete_branch=delete_branch)
    return remove_worktrees(snapshot, [worktree], options, progress)


def remove_worktrees(
    snapshot: RepositorySnapshot,
    worktrees: Iterable[Worktree],
    options: RemovalOptions,
    progress: ProgressReporter = NULL_REPORTER,
) -> RemovalReport:
    """Remove each worktree that `options` permit. One that no longer exists is not reported."""
    removed, skipped = [], []
    for worktree in worktrees:
        if worktree.is_locked:
            snapshot = recover_locked_worktrees(snapshot)
        result = try_inspection(_tear_down_and_remove, snapshot, worktree, options, progress)
        if isinstance(result, RemovedWorktree):
            removed.append(result)
            remove_empty_task_directory(worktree.path.parent)
        elif isinstance(result, WttError):
            skipped.append(build_skipped_for_error(worktree, result))
        elif result:
            skipped.append(result)
    if removed:
        request_worker_run(snapshot)
    return RemovalReport(removed, skipped)


def find_removal_refusal(
    snapshot: RepositorySnapshot, worktree: Worktree, options: RemovalOptions
) -> SkippedWorktree | None:
    """Return why `remove_worktrees` would keep `worktree` now. Change nothing."""
    result, _ = _evaluate_again(snapshot, worktree, options)
    return result if isinstance(result, SkippedWorktree) else None


def _tear_down_and_remove(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    options: RemovalOptions,
    progress: ProgressReporter,
) -> RemovedWorktree | SkippedWorktree | None:
    removal_lock = snapshot.paths.get_lock(Lock.REMOVAL, worktree.git_directory.name)
    # Waiting could deadlock: the lock holder's teardown may have started this process.
    with acquire_lock(removal_lock, wait=False) as is_acquired:
        if not is_acquired:
            detail = "another process is removing it"
            return SkippedWorktree(worktree.path, worktree.branch, KeepReason.IN_USE, detail)
        if options.stop_processes or snapshot.config.teardown_commands:
            result, _ = _evaluate_again(snapshot.reload(), worktree, options)
            if not isinstance(result, RemovalCandidate):
                return result
            if processes := result.usage.stoppable_processes:
                progress.report_message(f"Stopping {format_truncated_list([*processes.values()])}")
                terminate_process_trees(processes.__contains__)
        # This also stores the trust level, which stacked branches need once the reflog is deleted.
        is_trusted = not worktree.is_missing and is_trusted_worktree(snapshot, worktree)
        if is_torn_down := bool(snapshot.config.teardown_commands and is_trusted):
            if failure := next(iterate_teardown_failures(snapshot, worktree, progress), None):
                remedy = "Fix the command, then remove the worktree again."
                message = f"its teardown failed: {failure}"
                error = WttError(ErrorCode.TEARDOWN_FAILED, message, remedy)
                log_failure(snapshot.paths, f"removing {worktree.name}", error)
                raise error
        elif snapshot.config.teardown_commands:
            message = f"Skipped the teardown of {worktree.name}: its commit is untrusted."
            progress.report_message(message)
        with acquire_lock(snapshot.paths.get_lock(Lock.WORKTREES)):
            options = options._replace(stop_processes=False)
            return _remove_under_lock(snapshot.reload(), worktree, options, is_torn_down)


def _evaluate_again(
    snapshot: RepositorySnapshot, selected: Worktree, options: RemovalOptions
) -> tuple[RemovalCandidate | SkippedWorktree | None, dict[Worktree, Inventory]]:
    """Evaluate the worktree now at the path of `selected`; a candidate has an inventory too."""
    inventories: dict[Worktree, Inventory] = {}

    def read_changes(worktrees: list[Worktree]) -> ChangedPaths:
        inventories.update(
            (worktree, build_inventory(snapshot, worktree)) for worktree in worktrees
        )
        return {worktree: inventories[worktree].changed_paths for worktree in worktrees}

    if (worktree := snapshot.find_worktree_at(selected.path)) is None:
        return None, inventories
    histories = inspect_histories(snapshot, [worktree]) if options.require_merged else {}
    results = evaluate_worktrees(snapshot, [worktree], options, histories, read_changes)
    return results[worktree], inventories


def iterate_teardown_failures(
    snapshot: RepositorySnapshot, worktree: Worktree, progress: ProgressReporter = NULL_REPORTER
) -> Iterator[str]:
    """Run the teardown commands while the caller iterates, and describe each one that fails."""
    environment = build_command_environment(snapshot, worktree)
    log_path = create_log_file(snapshot.paths, "teardown")
    for command in snapshot.config.teardown_commands:
        result = run_shell_command(
            command,
            cwd=worktree.path,
            env=environment,
            log_path=log_path,
            timeout=snapshot.config.timeout_seconds,
            progress=progress,
        )
        if not result.succeeded:
            yield f"`{command}` ({result.format_status()}); see {log_path}"


def _remove_under_lock(
    snapshot: RepositorySnapshot, selected: Worktree, options: RemovalOptions, is_torn_down: bool
) -> RemovedWorktree | SkippedWorktree | None:
    start_time, signature = time.time(), _read_git_signature(selected)
    candidate, inventories = _evaluate_again(snapshot, selected, options)
    if not isinstance(candidate, RemovalCandidate):
        return candidate
    git, worktree, inventory = snapshot.git, candidate.worktree, inventories[candidate.worktree]
    branch = worktree.branch if _may_delete_branch(snapshot, candidate, selected, options) else None
    unique_items = inventory.changed_paths + inventory.unique_items
    unique_items += _list_unique_git_state(snapshot, candidate, branch)
    entry_id = generate_entry_id()
    storage_directories = list_storage_directories(snapshot, worktree.path, entry_id)
    entry = TrashEntry(
        id=entry_id,
        phase=EntryPhase.MOVING,
        removal_time=start_time,
        common_directory=snapshot.common_directory,
        storage_directory=storage_directories[0],
        path=worktree.path,
        branch=worktree.branch,
        head=worktree.head,
        git_directory_name=worktree.git_directory.name,
        unique_items=list(dict.fromkeys(unique_items)),
        pending_directories=inventory.pending_directories,
        submodules=inventory.submodules,
        branch_config=read_branch_config(git, branch) if branch else {},
        is_merged=bool(candidate.history and candidate.history.merge_commit),
        merge_commit=candidate.history.merge_commit if candidate.history else None,
        is_torn_down=is_torn_down,
    )
    branch_reflog = read_reflog(git, f"refs/heads/{branch}") if branch else []
    object_ids = inventory.ref_ids + [reflog_entry.new_id for reflog_entry in branch_reflog]
    is_clean = not (inventory.changed_paths or candidate.location.operation) and bool(entry.head)
    commits = find_keep_alive_commits(Git(worktree.git_directory), object_ids, is_clean=is_clean)
    entry = move_to_trash(
        entry, storage_directories, commits, lambda: _read_git_signature(worktree) == signature
    )
    if branch and entry.is_merged:
        record_merged_base(snapshot, branch)
    is_branch_deleted = branch is not None and _delete_branch(snapshot, entry, branch)
    message = _format_removal(snapshot, entry, is_branch_deleted)
    details = {"branch": entry.branch, "message": message, "holds": entry.unique_items}
    record_event(snapshot.database, EventKind.REMOVAL, entry.path, details)
    return RemovedWorktree(entry.path, entry.branch, message, tuple(entry.unique_items))


def _may_delete_branch(
    snapshot: RepositorySnapshot,
    candidate: RemovalCandidate,
    selected: Worktree,
    options: RemovalOptions,
) -> bool:
    """Return False for a branch that is protected, shared, or changed since its selection."""
    worktree = candidate.worktree
    return (
        options.delete_branch
        and worktree.head is not None
        and candidate.location.keep_pattern is None
        and worktree.branch == selected.branch
        and (options.require_merged or worktree.head == selected.head)
        and sum(other.branch == worktree.branch for other in snapshot.worktrees) == 1
    )


def _list_unique_git_state(
    snapshot: RepositorySnapshot, candidate: RemovalCandidate, branch_to_delete: str | None
) -> list[str]:
    worktree, location = candidate.worktree, candidate.location
    items = ["an unfinished git operation"] if location.operation or location.index_lock else []
    if worktree.head is None or (candidate.history and candidate.history.is_merged):
        return items
    if is_head_unreachable(snapshot, worktree) or (
        branch_to_delete
        and not is_reachable_from_refs(
            snapshot.git, worktree.head, excluded_branch=branch_to_delete
        )
    ):
        items.append(f"commits that are not in {snapshot.target}")
    return items


def _read_git_signature(worktree: Worktree) -> list[tuple[int, int] | None]:
    """Return a value that changes whenever git stages, commits or switches in `worktree`."""
    names = ("index", "HEAD", "logs/HEAD", "reftable")
    statuses = (stat_if_exists(worktree.git_directory / name) for name in names)
    return [status and (status.st_size, status.st_mtime_ns) for status in statuses]


def _delete_branch(snapshot: RepositorySnapshot, entry: TrashEntry, branch: str) -> bool:
    """Delete `branch` if it is still at `entry.head`, and return whether it was deleted."""
    result = delete_ref(snapshot.git, f"refs/heads/{branch}", expected_id=entry.head, check=False)
    if result.status == 0 and entry.branch_config:
        remove_branch_config(snapshot.git, branch)
    return result.status == 0


def _format_removal(
    snapshot: RepositorySnapshot, entry: TrashEntry, is_branch_deleted: bool
) -> str:
    subject = f"the worktree of {entry.branch}" if entry.branch else str(entry.path)
    if is_branch_deleted:
        subject = f"{entry.branch} and its worktree"
    if entry.unique_items:
        subject += f"; the trash keeps {format_truncated_list(entry.unique_items)}"
    sentences = (f"Removed {subject}.", describe_kept_databases(snapshot, entry.git_directory))
    return f"{' '.join(filter(None, sentences))} Undo: {entry.format_restore_command()}"
