"""Read-only scans of a tree: its size, and its differences from a manifest."""

import os
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from worktree_tools.filetree.directory import open_directory
from worktree_tools.filetree.manifest import (
    EMPTY_MANIFEST,
    UNKNOWN_DIRECTORY,
    Manifest,
    Side,
    SourceGroup,
    round_up_to_block_size,
)
from worktree_tools.filetree.pool import ProgressCallback, run_job
from worktree_tools.filetree.signature import (
    UNKNOWN_SIGNATURE,
    pack_signature,
    read_signatures,
    unpack_signature,
)

_PART_ENTRY_COUNT = 1500


class ChangeKind(Enum):
    ADDED = auto()
    DIRECTORY_ADDED = auto()
    MODIFIED = auto()
    DELETED = auto()
    CTIME_CHANGED = auto()  # The inode, mode, size and mtime are unchanged.


class ManifestDiffEntry(NamedTuple):
    path: str
    kind: ChangeKind


class TreeSize(NamedTuple):
    entry_count: int
    size_bytes: int


def diff_tree(
    tree: Path,
    manifest: Manifest | None,
    side: Side = Side.COPY,
    on_progress: ProgressCallback | None = None,
) -> list[ManifestDiffEntry]:
    """Compare `tree` with one side of `manifest`. Without a manifest, every entry is added."""
    return run_job(_DiffJob(f"{tree}/", manifest or EMPTY_MANIFEST, side), [""], on_progress)


def find_changed_source_directories(
    source: Path, manifest: Manifest, on_progress: ProgressCallback | None = None
) -> list[str]:
    """Return the prefix of each directory of `manifest` in which any entry of `source` differs."""
    if not (parts := manifest.partition_source_groups(_PART_ENTRY_COUNT)):
        return [""]
    job = _SourceCheckJob(f"{source}/", parts)
    return sorted(set(run_job(job, list(range(len(parts))), on_progress)))


def measure_tree(path: Path, excluded_directories: Iterable[Path] = ()) -> TreeSize:
    """Count the entries under `path`, and the disk space that a copy without cloning takes."""
    sizes = run_job(_MeasureJob(frozenset(map(str, excluded_directories))), [str(path)])
    return TreeSize(sum(size.entry_count for size in sizes), sum(size.size_bytes for size in sizes))


class _MeasureJob(NamedTuple):
    excluded_paths: frozenset[str]

    def visit(self, task: str, pending_tasks: list[str], results: list[TreeSize]) -> int:
        try:
            with os.scandir(task) as iterator:
                entries = [entry for entry in iterator if entry.path not in self.excluded_paths]
            sizes = [entry.stat(follow_symlinks=False).st_size for entry in entries]
        except FileNotFoundError, NotADirectoryError:
            return 1
        pending_tasks += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        results.append(TreeSize(len(entries), sum(map(round_up_to_block_size, sizes))))
        return len(entries) + 1


class _SourceCheckJob(NamedTuple):
    """A task is an index into `parts`. Every new worktree waits for this job."""

    root_prefix: str
    parts: list[list[SourceGroup]]

    def visit(self, task: int, pending_tasks: list[int], results: list[str]) -> int:
        entry_count = 0
        for prefix, signature, joined_names, file_signatures in self.parts[task]:
            names = os.fsencode(joined_names).split(b"\0") if joined_names else []
            entry_count += 1 + len(names)
            try:
                with open_directory(self.root_prefix + prefix) as (fd, _):
                    if (
                        pack_signature(os.fstat(fd)) != signature
                        or read_signatures(names, fd) != file_signatures
                    ):
                        results.append(prefix)
            except OSError:  # The synchronization that follows reports a persistent error.
                results.append(prefix)
        return entry_count


class _DiffJob(NamedTuple):
    """A task is the prefix of a directory."""

    root_prefix: str
    manifest: Manifest
    side: Side

    def visit(self, task: str, pending_tasks: list[str], results: list[ManifestDiffEntry]) -> int:
        record = self.manifest.get_directory(task)
        subdirectories = record.subdirectories
        names_by_group = [group.list_names() for group in record.groups]
        added_names: set[str] = set()
        with open_directory(self.root_prefix + task) as directory:
            status = os.fstat(directory.fd)
            if pack_signature(status) != record.get_signature(self.side):
                subdirectories, file_names = directory.list_entries()
                added_names = set(file_names).difference(*names_by_group)
                for name in set(record.subdirectories).difference(subdirectories):
                    results.append(ManifestDiffEntry(task + name, ChangeKind.DELETED))
                if task and record is UNKNOWN_DIRECTORY:
                    results.append(ManifestDiffEntry(task[:-1], ChangeKind.DIRECTORY_ADDED))
            for name in added_names:
                results.append(ManifestDiffEntry(task + name, ChangeKind.ADDED))
            for names, group in zip(names_by_group, record.groups, strict=True):
                if read_signatures(names, directory.fd) != group.get_signatures(self.side):
                    for name, signature in group.get_signatures_by_name(self.side).items():
                        if entry := _diff_file(task, name, signature, directory.fd):
                            results.append(entry)
        pending_tasks += [f"{task}{name}/" for name in subdirectories]
        return 1 + len(added_names) + sum(map(len, names_by_group))


def _diff_file(
    prefix: str, name: str, expected_signature: bytes, directory_fd: int
) -> ManifestDiffEntry | None:
    try:
        status = os.lstat(name, dir_fd=directory_fd)
    except FileNotFoundError:
        was_present = expected_signature != UNKNOWN_SIGNATURE
        return ManifestDiffEntry(prefix + name, ChangeKind.DELETED) if was_present else None
    actual, expected = map(unpack_signature, (pack_signature(status), expected_signature))
    if actual == expected:
        return None
    is_ctime_change = actual._replace(ctime_ns=expected.ctime_ns) == expected
    kind = ChangeKind.CTIME_CHANGED if is_ctime_change else ChangeKind.MODIFIED
    return ManifestDiffEntry(prefix + name, kind)
