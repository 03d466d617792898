"""Determine all changes of a worktree: its commits, uncommitted edits and untracked files."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.diff import TreeDiffEntry
from worktree_tools.git.snapshots import write_work_tree_snapshot
from worktree_tools.git.worktrees import Worktree
from worktree_tools.provision.metadata import SetupRecord, load_setup_record
from worktree_tools.storage.paths import WorktreePaths

_CHANGE_TYPE_BY_CODE = frozendict(A="added", D="deleted", M="modified", T="modified")


class FileChange(NamedTuple):
    path: str
    change_type: str  # "added", "deleted" or "modified".


def describe_changes(entries: Iterable[TreeDiffEntry]) -> list[FileChange]:
    return [FileChange(entry.path, _CHANGE_TYPE_BY_CODE[entry.code]) for entry in entries]


def write_current_tree(worktree: Worktree, object_directory: Path | None = None) -> str:
    """Write a tree of the worktree's files as they are now, without those that setup created."""
    if worktree.is_missing:
        message = f"The directory {worktree.path} is missing."
        raise WttError(ErrorCode.DIRECTORY_MISSING, message, "Mount its disk, or move it back.")
    git = worktree.git._replace(object_directory=object_directory)
    return write_work_tree_snapshot(git, build_user_file_filter(worktree))


def build_user_file_filter(worktree: Worktree) -> Callable[[str], bool]:
    """Return a predicate that rejects provisioned paths, which a branch may no longer ignore."""
    record = load_setup_record(WorktreePaths(worktree.git_directory)) or SetupRecord()
    prefixes = [f"{provisioned.path}/" for provisioned in record.provisioned_paths]
    excluded_prefixes = (*prefixes, ".env/") if record.env_values else tuple(prefixes)
    return lambda path: not f"{path}/".startswith(excluded_prefixes)
