"""The stat signatures of a tree and of its copy, and their file format.

Directories are keyed by prefix: "" for the root, then "a/", "a/b/". Only this module sees the
stored form, plain tuples of packed bytes, in which 100,000 entries load in milliseconds.
"""

import marshal
import os
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
lazy import hashlib

from worktree_tools.filetree.signature import (
    SIGNATURE_FORMAT,
    UNKNOWN_SIGNATURE,
    unpack_signature,
)
from worktree_tools.fs import read_bytes_if_exists, write_atomically

MAX_GROUP_SIZE = 1000
BLOCK_SIZE = 4096

_FILE_HEADER = b"wtt manifest 1\n"
_MARSHAL_VERSION = 4

type _StoredGroup = tuple[str, bytes, bytes, dict[str, str]]
type _StoredDirectory = tuple[bytes, bytes, list[str], list[_StoredGroup]]

# A directory's prefix and signature, then the joined names and the signatures of one group in it.
type SourceGroup = tuple[str, bytes, str, bytes]


class Side(Enum):
    SOURCE = "source"
    COPY = "copy"


class FileGroup(NamedTuple):
    """Up to `MAX_GROUP_SIZE` non-directory entries of one directory, compared as a unit."""

    joined_names: str  # Separated by NUL.
    source_signatures: bytes
    copy_signatures: bytes
    external_symlinks: dict[str, str]  # The target of each symlink that leaves the tree.

    def list_names(self) -> list[str]:
        return self.joined_names.split("\0") if self.joined_names else []

    def get_signatures(self, side: Side) -> bytes:
        return self.source_signatures if side is Side.SOURCE else self.copy_signatures

    def get_signatures_by_name(self, side: Side) -> dict[str, bytes]:
        signatures, size = self.get_signatures(side), SIGNATURE_FORMAT.size
        return {
            name: signatures[index * size : (index + 1) * size]
            for index, name in enumerate(self.list_names())
        }


EMPTY_GROUP = FileGroup("", b"", b"", {})


class DirectoryRecord(NamedTuple):
    source_signature: bytes
    copy_signature: bytes
    subdirectories: list[str]
    groups: list[FileGroup]

    def get_signature(self, side: Side) -> bytes:
        return self.source_signature if side is Side.SOURCE else self.copy_signature

    def get_group(self, index: int) -> FileGroup:
        return self.groups[index] if index < len(self.groups) else EMPTY_GROUP


UNKNOWN_DIRECTORY = DirectoryRecord(UNKNOWN_SIGNATURE, UNKNOWN_SIGNATURE, [], [])


class Manifest:
    def __init__(self, directories: dict[str, _StoredDirectory], is_cloned: bool) -> None:
        self._directories = directories
        self.is_cloned = is_cloned

    @cached_property
    def entry_count(self) -> int:
        byte_count = sum(len(signatures) for _, (_, signatures, _, _) in self._iterate_groups())
        return len(self._directories) + byte_count // SIGNATURE_FORMAT.size

    @property
    def size_bytes(self) -> int:
        """The disk space of a copy that shares no blocks with its source."""
        return BLOCK_SIZE * len(self._directories) + sum(
            round_up_to_block_size(size)
            for _, (_, _, signatures, _) in self._iterate_groups()
            for _, _, size, _, _ in SIGNATURE_FORMAT.iter_unpack(signatures)
        )

    @property
    def source_inode(self) -> int:
        """The inode of the directory that was copied."""
        return unpack_signature(self.get_directory("").source_signature).inode

    def get_directory(self, prefix: str) -> DirectoryRecord:
        """Return the record of a directory, or `UNKNOWN_DIRECTORY`."""
        stored = self._directories.get(prefix)
        return UNKNOWN_DIRECTORY if stored is None else _decode_directory(stored)

    def partition_source_groups(self, min_entry_count: int) -> list[list[SourceGroup]]:
        """Return the source's side in parts of about equal size. No directory is omitted."""
        parts: list[list[SourceGroup]] = []
        entry_count = min_entry_count
        for prefix, (signature, _, _, groups) in self._directories.items():
            for names, file_signatures, _, _ in groups or [EMPTY_GROUP]:
                if entry_count >= min_entry_count:
                    parts.append([])
                    entry_count = 0
                parts[-1].append((prefix, signature, names, file_signatures))
                entry_count += 1 + len(file_signatures) // SIGNATURE_FORMAT.size
        return parts

    def list_external_symlinks(self) -> dict[str, str]:
        """Return the target of each symlink that is absolute or leaves the tree, by its path."""
        return {
            prefix + name: target
            for prefix, (_, _, _, symlinks) in self._iterate_groups()
            if symlinks
            for name, target in symlinks.items()
        }

    def compute_source_digest(self) -> str:
        """Return a digest that is equal for all manifests of one state of the source."""
        digest = hashlib.blake2b(digest_size=16)
        for prefix in sorted(self._directories):
            record = self.get_directory(prefix)
            signatures = (group.get_signatures_by_name(Side.SOURCE) for group in record.groups)
            file_signatures = sorted(value for group in signatures for value in group.values())
            digest.update(
                b"".join([os.fsencode(prefix), record.source_signature, *file_signatures])
            )
        return digest.hexdigest()

    def compute_layout_digest(self) -> str:
        """Return a digest that changes when an entry of the source is added, removed or replaced.

        It omits the top-level entries whose name starts with a dot, except a package store, because
        tools keep their caches and state there. Below the top, it reads only directory signatures.
        """
        signatures = [
            stored[0]
            for prefix, stored in self._directories.items()
            if prefix[:1] not in ("", ".") or prefix.startswith((".pnpm/", ".bun/", ".store/"))
            if not prefix.endswith("__pycache__/")
        ]
        for group in self.get_directory("").groups:
            # The ctime of a hard-linked file changes with every install from the same store.
            signatures += (
                os.fsencode(f"{name} {unpack_signature(signature)[:-1]}")
                for name, signature in group.get_signatures_by_name(Side.SOURCE).items()
                if not name.startswith(".")
            )
        return hashlib.blake2b(b"".join(sorted(signatures)), digest_size=16).hexdigest()

    def replace_directories(
        self, records: Mapping[str, DirectoryRecord], *, is_cloned: bool
    ) -> Manifest:
        """Return a manifest with `records`, without the directories that became unreachable."""
        directories = {}
        pending_prefixes = [""]
        while pending_prefixes:
            prefix = pending_prefixes.pop()
            record = records.get(prefix)
            if stored := _encode_directory(record) if record else self._directories.get(prefix):
                directories[prefix] = stored
                _, _, subdirectories, _ = stored
                pending_prefixes += [f"{prefix}{name}/" for name in subdirectories]
        return Manifest(directories, is_cloned)

    def encode(self) -> bytes:
        return _FILE_HEADER + marshal.dumps((self._directories, self.is_cloned), _MARSHAL_VERSION)

    def _iterate_groups(self) -> Iterator[tuple[str, _StoredGroup]]:
        for prefix, (_, _, _, groups) in self._directories.items():
            for group in groups:
                yield prefix, group


EMPTY_MANIFEST = Manifest({}, is_cloned=False)


def assign_groups(file_names: list[str], old_groups: list[FileGroup]) -> list[str]:
    """Return the joined names of each group. A file stays in the group that it was in."""
    groups: list[list[str]] = []
    if old_groups:
        name_set = set(file_names)
        groups = [[name for name in old.list_names() if name in name_set] for old in old_groups]
        file_names = sorted(name_set.difference(*groups))
        for group in groups:
            free_count = min(len(file_names), MAX_GROUP_SIZE - len(group))
            group += (file_names.pop() for _ in range(free_count))
    for start in range(0, len(file_names), MAX_GROUP_SIZE):
        groups.append(file_names[start : start + MAX_GROUP_SIZE])
    return ["\0".join(group) for group in groups if group]


def is_external_target(prefix: str, symlink_target: str) -> bool:
    return symlink_target.startswith("/") or (
        symlink_target.count("..") > prefix.count("/")
        and os.path.normpath(prefix + symlink_target).partition("/")[0] == ".."
    )


def round_up_to_block_size(size: int) -> int:
    return -(-size // BLOCK_SIZE) * BLOCK_SIZE


def save_manifest(manifest: Manifest, path: Path) -> None:
    write_atomically(path, manifest.encode())


def load_manifest(path: Path) -> Manifest | None:
    """Return None if the file is absent or damaged, which only costs a full copy."""
    content = read_bytes_if_exists(path) or b""
    if not content.startswith(_FILE_HEADER):
        return None
    try:
        stored = marshal.loads(memoryview(content)[len(_FILE_HEADER) :])
    except EOFError, ValueError, TypeError:  # The documented errors for invalid data.
        return None
    match stored:
        case (dict() as directories, bool() as is_cloned):
            return Manifest(directories, is_cloned)
    return None


def _decode_directory(stored: _StoredDirectory) -> DirectoryRecord:
    source_signature, copy_signature, subdirectories, stored_groups = stored
    groups = [
        FileGroup(names, source_signatures, copy_signatures, symlinks)
        for names, source_signatures, copy_signatures, symlinks in stored_groups
    ]
    return DirectoryRecord(source_signature, copy_signature, subdirectories, groups)


def _encode_directory(record: DirectoryRecord) -> _StoredDirectory:
    groups = [
        (
            group.joined_names,
            group.source_signatures,
            group.copy_signatures,
            group.external_symlinks,
        )
        for group in record.groups
    ]
    return record.source_signature, record.copy_signature, record.subdirectories, groups
