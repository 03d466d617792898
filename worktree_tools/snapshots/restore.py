"""Restoring a checkpoint. Whatever this overwrites or deletes is in the checkpoint before it."""

import os
import stat
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import acquire_lock, is_directory, remove_empty_parents, write_atomically
from worktree_tools.git.checkout import list_obstructions
from worktree_tools.git.diff import TreeDiffEntry, list_changed_paths
from worktree_tools.git.index import start_tracked_listing
from worktree_tools.git.index_state import (
    check_out_paths,
    mark_intent_to_add,
    set_head,
    start_index_state,
    write_index,
)
from worktree_tools.git.refs import HeadState, update_ref
from worktree_tools.git.worktrees import Worktree, get_effective_branch
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.capture import (
    MAX_FILE_BYTES,
    OPERATION_DIRECTORY_NAMES,
    capture_files,
    capture_work_state,
)
from worktree_tools.snapshots.store import (
    MAX_AGE_DAYS,
    Checkpoint,
    CheckpointStore,
    FileVersion,
    WorkState,
    list_file_versions,
)


class UndoErrorCode(StrEnum):
    NOTHING_TO_UNDO = "nothing-to-undo"
    UNKNOWN_CHECKPOINT = "unknown-checkpoint"


class UndoResult(NamedTuple):
    restored: Checkpoint
    previous: Checkpoint  # The state before the undo.
    unrestored_paths: list[str]  # Left as they were, because a checkpoint cannot hold them.


def restore_checkpoint(
    snapshot: RepositorySnapshot, worktree: Worktree, checkpoint_id: int | None = None
) -> UndoResult:
    """Restore `checkpoint_id`, by default the latest checkpoint that differs from the present."""
    if worktree.is_missing:
        message = f"The worktree at {worktree.path} is missing."
        raise WttError(ErrorCode.DIRECTORY_MISSING, message, "Mount its disk, or move it back.")
    git, store = worktree.git, CheckpointStore(worktree.git)
    with acquire_lock(store.lock_path):
        present = capture_work_state(git, store.write_content)
        checkpoint = _select_checkpoint(store, worktree, present, checkpoint_id)
        # Adding a checkpoint may prune this one, and missing content must fail before any change.
        contents = {v.digest: store.read_content(v.digest) for v in list_file_versions(checkpoint)}
        branch_tips = _get_branch_tips(checkpoint.state)
        _require_branches_free(snapshot, worktree, {*branch_tips, checkpoint.state.head.branch})
        old_tips = {
            name: snapshot.branches[name].tip for name in branch_tips.keys() & snapshot.branches
        }
        moved_tips = {
            name: tip
            for name, tip in old_tips.items()
            if tip != branch_tips[name] and name != present.head.branch
        }

        recoverable_paths = {*start_tracked_listing(git).wait().paths, *present.files}
        obstructions = _find_obstructions(worktree, checkpoint, present)
        omitted_paths = {*present.omitted_paths, *checkpoint.state.omitted_paths}
        ignored_paths = set().union(*obstructions.values()) - recoverable_paths - omitted_paths
        displaced_files = capture_files(worktree.path, sorted(ignored_paths), store.write_content)
        recoverable_paths = recoverable_paths.union(displaced_files) - omitted_paths
        blocked_paths = omitted_paths.union(
            path for path, occupants in obstructions.items() if not occupants <= recoverable_paths
        )
        previous_state = present._replace(branch_tips={**present.branch_tips, **moved_tips})
        previous = store.add_checkpoint(
            f"wtt undo --to {checkpoint.id}", previous_state, displaced_files
        )

        # The index comes first: it is the step that fails if another git command is running.
        write_index(git, checkpoint.state.head.commit, checkpoint.state.staged_entries)
        mark_intent_to_add(git, checkpoint.state.intent_to_add_paths)
        message = f"reset: moving to checkpoint {checkpoint.id} (wtt undo)"
        for name, tip in branch_tips.items():
            if old_tips.get(name) != tip:
                expected_id = old_tips.get(name, "")
                update_ref(git, f"refs/heads/{name}", tip, expected_id=expected_id, message=message)
        _restore_head(worktree, present.head, checkpoint.state.head, message)
        _restore_operation(worktree, present, checkpoint.state, contents)
        large_paths = _restore_files(
            worktree, checkpoint, contents, blocked_paths, recoverable_paths
        )
    return UndoResult(checkpoint, previous, sorted(blocked_paths | large_paths))


def _select_checkpoint(
    store: CheckpointStore, worktree: Worktree, present: WorkState, checkpoint_id: int | None
) -> Checkpoint:
    for checkpoint in store.list_checkpoints():
        # An omitted file cannot be restored, so it does not count as a difference.
        state = checkpoint.state._replace(omitted_paths=present.omitted_paths)
        if checkpoint.id == checkpoint_id or (checkpoint_id is None and state != present):
            return checkpoint
    if checkpoint_id is not None:
        message = f"{worktree.name} has no checkpoint {checkpoint_id}. Nothing was changed."
        remedy = f"`{format_wtt_command('undo', '--list', worktree.path)}` shows the ids."
        raise WttError(UndoErrorCode.UNKNOWN_CHECKPOINT, message, remedy)
    message = f"{worktree.name} has no checkpoint that differs from its present state."
    remedy = (
        f"Checkpoints last {MAX_AGE_DAYS} days. They are recorded before `wtt sync`, `wtt apply` "
        "and the commands of an agent that has our hooks. For older commits, see `git reflog`."
    )
    raise WttError(UndoErrorCode.NOTHING_TO_UNDO, message, remedy)


def _get_branch_tips(state: WorkState) -> dict[str, str]:
    branch, commit = state.head
    return {**state.branch_tips, **({branch: commit} if branch and commit else {})}


def _require_branches_free(
    snapshot: RepositorySnapshot, worktree: Worktree, branches: Collection[str | None]
) -> None:
    for other in snapshot.worktrees:
        branch = get_effective_branch(other)
        if other != worktree and branch and branch in branches:
            message = f"The checkpoint is on {branch}, which is now checked out in {other.path}."
            remedy = "Nothing was changed. Switch that worktree to another branch first."
            raise WttError(ErrorCode.ALREADY_CHECKED_OUT, message, remedy)


def _find_obstructions(
    worktree: Worktree, checkpoint: Checkpoint, present: WorkState
) -> dict[str, set[str]]:
    """Return, for each path that the undo may write, the existing files that it would replace."""
    state = checkpoint.state
    paths = {*state.files, *checkpoint.displaced_files, *present.deleted_paths}
    paths.update(entry.path for entry in (*state.staged_entries, *present.staged_entries))
    paths.update(list_changed_paths(worktree.git, present.head.commit, state.head.commit))
    return {
        path: set(list_obstructions(worktree.path, TreeDiffEntry("A", "100644", path)))
        for path in paths
    }


def _restore_head(
    worktree: Worktree, present: HeadState, expected: HeadState, message: str
) -> None:
    # Before the first commit there is no tip to restore, so the commits since then remain.
    if expected.branch != present.branch or not expected.branch:
        set_head(worktree.git, expected, message)


def _restore_operation(
    worktree: Worktree, present: WorkState, expected: WorkState, contents: Mapping[str, bytes]
) -> None:
    for path in present.operation_files:
        (worktree.git_directory / path).unlink(missing_ok=True)
    for name in OPERATION_DIRECTORY_NAMES:
        with suppress(OSError):
            (worktree.git_directory / name).rmdir()
    for path, version in expected.operation_files.items():
        _write_file(worktree.git_directory / path, version, contents)


def _restore_files(
    worktree: Worktree,
    checkpoint: Checkpoint,
    contents: Mapping[str, bytes],
    blocked_paths: set[str],
    recoverable_paths: set[str],
) -> set[str]:
    """Make the files match `checkpoint`, and return the paths that were kept for their size."""
    git, root, state = worktree.git, worktree.path, checkpoint.state
    files = {**state.files, **checkpoint.displaced_files}
    for path in sorted(files.keys() - blocked_paths):
        _delete_files(root, list_obstructions(root, TreeDiffEntry("A", "100644", path)))
        _write_file(root / path, files[path], contents)
    index = start_index_state(git).wait()
    excluded_paths = {*files, *state.deleted_paths, *blocked_paths}
    check_out_paths(
        git,
        [path for path in index.modified_paths + index.deleted_paths if path not in excluded_paths],
    )
    # Only now are the ignore rules those of the checkpoint.
    index = start_index_state(git).wait()
    surplus_paths = set(state.deleted_paths).difference(index.deleted_paths)
    surplus_paths = surplus_paths.union(index.untracked_paths).difference(files) & recoverable_paths
    large_paths = {path for path in surplus_paths if (root / path).lstat().st_size > MAX_FILE_BYTES}
    _delete_files(root, surplus_paths - large_paths)
    return large_paths


def _write_file(path: Path, version: FileVersion, contents: Mapping[str, bytes]) -> None:
    if is_directory(path, follow_symlinks=False):  # Its files have been deleted.
        for directory, _, _ in path.walk(top_down=False):
            directory.rmdir()
    if stat.S_ISLNK(version.mode):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.fsdecode(contents[version.digest]))
    else:
        write_atomically(path, contents[version.digest], stat.S_IMODE(version.mode))


def _delete_files(root: Path, paths: Iterable[str]) -> None:
    """Delete `paths`, and then the directories that this leaves empty."""
    for path in list(paths):
        (root / path).unlink()
        remove_empty_parents(root, path)
