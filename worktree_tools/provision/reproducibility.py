"""Decides which ignored files can be recreated, from the manifest and the main checkout alone.

Nothing here reads the clock or a package cache. A file that neither accounts for is kept.
"""

import filecmp
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.config.env_file import ENV_FILE_NAME, set_env_values
from worktree_tools.ecosystems.relocation import directories
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.manifest import Manifest, Side, load_manifest
from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.filetree.scan import ChangeKind, diff_tree
from worktree_tools.filetree.signature import UNKNOWN_SIGNATURE, pack_signature
from worktree_tools.fs import (
    is_directory,
    is_file,
    is_symlink,
    path_exists,
    read_bytes_if_exists,
    stat_if_exists,
)
from worktree_tools.git.worktrees import Worktree
from worktree_tools.provision.metadata import (
    ProvisionMethod,
    SetupRecord,
    compute_file_digest,
    load_setup_record,
)
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths
lazy from worktree_tools.provision.files.copy_plan import build_source_plan

_MAX_RELOCATED_FILE_BYTES = 1 << 20


class DirectoryChanges(NamedTuple):
    """Paths are relative to the dependency directory."""

    modified_files: list[str]  # Nothing can recreate these.
    # The same, but a directory that has nothing else stands for its files, and ends with a slash.
    modified_items: list[str]
    deleted_paths: list[str]  # What the manifest has and the directory no longer has.


class DependencyComparer(NamedTuple):
    snapshot: RepositorySnapshot
    work_tree: Path  # Where the worktree's files are now.
    original_path: Path  # The path that they were installed for.
    worktree_paths: WorktreePaths
    on_progress: ProgressCallback | None = None

    def compare_directory(self, relative_path: str, *, verify_source: bool) -> DirectoryChanges:
        """Return what differs from both the manifest and the main checkout.

        With `verify_source`, an unchanged copy is also modified if the main checkout no longer has
        its content. It may be the last copy of a patch that was made there by hand.
        """
        directory, source = self.work_tree / relative_path, self.snapshot.source_directory
        manifest = load_manifest(self.worktree_paths.get_manifest(relative_path))
        is_disposable = directories.build_disposable_filter(directory)
        paths, deleted_paths, added_directories = set[str](), [], set[str]()
        for path, kind in diff_tree(directory, manifest, on_progress=self.on_progress):
            if kind is ChangeKind.DIRECTORY_ADDED and not is_cache_path(path):
                added_directories.add(path)
            elif kind is ChangeKind.CTIME_CHANGED and _is_hard_link(directory / path):
                continue  # Any install that links the same file from a store changes its ctime.
            elif kind in (ChangeKind.ADDED, ChangeKind.MODIFIED, ChangeKind.CTIME_CHANGED):
                paths.add(path)
            elif not (path_exists(directory / path) or is_disposable(path)):
                deleted_paths.append(path)
        if manifest and verify_source:
            copied_paths = _iterate_changed_sources(manifest, source / relative_path)
            paths.update(path for path in copied_paths if path_exists(directory / path))
        paths = {path for path in paths if not is_cache_path(path)}
        candidates = {path for path in paths if not is_disposable(path)}
        record = load_setup_record(self.worktree_paths) or SetupRecord()
        modified = {p for p in candidates if not self._is_known(f"{relative_path}/{p}", record)}
        if modified and not (manifest or self._is_copied_by_setup(relative_path)):
            modified = candidates  # A restore would have nothing to add them to.
        whole_directories = added_directories - {*list_parent_paths(p) for p in paths - modified}
        items = {
            next((f"{p}/" for p in list_parent_paths(path) if p in whole_directories), path)
            for path in modified
        }
        return DirectoryChanges(sorted(modified), sorted(items), deleted_paths)

    def _is_known(self, relative_path: str, record: SetupRecord) -> bool:
        """Return whether setup wrote the content, or the main checkout has it."""
        if self.on_progress:
            self.on_progress(1)
        source = self.snapshot.source_directory
        path, source_path = self.work_tree / relative_path, source / relative_path
        with suppress(OSError):
            if has_same_content(path, source_path) or has_recorded_digest(
                path, record, relative_path
            ):
                return True
            # The two may differ only in that each names its own checkout.
            content = _read_small_content(source_path)
            roots = os.fsencode(source), os.fsencode(self.original_path)
            return content is not None and content.replace(*roots) == _read_small_content(path)
        return False

    def _is_copied_by_setup(self, relative_path: str) -> bool:
        return any(e.path == relative_path for e in build_source_plan(self.snapshot).entries)


def is_directory_unmodified(
    snapshot: RepositorySnapshot, worktree: Worktree, relative_path: str
) -> bool:
    """Return whether deleting the dependency directory `relative_path` loses nothing."""
    paths = WorktreePaths(worktree.git_directory)
    comparer = DependencyComparer(snapshot, worktree.path, worktree.path, paths)
    with suppress(PermissionError):
        return not comparer.compare_directory(relative_path, verify_source=True).modified_files
    return False


def is_dependency_path(work_tree: Path, relative_path: str) -> bool:
    path = work_tree / relative_path
    return path_exists(path) and not is_symlink(path) and directories.is_dependency_path(path)


def is_reproducible(
    snapshot: RepositorySnapshot, work_tree: Path, worktree_paths: WorktreePaths, relative_path: str
) -> bool:
    """Return True for a cache, a symlink that setup created, or an unedited copy."""
    if is_cache_path(relative_path):
        return True
    record = load_setup_record(worktree_paths) or SetupRecord()
    method = next((p.method for p in record.provisioned_paths if p.path == relative_path), None)
    path, source = work_tree / relative_path, snapshot.source_directory / relative_path
    try:
        if is_symlink(path):
            is_own_link = method is ProvisionMethod.LINK and path.readlink() == source
            return is_own_link or has_recorded_digest(path, record, relative_path)
        if is_directory(path):
            return _is_directory_equal_to_source(path, source, worktree_paths, relative_path)
        if not is_file(path):
            return False
        if directories.build_disposable_filter(path)(""):  # Such as Yarn's install-state.gz.
            return True
        # The source may have changed since the copy, but a copy that outlives it is the last one.
        if has_recorded_digest(path, record, relative_path) and (not method or path_exists(source)):
            return True
        if relative_path == ENV_FILE_NAME and record.env_values:
            source_content = read_bytes_if_exists(source) if is_file(source) else None
            return path.read_bytes() == set_env_values(source_content or b"", record.env_values)
        return method is not None and has_same_content(path, source.resolve())
    except OSError:
        return False


def has_recorded_digest(path: Path, record: SetupRecord, relative_path: str) -> bool:
    """Return whether `path` still has the content that setup wrote to `relative_path`."""
    digest = record.file_digests.get(relative_path)
    return digest is not None and compute_file_digest(path) == digest


def has_same_content(path: Path, other: Path) -> bool:
    """Return whether both are regular files with equal bytes, or symlinks with equal targets."""
    if is_symlink(path):
        return is_symlink(other) and path.readlink() == other.readlink()
    filecmp.clear_cache()  # Its cache is keyed by size and mtime, which an edit can preserve.
    return is_file(other, follow_symlinks=False) and filecmp.cmp(path, other, shallow=False)


def _is_directory_equal_to_source(
    directory: Path, source: Path, worktree_paths: WorktreePaths, relative_path: str
) -> bool:
    """Compare the whole directory, because a part of a database is useless without the rest."""
    if not (manifest := load_manifest(worktree_paths.get_manifest(relative_path))):
        return False
    changes = diff_tree(directory, manifest) + diff_tree(source.resolve(), manifest, Side.SOURCE)
    return all(
        is_cache_path(change.path)
        or not path_exists(directory / change.path)
        or has_same_content(directory / change.path, source / change.path)
        for change in changes
    )


def _iterate_changed_sources(manifest: Manifest, source: Path) -> Iterator[str]:
    """Yield each copied file whose original has changed. Our installs' files have no original."""
    prefixes = [""]
    for prefix in prefixes:  # The list grows during the iteration.
        record = manifest.get_directory(prefix)
        prefixes += (f"{prefix}{name}/" for name in record.subdirectories)
        for group in record.groups:
            for name, signature in group.get_signatures_by_name(Side.SOURCE).items():
                if signature != UNKNOWN_SIGNATURE:
                    status = stat_if_exists(f"{source}/{prefix}{name}")
                    if status is None or pack_signature(status) != signature:
                        yield prefix + name


def _is_hard_link(path: Path) -> bool:
    status = stat_if_exists(path)
    return status is not None and status.st_nlink > 1


def _read_small_content(path: Path) -> bytes | None:
    if is_symlink(path):
        return b"symlink\0" + os.readlink(os.fsencode(path))
    is_small = is_file(path) and path.stat().st_size <= _MAX_RELOCATED_FILE_BYTES
    return path.read_bytes() if is_small else None
