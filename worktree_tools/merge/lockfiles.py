"""Resolving a merge in which only lockfiles conflict, by regenerating them."""

import shutil
import textwrap
from pathlib import Path, PurePosixPath

from worktree_tools.ecosystems.environment import deactivate_environment
from worktree_tools.ecosystems.registry import LOCKFILE_NAMES, detect_projects, is_tool_config_name
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.fs import is_file, list_directory, path_exists
from worktree_tools.git.index import start_tracked_listing
from worktree_tools.git.merge import TreeMerge, create_commit
from worktree_tools.git.refs import read_blob
from worktree_tools.merge.checking.check_worktree import (
    list_untracked_paths,
    lock_check_worktree,
    reset_check_worktree,
)
from worktree_tools.process.shell import run_shell_command
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.environment import build_command_environment
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.logs import create_log_file


def regenerate_lockfiles(
    snapshot: RepositorySnapshot,
    ours: str,
    theirs: str,
    merge: TreeMerge,
    progress: ProgressReporter,
) -> str | None:
    """Return the tree of `merge` with each conflicting lockfile regenerated from that of `ours`.

    Return None if any other file conflicts, and raise `WttError` if a package manager fails.
    """
    paths = merge.conflicts
    if not paths or any(PurePosixPath(path).name not in LOCKFILE_NAMES for path in paths):
        return None
    if any(
        read_blob(snapshot.git, side, path) is None for side in (ours, theirs) for path in paths
    ):
        return None  # One side has deleted it.
    draft = create_commit(snapshot.git, merge.tree, [ours, theirs], "Merge with conflicts\n")
    with lock_check_worktree(snapshot, progress) as snapshot:
        worktree, checkout = reset_check_worktree(snapshot, draft)
        for untracked_path in list_untracked_paths(worktree):
            remove_tree(worktree.path / untracked_path)
        checkout.restore_paths(ours, paths)
        tracked_paths = start_tracked_listing(worktree.git).wait().paths
        projects = detect_projects(worktree.path, tracked_paths, snapshot.source_path)
        commands = {
            path: (project.root, command)
            for project in projects
            if (path := project.join_path(project.lockfile_name or "")) in paths
            and (command := project.build_lock_command())
        }
        if commands.keys() != set(paths):
            return None
        for root, command in commands.values():
            for directory in {".", root} if snapshot.source_path else ():
                _copy_tool_config(snapshot.source_directory / directory, worktree.path / directory)
            progress.report_message(f"Only lockfiles conflict; running `{command}`")
            result = run_shell_command(
                command,
                cwd=worktree.path / root,
                env=deactivate_environment(build_command_environment(snapshot, worktree)),
                log_path=create_log_file(snapshot.paths, "lock"),
                timeout=snapshot.config.timeout_seconds,
                progress=progress,
            )
            if not result.succeeded:
                output = textwrap.indent(result.read_output_tail(), "  ")
                message = f"`{command}` could not regenerate it ({result.format_status()}):"
                remedy = f"Full output: {result.log_path}"
                raise WttError(ErrorCode.CONFLICT, f"{message}\n{output}", remedy)
        return checkout.write_tree_with_paths(paths)


def _copy_tool_config(source_directory: Path, destination_directory: Path) -> None:
    """Copy ignored files such as `.npmrc`, which may name the registry and hold its token."""
    for name in filter(is_tool_config_name, list_directory(source_directory)):
        if is_file(source_directory / name) and not path_exists(destination_directory / name):
            shutil.copy(source_directory / name, destination_directory / name)
