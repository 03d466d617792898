"""The pool job behind `sync_tree`: it synchronizes one directory or one file group at a time."""

import errno
import os
import stat
import time
from collections.abc import Set
from typing import NamedTuple

from worktree_tools.filetree import platform
from worktree_tools.filetree.copy import FileCopier, copy_symlink
from worktree_tools.filetree.directory import (
    OpenDirectory,
    finalize_directory,
    open_directory,
    open_directory_for_writing,
)
from worktree_tools.filetree.directory_clone import DirectoryCloner
from worktree_tools.filetree.manifest import (
    UNKNOWN_DIRECTORY,
    DirectoryRecord,
    FileGroup,
    Manifest,
    Side,
    assign_groups,
    is_external_target,
)
from worktree_tools.filetree.removal import remove_directory_serially
from worktree_tools.filetree.signature import (
    UNKNOWN_SIGNATURE,
    pack_signature,
    pack_stable_signature,
    read_signatures,
)

# The errors for a source entry that was removed or replaced after it was listed.
_CONCURRENT_CHANGE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.EINVAL)


class GroupTask(NamedTuple):
    prefix: str
    group_index: int
    joined_names: str


class CloneTask(NamedTuple):
    """A directory that the destination lacks, to be cloned in one call if possible."""

    prefix: str


class DirectoryUpdate(NamedTuple):
    prefix: str
    record: DirectoryRecord
    can_clone: bool | None


class GroupUpdate(NamedTuple):
    prefix: str
    group_index: int
    group: FileGroup
    can_clone: bool | None


# A string is the prefix of a directory. A directory with several groups adds a task for each.
type SyncTask = str | GroupTask | CloneTask
type SyncUpdate = DirectoryUpdate | GroupUpdate


class SyncJob:
    def __init__(
        self,
        source_root: str,
        destination_root: str,
        previous: Manifest,
        scope: Set[str] | None,
    ) -> None:
        """Of the directories in `previous`, only those in `scope` are visited, if it is given."""
        self._scope = scope
        self._cloner = DirectoryCloner(source_root, destination_root)
        self._source_root = source_root
        self._destination_root = destination_root
        self._previous = previous
        self._copier = FileCopier()

    def visit(
        self, task: SyncTask, pending_tasks: list[SyncTask], results: list[SyncUpdate]
    ) -> int:
        if isinstance(task, CloneTask):
            return self._clone_directory(task.prefix, pending_tasks, results)
        prefix = task if isinstance(task, str) else task.prefix
        try:
            source = open_directory(f"{self._source_root}/{prefix}")
        except OSError as error:
            if error.errno not in _CONCURRENT_CHANGE_ERRNOS:
                raise
            results.append(DirectoryUpdate(prefix, UNKNOWN_DIRECTORY, None))
            return 1
        try:
            with source, open_directory_for_writing(f"{self._destination_root}/{prefix}") as copy:
                if isinstance(task, str):
                    return self._sync_directory(prefix, source, copy, pending_tasks, results)
                old_group = self._previous.get_directory(prefix).get_group(task.group_index)
                group = self._sync_group(task, old_group, source, copy)
        except OSError as error:
            name = os.path.basename(error.filename) if isinstance(error.filename, str) else ""
            raise OSError(error.errno, error.strerror, source.prefix + name) from error
        if group is not old_group:
            results.append(GroupUpdate(prefix, task.group_index, group, self._copier.can_clone))
        return task.joined_names.count("\0") + 1

    def _clone_directory(
        self, prefix: str, pending_tasks: list[SyncTask], results: list[SyncUpdate]
    ) -> int:
        records = self._cloner.clone_directory(prefix)
        results += (DirectoryUpdate(path, record, True) for path, record in records.items())
        if not records:
            os.mkdir(f"{self._destination_root}/{prefix}", 0o755)
            pending_tasks.append(prefix)
        groups = (group for record in records.values() for group in record.groups)
        return 1 + sum(len(group.list_names()) for group in groups)

    def _is_in_scope(self, prefix: str) -> bool:
        return (
            self._scope is None
            or prefix in self._scope
            or self._previous.get_directory(prefix) is UNKNOWN_DIRECTORY
        )

    def _sync_directory(
        self,
        prefix: str,
        source: OpenDirectory,
        copy: OpenDirectory,
        pending_tasks: list[SyncTask],
        results: list[SyncUpdate],
    ) -> int:
        old_record = self._previous.get_directory(prefix)
        read_time_ns = time.time_ns()
        status = os.fstat(source.fd)
        is_copy_unchanged = pack_signature(os.fstat(copy.fd)) == old_record.copy_signature
        is_unchanged = is_copy_unchanged and pack_signature(status) == old_record.source_signature
        missing_names: set[str] = set()
        if is_unchanged:
            subdirectories = old_record.subdirectories
            group_names = [group.joined_names for group in old_record.groups]
        else:
            subdirectories, file_names = source.list_entries()
            missing_names = _remove_extra_entries(copy, subdirectories, file_names)
            group_names = assign_groups(file_names, old_record.groups)
        should_clone = missing_names and not platform.IS_LINUX and self._cloner.is_supported
        for name in subdirectories:
            child_prefix = f"{prefix}{name}/"
            if name in missing_names and should_clone:
                pending_tasks.append(CloneTask(child_prefix))
            elif name in missing_names:
                os.mkdir(name, 0o755, dir_fd=copy.fd)
                pending_tasks.append(child_prefix)
            elif self._is_in_scope(child_prefix):
                pending_tasks.append(child_prefix)
        groups = [old_record.get_group(index) for index in range(len(group_names))]
        entry_count = 1
        for index, joined_names in enumerate(group_names):
            task = GroupTask(prefix, index, joined_names)
            if len(groups) > 1:
                pending_tasks.append(task)
            else:
                group = self._sync_group(task, groups[0], source, copy)
                is_unchanged &= group is groups[0]
                groups = [group]
                entry_count += joined_names.count("\0") + 1
        if not is_unchanged:
            has_pending_writes = should_clone or len(groups) > 1
            record = DirectoryRecord(
                pack_stable_signature(status, read_time_ns),
                UNKNOWN_SIGNATURE if has_pending_writes else finalize_directory(status, copy.fd),
                subdirectories,
                groups,
            )
            results.append(DirectoryUpdate(prefix, record, self._copier.can_clone))
        return entry_count

    def _sync_group(
        self, task: GroupTask, old_group: FileGroup, source: OpenDirectory, copy: OpenDirectory
    ) -> FileGroup:
        """Return `old_group` itself if no file in it differs."""
        names = task.joined_names.split("\0")
        if (
            task.joined_names == old_group.joined_names
            and read_signatures(names, source.fd) == old_group.source_signatures
            and read_signatures(names, copy.fd) == old_group.copy_signatures
        ):
            return old_group
        copy.make_writable()
        old_sources = old_group.get_signatures_by_name(Side.SOURCE)
        old_copies = old_group.get_signatures_by_name(Side.COPY)
        source_signatures, copy_signatures, external_symlinks = [], [], {}
        read_time_ns = time.time_ns()
        for name in names:
            try:
                status = os.lstat(name, dir_fd=source.fd)
                target = os.readlink(name, dir_fd=source.fd) if stat.S_ISLNK(status.st_mode) else ""
                source_signature = pack_stable_signature(status, read_time_ns)
                if (
                    name in old_sources
                    and old_sources[name] == pack_signature(status)
                    and read_signatures([name], copy.fd) == old_copies[name]
                ):
                    copy_signature = old_copies[name]
                else:
                    copy_signature = self._copy_entry(name, status, target, source, copy)
                if target and is_external_target(task.prefix, target):
                    external_symlinks[name] = target
            except OSError as error:
                if error.errno not in _CONCURRENT_CHANGE_ERRNOS:
                    raise OSError(error.errno, error.strerror, name) from error
                copy.unlink_if_present(name)
                source_signature = copy_signature = UNKNOWN_SIGNATURE
            source_signatures.append(source_signature)
            copy_signatures.append(copy_signature)
        signatures = b"".join(source_signatures), b"".join(copy_signatures)
        return FileGroup(task.joined_names, *signatures, external_symlinks)

    def _copy_entry(
        self,
        name: str,
        status: os.stat_result,
        symlink_target: str,
        source: OpenDirectory,
        copy: OpenDirectory,
    ) -> bytes:
        """Return the signature of the copy. Sockets, FIFOs and devices are not copied."""
        try:
            if symlink_target:
                return pack_signature(copy_symlink(name, symlink_target, status, copy))
            if stat.S_ISREG(status.st_mode):
                return pack_signature(self._copier.copy_regular_file(name, status, source, copy))
        except FileExistsError:
            # Never overwrite in place: the file may be a hard link into a package store.
            copy.unlink_if_present(name)
            return self._copy_entry(name, status, symlink_target, source, copy)
        copy.unlink_if_present(name)
        return UNKNOWN_SIGNATURE


def _remove_extra_entries(
    copy: OpenDirectory, subdirectories: list[str], file_names: list[str]
) -> set[str]:
    """Remove the entries that the source lacks, and return the subdirectories that are missing."""
    copy.make_writable()
    existing_subdirectories, existing_file_names = copy.list_entries()
    for name in set(existing_subdirectories).difference(subdirectories):
        remove_directory_serially(copy.prefix + name)
    for name in set(existing_file_names).difference(file_names):
        copy.unlink_if_present(name)
    return set(subdirectories).difference(existing_subdirectories)
