"""Updating a manifest with the entries that a program, rather than a copy, writes into a tree."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from worktree_tools.filetree.directory import open_directory
from worktree_tools.filetree.manifest import (
    EMPTY_MANIFEST,
    DirectoryRecord,
    FileGroup,
    Manifest,
    Side,
    assign_groups,
    load_manifest,
    save_manifest,
)
from worktree_tools.filetree.pool import run_job
from worktree_tools.filetree.scan import diff_tree
from worktree_tools.filetree.signature import (
    UNKNOWN_SIGNATURE,
    pack_signature,
    read_signatures,
    unpack_signature,
)
from worktree_tools.fs import stat_if_exists

type _Signatures = Mapping[str, bytes | None]  # By path in the tree. None marks a deleted entry.


class TreeRecorder:
    """Create it before a program runs. Earlier edits stay different from the manifest."""

    def __init__(self, tree: Path, manifest_path: Path) -> None:
        self._tree, self._manifest_path = tree, manifest_path
        self._manifest = load_manifest(manifest_path) or EMPTY_MANIFEST
        self._earlier_changes = _read_changes(tree, self._manifest)

    def record_changes(self) -> list[str]:
        """Return the paths that the program has changed. A tree that is a file has the path ""."""
        earlier = self._earlier_changes
        changes = {
            path: signature
            for path, signature in _read_changes(self._tree, self._manifest).items()
            if path not in earlier or not _is_same_entry(earlier[path], signature)
        }
        if changes and self._tree.is_dir():
            records = _update_directories(self._manifest, changes)
            manifest = self._manifest.replace_directories(
                records, is_cloned=self._manifest.is_cloned
            )
            save_manifest(manifest, self._manifest_path)
        return list(changes)


def record_new_tree(tree: Path, manifest_path: Path) -> None:
    """Save the manifest of a directory that a program has just created."""
    records = dict(run_job(_RecordJob(f"{tree}/"), [""]))
    save_manifest(EMPTY_MANIFEST.replace_directories(records, is_cloned=False), manifest_path)


class _RecordJob(NamedTuple):
    """A task is the prefix of a directory. A merge check waits for this job."""

    root_prefix: str

    def visit(
        self, task: str, pending_tasks: list[str], results: list[tuple[str, DirectoryRecord]]
    ) -> int:
        groups = []
        with open_directory(self.root_prefix + task) as directory:
            signature = pack_signature(os.fstat(directory.fd))
            subdirectories, file_names = directory.list_entries()
            for joined_names in assign_groups(file_names, []):
                names = joined_names.split("\0")
                unknown = UNKNOWN_SIGNATURE * len(names)
                signatures = read_signatures(names, directory.fd) or unknown
                groups.append(FileGroup(joined_names, unknown, signatures, {}))
        results.append(
            (task, DirectoryRecord(UNKNOWN_SIGNATURE, signature, subdirectories, groups))
        )
        pending_tasks += [f"{task}{name}/" for name in subdirectories]
        return 1 + len(file_names)


def _read_changes(tree: Path, manifest: Manifest) -> _Signatures:
    paths = [change.path for change in diff_tree(tree, manifest)] if tree.is_dir() else [""]
    statuses = (stat_if_exists(f"{tree}/{path}" if path else tree) for path in paths)
    return {path: s and pack_signature(s) for path, s in zip(paths, statuses, strict=True)}


def _is_same_entry(before: bytes | None, after: bytes | None) -> bool:
    """A new mode or hard link leaves an edit in place, so only the content's identity counts."""
    if before is None or after is None:
        return before == after
    old, new = unpack_signature(before), unpack_signature(after)
    return (old.inode, old.size, old.mtime) == (new.inode, new.size, new.mtime)


def _update_directories(manifest: Manifest, changes: _Signatures) -> dict[str, DirectoryRecord]:
    """Return the directories that `changes` affect.

    A changed file has no source signature, so a synchronization replaces it.
    """
    by_prefix: dict[str, dict[str, bytes | None]] = {"": {}}
    for path, signature in changes.items():
        parent, separator, name = path.rpartition("/")
        by_prefix.setdefault(parent + separator, {})[name] = signature
        if signature and stat.S_ISDIR(unpack_signature(signature).mode):
            by_prefix.setdefault(f"{path}/", {})
    return {
        prefix: _update_directory(manifest.get_directory(prefix), entries)
        for prefix, entries in by_prefix.items()
    }


def _update_directory(record: DirectoryRecord, changes: _Signatures) -> DirectoryRecord:
    subdirectories = [name for name in record.subdirectories if name not in changes]
    source, copy, symlinks = dict[str, bytes](), dict[str, bytes](), dict[str, str]()
    for group in record.groups:
        source |= group.get_signatures_by_name(Side.SOURCE)
        copy |= group.get_signatures_by_name(Side.COPY)
        symlinks |= {n: target for n, target in group.external_symlinks.items() if n not in changes}
    for name, signature in changes.items():
        copy.pop(name, None)
        if signature and stat.S_ISDIR(unpack_signature(signature).mode):
            subdirectories.append(name)
        elif signature:
            source[name], copy[name] = UNKNOWN_SIGNATURE, signature
    groups = []
    for joined_names in assign_groups(list(copy), []):
        names = joined_names.split("\0")
        source_signatures, copy_signatures = (
            b"".join(map(s.__getitem__, names)) for s in (source, copy)
        )
        targets = {name: symlinks[name] for name in names if name in symlinks}
        groups.append(FileGroup(joined_names, source_signatures, copy_signatures, targets))
    # Without a signature, a comparison lists the directory, and so finds what was added by hand.
    return DirectoryRecord(UNKNOWN_SIGNATURE, UNKNOWN_SIGNATURE, subdirectories, groups)
