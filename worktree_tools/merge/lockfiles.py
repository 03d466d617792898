"""Resolving a merge in which only lockfiles conflict, without losing a version of either side.

A package manager starts from one side's lockfile and adds what the merged manifests require. That
loses whatever the other side changed in its lockfile alone, such as a security upgrade. So the
other side's lockfile must follow from its manifests, and its new versions must be in the result.
"""

import re
import shutil
import textwrap
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from worktree_tools.config.settings import MergeStrategy
from worktree_tools.ecosystems.environment import deactivate_environment
from worktree_tools.ecosystems.registry import LOCKFILE_NAMES, detect_projects, is_tool_config_name
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.fs import is_file, list_directory, path_exists
from worktree_tools.git.index import start_tracked_listing
from worktree_tools.git.merge import TreeMerge, create_commit
from worktree_tools.git.refs import find_merge_base, read_blob, resolve_tree
from worktree_tools.merge.check_worktree import (
    list_untracked_paths,
    lock_check_worktree,
    reset_check_worktree,
)
from worktree_tools.merge.queue_store import MergeRequest
from worktree_tools.merge.refusals import format_enter_command
from worktree_tools.process.shell import run_shell_command
from worktree_tools.process.spawning import quote_shell_word
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.environment import build_command_environment
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.logs import create_log_file

_WORD = rb"[\w@/.+-]+"


class LockfileError(Exception):
    """The lockfiles cannot be regenerated. `commands` has the lock command of each directory."""

    def __init__(self, explanation: str, commands: Mapping[str, str]) -> None:
        self.explanation, self._commands = explanation, commands

    def format_remedy(self, snapshot: RepositorySnapshot, request: MergeRequest, base: str) -> str:
        """Return how to resolve the conflict between `request` and the commit `base` by hand."""
        enter = format_enter_command(snapshot, request.branch)
        lock = " && ".join(
            command if root == "." else f"(cd {quote_shell_word(root)} && {command})"
            for root, command in self._commands.items()
        )
        advice = "Then compare the versions in the lockfile with those of both sides."
        if request.strategy == MergeStrategy.REBASE:
            rebase = f"git rebase {quote_shell_word(snapshot.target)}"
            return f"To resolve it: {enter} && {rebase}\nAt the conflict, run `{lock}`. {advice}"
        # `-X ours` keeps the changes of both sides, except where they are to the same lines. It
        # would also hide a conflict in a later commit of the target, so this names the commit.
        merge = f"git merge --no-commit -X ours {base:.12}"
        return f"To resolve it: {enter} && {merge} && {lock} && git commit -a --no-edit\n{advice}"


def regenerate_lockfiles(
    snapshot: RepositorySnapshot,
    ours: str,
    theirs: str,
    merge: TreeMerge,
    progress: ProgressReporter,
) -> str | None:
    """Return the tree of `merge` with its conflicting lockfiles regenerated.

    Return None if any other file conflicts, or if a side has added or deleted a lockfile. Raise
    `LockfileError` if a version would be lost or a package manager fails.
    """
    git, paths = snapshot.git, merge.conflicts
    if not paths or any(PurePosixPath(path).name not in LOCKFILE_NAMES for path in paths):
        return None
    base = find_merge_base(git, ours, theirs)
    if not base or any(read_blob(git, c, p) is None for c in (base, ours, theirs) for p in paths):
        return None

    def read_versions(revision: str) -> set[tuple[str, bytes]]:
        """Return each word with a version number, such as `2.1.3` or `ms/-/ms-2.1.3.tgz`."""
        words = {
            (p, w) for p in paths for w in re.findall(_WORD, read_blob(git, revision, p) or b"")
        }
        return {(path, word) for path, word in words if re.search(rb"\d\.\d", word)}

    chosen_versions = (read_versions(ours) | read_versions(theirs)) - read_versions(base)
    draft = create_commit(git, merge.tree, [ours, theirs], "Merge with conflicts\n")
    with lock_check_worktree(snapshot, progress) as snapshot:
        if not (commands := _find_lock_commands(snapshot, draft, ours, paths)):
            return None
        progress.report_message("Only lockfiles conflict; regenerating them")
        for start, other in ((ours, theirs), (theirs, ours)):
            derived_tree = _run_lock_commands(snapshot, other, base, paths, commands, progress)
            if derived_tree == resolve_tree(git, other):
                tree = _run_lock_commands(snapshot, draft, start, paths, commands, progress)
                if chosen_versions <= read_versions(tree):
                    return tree
    raise LockfileError("Regenerating it would lose a version that one side chose.", commands)


def _find_lock_commands(
    snapshot: RepositorySnapshot, commit: str, lockfile_commit: str, paths: list[str]
) -> dict[str, str] | None:
    """Return the lock command by directory, or None if one of the lockfiles `paths` has none."""
    worktree, checkout = reset_check_worktree(snapshot, commit)
    checkout.restore_paths(lockfile_commit, paths)
    tracked_paths = start_tracked_listing(worktree.git).wait().paths
    commands: dict[str, list[str]] = {}
    for project in detect_projects(worktree.path, tracked_paths, snapshot.source_path):
        command = project.build_lock_command()
        if command and project.join_path(project.lockfile_name or "") in paths:
            commands.setdefault(project.root, []).append(command)
    if sum(map(len, commands.values())) != len(paths):
        return None
    return {root: " && ".join(lines) for root, lines in commands.items()}


def _run_lock_commands(
    snapshot: RepositorySnapshot,
    commit: str,
    lockfile_commit: str,
    paths: list[str],
    commands: Mapping[str, str],
    progress: ProgressReporter,
) -> str:
    """Return the tree of `commit` with the lockfiles `paths` regenerated from `lockfile_commit`."""
    worktree, checkout = reset_check_worktree(snapshot, commit)
    for untracked_path in list_untracked_paths(worktree):
        remove_tree(worktree.path / untracked_path)
    checkout.restore_paths(lockfile_commit, paths)
    for root, command in commands.items():
        if snapshot.source_path:
            for directory in {".", root}:
                _copy_tool_config(snapshot.source_path / directory, worktree.path / directory)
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
            cause = f"`{command}` could not regenerate it ({result.format_status()}):"
            raise LockfileError(f"{cause}\n{output}\nFull output: {result.log_path}", commands)
    return checkout.write_tree_with_paths(paths)


def _copy_tool_config(source_directory: Path, destination_directory: Path) -> None:
    """Copy ignored files such as `.npmrc`, which may name the registry and hold its token."""
    for name in filter(is_tool_config_name, list_directory(source_directory)):
        if is_file(source_directory / name) and not path_exists(destination_directory / name):
            shutil.copy(source_directory / name, destination_directory / name)
