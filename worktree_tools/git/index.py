"""Query the index and the ignore rules, including the changes that `git status` omits."""

import itertools
import os
from bisect import bisect_left
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from worktree_tools.git.diff import GITLINK_MODE, RAW_DIFF_OPTIONS, parse_raw_diff
from worktree_tools.git.runner import (
    Git,
    GitResult,
    PendingResult,
    build_config_options,
    encode_fields,
)

_LIST_ENTRIES = ("ls-files", "-z", "--stage", "-v", "--")
_PLAIN_INDEX = build_config_options(
    "core.ignoreStat=false", "core.sparseCheckout=false", "core.fsmonitor=false"
)
_MAX_PATH_ARGUMENT_COUNT = 200


class IndexEntry(NamedTuple):
    tag: str  # `H`, unless a flag hides the file from `git status`.
    mode: str
    object_id: str
    path: str

    @property
    def is_submodule(self) -> bool:
        return self.mode == GITLINK_MODE


class TrackedPathSet:
    """Contains each tracked file, and each directory that has one below it."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = sorted(paths)

    def __contains__(self, path: str) -> bool:
        prefix = f"{path}/"
        return self._find_next_path(path) == path or self._find_next_path(prefix).startswith(prefix)

    def _find_next_path(self, path: str) -> str:
        index = bisect_left(self.paths, path)
        return self.paths[index] if index < len(self.paths) else ""


def list_index_entries(git: Git, *pathspecs: str) -> list[IndexEntry]:
    return _parse_index_entries(git.run(*_LIST_ENTRIES, *pathspecs))


def start_tracked_listing(git: Git) -> PendingResult[TrackedPathSet]:
    return PendingResult(git.start("ls-files", "-z"), lambda result: TrackedPathSet(result.fields))


def start_untracked_listing(git: Git, *options: str) -> PendingResult[list[str]]:
    """List untracked paths, ignored or not. A directory is not entered, and ends with a slash."""
    process = git.start("ls-files", "-z", "--others", "--directory", *options)
    return PendingResult(process, lambda result: result.fields)


def start_ignored_listing(git: Git) -> PendingResult[list[str]]:
    return start_untracked_listing(git, "--ignored", "--exclude-standard")


def select_ignored_paths(git: Git, paths: Iterable[str]) -> set[str]:
    """Return the `paths` that an ignore rule matches. End a directory with a slash."""
    # The `./` prevents a leading colon from being parsed as pathspec magic.
    if not (query := encode_fields(f"./{path}" for path in paths)):
        return set()
    args = ("check-ignore", "--no-index", "-z", "--stdin")
    return {path[2:] for path in git.run(*args, stdin=query, allowed_statuses=(0, 1)).fields}


def is_path_staged(git: Git, path: str) -> bool:
    args = ("diff-index", "--cached", "--quiet", "HEAD", "--", f":(literal){path}")
    return git.run(*args, allowed_statuses=None).status == 1


def list_hidden_edits(git: Git, entries: Iterable[IndexEntry]) -> list[str]:
    """Return the modified files that are marked skip-worktree or assume-unchanged."""
    index_info = encode_fields(
        f"{entry.mode} {entry.object_id}\t{entry.path}"
        for entry in entries
        if entry.tag == "h" or (entry.tag in "Ss" and os.path.lexists(git.directory / entry.path))
    )
    if not index_info:
        return []
    with git.temporary_index() as indexed_git:
        indexed_git.run(*_PLAIN_INDEX, "update-index", "-z", "--index-info", stdin=index_info)
        return list_modified_paths(indexed_git)


def list_modified_paths(git: Git) -> list[str]:
    """Refresh a temporary index, and return the paths whose files differ from it."""
    git.run(*_PLAIN_INDEX, "update-index", "-q", "--refresh", allowed_statuses=(0, 1))
    return git.run(*_PLAIN_INDEX, "diff-files", "--name-only", "-z").fields


def list_filtered_paths(git: Git) -> list[str]:
    """Return the files of which a clean filter stores only a part, such as stripped notebooks."""
    # LFS stores the whole file.
    exclusions = (f":(exclude,attr:{state})" for state in ("!filter", "-filter", "filter=lfs"))
    entries = [
        entry
        for entry in list_index_entries(git, ".", *exclusions)
        if entry.mode.startswith("100") and os.path.isfile(git.directory / entry.path)
    ]
    object_ids: list[str] = []
    for batch in itertools.batched(entries, _MAX_PATH_ARGUMENT_COUNT, strict=False):
        paths = (entry.path for entry in batch)
        object_ids += git.run("hash-object", "--no-filters", "--", *paths).lines
    pairs = zip(entries, object_ids, strict=True)
    return [entry.path for entry, object_id in pairs if object_id != entry.object_id]


def write_pending_commit_tree(git: Git) -> str:
    """Write the tree of the commit in progress. `git commit -a` uses a separate index for it."""
    if index_file := os.environ.get("GIT_INDEX_FILE"):
        git = git._replace(index_file=Path(index_file).absolute())
    return git.run("write-tree").text


def copy_staged_changes(source_git: Git, destination_git: Git, base: str) -> None:
    """Stage in one worktree what another has staged since `base`, except for conflicts."""
    options = (*RAW_DIFF_OPTIONS, "--ita-invisible-in-index")
    changes = parse_raw_diff(source_git.run("diff-index", "--cached", *options, base, "--"))
    index_info = encode_fields(
        f"{change.mode} {change.object_id}\t{change.path}"
        for change in changes
        if change.code != "U"
    )
    if index_info:
        destination_git.run("update-index", "-z", "--index-info", stdin=index_info)


def _parse_index_entries(result: GitResult) -> list[IndexEntry]:
    rows = (field.split("\t", 1) for field in result.fields)
    return [IndexEntry._make([*metadata.split(" ")[:3], path]) for metadata, path in rows]
