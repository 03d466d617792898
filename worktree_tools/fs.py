"""File system primitives: existence tests, optional reads, atomic writes and locks.

`Path.exists()` and `os.path.exists()` return False for a path that is merely unreadable. Here only
ENOENT and ENOTDIR mean that a path is absent, so these functions are safe in a decision to delete.
"""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from worktree_tools.errors import ErrorCode, WttError

type StrPath = str | os.PathLike[str]

ABSENT_ERRORS = (FileNotFoundError, NotADirectoryError)
MAX_USER_FILE_BYTES = 1 << 20


def stat_if_exists(path: StrPath, *, follow_symlinks: bool = False) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)
    except ABSENT_ERRORS:
        return None


def path_exists(path: StrPath, *, follow_symlinks: bool = False) -> bool:
    return stat_if_exists(path, follow_symlinks=follow_symlinks) is not None


def is_directory(path: StrPath, *, follow_symlinks: bool = True) -> bool:
    status = stat_if_exists(path, follow_symlinks=follow_symlinks)
    return status is not None and stat.S_ISDIR(status.st_mode)


def is_file(path: StrPath, *, follow_symlinks: bool = True) -> bool:
    status = stat_if_exists(path, follow_symlinks=follow_symlinks)
    return status is not None and stat.S_ISREG(status.st_mode)


def is_symlink(path: StrPath) -> bool:
    status = stat_if_exists(path)
    return status is not None and stat.S_ISLNK(status.st_mode)


def is_same_path(first: StrPath, second: StrPath) -> bool:
    """Return whether both paths name one existing file, whatever their case or Unicode form."""
    first_status = stat_if_exists(first, follow_symlinks=True)
    second_status = stat_if_exists(second, follow_symlinks=True)
    return bool(first_status and second_status and os.path.samestat(first_status, second_status))


def read_ctime_ns(path: StrPath) -> int:
    """Return the change time of `path`, or 0 if it cannot be read."""
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0


def list_directory(directory: StrPath) -> list[str]:
    """Return the names in `directory`, or an empty list if it is absent."""
    try:
        return os.listdir(directory)
    except ABSENT_ERRORS:
        return []


def read_bytes_if_exists(path: StrPath, max_bytes: int = -1) -> bytes | None:
    """Return the content of `path`, or None if it is absent or a directory."""
    try:
        with open(path, "rb") as file:
            return file.read(max_bytes)
    except (*ABSENT_ERRORS, IsADirectoryError):
        return None


def read_user_text(path: Path) -> str | None:
    """Return the text of a file that users edit, or None if it is absent."""
    data = read_bytes_if_exists(path, MAX_USER_FILE_BYTES + 1)
    return None if data is None else decode_user_text(data, path)


def decode_user_text(data: bytes, path: Path) -> str:
    """Decode `data` as UTF-8 with an optional byte-order mark. Errors name `path`."""
    if len(data) > MAX_USER_FILE_BYTES:
        message = f"{path} is larger than the limit of 1 MB."
        raise WttError(ErrorCode.TOO_LARGE, message, "Shorten it.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        message = f"{path} is not UTF-8 text (at byte {error.start})."
        raise WttError(ErrorCode.NOT_UTF_8, message, "Save it again as UTF-8.") from error


def convert_to_filesystem_text(text: str) -> str:
    """Return a string that reaches system calls as the UTF-8 bytes of `text` in every locale."""
    return os.fsdecode(text.encode())


def write_atomically(path: Path, data: bytes, mode: int | None = None) -> None:
    """Replace `path` with a new file by rename, which leaves other hard links to it unchanged.

    Parent directories are created. `mode` defaults to that of the replaced file.
    """
    if mode is None and (status := stat_if_exists(path, follow_symlinks=True)):
        mode = stat.S_IMODE(status.st_mode)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".wtt-{os.urandom(6).hex()}")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    descriptor = os.open(temporary_path, flags, 0o666 if mode is None else 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            if mode is not None:
                os.fchmod(descriptor, mode)
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def create_ignored_directory(directory: Path, mode: int = 0o700) -> Path:
    """Ensure that `directory` exists with a `.gitignore` that hides all of it, and return it."""
    if not path_exists(directory / ".gitignore"):
        directory.mkdir(mode, parents=True, exist_ok=True)
        write_atomically(directory / ".gitignore", b"*\n")
    return directory


def try_lock(descriptor: int, *, wait: bool = False, shared: bool = False) -> bool:
    """Lock an open file until it is closed, and return whether the lock was acquired."""
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, operation if wait else operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def open_lock_file(path: Path) -> Iterator[int]:
    """Yield an unlocked descriptor for `path`, for a lock that a child process will inherit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def acquire_lock(path: Path, *, wait: bool = True, shared: bool = False) -> Iterator[bool]:
    """Hold a kernel file lock for the block, and yield whether it was acquired.

    The kernel releases the lock of a killed process.
    """
    with open_lock_file(path) as descriptor:
        yield try_lock(descriptor, wait=wait, shared=shared)


def is_locked(path: Path) -> bool:
    """Return whether a process holds an exclusive lock on `path`, without creating the file."""
    try:
        with path.open("rb") as file:
            return not try_lock(file.fileno(), shared=True)
    except ABSENT_ERRORS:
        return False


def remove_empty_parents(root: Path, relative_path: str) -> None:
    """Remove the empty directories between `root` and a deleted file, as git does."""
    with suppress(OSError):
        for parent in (root / relative_path).parents[: relative_path.count("/")]:
            if parent.samefile("."):
                return
            parent.rmdir()
