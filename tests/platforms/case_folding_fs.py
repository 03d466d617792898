"""A pass-through FUSE file system that ignores case and Unicode form, as APFS does by default.

Usage: python case_folding_fs.py BACKING_DIRECTORY MOUNT_POINT
"""

import functools
import os
import sys
import unicodedata

import mfusepy


@functools.cache
def fold_name(name):
    return unicodedata.normalize("NFD", name).casefold()


class CaseFoldingOperations(mfusepy.Operations):
    """The method names and signatures are those of FUSE."""

    use_ns = True

    def __init__(self, backing_directory):
        self.backing_directory = backing_directory

    def resolve_path(self, path):
        resolved = self.backing_directory
        for name in filter(None, path.split("/")):
            if not os.path.lexists(f"{resolved}/{name}"):
                matches = (n for n in os.listdir(resolved) if fold_name(n) == fold_name(name))
                name = next(matches, name)
            resolved = f"{resolved}/{name}"
        return resolved

    def getattr(self, path, fh=None):
        status = os.fstat(fh) if fh else os.lstat(self.resolve_path(path))
        fields = ("st_ino", "st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_blocks")
        times = {t: getattr(status, f"{t}_ns") for t in ("st_atime", "st_mtime", "st_ctime")}
        return {field: getattr(status, field) for field in fields} | times

    def statfs(self, path):
        status = os.statvfs(self.backing_directory)
        return {name: getattr(status, name) for name in dir(status) if name.startswith("f_")}

    def readdir(self, path, fh):
        with os.scandir(self.resolve_path(path)) as entries:
            return [(entry.name, {"st_ino": entry.inode()}, 0) for entry in entries]

    def readlink(self, path):
        return os.readlink(self.resolve_path(path))

    def mkdir(self, path, mode):
        os.mkdir(self.resolve_path(path), mode)

    def rmdir(self, path):
        os.rmdir(self.resolve_path(path))

    def unlink(self, path):
        os.unlink(self.resolve_path(path))

    def symlink(self, path, target):
        os.symlink(target, self.resolve_path(path))

    def link(self, path, existing_path):
        os.link(self.resolve_path(existing_path), self.resolve_path(path))

    def rename(self, old_path, new_path):
        os.rename(self.resolve_path(old_path), self.resolve_path(new_path))

    def chmod(self, path, mode):
        os.chmod(self.resolve_path(path), mode)

    def chown(self, path, uid, gid):
        os.lchown(self.resolve_path(path), uid, gid)

    def utimens(self, path, times=None):
        options = {"ns": times} if times else {}
        os.utime(self.resolve_path(path), follow_symlinks=False, **options)

    def truncate(self, path, length, fh=None):
        os.truncate(fh or self.resolve_path(path), length)

    def open(self, path, flags):
        return os.open(self.resolve_path(path), flags)

    def create(self, path, mode, flags):
        return os.open(self.resolve_path(path), flags, mode)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        return os.pwrite(fh, data, offset)

    def release(self, path, fh):
        os.close(fh)


if __name__ == "__main__":
    mfusepy.FUSE(
        CaseFoldingOperations(sys.argv[1]),
        sys.argv[2],
        foreground=True,
        nothreads=True,
        use_ino=True,
        entry_timeout=0,
        attr_timeout=0,
    )
