"""Compare files with the blobs of a commit, and read those blobs, byte for byte."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from worktree_tools.git.runner import Git, GitError, encode_lines

_SYMLINK_MODE = "120000"
_CHUNK_BYTES = 1 << 20
_PATHS_PER_PROCESS = 200


class TreeFile(NamedTuple):
    object_id: str
    is_symlink: bool


def list_tree_files(git: Git, commit: str) -> dict[str, TreeFile]:
    """Return the regular files and symlinks of `commit` by path."""
    files = {}
    for field in git.run("ls-tree", "-r", "-z", "--full-tree", commit).fields:
        description, path = field.split("\t", 1)
        mode, object_type, object_id = description.split(" ")
        if object_type == "blob":
            files[path] = TreeFile(object_id, mode == _SYMLINK_MODE)
    return files


def is_equal_to_blob(path: str, status: os.stat_result, blob: TreeFile) -> bool:
    """Return whether the file at `path`, with the lstat `status`, has exactly the blob's bytes."""
    header = b"blob %d\0" % status.st_size
    digest = hashlib.new("sha1" if len(blob.object_id) == 40 else "sha256", header)
    if blob.is_symlink and stat.S_ISLNK(status.st_mode):
        digest.update(os.fsencode(os.readlink(path)))
    elif not blob.is_symlink and stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    else:
        return False
    return digest.hexdigest() == blob.object_id


def hash_filtered_files(git: Git, paths: Sequence[str]) -> list[str]:
    """Return the blob id of each file after line-ending conversion and clean filters."""
    batches = (paths[i : i + _PATHS_PER_PROCESS] for i in range(0, len(paths), _PATHS_PER_PROCESS))
    return [*git.run("hash-object", "--", *batch).lines for batch in batches]


def export_blobs(git: Git, object_ids: Sequence[str], output_path: Path) -> Iterator[None]:
    """Write each blob to `output_path` in turn, and yield after each."""
    args = ("cat-file", "--buffer", "--batch=%(objectsize)")
    with tempfile.TemporaryFile() as request:
        request.write(encode_lines(object_ids))
        request.seek(0)
        with git.start(*args, stdin=request).process as process:
            assert process.stdout
            for object_id in object_ids:
                size = process.stdout.readline().strip()
                if not (size.isdigit() and _copy_bytes(process.stdout, output_path, int(size))):
                    raise GitError(args, f"The blob {object_id} cannot be read.")
                yield


def refresh_index(git: Git) -> None:
    """Update the index's stat data, so that `git status` need not hash unchanged files."""
    git.run("update-index", "-q", "--unmerged", "--refresh", allowed_statuses=None, detached=True)


def _copy_bytes(stream: IO[bytes], output_path: Path, byte_count: int) -> bool:
    """Copy `byte_count` bytes, and return whether a newline follows them, as git writes it."""
    with output_path.open("wb") as file:
        while byte_count and (chunk := stream.read(min(byte_count, _CHUNK_BYTES))):
            byte_count -= file.write(chunk)
    return stream.read(1) == b"\n"
