"""Restores a worktree from the trash."""

import os
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.fs import acquire_lock, is_directory, path_exists
from worktree_tools.git.config import add_config_values
from worktree_tools.git.keep_alive import PACK_NAME, restore_pack
from worktree_tools.git.refs import resolve_commit, update_ref
from worktree_tools.git.runner import Git
from worktree_tools.git.tree_files import refresh_index
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command, quote_shell_word
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.provision.files.restored_files import find_restored_files, stage_restored_files
from worktree_tools.provision.metadata import load_setup_record
from worktree_tools.provision.setup import SetupResult, set_up_worktree
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.store import migrate_stores
from worktree_tools.storage.journal import EventKind, record_event
from worktree_tools.storage.paths import RESTORE_DIRECTORY_NAME, Lock, WorktreePaths
from worktree_tools.trash.entry import TrashEntry, find_entry, set_automatic_cleanup_exemption
from worktree_tools.trash.tracked_files import restore_pruned_files
from worktree_tools.trash.transaction import move_from_trash, recover_entries


class RestoredWorktree(NamedTuple):
    path: Path
    branch: str | None
    setup: SetupResult | None  # None if nothing had to be set up again.


def restore_from_trash(
    snapshot: RepositorySnapshot, name: str | None, *, progress: ProgressReporter = NULL_REPORTER
) -> RestoredWorktree:
    """Restore the newest entry with the branch, path or id `name`, or the newest of all."""
    migrate_stores(snapshot.common_directory)
    with acquire_lock(snapshot.paths.get_lock(Lock.WORKTREES)):
        entry = find_entry(snapshot, recover_entries(snapshot), name)
        snapshot = snapshot.reload()
        _verify_paths(snapshot, entry)
        if entry.branch:
            _restore_branch(snapshot, entry, entry.branch)
        restore_pack(snapshot.git, entry.record_directory / PACK_NAME)
        has_pruned_files = restore_pruned_files(entry)
        reduced_directories = [
            path for path in entry.pruned_directories if path_exists(entry.files_directory / path)
        ]
        if reduced_directories:
            stage_restored_files(entry.files_directory, reduced_directories, entry.deleted_paths)
        is_complete = all(map(is_cache_path, entry.pruned_directories))
        worktree = Worktree(entry.path, entry.branch, entry.head, entry.git_directory, False, False)
        set_automatic_cleanup_exemption(worktree, True)
        worktree = worktree._replace(git_directory=move_from_trash(entry))
    if has_pruned_files:
        for path in ("", *entry.submodules):
            refresh_index(Git.for_work_tree(entry.path / path))
    details = {"branch": entry.branch, "message": f"Restored {entry.name}."}
    record_event(snapshot.database, EventKind.RESTORE, entry.path, details)
    setup_record = load_setup_record(WorktreePaths(worktree.git_directory))
    if setup_record is None and is_complete and not find_restored_files(entry.path):
        return RestoredWorktree(entry.path, entry.branch, None)
    setup = set_up_worktree(
        snapshot.reload(),
        worktree,
        # Merged work is trusted even if a squash changed its commit ids.
        allow_untrusted=entry.is_merged,
        # The setup commands reverse the teardown, but could overwrite what the trash kept.
        rerun=entry.is_torn_down and not entry.unique_items,
        progress=progress,
    )
    if find_restored_files(entry.path):
        location, command = entry.path / RESTORE_DIRECTORY_NAME, format_wtt_command("setup")
        progress.report_message(
            f"Edited dependencies stay in {location} until `{command}` succeeds."
        )
    return RestoredWorktree(entry.path, entry.branch, setup)


def _build_refusal(entry: TrashEntry, code: ErrorCode, cause: str, fix: str) -> WttError:
    message = f"Cannot restore {entry.name}: {cause}. The trash is unchanged."
    return WttError(code, message, f"{fix}, then run `{entry.format_restore_command()}`.")


def _verify_paths(snapshot: RepositorySnapshot, entry: TrashEntry) -> None:
    for directory in (entry.files_directory, entry.git_directory):
        if not is_directory(directory):
            cause, fix = f"{directory} does not exist", "Mount its disk or move it back"
            raise _build_refusal(entry, ErrorCode.TRASH_MISSING, cause, fix)
    path = entry.path
    if snapshot.find_worktree_at(path):
        fix = f"Move that worktree with `git worktree move {quote_shell_word(path)} NEW-PATH`"
        raise _build_refusal(entry, ErrorCode.PATH_TAKEN, f"{path} is another worktree", fix)
    if path_exists(path) and (not is_directory(path, follow_symlinks=False) or os.listdir(path)):
        raise _build_refusal(entry, ErrorCode.PATH_TAKEN, f"{path} exists", "Move it elsewhere")


def _restore_branch(snapshot: RepositorySnapshot, entry: TrashEntry, branch: str) -> None:
    git, ref = snapshot.git, f"refs/heads/{branch}"
    tip = resolve_commit(git, ref)
    if tip not in (None, entry.head):
        cause = f"that branch is now at {tip!s:.12}, not at {entry.head!s:.12}"
        fix = f"Rename it with `git branch -m {quote_shell_word(branch)} NEW-NAME`"
        raise _build_refusal(entry, ErrorCode.BRANCH_TAKEN, cause, fix)
    if other := snapshot.find_worktree_on_branch(branch):
        cause, fix = f"that branch is checked out in {other.path}", "Switch to another branch there"
        raise _build_refusal(entry, ErrorCode.BRANCH_TAKEN, cause, fix)
    if tip is None and entry.head:
        try:
            update_ref(git, ref, entry.head, expected_id="", message="restored from the trash")
        except WttError as error:
            cause, fix = error.message.rstrip("."), "Rename the conflicting branch"
            raise _build_refusal(entry, ErrorCode.BRANCH_TAKEN, cause, fix) from error
    add_config_values(git, entry.branch_config)
