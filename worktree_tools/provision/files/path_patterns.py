"""Expansion of the globs in the config and of the patterns in `.worktreeinclude`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
lazy from fnmatch import fnmatchcase

lazy from pathspec import GitIgnoreSpec

from worktree_tools.ecosystems.directories import is_dependency_name, is_dependency_path
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.fs import convert_to_filesystem_text, read_user_text
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.storage.paths import PRIVATE_DIRECTORY_NAME

INCLUDE_FILE_NAME = ".worktreeinclude"


def expand_pattern(checkout: Path, pattern: str) -> list[str]:
    """Return the paths that the glob `pattern` matches, or the pattern itself if there are none."""
    pattern = os.path.normpath(pattern)
    is_glob = set(pattern) & set("*?[") and not os.path.lexists(checkout / pattern)
    return sorted(_match_glob(checkout, pattern.split("/"), "") if is_glob else ()) or [pattern]


def iterate_included_paths(
    checkout: Path, ignored_paths: Sequence[str], worktree_root: Path
) -> Iterator[str]:
    """Yield the paths in or below `ignored_paths` that `.worktreeinclude` matches."""
    if not (text := read_user_text(checkout / INCLUDE_FILE_NAME)):
        return
    spec = GitIgnoreSpec.from_lines(convert_to_filesystem_text(text).splitlines())
    # Git lists a directory whose whole content is ignored, and that content too.
    listed = {entry.rstrip("/") for entry in ignored_paths}
    pending = [e for e in ignored_paths if listed.isdisjoint(list_parent_paths(e.rstrip("/")))]
    negations = [line[1:].strip("/ ") for line in text.splitlines() if line.startswith("!")]
    while pending:
        entry = pending.pop()
        path = entry.rstrip("/")
        is_searchable = _is_searchable_directory(checkout, path)
        is_split = is_searchable and any("/" not in n or n.startswith(entry) for n in negations)
        is_named_directory = entry != path and entry in text
        if spec.match_file(entry) and not is_split:
            yield path
        elif (is_searchable or is_named_directory) and checkout / path != worktree_root:
            with os.scandir(checkout / path) as scan:
                pending += [entry + c.name + "/" * c.is_dir(follow_symlinks=False) for c in scan]


def _match_glob(checkout: Path, parts: list[str], prefix: str) -> Iterator[str]:
    """Match like `Path.glob`, except that `**` skips dependencies, caches and other checkouts."""
    if not parts:
        yield prefix.rstrip("/")
    elif (checkout / prefix).is_dir():
        names = [name for name in os.listdir(checkout / prefix) if name != ".git"]
        if parts[0] != "**":
            for name in names:
                if name == parts[0] or fnmatchcase(name, parts[0]):
                    yield from _match_glob(checkout, parts[1:], f"{prefix}{name}/")
            return
        yield from _match_glob(checkout, parts[1:] or ["*"], prefix)
        for name in names if parts[1:] else ():
            if _is_searchable_directory(checkout, prefix + name):
                yield from _match_glob(checkout, parts, f"{prefix}{name}/")


def _is_searchable_directory(checkout: Path, relative_path: str) -> bool:
    directory = checkout / relative_path
    return directory.is_dir(follow_symlinks=False) and not (
        directory.name == PRIVATE_DIRECTORY_NAME
        or is_dependency_name(directory.name)
        or is_cache_path(relative_path)
        or os.path.lexists(directory / ".git")
        or is_dependency_path(directory)
    )
