"""Transfer a worktree's changes to another worktree, for `wtt apply`."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import (
    acquire_lock,
    create_ignored_directory,
    list_directory,
    remove_empty_parents,
)
from worktree_tools.git.checkout import find_untracked_conflicts
from worktree_tools.git.diff import GITLINK_MODE, TreeDiffEntry, diff_trees
from worktree_tools.git.index import list_hidden_edits, list_index_entries
from worktree_tools.git.index_state import export_index_paths
from worktree_tools.git.merge import create_commit, merge_commits
from worktree_tools.git.refs import find_merge_base
from worktree_tools.git.worktrees import Worktree, get_operation_in_progress
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.provision.changes import (
    FileChange,
    describe_changes,
    write_current_tree,
)
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.capture import record_command
from worktree_tools.storage.paths import APPLY_DIRECTORY_PREFIX, Lock

_MAX_LISTED_PATH_COUNT = 20


def apply_worktree_changes(
    snapshot: RepositorySnapshot,
    origin: Worktree,
    destination: Worktree,
    fork_commit: str,
) -> list[FileChange]:
    """Merge the changes of `origin` into the files of `destination`: all of them, or none."""
    if origin.path == destination.path:
        message = f"{origin.name} is the current worktree."
        remedy = "Change to the worktree that should receive its changes."
        raise WttError(ErrorCode.SAME_WORKTREE, message, remedy)
    for worktree in (origin, destination):
        if operation := get_operation_in_progress(worktree.git_directory):
            message = f"Not applied: a {operation} is in progress in {worktree.path}."
            raise WttError(ErrorCode.OPERATION_IN_PROGRESS, message, "Finish or abort it first.")
    # The destination may already have some of the origin's own commits.
    tips = filter(None, (origin.head, fork_commit, destination.head))
    base = find_merge_base(snapshot.git, *tips) or fork_commit
    git = destination.git
    with acquire_lock(snapshot.paths.get_lock(Lock.APPLY)):
        theirs = create_commit(git, write_current_tree(origin), [base], "apply")
        ours = create_commit(git, write_current_tree(destination), [base], "apply")
        merge = merge_commits(git, ours, theirs)
        if not merge.is_clean:
            reason = "these files conflict"
            remedy = "Resolve the differences in either worktree, then run the command again."
            raise _build_refusal(ErrorCode.CONFLICT, reason, merge.conflicts, remedy)
        if changes := diff_trees(git, ours, merge.tree):
            _require_applicable(origin, destination, changes)
            with record_command(git, format_wtt_command("apply", origin.name)):
                _write_changes(destination, merge.tree, changes)
    return describe_changes(changes)


def _require_applicable(
    origin: Worktree, destination: Worktree, changes: Sequence[TreeDiffEntry]
) -> None:
    entries = list_index_entries(destination.git)
    submodule_paths = {entry.path for entry in entries if entry.is_submodule}
    if unsupported_paths := [
        change.path
        for change in changes
        if change.mode == GITLINK_MODE
        or change.path in submodule_paths
        or (change.code == "D" and not os.path.lexists(destination.path / change.path))
    ]:
        reason = "these are submodules, or are outside this sparse checkout"
        remedy = f"Commit the changes, and run `{format_wtt_command('merge', origin.name)}`."
        raise _build_refusal(ErrorCode.NOT_APPLICABLE, reason, unsupported_paths, remedy)
    hidden_edits = set(list_hidden_edits(destination.git, entries))
    overwritten_paths = [change.path for change in changes if change.path in hidden_edits]
    if overwritten_paths := overwritten_paths + find_untracked_conflicts(destination, changes):
        reason = "it would overwrite files that git ignores here"
        remedy = "Move them elsewhere, then run the command again."
        raise _build_refusal(ErrorCode.TARGET_DIRTY, reason, overwritten_paths, remedy)


def _write_changes(worktree: Worktree, tree: str, changes: Sequence[TreeDiffEntry]) -> None:
    """Write every file to a staging directory first, so that only reversible renames remain."""
    root = worktree.path
    written_paths = [change.path for change in changes if change.code != "D"]
    staging_directory = Path(tempfile.mkdtemp(prefix=APPLY_DIRECTORY_PREFIX, dir=root))
    with ExitStack() as rollback:
        rollback.callback(_remove_unless_has_backups, staging_directory)
        (create_ignored_directory(staging_directory) / "old").mkdir()
        with worktree.git.temporary_index() as git:
            git.run("read-tree", tree)
            export_index_paths(git, written_paths, staging_directory / "new")
        for index, change in enumerate(changes):
            path, backup_path = root / change.path, staging_directory / "old" / str(index)
            if os.path.lexists(path) and path.parent.resolve() == path.parent:
                path.rename(backup_path)
                rollback.callback(backup_path.rename, path)
        for relative_path in written_paths:
            path = root / relative_path
            for parent in reversed(path.parents[: relative_path.count("/")]):
                if not parent.exists():
                    parent.mkdir()
                    rollback.callback(parent.rmdir)
            (staging_directory / "new" / relative_path).rename(path)
            rollback.callback(path.unlink)
        rollback.pop_all()
    shutil.rmtree(staging_directory)
    for change in changes:
        if change.code == "D":
            remove_empty_parents(root, change.path)


def _remove_unless_has_backups(staging_directory: Path) -> None:
    """Keep the directory if it has a user's file that the rollback could not restore."""
    if not list_directory(staging_directory / "old"):
        shutil.rmtree(staging_directory)


def _build_refusal(code: ErrorCode, reason: str, paths: Iterable[str], remedy: str) -> WttError:
    listing = "".join(f"\n  {path}" for path in sorted(set(paths))[:_MAX_LISTED_PATH_COUNT])
    return WttError(code, f"Not applied: {reason}:{listing}\nNothing was changed.", remedy)
