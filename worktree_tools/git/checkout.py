"""Fast-forward one of the user's worktrees, or roll that back, without losing a file."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from worktree_tools.git.diff import GITLINK_MODE, TreeDiffEntry, diff_trees
from worktree_tools.git.index import list_modified_paths
from worktree_tools.git.names import fold_name, is_equivalent_path
from worktree_tools.git.runner import Git, encode_fields
from worktree_tools.git.worktrees import Worktree

# A write that a full disk or a kill interrupts ends at a multiple of this size.
_BLOCK_BYTES = 512
# Each option overrides a setting that would lose a file, or exit with 0 without merging.
_FAST_FORWARD_OPTIONS = (
    "--ff-only",
    "--no-overwrite-ignore",
    "--no-autostash",
    "--no-squash",
    "--no-verify-signatures",
)


def find_untracked_conflicts(worktree: Worktree, changes: Sequence[TreeDiffEntry]) -> list[str]:
    """Return the untracked and ignored files that `changes` would overwrite."""
    root = worktree.path
    paths = {*list_obstructions(root, change) for change in changes if change.code == "A"}
    if not paths:
        return []
    # On a case-insensitive file system, a file that is renamed to another case obstructs itself.
    deleted_paths = {
        fold_name(change.path): change.path for change in changes if change.code == "D"
    }
    return sorted(
        path
        for path in paths.difference(worktree.git.run("ls-files", "-z").fields)
        if not is_equivalent_path(root / deleted_paths.get(fold_name(path), ""), root / path)
    )


def fast_forward(worktree: Worktree, commit: str, *, lock: int, log: IO[bytes]) -> None:
    """Move the worktree's branch and files to `commit`. Git completes this even if we are killed.

    Git holds the descriptor `lock` open as its standard input, which its hooks do not inherit.
    """
    clear_merge_options = f"--config-env=branch.{worktree.branch}.mergeOptions=WTT_EMPTY"
    args = (clear_merge_options, "merge", "--quiet", *_FAST_FORWARD_OPTIONS, commit)
    env = {"WTT_EMPTY": "", "GIT_REFLOG_ACTION": "wtt merge"}
    worktree.git.start(*args, env=env, detached=True, stdin=lock, output=log).process.wait()


def roll_back_fast_forward(
    worktree: Worktree, old_commit: str, new_commit: str, *, start_time: float
) -> bool:
    """Revert the files that a failed fast-forward wrote, except those edited afterwards.

    Return False if a file could not be written. The call can then be repeated.
    """
    git = worktree.git
    with git.temporary_index() as indexed_git:
        indexed_git.run("read-tree", new_commit)
        paths_unlike_new = set(list_modified_paths(indexed_git))

    def is_written_by_git(change: TreeDiffEntry) -> bool:
        path = worktree.path / change.path
        if path.is_dir(follow_symlinks=False):  # It may contain the user's files.
            return False
        if not os.path.lexists(path):
            return True
        status = path.lstat()
        is_new_version = change.code != "D" and change.path not in paths_unlike_new
        return status.st_mtime >= start_time and (
            is_new_version or is_partial_write(git, change.path, (new_commit, old_commit))
        )

    changes = list(filter(is_written_by_git, diff_trees(git, old_commit, new_commit)))
    if not changes:
        return True
    for change in changes:  # This comes first because it frees disk space for the index.
        if change.code == "A" and os.path.lexists(worktree.path / change.path):
            (worktree.path / change.path).unlink()
    pathspecs = encode_fields(f":(literal){change.path}" for change in changes)
    from_stdin = ("--pathspec-from-file=-", "--pathspec-file-nul")
    git.run("reset", "--quiet", old_commit, *from_stdin, stdin=pathspecs)
    old_paths = encode_fields(change.path for change in changes if change.code != "A")
    result = git.run("checkout-index", "-fuqz", "--stdin", stdin=old_paths, allowed_statuses=None)
    return result.status == 0


def is_partial_write(git: Git, path: str, commits: Sequence[str]) -> bool:
    """Return whether the file `path` is an interrupted write of its version in one of `commits`."""
    size = (git.directory / path).lstat().st_size
    if size == 0 or size % _BLOCK_BYTES:
        return size == 0
    content = (git.directory / path).read_bytes()
    queries = (("cat-file", "--filters", f"{commit}:{path}") for commit in commits)
    return any(git.run(*q, allowed_statuses=None).stdout.startswith(content) for q in queries)


def list_obstructions(root: Path, change: TreeDiffEntry) -> Iterator[str]:
    """Yield the files that must be removed before the path of `change` can be created."""
    path = root
    for component in change.path.split("/"):
        path /= component
        if not os.path.lexists(path):
            return
        if not path.is_dir(follow_symlinks=False):
            yield str(path.relative_to(root))
            return
    if change.mode != GITLINK_MODE:  # A file replaces a directory and all of its content.
        for descendant in path.rglob("*"):
            if not descendant.is_dir(follow_symlinks=False):
                yield str(descendant.relative_to(root))
