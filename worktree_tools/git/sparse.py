"""Configure and query a sparse checkout."""

from collections.abc import Iterable

from worktree_tools.fs import path_exists
from worktree_tools.git.runner import Git


def set_sparse_directories(git: Git, directories: Iterable[str]) -> None:
    """Limit this work tree to its top-level files and `directories`."""
    # `--skip-checks` accepts names that contain glob characters.
    args = ("sparse-checkout", "set", "--cone", "--skip-checks", "--", *directories)
    git.run_with_retries(*args, detached=True)  # It may write the shared config.


def list_sparse_directories(git: Git) -> list[str] | None:
    """Return the directories of a cone-mode sparse checkout, or None for any other checkout."""
    if not path_exists(git.git_directory / "info/sparse-checkout"):
        return None
    args = ("-c", "core.quotePath=false", "sparse-checkout", "list")
    result = git.run(*args, allowed_statuses=None)
    has_patterns = any(line.startswith(("/", "!")) for line in result.lines)
    return None if result.status or has_patterns else result.lines


def list_tree_directories(git: Git, commit: str, *paths: str) -> list[str]:
    """Return the directories and submodules among `paths`. `a/` stands for the entries of `a`."""
    args = ("ls-tree", "-d", "-z", "--name-only", "--full-tree", commit, "--", *paths)
    return git.run("--literal-pathspecs", *args).fields
