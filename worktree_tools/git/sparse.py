"""Configure a sparse checkout."""

from collections.abc import Iterable

from worktree_tools.git.runner import Git


def set_sparse_directories(git: Git, directories: Iterable[str]) -> None:
    """Limit this work tree to its top-level files and `directories`."""
    git.run("sparse-checkout", "set", "--cone", "--", *directories)
