"""Cloning of a small directory tree in one call, which only APFS supports."""

import os
import stat
import time
from contextlib import suppress
from typing import NamedTuple

lazy import reflink_copy

from worktree_tools.filetree.directory import finalize_directory, open_directory
from worktree_tools.filetree.manifest import (
    DirectoryRecord,
    FileGroup,
    assign_groups,
    is_external_target,
)
from worktree_tools.filetree.removal import remove_directory_serially
from worktree_tools.filetree.signature import pack_signature, pack_stable_signature

# About one package. A single large clone blocks every other process that uses the volume.
MAX_ENTRY_COUNT = 2000


class _Listing(NamedTuple):
    status: os.stat_result
    subdirectories: list[str]
    file_statuses: dict[str, os.stat_result]


class DirectoryCloner:
    def __init__(self, source_root: str, destination_root: str) -> None:
        self._source_root = source_root
        self._destination_root = destination_root
        self.is_supported = True  # Until a clone fails.

    def clone_directory(self, prefix: str) -> dict[str, DirectoryRecord]:
        """Return the records of the cloned directories, or none if files must be copied instead."""
        destination = f"{self._destination_root}/{prefix[:-1]}"
        # The source is read first, so a change during the clone differs from these signatures.
        read_time_ns = time.time_ns()
        if not (self.is_supported and (listings := self._list_source(prefix))):
            return {}
        try:
            reflink_copy.reflink(f"{self._source_root}/{prefix[:-1]}", destination)
        except FileNotFoundError, UnicodeEncodeError:
            return {}
        except OSError:
            self.is_supported = False
            return {}
        with suppress(OSError):
            records = {
                directory_prefix: record
                for directory_prefix, listing in listings.items()
                if (record := self._build_record(directory_prefix, listing, read_time_ns))
            }
            if len(records) == len(listings):
                return records
        remove_directory_serially(destination)
        return {}

    def _list_source(self, root_prefix: str) -> dict[str, _Listing] | None:
        """Return None if the tree is too large, has a special file, or changes during the scan."""
        listings = {}
        pending_prefixes, entry_count = [root_prefix], 0
        while pending_prefixes:
            prefix = pending_prefixes.pop()
            try:
                with open_directory(f"{self._source_root}/{prefix}") as directory:
                    status = os.fstat(directory.fd)
                    subdirectories, names = directory.list_entries()
                    entry_count += len(subdirectories) + len(names)
                    if entry_count > MAX_ENTRY_COUNT:
                        return None
                    statuses = {name: os.lstat(name, dir_fd=directory.fd) for name in names}
            except OSError:
                return None
            file_types = {stat.S_IFMT(file_status.st_mode) for file_status in statuses.values()}
            if file_types - {stat.S_IFREG, stat.S_IFLNK}:
                return None
            listings[prefix] = _Listing(status, subdirectories, statuses)
            pending_prefixes += [f"{prefix}{name}/" for name in subdirectories]
        return listings

    def _build_record(
        self, prefix: str, listing: _Listing, read_time_ns: int
    ) -> DirectoryRecord | None:
        """Return None if a file differs from its source, as one does whose setuid bit was lost."""
        groups = []
        with open_directory(f"{self._destination_root}/{prefix}") as copy:
            for joined_names in assign_groups(list(listing.file_statuses), []):
                source_signatures, copy_signatures, symlinks = b"", b"", {}
                for name in joined_names.split("\0"):
                    status, copy_status = (
                        listing.file_statuses[name],
                        os.lstat(name, dir_fd=copy.fd),
                    )
                    if _get_copied_fields(copy_status) != _get_copied_fields(status):
                        return None
                    source_signatures += pack_stable_signature(status, read_time_ns)
                    copy_signatures += pack_signature(copy_status)
                    target = stat.S_ISLNK(status.st_mode) and os.readlink(name, dir_fd=copy.fd)
                    if target and is_external_target(prefix, target):
                        symlinks[name] = target
                groups.append(FileGroup(joined_names, source_signatures, copy_signatures, symlinks))
            copy_signature = finalize_directory(listing.status, copy.fd)
        source_signature = pack_stable_signature(listing.status, read_time_ns)
        return DirectoryRecord(source_signature, copy_signature, listing.subdirectories, groups)


def _get_copied_fields(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_mode, status.st_size, status.st_mtime_ns
