"""Recording a checkpoint, without changing the user's index, stash or branches."""

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from worktree_tools.fs import acquire_lock
from worktree_tools.git.index import list_hidden_edits, list_index_entries, may_have_hidden_edits
from worktree_tools.git.index_state import start_index_state
from worktree_tools.git.refs import resolve_commit
from worktree_tools.git.runner import Git
from worktree_tools.git.worktrees import Worktree, get_effective_branch
from worktree_tools.snapshots.store import Checkpoint, CheckpointStore, FileVersion, WorkState

MAX_FILE_BYTES = 10**7
_MAX_TOTAL_BYTES = 10**8
_MAX_FILE_COUNT = 5000
_MAX_COMMAND_LENGTH = 500
_OPERATION_FILE_NAMES = frozenset(
    {
        *("MERGE_HEAD", "MERGE_MODE", "MERGE_MSG", "MERGE_AUTOSTASH", "SQUASH_MSG"),
        *("CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD"),
    }
)
OPERATION_DIRECTORY_NAMES = frozenset({"rebase-merge", "rebase-apply", "sequencer"})

# Returns the digest of a file's content, and may store the content.
type ContentSink = Callable[[bytes], str]


def create_checkpoint(git: Git, command: str) -> Checkpoint:
    """Record the work tree of `git` before `command` runs, unless the latest checkpoint is equal.

    Raise `WttError` or `OSError` if that is not possible.
    """
    store = CheckpointStore(git)
    with acquire_lock(store.lock_path):
        state = capture_work_state(git, store.write_content)
        return store.add_checkpoint(command[:_MAX_COMMAND_LENGTH], state)


def capture_work_state(git: Git, content_sink: ContentSink) -> WorkState:
    pending_state = start_index_state(git)
    # This runs while git does, on the assumption of SHA-1.
    has_index_flags = may_have_hidden_edits(git.git_directory, 40)
    operation_paths = _list_operation_paths(git.git_directory)
    index = pending_state.wait()
    if index.head.commit and len(index.head.commit) != 40:
        has_index_flags = may_have_hidden_edits(git.git_directory, len(index.head.commit))
    hidden_paths = list_hidden_edits(git, list_index_entries(git)) if has_index_flags else []
    paths = dict.fromkeys([*index.modified_paths, *hidden_paths, *index.untracked_paths])
    files = capture_files(git.directory, paths, content_sink)
    branch_tips = {}
    if operation_paths and not index.head.branch:
        worktree = Worktree(git.directory, *index.head, git.git_directory, False, False)
        branch = get_effective_branch(worktree)
        if branch and (tip := resolve_commit(git, f"refs/heads/{branch}")):
            branch_tips[branch] = tip
    return WorkState(
        index.head,
        tuple(index.staged_entries),
        tuple(index.intent_to_add_paths),
        files,
        tuple(index.deleted_paths),
        tuple(path for path in paths if path not in files),
        capture_files(git.git_directory, operation_paths, content_sink),
        branch_tips,
    )


def capture_files(
    directory: Path, paths: Iterable[str], content_sink: ContentSink
) -> dict[str, FileVersion]:
    """Return the version of each of `paths` that is readable and within the limits."""
    files: dict[str, FileVersion] = {}
    remaining_bytes = _MAX_TOTAL_BYTES
    for relative_path in paths:
        if len(files) == _MAX_FILE_COUNT:
            break
        path, content = directory / relative_path, None
        with suppress(OSError):
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(os.fsencode(path))
            elif stat.S_ISREG(status.st_mode):
                fits = status.st_size <= min(MAX_FILE_BYTES, remaining_bytes)
                content = path.read_bytes() if fits else None
        if content is not None:
            remaining_bytes -= len(content)
            files[relative_path] = FileVersion(status.st_mode, content_sink(content))
    return files


def _list_operation_paths(git_directory: Path) -> list[str]:
    names = os.listdir(git_directory)
    paths = sorted(_OPERATION_FILE_NAMES.intersection(names))
    for name in sorted(OPERATION_DIRECTORY_NAMES.intersection(names)):
        paths += [f"{name}/{child}" for child in sorted(os.listdir(git_directory / name))]
    return paths
