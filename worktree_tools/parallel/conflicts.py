"""Find conflicts among worktrees and with the target, including their uncommitted changes.

Paths select the pairs that may conflict, git merges those, and each result is cached until either
side changes. No index, ref or object of the repository is written.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from worktree_tools.git.status import StatusEntry
from worktree_tools.git.worktrees import Worktree
from worktree_tools.hashing import hash_values
from worktree_tools.parallel.fingerprints import (
    FingerprintCache,
    read_stat_signatures,
)
from worktree_tools.parallel.participants import (
    ChangeSet,
    Participant,
    has_shared_fork_point,
    list_participants,
    load_statuses,
)
from worktree_tools.parallel.results import Conflict, ConflictKind
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
lazy from worktree_tools.parallel.trial_merges import Pair, compare_pairs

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
    return _compare_with_cache(snapshot, pairs, allow_fetch=True)


def find_sibling_conflicts(
    snapshot: RepositorySnapshot, known_statuses: Mapping[Worktree, Sequence[StatusEntry]]
) -> list[Conflict]:
    """Return the conflicts between the worktrees' own changes."""
    participants = [p for p in list_participants(snapshot) if p.worktree]
    load_statuses(participants, known_statuses)
    active_participants = [p for p in participants if p.change_set.paths]
    pairs = [
        p for p in itertools.combinations(active_participants, 2) if _may_interact(snapshot, *p)
    ]
    conflicts = _compare_with_cache(snapshot, pairs, allow_fetch=False)
    return [c for c in conflicts if c.kind is ConflictKind.CONFLICT and not c.is_inherited]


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
    return [
        conflict._replace(branches=sorted(conflict.branches, key=lambda name: name != own.name))
        for conflict in _compare_with_cache(snapshot, pairs, allow_fetch=False)
        if not conflict.is_inherited
    ]


def _load_relevant_statuses(
    snapshot: RepositorySnapshot, own: Participant, siblings: Iterable[Participant]
) -> None:
    """Skip each sibling that had not changed the paths of `own`, if those look the same there."""
    cache = FingerprintCache(snapshot.database, "unaffected-siblings", records.BOOLEAN)
    paths = sorted(own.change_set.paths | own.change_set.directories)
    own_changes = (own.commit, own.status)
    fingerprints = {}
    for sibling in siblings:
        if sibling.worktree:
            signatures = read_stat_signatures(sibling.worktree.path, paths)
            fingerprint = hash_values(own_changes, paths, sibling.commit, signatures)
            is_committed = own.change_set.may_interact_with(
                ChangeSet(sibling.history.changes.items())
            )
            if is_committed or not cache.get((own.name, sibling.name), fingerprint):
                fingerprints[sibling] = fingerprint
    load_statuses(fingerprints)
    cache.put_all(
        {
            (own.name, sibling.name): (fingerprint, True)
            for sibling, fingerprint in fingerprints.items()
            if sibling.is_scannable and not own.change_set.may_interact_with(sibling.change_set)
        }
    )


def _may_interact(snapshot: RepositorySnapshot, first: Participant, second: Participant) -> bool:
    """Return whether the own changes of a pair need a trial merge. Worktrees come first."""
    if second.worktree:
        return first.change_set.may_interact_with(second.change_set)
    is_base = second.name in (snapshot.target, first.history.base_branch)
    has_moved = second.commit != first.history.fork_point and first.name != second.name
    return bool(first.worktree and is_base and has_moved and first.change_set.paths)


def _may_inherit(snapshot: RepositorySnapshot, first: Participant, second: Participant) -> bool:
    """Return whether the pair's merge base may differ from either side's fork point."""
    are_tasks = (
        first.worktree and second.worktree and snapshot.target not in (first.name, second.name)
    )
    return bool(are_tasks) and not has_shared_fork_point(first, second)


def _compare_with_cache(
    snapshot: RepositorySnapshot, pairs: Sequence[Pair], *, allow_fetch: bool
) -> list[Conflict]:
    cache = FingerprintCache(snapshot.database, "pair-conflicts", _CONFLICTS_CODEC)
    subjects = {(a, b): (a.name, b.name, bool(b.worktree)) for a, b in pairs}
    fingerprints = {(a, b): hash_values(a.fingerprint, b.fingerprint) for a, b in pairs}
    results = {pair: cache.get(subjects[pair], fingerprints[pair]) for pair in pairs}
    if uncached_pairs := [pair for pair, conflicts in results.items() if conflicts is None]:
        computed = compare_pairs(snapshot.source_git, uncached_pairs, allow_fetch=allow_fetch)
        cache.put_all({subjects[p]: (fingerprints[p], computed[p]) for p in computed})
        results.update(computed)
    # The target and its worktree have one name. The former comes later, and replaces the latter.
    conflicts: dict[tuple[str, ...], Conflict] = {}
    for (first, second), pair_conflicts in results.items():
        is_with_target = second.name == snapshot.target and not second.worktree
        names = sorted((first.name, second.name), key=lambda name: (name == snapshot.target, name))
        for conflict in pair_conflicts or ():
            key = (*names, conflict.path)
            if key not in conflicts or conflict.kind is ConflictKind.CONFLICT:
                conflicts[key] = conflict._replace(branches=names, is_with_target=is_with_target)
    return [conflicts[key] for key in sorted(conflicts)]
