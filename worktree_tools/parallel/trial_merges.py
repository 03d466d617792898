"""Merge pairs of participants in a temporary object store, and describe the results."""

import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from functools import cache, lru_cache
from types import ModuleType
from typing import NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor

from worktree_tools.formatting import format_truncated_list
from worktree_tools.git.graph import CommitGraph, collect_ancestors
from worktree_tools.git.runner import Git
from worktree_tools.parallel.participants import ChangeSet, Participant, has_shared_fork_point
lazy from worktree_tools.git.diff import diff_trees
lazy from worktree_tools.git.merge import list_conflict_paths, merge_commit_pairs, merge_commits
lazy from worktree_tools.git.objects import (
    ObjectInfo,
    format_temporary_commit,
    read_object_info,
    read_objects,
    write_commits,
)
lazy from worktree_tools.git.snapshots import write_status_snapshot

type Pair = tuple[Participant, Participant]
type LineRange = tuple[int, int]  # The first and the last line, counted from 1.

_MAX_DIFFED_FILE_BYTES = 2 * 10**6
# A larger untracked file is compared only if another participant has the same path.
_MAX_UNTRACKED_FILE_BYTES = 10**7


class ConflictKind(StrEnum):
    CONFLICT = "conflict"  # Git's merge would fail.
    OVERLAP = "overlap"  # Both changed the file, and it merges cleanly.


class Conflict(NamedTuple):
    branches: Sequence[str]  # Two names. The target is always the second.
    path: str
    kind: ConflictKind
    lines: Sequence[Sequence[int]]  # First and last lines, in the merge base's version of the file.
    is_inherited: bool  # One side has the change only from the target or from its base.
    target_blob: str | None  # The second side's version, if that is a branch and not a worktree.
    is_with_target: bool = False

    @property
    def line_summary(self) -> str:
        ranges = [str(first) if first == last else f"{first}-{last}" for first, last in self.lines]
        return format_truncated_list(ranges)

    @property
    def location(self) -> str:
        return f"{self.path}:{self.line_summary}" if self.lines else self.path


class _Hunk(NamedTuple):
    start: int  # The index of the first replaced line, or of the line after an insertion.
    end: int
    new_lines: tuple[bytes, ...]


class _TrialMerge(NamedTuple):
    revisions: tuple[str, str, str]  # The merge base, and each side with its uncommitted changes.
    kinds: Mapping[str, ConflictKind]  # For an overlap, only if both sides turn out to differ.


def compare_pairs(
    git: Git, pairs: Sequence[Pair], *, allow_fetch: bool
) -> dict[Pair, list[Conflict]]:
    """Without `allow_fetch`, omit the pairs for which a partial clone lacks objects."""
    with git.temporary_objects() as git:
        trials = _run_trial_merges(git, pairs, allow_fetch)
        names = {
            (pair, path): [f"{revision}:{path}" for revision in trial.revisions]
            for pair, trial in trials.items()
            for path in trial.kinds
            if path != "."
        }
        objects = read_object_info(
            git, (*triple for triple in names.values()), allow_fetch=allow_fetch
        )
        versions = {key: [objects.get(name) for name in triple] for key, triple in names.items()}
        for (pair, path), (base, *sides) in list(versions.items()):
            if trials[pair].kinds[path] is ConflictKind.OVERLAP and base in sides:
                del versions[pair, path]
        diffable_versions = filter(_is_diffable, versions.values())
        blobs = read_objects(
            git, (v.object_id for triple in diffable_versions for v in triple if v)
        )
    return {
        pair: [
            _build_conflict(pair, path, kind, versions.get((pair, path), [None] * 3), blobs)
            for path, kind in sorted(trial.kinds.items())
            if kind is ConflictKind.CONFLICT or (pair, path) in versions
        ]
        for pair, trial in trials.items()
    }


def _run_trial_merges(
    git: Git, pairs: Sequence[Pair], allow_fetch: bool
) -> dict[Pair, _TrialMerge]:
    trees = _write_trees(git, pairs)
    tips = {side for pair in pairs if not has_shared_fork_point(*pair) for side in pair}
    commits_in_graph = (*(p.commit, p.fork_point.commit, _get_replacement(p)) for p in tips)
    graph = CommitGraph(git, filter(None, commits_in_graph))

    def find_replaced(own: Participant, other: Participant) -> tuple[str, ...]:
        """Return the fork point of `other`, if `own` has a commit that replaces it."""
        commit, replacement = other.fork_point.excluded_commit, _get_replacement(other)
        if not commit or commit in collect_ancestors(graph.parents, own.commit):
            return ()
        is_replaced = replacement and graph.contains(own.commit, replacement)
        return (commit,) if is_replaced or other.fork_point.has_dropped_commits else ()

    sides = [
        (own, find_replaced(own, other)) for pair in pairs for own, other in (pair, pair[::-1])
    ]
    commits = write_commits(
        git,
        {
            (own, replaced): format_temporary_commit(trees[own], [own.commit, *replaced])
            for own, replaced in sides
        },
    )
    commit_pairs = [(commits[a], commits[b]) for a, b in zip(sides[::2], sides[1::2], strict=True)]
    merges = merge_commit_pairs(git, commit_pairs, allow_fetch=allow_fetch)
    trials = {}
    for (first, second), commit_pair, merge in zip(pairs, commit_pairs, merges, strict=True):
        if merge is None and not allow_fetch:
            continue
        merge = merge or merge_commits(git, *commit_pair)  # This raises with git's explanation.
        replaced = (*find_replaced(first, second), *find_replaced(second, first))
        base = replaced[0] if replaced else first.fork_point.commit
        if not replaced and not has_shared_fork_point(first, second):
            base = graph.find_merge_base(first.commit, second.commit)
        is_base = second.worktree is None
        shared_files = (
            first.changed_files if is_base else first.changed_files & second.changed_files
        )
        # Two new migrations merge cleanly, but usually claim the same number or predecessor.
        if directories := first.migration_directories:
            changes = diff_trees(git, base, second.commit) if is_base and base else ()
            added = ChangeSet((change.path, change.code) for change in changes)
            shared_files = shared_files | directories & (
                added.migration_directories | second.migration_directories
            )
        kinds = dict.fromkeys(shared_files, ConflictKind.OVERLAP)
        kinds |= dict.fromkeys(list_conflict_paths(merge), ConflictKind.CONFLICT)
        trials[first, second] = _TrialMerge((base or first.commit, *commit_pair), kinds)
    return trials


def _get_replacement(participant: Participant) -> str | None:
    """Return a commit that has the changes up to the participant's fork point."""
    return participant.fork_point.merge_commit or participant.base_commit


def _write_trees(git: Git, pairs: Iterable[Pair]) -> dict[Participant, str]:
    partners: dict[Participant, list[Participant]] = {}
    for first, second in pairs:
        partners.setdefault(first, []).append(second)
        partners.setdefault(second, []).append(first)

    def write_tree(participant: Participant) -> str | None:
        if not participant.worktree or not participant.uncommitted_files:
            return None
        worktree_git = participant.worktree.git._replace(object_directory=git.object_directory)
        entries = [
            entry
            for entry in participant.uncommitted_files
            if entry.code != "??"
            or _is_small_and_readable(f"{worktree_git.directory}/{entry.path}")
            or any(entry.path in partner.changed_files for partner in partners[participant])
        ]
        return write_status_snapshot(worktree_git, entries)

    with ThreadPoolExecutor() as executor:
        trees = executor.map(write_tree, partners)
        head_trees = read_object_info(git, (f"{own.commit}^{{tree}}" for own in partners))
        return {
            participant: tree or head_trees[f"{participant.commit}^{{tree}}"].object_id
            for participant, tree in zip(partners, trees, strict=True)
        }


def _is_small_and_readable(path: str) -> bool:
    try:
        size = os.lstat(path).st_size
    except OSError:
        return False
    return size <= _MAX_UNTRACKED_FILE_BYTES and (os.access(path, os.R_OK) or os.path.islink(path))


def _is_diffable(versions: Sequence[ObjectInfo | None]) -> bool:
    return versions[0] is not None and all(
        version.object_type == "blob" and version.size <= _MAX_DIFFED_FILE_BYTES
        for version in versions
        if version
    )


def _build_conflict(
    pair: Pair,
    path: str,
    kind: ConflictKind,
    versions: Sequence[ObjectInfo | None],
    blobs: Mapping[str, bytes],
) -> Conflict:
    lines = []
    if _is_diffable(versions):
        base, ours, theirs = (blobs[version.object_id] if version else b"" for version in versions)
        lines = _find_changed_lines(base, ours, theirs, conflicting=kind is ConflictKind.CONFLICT)
    is_inherited = any(
        participant.worktree and version != versions[0] and not participant.has_changed_path(path)
        for participant, version in zip(pair, versions[1:], strict=True)
    )
    blob = versions[2].object_id if versions[2] and pair[1].worktree is None else None
    return Conflict((pair[0].name, pair[1].name), path, kind, lines, is_inherited, blob)


def _find_changed_lines(
    base: bytes, ours: bytes, theirs: bytes, *, conflicting: bool
) -> list[LineRange]:
    """Return the lines of `base` that either side changes, or only those where they conflict."""
    our_hunks, their_hunks = _compute_hunks(base, ours), _compute_hunks(base, theirs)
    hunks = our_hunks | their_hunks
    if conflicting:
        # Git also treats changes to adjacent lines as a conflict, but not identical changes.
        hunks = {
            *(first, second)
            for first in our_hunks - their_hunks
            for second in their_hunks - our_hunks
            if first.start <= second.end and second.start <= first.end
        } or hunks
    return _join_ranges((max(1, min(hunk.start + 1, hunk.end)), max(1, hunk.end)) for hunk in hunks)


@lru_cache(maxsize=16)
def _compute_hunks(old: bytes, new: bytes) -> set[_Hunk]:
    hunks, new_lines = set(), new.split(b"\n")
    for hunk in _import_pygit2().Patch.create_from(old, new, context_lines=0).hunks:
        start = hunk.old_start - 1 if hunk.old_lines else hunk.old_start
        replacement = new_lines[hunk.new_start - 1 : hunk.new_start - 1 + hunk.new_lines]
        hunks.add(_Hunk(start, start + hunk.old_lines, tuple(replacement)))
    return hunks


def _join_ranges(ranges: Iterable[LineRange]) -> list[LineRange]:
    joined: list[LineRange] = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(last, joined[-1][1]))
        else:
            joined.append((first, last))
    return joined


@cache
def _import_pygit2() -> ModuleType:
    """The import raises unless OpenSSL finds a location for CA certificates. None is read here."""
    user_directory = os.environ.get("SSL_CERT_DIR")
    os.environ["SSL_CERT_DIR"] = os.sep
    try:
        return importlib.import_module("pygit2")
    finally:
        del os.environ["SSL_CERT_DIR"]
        if user_directory is not None:
            os.environ["SSL_CERT_DIR"] = user_directory
