"""Locate the repository that contains a directory."""

import os
from pathlib import Path

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.gitfile import find_common_directory, find_plain_work_tree
from worktree_tools.git.runner import start_git
from worktree_tools.git.worktrees import map_linked_git_directories

_QUERY = ("rev-parse", "--path-format=absolute", "--git-common-dir", "--git-dir", "--show-toplevel")


def read_repository_paths(start: Path) -> list[Path]:
    """Return the common directory, the git directory and, if `start` is in one, the work tree."""
    if paths := find_plain_work_tree(start):
        return paths
    # Outside a work tree git prints the first two paths, then fails on the third.
    result = start_git(("-C", start), _QUERY).wait(allowed_statuses=None)
    paths = [Path(line) for line in result.lines if line]
    if len(paths) < 2:
        if _is_git_directory_of_a_work_tree(start):
            return [start.resolve(), start.resolve()]
        message = f"{start} is not inside a git repository that git can open ({result.stderr})."
        remedy = "Change to your repository, or run `git init`."
        raise WttError(ErrorCode.NO_REPOSITORY, message, remedy)
    if len(paths) > 3:
        message = f"The path of the repository at {str(start)!r} contains a line break."
        raise WttError(ErrorCode.BAD_PATH, message, "Rename that directory.")
    return paths


def _is_git_directory_of_a_work_tree(directory: Path) -> bool:
    """Return whether a `.git` entry leads to `directory`.

    safe.bareRepository=explicit refuses discovery in any git directory, because a clone can contain
    one as tracked files. A clone cannot contain a `.git` entry.
    """
    if not (directory / "HEAD").exists() or directory.stat().st_uid != os.geteuid():
        return False  # Git also refuses another user's repository, and that refusal must stand.
    work_trees = (directory.parent, *map_linked_git_directories(directory))
    return any(find_common_directory(path) == directory.resolve() for path in work_trees)
