"""Btrfs subvolumes. Each operation returns False where it is unsupported or not permitted."""

import fcntl
import os
import struct
from pathlib import Path

from worktree_tools.filetree import platform
from worktree_tools.filetree.directory import open_directory
from worktree_tools.fs import stat_if_exists

_SNAPSHOT_CREATE = 0x50009401
_SUBVOLUME_CREATE = 0x5000940E
_SUBVOLUME_DESTROY = 0x5000940F
_VOLUME_ARGUMENTS = struct.Struct("q4088s")  # struct btrfs_ioctl_vol_args
_SUBVOLUME_ROOT_INODE = 256


def is_subvolume(path: Path) -> bool:
    status = stat_if_exists(path)
    if status is None or status.st_ino != _SUBVOLUME_ROOT_INODE:
        return False
    parent_status = stat_if_exists(path.parent, follow_symlinks=True)
    return parent_status is not None and status.st_dev != parent_status.st_dev


def create_subvolume(path: Path) -> bool:
    return _call_ioctl(_SUBVOLUME_CREATE, path)


def snapshot_subvolume(source: Path, destination: Path) -> bool:
    """Create a writable snapshot, in which inode numbers and ctimes equal those of `source`."""
    try:
        with open_directory(str(source)) as directory:
            return _call_ioctl(_SNAPSHOT_CREATE, destination, directory.fd)
    except FileNotFoundError:
        return False


def destroy_subvolume(path: Path) -> bool:
    """Delete a subvolume at once. This needs root, or the mount option user_subvol_rm_allowed."""
    return _call_ioctl(_SUBVOLUME_DESTROY, path)


def _call_ioctl(request: int, path: Path, source_fd: int = 0) -> bool:
    if not platform.IS_LINUX:
        return False
    arguments = bytearray(_VOLUME_ARGUMENTS.pack(source_fd, os.fsencode(path.name)))
    try:
        with open_directory(str(path.parent)) as parent:
            fcntl.ioctl(parent.fd, request, arguments)
    except OSError:
        return False
    return True
