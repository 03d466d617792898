"""Lists the content of a worktree that git cannot restore, without walking ignored directories."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.fs import is_directory, path_exists
from worktree_tools.git.gitfile import read_gitfile
from worktree_tools.git.index import list_filtered_paths, list_hidden_edits, list_index_entries
from worktree_tools.git.refs import list_per_worktree_ref_ids
from worktree_tools.git.runner import Git
from worktree_tools.git.status import start_status
from worktree_tools.git.submodules import (
    exclude_outdated_submodules,
    has_unpushed_commits,
    list_submodule_git_directories,
)
from worktree_tools.git.worktrees import Worktree
from worktree_tools.provision.metadata import load_setup_record
from worktree_tools.provision.reproducibility import is_dependency_path, is_reproducible
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import TOOL_CACHE_DIRECTORY_NAME, WorktreePaths


class Inventory(NamedTuple):
    changed_paths: list[str]  # Uncommitted or untracked.
    unique_items: list[str]  # Everything else that exists only here.
    pending_directories: list[str]  # Probably reproducible; the worker verifies that.
    submodules: dict[str, str]  # Their git directories, relative to the worktree's, by path.
    ref_ids: list[str]  # The objects that its per-worktree refs name.


def build_inventory(snapshot: RepositorySnapshot, worktree: Worktree) -> Inventory:
    inventory = Inventory([], [], [], {}, list_per_worktree_ref_ids(Git(worktree.git_directory)))
    worktree_paths = WorktreePaths(worktree.git_directory)
    record = load_setup_record(worktree_paths)
    provisioned_paths = {entry.path for entry in record.provisioned_paths} if record else set()
    provisioned_paths |= {custom.path for custom in snapshot.config.custom_dependencies}
    provisioned_parents = _get_parent_directories(provisioned_paths)

    def may_be_reproducible(directory: str) -> bool:
        is_known = directory in provisioned_paths or is_cache_path(directory)
        return is_known or is_dependency_path(worktree.path, directory)

    def split_provisioned_parent(relative_path: str) -> Iterator[str]:
        """Replace a directory such as `.yarn`, of which setup copied a part, by its entries."""
        path = worktree.path / relative_path
        is_parent = relative_path in provisioned_parents and not may_be_reproducible(relative_path)
        # The tool cache may contain Cargo's target directory, which is not only a cache.
        if (is_parent or relative_path == TOOL_CACHE_DIRECTORY_NAME) and _is_readable_directory(
            path
        ):
            for name in sorted(os.listdir(path)):
                yield from split_provisioned_parent(f"{relative_path}/{name}")
        else:
            yield relative_path

    tracked_directories: set[str] = set()
    ignored_paths = _scan_checkout(worktree, "", inventory, tracked_directories)
    used_directories = tracked_directories | _get_parent_directories(inventory.changed_paths)
    # Git lists the entries of a directory that ignores itself, as a virtualenv does, one by one.
    ignored_parents = _get_parent_directories(ignored_paths) - used_directories
    roots = sorted(filter(may_be_reproducible, ignored_parents), key=len)
    ignored_paths = [next((r for r in roots if p.startswith(f"{r}/")), p) for p in ignored_paths]
    for ignored_path in dict.fromkeys(ignored_paths):
        for path in split_provisioned_parent(ignored_path):
            if not is_directory(worktree.path / path, follow_symlinks=False):
                if not is_reproducible(snapshot, worktree.path, worktree_paths, path):
                    inventory.unique_items.append(path)
            elif may_be_reproducible(path):
                inventory.pending_directories.append(path)
            elif not _is_empty_directory(worktree.path / path):
                inventory.unique_items.append(f"{path}/")
    for git_directory in list_submodule_git_directories(worktree.git_directory):
        if has_unpushed_commits(git_directory):
            inventory.unique_items.append(f"commits in the submodule {git_directory.name}")
    if inventory.ref_ids:
        inventory.unique_items.append("its own refs")
    return inventory


def _scan_checkout(
    worktree: Worktree, prefix: str, inventory: Inventory, tracked_directories: set[str]
) -> list[str]:
    """Add the checkout at `prefix` and its submodules to both collections; return ignored paths."""
    checkout = worktree.path / prefix
    git = Git.for_work_tree(checkout) if prefix else worktree.git
    pending_status = start_status(git, ignored=True)
    try:
        entries = list_index_entries(git)
        hidden_edits, filtered_paths = list_hidden_edits(git, entries), list_filtered_paths(git)
    finally:
        status = pending_status.wait()
    status = exclude_outdated_submodules(git, status)
    ignored_paths = [prefix + entry.path.rstrip("/") for entry in status if entry.code == "!!"]
    visible_changes = [entry.path for entry in status if entry.code != "!!"]
    inventory.changed_paths.extend(prefix + path for path in (*visible_changes, *hidden_edits))
    inventory.unique_items.extend(prefix + path for path in filtered_paths)
    directories = _get_parent_directories(entry.path for entry in entries)
    tracked_directories |= {prefix + path for path in directories} | {prefix.rstrip("/")}
    # Git reports nothing named .git, so a repository in a tracked directory is invisible to it.
    for directory in sorted(directories):
        if _may_exist(f"{checkout}/{directory}/.git"):
            inventory.unique_items.append(f"{prefix}{directory}/.git")
    for path in dict.fromkeys(prefix + entry.path for entry in entries if entry.is_submodule):
        git_directory = read_gitfile(worktree.path / path)
        if git_directory and git_directory.is_relative_to(worktree.git_directory):
            inventory.submodules[path] = str(git_directory.relative_to(worktree.git_directory))
            ignored_paths += _scan_checkout(worktree, f"{path}/", inventory, tracked_directories)
        elif is_directory(worktree.path / path) and not _is_empty_directory(worktree.path / path):
            inventory.unique_items.append(f"{path}/")
    return ignored_paths


def _get_parent_directories(paths: Iterable[str]) -> set[str]:
    directories = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in directories:
            directories.add(path)
    return directories


def _may_exist(path: str) -> bool:
    try:
        return path_exists(path)
    except PermissionError:
        return True


def _is_readable_directory(path: Path) -> bool:
    return is_directory(path, follow_symlinks=False) and os.access(path, os.R_OK | os.X_OK)


def _is_empty_directory(directory: Path) -> bool:
    try:
        with os.scandir(directory) as entries:
            return next(entries, None) is None
    except PermissionError:
        return False
