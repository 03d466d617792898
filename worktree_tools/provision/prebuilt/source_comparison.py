"""Comparison of a source directory with the manifest of its spares, shared between processes.

Comparisons for one pool run one at a time, and each overwrites the pool's record when it starts.
So a record with another identifier than the one that a request saw belongs to a comparison that
started after that request, and its result is as good as the request's own.
"""

import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from worktree_tools.filetree.manifest import load_manifest
from worktree_tools.filetree.pool import is_fork_safe
from worktree_tools.filetree.scan import find_changed_source_directories
from worktree_tools.fs import acquire_lock
from worktree_tools.provision.prebuilt.spare_pool import (
    CHECKOUT_POOL_KEY,
    MANIFEST_NAME,
    SlotState,
    SparePool,
    get_spare_pool,
    list_spare_pools,
    load_slot_summary,
)
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import Lock
from worktree_tools.storage.records import (
    STRING,
    RecordFormat,
    define_record,
    define_sequence,
    load_record,
    save_record,
)

_RECORD_NAME = "comparison"
_CHILD_NICENESS = 5  # The parent's work is sequential, so it should keep a core to itself.


class _Comparison(NamedTuple):
    identifier: str = ""
    source_digest: str = ""  # Of the manifest that was compared. Empty until it has finished.
    changed_prefixes: Sequence[str] = ()


_FORMAT = RecordFormat(
    define_record(
        _Comparison,
        identifier=("id", STRING),
        source_digest=("digest", STRING),
        changed_prefixes=("changed", define_sequence(STRING)),
    ),
    version=1,
)
_identifiers_at_request: ContextVar[Mapping[SparePool, str]] = ContextVar("identifiers_at_request")


@contextmanager
def start_source_comparisons(snapshot: RepositorySnapshot) -> Iterator[None]:
    """Register a request for a worktree, and compare the sources while the block runs.

    The caller must hold no lock, because a forked child would inherit it.
    """
    if _identifiers_at_request.get(None) is not None:
        yield
        return
    checkout_pool = get_spare_pool(snapshot, CHECKOUT_POOL_KEY)
    pools = [
        p
        for p in list_spare_pools(snapshot)
        if p != checkout_pool and p.list_slots(SlotState.READY)
    ]
    identifiers = {pool: _load_comparison(pool).identifier for pool in pools}
    with _identifiers_at_request.set(identifiers):
        pid = os.fork() if pools and is_fork_safe() else None
        if pid == 0:
            try:
                os.nice(_CHILD_NICENESS)
                for pool in pools:
                    _compare_newest_slot(snapshot, pool)
            finally:  # After a failure the parent compares the source itself.
                os._exit(0)
        try:
            yield
        finally:
            if pid:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def compare_source(
    snapshot: RepositorySnapshot, pool: SparePool, source: Path, slot: Path, digest: str
) -> tuple[str, ...] | None:
    """Return the directories of `source` that differ from the manifest of `slot`.

    `digest` is the source digest of that manifest. Return None if the manifest is unreadable.
    """
    outdated_identifier = _identifiers_at_request.get({}).get(pool)
    if outdated_identifier is None:
        outdated_identifier = _load_comparison(pool).identifier
    with acquire_lock(snapshot.paths.get_lock(Lock.SPARE_COMPARISON, pool.directory.name)):
        comparison = _load_comparison(pool)
        if comparison.identifier != outdated_identifier and comparison.source_digest == digest:
            return tuple(comparison.changed_prefixes)
        if (manifest := load_manifest(slot / MANIFEST_NAME)) is None:
            return None
        identifier = os.urandom(8).hex()
        is_announced = _save_comparison(pool, _Comparison(identifier))
        changed_prefixes = find_changed_source_directories(source, manifest)
        if is_announced:
            _save_comparison(pool, _Comparison(identifier, digest, changed_prefixes))
        return tuple(changed_prefixes)


def _compare_newest_slot(snapshot: RepositorySnapshot, pool: SparePool) -> None:
    for slot in pool.list_slots(SlotState.READY):
        summary = load_slot_summary(slot)
        if summary and summary.source_digest:
            source = Path(summary.source_path)
            if compare_source(snapshot, pool, source, slot, summary.source_digest) is not None:
                return


def _load_comparison(pool: SparePool) -> _Comparison:
    return load_record(_FORMAT, pool.directory / _RECORD_NAME) or _Comparison()


def _save_comparison(pool: SparePool, comparison: _Comparison) -> bool:
    with suppress(OSError):  # On a full disk, each request makes its own comparison.
        save_record(_FORMAT, pool.directory / _RECORD_NAME, comparison)
        return True
    return False
