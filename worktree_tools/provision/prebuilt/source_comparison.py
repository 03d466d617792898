"""Comparison of a source directory with the manifest of its spares, shared between processes.

Comparisons for one pool run one at a time, and each overwrites the pool's record when it starts.
So a record with another identifier than the one that a request saw belongs to a comparison that
started after that request, and its result is as good as the request's own.
"""

import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.filetree.manifest import load_manifest
from worktree_tools.filetree.pool import is_fork_safe
from worktree_tools.filetree.scan import find_changed_source_directories
from worktree_tools.fs import acquire_lock
from worktree_tools.git.index import start_ignored_listing
from worktree_tools.git.runner import PendingResult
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


class SourceScan(NamedTuple):
    """The reading of the source that starts when a worktree is requested."""

    ignored_listing: PendingResult[list[str]] | None = None
    # The comparison that each pool had at that time, which is too old for this request.
    outdated_identifiers: Mapping[SparePool, str] = frozendict()


@contextmanager
def start_source_scan(snapshot: RepositorySnapshot) -> Iterator[SourceScan]:
    """List the source's ignored paths and compare it with its spares while the block runs.

    The caller must hold no lock, because a forked child would inherit it.
    """
    if not snapshot.source_path:
        yield SourceScan()
        return
    pools = [pool for pool in list_spare_pools(snapshot) if pool.list_slots(SlotState.READY)]
    pools = [pool for pool in pools if pool != get_spare_pool(snapshot, CHECKOUT_POOL_KEY)]
    scan = SourceScan(None, {pool: _load_comparison(pool).identifier for pool in pools})
    pid = os.fork() if pools and is_fork_safe() else None
    if pid == 0:
        try:
            os.nice(_CHILD_NICENESS)
            for pool in pools:
                _compare_newest_slot(snapshot, scan, pool)
        finally:  # After a failure the parent compares the source itself.
            os._exit(0)
    try:
        with start_ignored_listing(snapshot.source_git) as listing:
            yield scan._replace(ignored_listing=listing)
    finally:
        if pid:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def compare_source(
    snapshot: RepositorySnapshot,
    scan: SourceScan,
    pool: SparePool,
    source: Path,
    slot: Path,
    digest: str,
) -> tuple[str, ...] | None:
    """Return the directories of `source` that differ from the manifest of `slot`.

    `digest` is the source digest of that manifest. Return None if the manifest is unreadable.
    """
    outdated_identifier = scan.outdated_identifiers.get(pool)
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


def _compare_newest_slot(snapshot: RepositorySnapshot, scan: SourceScan, pool: SparePool) -> None:
    for slot in pool.list_slots(SlotState.READY):
        summary = load_slot_summary(slot)
        if summary and summary.source_digest:
            source = Path(summary.source_path)
            if (
                compare_source(snapshot, scan, pool, source, slot, summary.source_digest)
                is not None
            ):
                return


def _load_comparison(pool: SparePool) -> _Comparison:
    return load_record(_FORMAT, pool.directory / _RECORD_NAME) or _Comparison()


def _save_comparison(pool: SparePool, comparison: _Comparison) -> bool:
    with suppress(OSError):  # On a full disk, each request makes its own comparison.
        save_record(_FORMAT, pool.directory / _RECORD_NAME, comparison)
        return True
    return False
