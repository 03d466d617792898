"""Proves that an ignored file, symlink or copied data directory can be recreated."""

import filecmp
from pathlib import Path

from worktree_tools.ecosystems import directories
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.manifest import Side, load_manifest
from worktree_tools.filetree.scan import diff_tree
from worktree_tools.fs import is_directory, is_file, is_symlink, path_exists, read_bytes_if_exists
from worktree_tools.provision.files.env_file import ENV_FILE_NAME, set_env_values
from worktree_tools.provision.metadata import (
    ProvisionMethod,
    SetupRecord,
    compute_file_digest,
    load_setup_record,
)
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths
lazy from worktree_tools.provision.dependencies.reference_installs import list_reference_checkouts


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
        if directories.is_dependency_path(path) and any(  # Such as a regenerated .pnp.cjs.
            has_same_content(path, checkout / relative_path)
            for checkout in list_reference_checkouts(snapshot)
        ):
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
