"""Find conflicts among worktrees and with the target, including their uncommitted changes.

Paths select the pairs that may conflict, git merges those, and each result is cached until either
side changes. No index, ref or object of the repository is written.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from worktree_tools.git.status import StatusEntry
from worktree_tools.git.worktrees import Worktree
from worktree_tools.hashing import hash_values
from worktree_tools.parallel.participants import (
    Participant,
    has_shared_fork_point,
    list_participants,
    load_statuses,
    read_stat_signature,
)
from worktree_tools.parallel.trial_merges import Conflict, ConflictKind, Pair, compare_pairs
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
from worktree_tools.storage.cache import FingerprintCache

# The pairs that are merged before results are saved, and at most for one `wtt list`.
_BATCH_PAIR_COUNT = 400
_CONFLICTS_CODEC = records.define_sequence(
    records.define_record(
        Conflict,
        branches=("branches", records.define_sequence(records.STRING)),
        path=("path", records.STRING),
        kind=("kind", records.define_enum(ConflictKind)),
        lines=("lines", records.define_sequence(records.define_sequence(records.INTEGER))),
        is_inherited=("inherited", records.BOOLEAN),
        target_blob=("blob", records.define_optional(records.STRING)),
    )
)


def find_all_conflicts(
    snapshot: RepositorySnapshot, worktree: Worktree | None = None
) -> list[Conflict]:
    """Return what merging each pair would give, or each pair that includes `worktree`."""
    participants = list_participants(snapshot)
    load_statuses(participants)
    pairs = [
        (first, second)
        for first, second in itertools.combinations(participants, 2)
        if worktree in (None, first.worktree, second.worktree)
        and (_may_interact(snapshot, first, second) or _may_inherit(snapshot, first, second))
    ]
    return _combine_results(snapshot, _compare_with_cache(snapshot, pairs, is_complete=True))


class ConflictSummary(NamedTuple):
    has_base_conflicts: bool | None = False  # Of its commits. None if git cannot determine it.
    siblings: Sequence[str] = ()  # The worktrees whose own changes conflict with its own.
    is_complete: bool = True  # False if it has not been compared with every sibling.


def summarize_conflicts(
    snapshot: RepositorySnapshot, known_statuses: Mapping[Worktree, Sequence[StatusEntry]]
) -> dict[Worktree, ConflictSummary]:
    """Summarize each worktree's conflicts, with a bounded number of new trial merges."""
    participants = list_participants(snapshot)
    load_statuses(participants, known_statuses)
    worktrees = {p: p.worktree for p in participants if p.worktree and p.change_set.paths}
    # These have no worktree, so that only commits are compared.
    branches = {p.name: Participant(p.name, p.commit, p.fork_point) for p in participants}
    base_pairs = {}
    for own in worktrees:
        if own.fork_point.own_commits and own.fork_point.behind_count:
            branches[own.name].base_commit = own.base_commit
            base_name = own.fork_point.base_branch or snapshot.target
            base_pairs[own] = (branches[own.name], branches[base_name])
    pairs = [p for p in itertools.combinations(worktrees, 2) if _may_interact(snapshot, *p)]
    results = _compare_with_cache(snapshot, [*base_pairs.values(), *pairs], is_complete=False)
    siblings: dict[Participant, list[str]] = {own: [] for own in worktrees}
    for first, second in filter(results.get, pairs):
        conflicts = results[first, second]
        if any(c.kind is ConflictKind.CONFLICT and not c.is_inherited for c in conflicts):
            siblings[first].append(second.name)
            siblings[second].append(first.name)
    incomplete = {*pair for pair in pairs if pair not in results}
    summaries = {}
    for own, worktree in worktrees.items():
        base_conflicts = results.get(base_pairs[own]) if own in base_pairs else ()
        has_conflicts = any(c.kind is ConflictKind.CONFLICT for c in base_conflicts or ())
        summaries[worktree] = ConflictSummary(
            None if base_conflicts is None else has_conflicts,
            sorted(siblings[own]),
            own not in incomplete,
        )
    return summaries


def find_worktree_conflicts(snapshot: RepositorySnapshot, worktree: Worktree) -> list[Conflict]:
    """Return the conflicts and overlaps of the worktree's own changes, with its name first."""
    participants = list_participants(snapshot)
    own = next((p for p in participants if p.worktree == worktree), None)
    load_statuses([own] if own else [])
    if own is None or not own.change_set.paths:
        return []
    _load_relevant_statuses(snapshot, own, [p for p in participants if p is not own])
    pairs = [
        pair
        for pair in itertools.combinations(participants, 2)
        if own in pair and _may_interact(snapshot, *pair)
    ]
    results = _compare_with_cache(snapshot, pairs, is_complete=False)
    return [
        conflict._replace(branches=sorted(conflict.branches, key=lambda name: name != own.name))
        for conflict in _combine_results(snapshot, results)
        if not conflict.is_inherited
    ]


def _load_relevant_statuses(
    snapshot: RepositorySnapshot, own: Participant, siblings: Sequence[Participant]
) -> None:
    """Scan no sibling that had not changed the paths of `own`, if those look the same there.

    This runs at the start of each turn of an agent, where a scan of every worktree is too slow.
    """
    cache = FingerprintCache(snapshot.database, "conflicts", _CONFLICTS_CODEC)
    paths = sorted(own.change_set.paths | own.change_set.directories)
    subjects, fingerprints = {p: f"{own.name} scans {p.name}" for p in siblings if p.worktree}, {}
    for sibling, subject in subjects.items():
        root = sibling.worktree and sibling.worktree.path
        signatures = [read_stat_signature(f"{root}/{path}") for path in paths]
        fingerprints[subject] = hash_values(
            own.commit, own.status, paths, sibling.commit, signatures
        )
    unaffected = cache.get_all(fingerprints)
    scanned = [sibling for sibling in subjects if subjects[sibling] not in unaffected]
    load_statuses(scanned)
    scanned = [
        p for p in scanned if p.is_scannable and not own.change_set.may_interact_with(p.change_set)
    ]
    cache.put_all(fingerprints, {subjects[sibling]: () for sibling in scanned})


def _may_interact(snapshot: RepositorySnapshot, first: Participant, second: Participant) -> bool:
    """Return whether the own changes of a pair need a trial merge. Worktrees come first."""
    if second.worktree:
        return first.change_set.may_interact_with(second.change_set)
    is_base = second.name in (snapshot.target, first.fork_point.base_branch)
    has_moved = second.commit != first.fork_point.commit and first.name != second.name
    return bool(first.worktree and is_base and has_moved and first.change_set.paths)


def _may_inherit(snapshot: RepositorySnapshot, first: Participant, second: Participant) -> bool:
    """Return whether the pair's merge base may differ from either side's fork point."""
    are_tasks = (
        first.worktree and second.worktree and snapshot.target not in (first.name, second.name)
    )
    return bool(are_tasks) and not has_shared_fork_point(first, second)


def _compare_with_cache(
    snapshot: RepositorySnapshot, pairs: Sequence[Pair], *, is_complete: bool
) -> dict[Pair, Sequence[Conflict]]:
    """Without `is_complete`, merge only one batch, and download nothing for a partial clone."""
    cache = FingerprintCache(snapshot.database, "conflicts", _CONFLICTS_CODEC)
    subjects = {
        (a, b): f"{a.name} {bool(a.worktree)} {b.name} {bool(b.worktree)}" for a, b in pairs
    }
    fingerprints = {subjects[a, b]: a.fingerprint + b.fingerprint for a, b in pairs}
    results = cache.get_all(fingerprints)
    uncached_pairs = [pair for pair in pairs if subjects[pair] not in results]
    for batch in itertools.batched(uncached_pairs, _BATCH_PAIR_COUNT, strict=False):
        computed = compare_pairs(snapshot.source_git, batch, allow_fetch=is_complete)
        new_results = {subjects[pair]: conflicts for pair, conflicts in computed.items()}
        cache.put_all(fingerprints, new_results)
        results |= new_results
        if not is_complete:
            break
    return {pair: results[subjects[pair]] for pair in pairs if subjects[pair] in results}


def _combine_results(
    snapshot: RepositorySnapshot, results: Mapping[Pair, Sequence[Conflict]]
) -> list[Conflict]:
    # The target and its worktree have one name. The former comes later, and replaces the latter.
    conflicts: dict[tuple[str, ...], Conflict] = {}
    for (first, second), pair_conflicts in results.items():
        is_with_target = second.name == snapshot.target and not second.worktree
        names = sorted((first.name, second.name), key=lambda name: (name == snapshot.target, name))
        for conflict in pair_conflicts:
            key = (*names, conflict.path)
            if key not in conflicts or conflict.kind is ConflictKind.CONFLICT:
                conflicts[key] = conflict._replace(branches=names, is_with_target=is_with_target)
    return [conflicts[key] for key in sorted(conflicts)]
