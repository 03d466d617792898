"""Inspect and relink a linked worktree's submodules, which are stored in its git directory."""

import os
from pathlib import Path

from worktree_tools.fs import write_atomically
from worktree_tools.git.runner import Git, start_git


def list_submodule_git_directories(git_directory: Path) -> list[Path]:
    """Return the git directory of each submodule at any depth, whether checked out or not."""
    git_directories = []
    for directory, subdirectories, file_names in (git_directory / "modules").walk():
        if "HEAD" in file_names and "objects" in subdirectories:
            git_directories.append(directory)
            subdirectories[:] = {"modules"}.intersection(subdirectories)
    return git_directories


def has_unpushed_commits(git_directory: Path) -> bool:
    """Return whether a ref or a reflog has a commit that is on no remote-tracking branch."""
    # The explicit work tree overrides `core.worktree`, which may name a missing directory.
    args = ("rev-list", "--max-count=1", "--all", "--reflog", "--not", "--remotes", "--")
    return bool(Git(git_directory, git_directory).run(*args).stdout)


def link_submodule(
    work_tree: Path, git_directory: Path, final_work_tree: Path, final_git_directory: Path
) -> None:
    """Link a submodule and its git directory by the paths to which both are about to move."""
    gitfile = os.fsencode(f"gitdir: {os.path.relpath(final_git_directory, final_work_tree)}\n")
    if (work_tree / ".git").read_bytes() != gitfile:
        relative_work_tree = os.path.relpath(final_work_tree, final_git_directory)
        args = ("config", "--file", git_directory / "config", "core.worktree", relative_work_tree)
        start_git(("-C", "/"), args).wait()  # Neither directory is a valid repository yet.
        write_atomically(work_tree / ".git", gitfile)


def update_submodules(git: Git) -> str | None:
    """Check out the pinned commit of each initialized submodule. Return git's error, if any."""
    args = ("submodule", "--quiet", "update", "--checkout", "--recursive")
    result = git.run(*args, allowed_statuses=None)
    return result.stderr if result.status else None
