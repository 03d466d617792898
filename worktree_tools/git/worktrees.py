"""List the worktrees that git has registered."""

import os
from pathlib import Path
from typing import NamedTuple

from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.git.refs import is_null_id, parse_branch_ref
from worktree_tools.git.runner import Git

_OPERATION_BY_STATE_FILE = frozendict(
    {
        "rebase-merge": "rebase",
        "rebase-apply": "rebase",
        "MERGE_HEAD": "merge",
        "CHERRY_PICK_HEAD": "cherry-pick",
        "REVERT_HEAD": "revert",
        "sequencer": "cherry-pick",
        "BISECT_LOG": "bisect",
    }
)


class Worktree(NamedTuple):
    path: Path
    branch: str | None  # None when HEAD is detached.
    head: str | None  # None before the first commit.
    git_directory: Path  # The common directory, or a directory below its `worktrees/`.
    is_main: bool
    is_locked: bool

    @property
    def name(self) -> str:
        """The name to use in messages. It is also a valid NAME argument."""
        return self.branch or str(self.path)

    @property
    def is_missing(self) -> bool:
        return not os.path.lexists(self.path / ".git")

    @property
    def git(self) -> Git:
        return Git(self.git_directory, self.path)


def get_effective_branch(worktree: Worktree) -> str | None:
    """Return the worktree's branch, even while a rebase or a bisection has detached HEAD."""
    if worktree.branch is None:
        for name in ("rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START"):
            if content := read_bytes_if_exists(worktree.git_directory / name):
                return os.fsdecode(content).strip().removeprefix("refs/heads/")
    return worktree.branch


def get_operation_in_progress(git_directory: Path) -> str | None:
    entries = set(os.listdir(git_directory))
    return next((name for file, name in _OPERATION_BY_STATE_FILE.items() if file in entries), None)


def list_worktrees(git: Git) -> list[Worktree]:
    """Return every worktree, the main one first. `git` must be that of the common directory."""
    # Git fails on an entry that a concurrent `git worktree add` has partly written.
    listing = git.run_with_retries("worktree", "list", "--porcelain", "-z").text
    git_directories = map_linked_git_directories(git.git_directory)
    worktrees = []
    for index, block in enumerate(listing.split("\0\0")[:-1]):
        attributes = dict(line.partition(" ")[::2] for line in block.split("\0"))
        path = Path(attributes["worktree"])
        git_directory = git_directories.get(path) if index else git.git_directory
        # A worktree has no git directory if it was removed after git listed it.
        if git_directory and "bare" not in attributes:
            head = attributes.get("HEAD", "")
            worktree = Worktree(
                path,
                parse_branch_ref(git, attributes.get("branch", "")),
                None if is_null_id(head) else head,
                git_directory,
                is_main=index == 0,
                is_locked="locked" in attributes,
            )
            worktrees.append(worktree)
    return worktrees


def map_linked_git_directories(common_directory: Path) -> dict[Path, Path]:
    """Return the git directory of each linked worktree, by the path that git lists for it."""
    git_directories = {}
    for git_directory in common_directory.glob("worktrees/*"):
        if content := read_bytes_if_exists(git_directory / "gitdir"):
            gitfile = os.path.normpath(git_directory / os.fsdecode(content).rstrip("\n"))
            git_directories[Path(gitfile).parent] = git_directory
    return git_directories
