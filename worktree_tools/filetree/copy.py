"""Copying of one file or symlink, with its mode and timestamps."""

import os
import stat
from pathlib import Path

lazy import reflink_copy

from worktree_tools.filetree import platform
from worktree_tools.filetree.directory import OpenDirectory, open_directory
from worktree_tools.filetree.removal import remove_tree

_READ_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_CHUNK_SIZE = 1 << 24
_SPECIAL_MODE_BITS = stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX


class FileCopier:
    """Clones files until the file system refuses, then copies them. It never makes a hard link."""

    def __init__(self) -> None:
        self.can_clone: bool | None = None  # None before the first attempt.
        self._umask = os.umask(0o077)
        os.umask(self._umask)

    def copy_regular_file(
        self, name: str, status: os.stat_result, source: OpenDirectory, destination: OpenDirectory
    ) -> os.stat_result:
        """Return the status of the copy. An existing destination raises FileExistsError."""
        mode = stat.S_IMODE(status.st_mode)
        timestamps = (status.st_atime_ns, status.st_mtime_ns)
        should_clone = self.can_clone is None or (self.can_clone and status.st_size > 0)
        if should_clone and self._try_clone(source.prefix + name, destination.prefix + name):
            os.utime(name, ns=timestamps, dir_fd=destination.fd)
            copy_status = os.lstat(name, dir_fd=destination.fd)
            if copy_status.st_mode == status.st_mode:
                return copy_status
            os.chmod(name, mode, dir_fd=destination.fd)
            return os.lstat(name, dir_fd=destination.fd)
        source_fd = os.open(name, _READ_FLAGS, dir_fd=source.fd)
        try:
            destination_fd = os.open(name, _CREATE_FLAGS, mode, dir_fd=destination.fd)
            try:
                _copy_content(source_fd, destination_fd, status.st_size)
                if mode & (self._umask | _SPECIAL_MODE_BITS):
                    os.fchmod(destination_fd, mode)
                os.utime(destination_fd, ns=timestamps)
                return os.fstat(destination_fd)
            finally:
                os.close(destination_fd)
        finally:
            os.close(source_fd)

    def _try_clone(self, source_path: str, destination_path: str) -> bool:
        try:
            reflink_copy.reflink(source_path, destination_path)
        except FileExistsError, FileNotFoundError, UnicodeEncodeError:
            return False  # Specific to this path. The plain copy raises the error with its errno.
        except OSError:
            self.can_clone = False
        else:
            self.can_clone = True
        return self.can_clone


def copy_symlink(
    name: str, target: str, status: os.stat_result, destination: OpenDirectory
) -> os.stat_result:
    os.symlink(target, name, dir_fd=destination.fd)
    timestamps = (status.st_atime_ns, status.st_mtime_ns)
    os.utime(name, ns=timestamps, dir_fd=destination.fd, follow_symlinks=False)
    return os.lstat(name, dir_fd=destination.fd)


def copy_file(source: Path, destination_directory: Path) -> bool:
    """Copy a regular file under its own name, and return whether it was cloned."""
    copier = FileCopier()
    with (
        open_directory(str(source.parent)) as source_parent,
        open_directory(str(destination_directory)) as destination,
    ):
        try:
            copier.copy_regular_file(source.name, source.stat(), source_parent, destination)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(source)) from error
    return bool(copier.can_clone)


def can_clone_between(source_directory: Path, destination_directory: Path) -> bool:
    """Test cloning with a temporary file. Both directories must be writable."""
    sample_file = source_directory / f".wtt-{os.urandom(6).hex()}"
    output_directory = destination_directory / f".wtt-{os.urandom(6).hex()}"
    try:
        sample_file.write_bytes(b"x" * 8192)
        output_directory.mkdir()
        return copy_file(sample_file, output_directory)
    finally:
        sample_file.unlink(missing_ok=True)
        remove_tree(output_directory)


def _copy_content(source_fd: int, destination_fd: int, size: int) -> None:
    if platform.IS_LINUX:  # Elsewhere, sendfile writes only to sockets.
        while size > 0 and (sent_size := os.sendfile(destination_fd, source_fd, None, size)):
            size -= sent_size
    else:
        with open(destination_fd, "wb", closefd=False) as output:
            while chunk := os.read(source_fd, _CHUNK_SIZE):
                output.write(chunk)
