"""Determine all changes of a worktree: its commits, uncommitted edits and untracked files."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple
lazy import shutil

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import remove_empty_parents
from worktree_tools.git.diff import TreeDiffEntry
from worktree_tools.git.index import copy_staged_changes
from worktree_tools.git.snapshots import write_work_tree_snapshot
from worktree_tools.git.status import read_status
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


def carry_changes(origin: Worktree, destination: Worktree) -> None:
    """Copy staged, unstaged and untracked changes to a new worktree at the same commit."""
    is_user_file = build_user_file_filter(origin)
    status = read_status(origin.git, untracked="all")
    paths = sorted({path for code, path in status if code != "??" or is_user_file(path)})
    for path in paths:
        if _is_file_or_symlink(destination.path, path):
            (destination.path / path).unlink()
            remove_empty_parents(destination.path, path)
    for path in paths:
        if _is_file_or_symlink(origin.path, path):
            (destination.path / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(origin.path / path, destination.path / path, follow_symlinks=False)
    if origin.head:
        copy_staged_changes(origin.git, destination.git, origin.head)


def _is_file_or_symlink(root: Path, relative_path: str) -> bool:
    path = root / relative_path
    return (path.is_symlink() or path.is_file()) and path.parent.resolve() == path.parent
