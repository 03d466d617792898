"""How many spares a pool keeps, and how much disk all pools may use."""

import bisect
import itertools
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from worktree_tools.fs import read_bytes_if_exists, stat_if_exists, write_atomically
from worktree_tools.provision.prebuilt.spare_pool import (
    RETAINED_STATES,
    SparePool,
    estimate_slot_disk_usage,
    list_spare_pools,
    load_slot_summary,
)
from worktree_tools.repository import RepositorySnapshot

MIN_SPARE_ENTRY_COUNT = 1000  # A smaller directory is copied about as fast as a spare is verified.

_MAX_AUTOMATIC_SPARE_COUNT = 8
_EXTRA_RECYCLED_COUNT = 2
_BURST_SECONDS = 120
_DEMAND_MEMORY_SECONDS = 7 * 24 * 3600
_MAX_IDLE_SECONDS = 14 * 24 * 3600
_MAX_LOG_BYTES = 1 << 17
_FREE_SPACE_DIVISOR = 20


def are_spares_enabled(snapshot: RepositorySnapshot) -> bool:
    return snapshot.config.spare_count != 0


def log_pool_demand(
    snapshot: RepositorySnapshot, pool: SparePool, event_time: float, change: int
) -> None:
    """Record that a worktree needed a spare (`change` is 1) or gave one back (-1)."""
    log_path = snapshot.paths.creation_log
    with suppress(OSError), log_path.open("ab") as log:
        log.write(f"{event_time:.3f} {change} {pool.directory.name}\n".encode())
        if log.tell() > _MAX_LOG_BYTES:
            lines = log_path.read_bytes().splitlines(keepends=True)
            write_atomically(log_path, b"".join(lines[len(lines) // 2 :]))


def get_target_spare_count(snapshot: RepositorySnapshot, pool: SparePool) -> int:
    """Return `worktree.spares`, or else the highest net demand of any recent burst."""
    if snapshot.config.spare_count is not None:
        return snapshot.config.spare_count
    content = os.fsdecode(read_bytes_if_exists(snapshot.paths.creation_log) or b"")
    records = re.findall(rf"(?m)^(\d+\.\d+) (-?1) {pool.directory.name}$", content)
    events = sorted((float(event_time), int(change)) for event_time, change in records)
    peak_demand = 1
    for index, (start_time, _) in enumerate(events):
        if start_time > time.time() - _DEMAND_MEMORY_SECONDS:
            end_index = bisect.bisect(events, (start_time + _BURST_SECONDS, 1))
            changes = (change for _, change in events[index:end_index])
            peak_demand = max(peak_demand, *itertools.accumulate(changes))
    return min(peak_demand, _MAX_AUTOMATIC_SPARE_COUNT)


def get_max_slot_count(snapshot: RepositorySnapshot, pool: SparePool) -> int:
    """Recycling is cheaper than building, so clones, which take little space, may be surplus."""
    summaries = map(load_slot_summary, pool.list_slots(*RETAINED_STATES))
    has_clones = any(summary and summary.is_cloned for summary in summaries)
    return get_target_spare_count(snapshot, pool) + (_EXTRA_RECYCLED_COUNT if has_clones else 0)


def measure_spares(snapshot: RepositorySnapshot) -> int:
    """Return the estimated disk usage of the spares in bytes, excluding shared blocks."""
    slots = (s for pool in list_spare_pools(snapshot) for s in pool.list_slots(*RETAINED_STATES))
    return sum(map(estimate_slot_disk_usage, slots))


def fits_spare_budget(snapshot: RepositorySnapshot, additional_bytes: int) -> bool:
    root = snapshot.worktree_root
    file_system = os.statvfs(next(path for path in (root, *root.parents) if path.exists()))
    free_bytes = file_system.f_bavail * file_system.f_frsize - additional_bytes
    budget_bytes = min(snapshot.config.spare_budget_bytes, free_bytes // _FREE_SPACE_DIVISOR)
    return measure_spares(snapshot) + additional_bytes <= budget_bytes


def is_idle(marker_path: Path) -> bool:
    """Return whether `marker_path` is absent or has not been modified for two weeks."""
    status = stat_if_exists(marker_path)
    return status is None or time.time() - status.st_mtime > _MAX_IDLE_SECONDS
