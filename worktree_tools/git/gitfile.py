"""The files that link a work tree to its git directory, read without starting git."""

import os
import re
from contextlib import suppress
from pathlib import Path

from worktree_tools.fs import read_bytes_if_exists


def read_gitfile(work_tree: Path) -> Path | None:
    """Return the git directory that the `.git` file names, or None if `.git` is not a file."""
    return _read_path_file(work_tree / ".git", prefix="gitdir: ")


def get_common_directory(git_directory: Path) -> Path:
    return _read_path_file(git_directory / "commondir") or git_directory


def find_common_directory(work_tree: Path) -> Path | None:
    """Return the common git directory, or None if `work_tree` is not the root of a work tree."""
    git_directory = read_gitfile(work_tree) or work_tree / ".git"
    return get_common_directory(git_directory).resolve() if git_directory.exists() else None


def find_plain_work_tree(start: Path) -> list[Path] | None:
    """Return the common directory, the git directory and the work tree that contains `start`.

    This repeats git's search, and returns None wherever git might decide otherwise.
    """
    ceilings = os.environ.get("GIT_CEILING_DIRECTORIES", "").split(os.pathsep)
    ceiling_paths = {os.path.realpath(path) for path in ceilings if path}
    with suppress(OSError, ValueError):
        start = start.resolve()
        device = start.stat().st_dev
        for directory in (start, *start.parents):
            is_ceiling = directory != start and str(directory) in ceiling_paths
            if is_ceiling or directory.stat().st_dev != device:
                break
            if os.path.lexists(directory / ".git"):
                return _read_plain_work_tree(directory)
            if os.path.lexists(directory / "HEAD"):  # This may be a git directory.
                break
    return None


def _read_plain_work_tree(work_tree: Path) -> list[Path] | None:
    git_directory = read_gitfile(work_tree) or (work_tree / ".git").resolve()
    common_directory = get_common_directory(git_directory)
    owned_paths = (work_tree, work_tree / ".git", git_directory, git_directory / "HEAD")
    if any(path.stat().st_uid != os.geteuid() for path in owned_paths):
        return None
    config = (common_directory / "config").read_bytes().lower()
    has_custom_layout = re.search(rb"(?m)(^|\])\s*(worktree|bare(?! = false$))", config)
    paths = [common_directory, git_directory, work_tree]
    return None if has_custom_layout or "\n" in "".join(map(str, paths)) else paths


def _read_path_file(file: Path, prefix: str = "") -> Path | None:
    """Resolve the path that `file` contains, which may be relative to the file's directory."""
    if (content := read_bytes_if_exists(file)) is None:
        return None
    return (file.parent / os.fsdecode(content).removeprefix(prefix).rstrip("\r\n")).resolve()
