"""The files of a trash entry that git can restore byte for byte, and their restoration."""

import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.filetree.signature import pack_signature
from worktree_tools.fs import path_exists
from worktree_tools.git import tree_files
from worktree_tools.git.objects import read_object_info
from worktree_tools.git.runner import Git
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.storage import records
from worktree_tools.storage.paths import TRASH_PRUNED_FILES_NAME
from worktree_tools.trash.entry import TrashEntry


class RestorableFile(NamedTuple):
    path: str
    permissions: int
    stat_signature: bytes


class EntryScan(NamedTuple):
    restorable_files: list[RestorableFile]
    # Files that are not tracked or differ from HEAD even after filters, and unreadable directories.
    other_paths: list[str]


class _PrunedFiles(NamedTuple):
    permissions: Mapping[str, int]  # By path.


_PRUNED_FILES_FORMAT = records.RecordFormat(
    records.define_record(
        _PrunedFiles, permissions=("modes", records.define_mapping(records.INTEGER))
    ),
    version=1,
)


def scan_entry_files(entry: TrashEntry, on_progress: ProgressCallback | None) -> EntryScan:
    """Compare the entry's files with its HEAD, and those of each submodule with its own."""
    scan = EntryScan([], [])
    for prefix, git, commit in _iterate_checkouts(entry):
        blobs = tree_files.list_tree_files(git, commit) if commit else {}
        equal_files, unequal_paths = {}, []
        for index, path in enumerate(_iterate_files(entry, prefix, blobs)):
            if on_progress and index % 500 == 0:
                on_progress(index)
            if (blob := blobs.get(path)) is None:
                scan.other_paths.append(prefix + path)
                continue
            full_path = f"{entry.files_directory}/{prefix}{path}"
            status = os.lstat(full_path)
            is_readable = blob.is_symlink or os.access(full_path, os.R_OK)
            if is_readable and tree_files.is_equal_to_blob(full_path, status, blob):
                permissions = stat.S_IMODE(status.st_mode)
                equal_files[path] = RestorableFile(
                    prefix + path, permissions, pack_signature(status)
                )
            elif is_readable and stat.S_ISREG(status.st_mode) and not entry.unique_items:
                unequal_paths.append(path)
            else:
                scan.other_paths.append(prefix + path)
        stored_blobs = read_object_info(
            git, (blobs[p].object_id for p in equal_files), allow_fetch=False
        )
        scan.restorable_files.extend(
            file
            for path, file in equal_files.items()
            # The filters that the next scan applies depend on the attributes files.
            if blobs[path].object_id in stored_blobs and not path.endswith(".gitattributes")
        )
        base = f"{entry.files_directory}/{prefix}" if prefix else ""
        filtered_ids = tree_files.hash_filtered_files(git, [base + path for path in unequal_paths])
        for path, object_id in zip(unequal_paths, filtered_ids, strict=True):
            if object_id != blobs[path].object_id:
                scan.other_paths.append(prefix + path)
    return scan


def record_pruned_files(entry: TrashEntry, files: list[RestorableFile]) -> None:
    """Add `files` to those that a restore recreates. Call this before deleting them."""
    permissions = {**_load_permissions(entry), **{file.path: file.permissions for file in files}}
    path = entry.record_directory / TRASH_PRUNED_FILES_NAME
    records.save_record(_PRUNED_FILES_FORMAT, path, _PrunedFiles(permissions))


def restore_pruned_files(entry: TrashEntry) -> bool:
    """Recreate the pruned files inside the trash, and return whether there were any."""
    if not (permissions := _load_permissions(entry)):
        return False
    # Each file appears by a rename, so a killed restore leaves no truncated file.
    temporary_path = entry.storage_directory / ".wtt-blob"
    temporary_path.unlink(missing_ok=True)
    for prefix, git, commit in _iterate_checkouts(entry):
        blobs = {
            prefix + path: blob
            for path, blob in (tree_files.list_tree_files(git, commit) if commit else {}).items()
            if prefix + path in permissions
            and not path_exists(entry.files_directory / prefix / path)
        }
        object_ids = [blob.object_id for blob in blobs.values()]
        exports = tree_files.export_blobs(git, object_ids, temporary_path)
        for _, (path, blob) in zip(exports, blobs.items(), strict=True):
            destination = entry.files_directory / path
            destination.parent.mkdir(parents=True, exist_ok=True)
            if blob.is_symlink:
                os.symlink(temporary_path.read_bytes(), destination)
            else:
                temporary_path.chmod(permissions[path])
                temporary_path.rename(destination)
    return True


def _load_permissions(entry: TrashEntry) -> Mapping[str, int]:
    path = entry.record_directory / TRASH_PRUNED_FILES_NAME
    record = records.load_record(_PRUNED_FILES_FORMAT, path)
    return record.permissions if record else {}


def _iterate_checkouts(entry: TrashEntry) -> Iterator[tuple[str, Git, str | None]]:
    """Yield the path prefix, repository and commit of the worktree and of each submodule."""
    files = entry.files_directory
    yield "", Git(entry.common_directory, files), entry.head
    for path, module in entry.submodules.items():
        # The links between a submodule and its git directory are invalid while in the trash.
        git_directory = entry.git_directory / module
        yield f"{path}/", Git(git_directory, git_directory), "HEAD"


def _iterate_files(
    entry: TrashEntry, prefix: str, tracked_paths: Mapping[str, object]
) -> Iterator[str]:
    """Yield what is in the checkout at `prefix`, outside its submodules and unique directories."""
    tracked_directories = {*list_parent_paths(path) for path in tracked_paths}
    pending_directories = [""]
    while pending_directories:
        directory = pending_directories.pop()
        try:
            children = list(os.scandir(Path(entry.files_directory, prefix, directory)))
        except PermissionError:
            yield directory
            continue
        for child in children:
            path = directory + child.name
            if not child.is_dir(follow_symlinks=False):
                if path != ".git":
                    yield path
            # An entry that has unique items never expires, so its untracked files are irrelevant.
            elif prefix + path not in entry.submodules and (
                path in tracked_directories or not entry.unique_items
            ):
                pending_directories.append(f"{path}/")
