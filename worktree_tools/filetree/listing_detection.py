"""Detection, through its atime, of whether another process has listed a directory.

A process cannot reach an entry with an unpredictable name without listing its directory. So if
nobody has listed the directory since the entry got its name, nobody has written below the entry.
"""

import os
import sys
from pathlib import Path

from worktree_tools.filetree import platform
from worktree_tools.fs import ABSENT_ERRORS

# Older than the directory's mtime, so that a listing updates it even on a `relatime` mount.
_UNLISTED_ATIME_NS = 1_000_000_000

if sys.platform == "linux":
    _NO_ATIME_OPEN_FLAG = os.O_NOATIME
    _NO_ATIME_MOUNT_FLAGS = os.ST_NOATIME | os.ST_NODIRATIME
else:
    _NO_ATIME_OPEN_FLAG = _NO_ATIME_MOUNT_FLAGS = 0


def list_directory_undetected(directory: Path) -> list[str]:
    """Return the names in `directory`, or none if it is absent, without updating its atime."""
    try:
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | _NO_ATIME_OPEN_FLAG)
    except ABSENT_ERRORS:
        return []
    except PermissionError:  # Only the owner may use O_NOATIME.
        return os.listdir(directory)
    try:
        return os.listdir(fd)
    finally:
        os.close(fd)


def supports_listing_detection(probe_directory: Path) -> bool:
    """Test the file system by listing `probe_directory`, which must not be monitored itself."""
    if not platform.IS_LINUX:
        return False
    start_listing_detection(probe_directory)
    list_directory_undetected(probe_directory)
    ignores_own_listing = not may_have_been_listed(probe_directory)
    os.listdir(probe_directory)
    return ignores_own_listing and may_have_been_listed(probe_directory)


def start_listing_detection(directory: Path) -> None:
    os.utime(directory, ns=(_UNLISTED_ATIME_NS, directory.stat().st_mtime_ns))


def may_have_been_listed(directory: Path) -> bool:
    """Return False only if nobody has listed `directory` since `start_listing_detection`."""
    try:
        is_recording = (
            platform.IS_LINUX and not os.statvfs(directory).f_flag & _NO_ATIME_MOUNT_FLAGS
        )
        return not is_recording or directory.stat().st_atime_ns != _UNLISTED_ATIME_NS
    except ABSENT_ERRORS:
        return True
