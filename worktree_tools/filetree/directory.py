"""Directory file descriptors, which avoid a full path lookup for each entry."""

import os
import stat
from typing import NamedTuple

from worktree_tools.filetree.signature import pack_signature

_OPEN_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class OpenDirectory(NamedTuple):
    """A context manager that closes `fd`. `prefix` is the path with a trailing slash."""

    fd: int
    prefix: str

    def __enter__(self) -> OpenDirectory:
        return self

    def __exit__(self, *exception_info: object) -> None:
        os.close(self.fd)

    def list_entries(self) -> tuple[list[str], list[str]]:
        """Return the names of the subdirectories, and the names of all other entries."""
        subdirectories: list[str] = []
        file_names: list[str] = []
        with os.scandir(self.fd) as entries:
            for entry in entries:
                is_directory = entry.is_dir(follow_symlinks=False)
                (subdirectories if is_directory else file_names).append(entry.name)
        return subdirectories, file_names

    def unlink_if_present(self, name: str) -> None:
        try:
            os.unlink(name, dir_fd=self.fd)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.prefix + name) from error

    def make_writable(self) -> None:
        if os.fstat(self.fd).st_mode & 0o700 != 0o700:
            os.fchmod(self.fd, 0o700)


def open_directory(path: str) -> OpenDirectory:
    """Open a directory. A symlink to a directory raises OSError."""
    path = path.rstrip("/")
    return OpenDirectory(os.open(path or "/", _OPEN_FLAGS), f"{path}/")


def open_directory_for_writing(path: str) -> OpenDirectory:
    """Open a directory that we own, first granting read permission if it is missing."""
    try:
        return open_directory(path)
    except PermissionError:
        os.chmod(path, 0o700)
        return open_directory(path)


def finalize_directory(source_status: os.stat_result, copy_fd: int) -> bytes:
    """Apply the source's mode and timestamps after the last write, and return the signature."""
    os.utime(copy_fd, ns=(source_status.st_atime_ns, source_status.st_mtime_ns))
    copy_status = os.fstat(copy_fd)
    if copy_status.st_mode != source_status.st_mode:
        os.fchmod(copy_fd, stat.S_IMODE(source_status.st_mode))
        copy_status = os.fstat(copy_fd)
    return pack_signature(copy_status)
