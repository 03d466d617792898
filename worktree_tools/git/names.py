"""Compare ref names and paths on file systems that ignore case or Unicode normalization."""

import os
from pathlib import Path
lazy import unicodedata

from worktree_tools.fs import ABSENT_ERRORS
from worktree_tools.git.gitfile import get_common_directory


def fold_name(name: str) -> str:
    """Return a key that is equal for all names that some file system treats as the same."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name.casefold())


def is_equivalent_path(first: Path, second: Path) -> bool:
    """Return whether two paths without symlinks are spellings of the same directory entry."""
    if first == second:
        return True
    if fold_name(str(first)) != fold_name(str(second)):
        return False
    try:
        return os.path.samestat(first.lstat(), second.lstat())
    except ABSENT_ERRORS:
        return first.name == second.name and is_equivalent_path(first.parent, second.parent)


def is_inside_directory(path: Path, directory: Path) -> bool:
    """Return whether `path` is `directory` or lies below it."""
    return is_equivalent_path(Path(*path.parts[: len(directory.parts)]), directory)


def get_stored_path(git_directory: Path, path: Path) -> Path:
    """Return the absolute `path` as its directories spell it, so that `==` can compare it."""
    if not _may_have_aliases(git_directory, str(path)):
        return path
    stored_path = Path(path.anchor)
    for name in path.parts[1:]:
        stored_path /= _get_stored_entry_name(stored_path, name)
    return stored_path


def get_stored_branch_name(git_directory: Path, name: str) -> str:
    """Return the spelling under which the branch `name` is stored.

    `git checkout Main` succeeds wherever the file system opens the loose ref `main` for it, and
    HEAD then names `Main`. Packed refs and reftables are matched exactly, so they have no aliases.
    """
    if not _may_have_aliases(git_directory, name) or ".." in name or name.startswith("/"):
        return name
    path = heads_directory = get_common_directory(git_directory) / "refs" / "heads"
    if not os.path.isfile(f"{path}/{name}"):
        return name
    for component in name.split("/"):
        path /= _get_stored_entry_name(path, component)
    stored_name = str(path.relative_to(heads_directory))
    # Git precomposes the directory entries that it reads on such a file system.
    return name if stored_name == name else unicodedata.normalize("NFC", stored_name)


def _may_have_aliases(git_directory: Path, name: str) -> bool:
    # Every git directory has `HEAD`, so `head` exists if and only if case is ignored.
    return not name.isascii() or os.path.exists(git_directory / "head")


def _get_stored_entry_name(directory: Path, name: str) -> str:
    try:
        entries = os.listdir(directory)
    except OSError:  # A directory may be traversable but not readable.
        return name
    path = directory / name
    aliases = (entry for entry in entries if is_equivalent_path(directory / entry, path))
    return name if name in entries else next(aliases, name)
