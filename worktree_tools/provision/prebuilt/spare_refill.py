"""The worker's upkeep of the spare pools: verify, evict, then build."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from worktree_tools.filetree.copy import copy_file
from worktree_tools.filetree.listing_detection import (
    may_have_been_listed,
    start_listing_detection,
    supports_listing_detection,
)
from worktree_tools.filetree.manifest import load_manifest, save_manifest
from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.filetree.scan import find_changed_source_directories, measure_tree
from worktree_tools.filetree.subvolume import create_subvolume
from worktree_tools.filetree.sync import SourceChangedError
from worktree_tools.process.inspection import is_directory_in_use
from worktree_tools.provision.prebuilt import spare_policy
from worktree_tools.provision.prebuilt.spare_checkouts import (
    CheckoutBuilder,
    can_use_spare_checkouts,
)
from worktree_tools.provision.prebuilt.spare_pool import (
    CHECKOUT_POOL_KEY,
    MANIFEST_NAME,
    RETAINED_STATES,
    TREE_NAME,
    SlotState,
    SlotSummary,
    SparePool,
    estimate_slot_disk_usage,
    get_pools_directory,
    get_spare_pool,
    is_template_slot,
    load_slot_summary,
    save_slot_summary,
    summarize_manifest,
)
from worktree_tools.provision.prebuilt.spares import is_volatile_path, sync_spare
from worktree_tools.repository import RepositorySnapshot


class SpareBuilder(Protocol):
    """Creates and checks the content of the slots of one pool."""

    def estimate_disk_usage(self) -> int | None:
        """Return the bytes that a new slot needs, or None if the pool should have none."""

    def build_slot(self, slot: Path) -> bool:
        """Fill the empty directory `slot`. Return False if that is not possible now."""

    def is_slot_current(self, slot: Path) -> bool:
        """Return whether a ready slot is close enough to what the next worktree needs."""

    def repair_slot(self, slot: Path) -> bool:
        """Undo any modification and update the slot. Return False if it must be removed."""


def refill_spare_pools(
    snapshot: RepositorySnapshot, relative_paths: Sequence[str], on_progress: ProgressCallback
) -> None:
    """Maintain the pools of `relative_paths` and of checkouts, and remove all other pools."""
    builders: dict[SparePool, SpareBuilder] = {}
    if spare_policy.are_spares_enabled(snapshot):
        for path in relative_paths:
            builders[get_spare_pool(snapshot, path)] = _DirectoryBuilder(
                snapshot, path, on_progress
            )
        if can_use_spare_checkouts(snapshot):
            pool = get_spare_pool(snapshot, CHECKOUT_POOL_KEY)
            builders[pool] = CheckoutBuilder(snapshot, on_progress)
    pools_directory = get_pools_directory(snapshot)
    for pool in map(SparePool, pools_directory.parent.glob("*/*")):
        is_ours = pool.directory.parent == pools_directory
        # Another repository's pool is removed only when abandoned, as after that repository moved.
        if pool not in builders if is_ours else spare_policy.is_idle(pool.directory):
            pool.remove(on_progress)
    _evict_slots(snapshot, list(builders), on_progress)
    for pool, builder in builders.items():
        _verify_slots(pool, builder, on_progress)
    _build_slots(snapshot, builders)


def _evict_slots(
    snapshot: RepositorySnapshot, pools: Sequence[SparePool], on_progress: ProgressCallback
) -> None:
    is_idle = spare_policy.is_idle(snapshot.paths.spare_demand)
    ranked_slots = []
    for pool in pools:
        for slot in pool.list_slots(SlotState.DISPOSABLE):
            pool.remove_slot(slot, on_progress)
        ranked_slots += [
            (i, pool, slot) for i, slot in enumerate(pool.list_slots(*RETAINED_STATES))
        ]
    for rank, pool, slot in sorted(ranked_slots, reverse=True):
        summary = load_slot_summary(slot)
        if (
            rank >= spare_policy.get_max_slot_count(snapshot, pool)
            or (is_idle and not (summary and summary.is_cloned))
            or not spare_policy.fits_spare_budget(snapshot, 0)
        ):
            pool.remove_slot(slot, on_progress)


def _verify_slots(pool: SparePool, builder: SpareBuilder, on_progress: ProgressCallback) -> None:
    _restart_listing_detection(pool)
    _repair_slots(pool, builder, on_progress)  # First, as it also compares the source.
    for slot in pool.list_slots(SlotState.READY):
        if not builder.is_slot_current(slot):
            pool.set_slot_state(slot, SlotState.UNVERIFIED)
    _repair_slots(pool, builder, on_progress)


def _repair_slots(pool: SparePool, builder: SpareBuilder, on_progress: ProgressCallback) -> None:
    for old_slot in pool.list_slots(SlotState.VERIFYING, SlotState.UNVERIFIED):
        # Whoever knew the old name can now reach the slot only through an open descriptor.
        if not (renamed_slot := pool.set_slot_state(old_slot, SlotState.VERIFYING)):
            continue
        is_usable = (renamed_slot / TREE_NAME).is_dir() and not is_directory_in_use(renamed_slot)
        if is_usable and builder.repair_slot(renamed_slot):
            pool.set_slot_state(renamed_slot, SlotState.READY)
        else:
            pool.remove_slot(renamed_slot, on_progress)


def _restart_listing_detection(pool: SparePool) -> None:
    if (
        pool.directory.exists()
        and may_have_been_listed(pool.directory)
        and supports_listing_detection(pool.directory.parent)
    ):
        for slot in pool.list_slots(SlotState.READY):
            pool.set_slot_state(slot, SlotState.UNVERIFIED)
        start_listing_detection(pool.directory)


def _build_slots(snapshot: RepositorySnapshot, builders: Mapping[SparePool, SpareBuilder]) -> None:
    """Add one slot to each pool in turn, so that the budget is shared between them."""
    pending_pools = list(builders)
    while pending_pools and not spare_policy.is_idle(snapshot.paths.spare_demand):
        pool = pending_pools.pop(0)
        builder, slots = builders[pool], pool.list_slots(*RETAINED_STATES)
        if pool.has_template() or len(slots) >= spare_policy.get_target_spare_count(snapshot, pool):
            continue
        disk_usage = estimate_slot_disk_usage(slots[0]) if slots else builder.estimate_disk_usage()
        if disk_usage is not None and spare_policy.fits_spare_budget(snapshot, disk_usage):
            if not slots:
                snapshot.root_paths.create_private_subdirectory(pool.directory)
                _restart_listing_detection(pool)
            if _build_slot(pool, builder):
                pending_pools.append(pool)


def _build_slot(pool: SparePool, builder: SpareBuilder) -> bool:
    slot = pool.build_slot_path(SlotState.DISPOSABLE)
    slot.mkdir()
    try:
        return builder.build_slot(slot) and bool(pool.set_slot_state(slot, SlotState.READY))
    finally:
        pool.remove_slot(slot)


class _DirectoryBuilder:
    def __init__(
        self, snapshot: RepositorySnapshot, relative_path: str, on_progress: ProgressCallback
    ) -> None:
        self._root_paths = snapshot.root_paths
        self._source = (snapshot.source_directory / relative_path).resolve()
        self._on_progress = on_progress
        self._changed_prefixes_by_digest: dict[str, list[str]] = {}

    def estimate_disk_usage(self) -> int | None:
        size = measure_tree(self._source)
        if size.entry_count < spare_policy.MIN_SPARE_ENTRY_COUNT:
            return None
        probe_directory = self._root_paths.spares_directory / f"probe-{os.getpid()}"
        self._root_paths.create_private_subdirectory(probe_directory)
        try:
            is_template = create_subvolume(probe_directory / TREE_NAME)
            is_cloned = self._can_clone_source(probe_directory)
        finally:
            remove_tree(probe_directory)
        summary = SlotSummary(is_cloned, size.size_bytes, size.entry_count)
        return summary.estimate_disk_usage(is_template=is_template)

    def build_slot(self, slot: Path) -> bool:
        create_subvolume(slot / TREE_NAME)
        return self.repair_slot(slot)

    def is_slot_current(self, slot: Path) -> bool:
        summary = load_slot_summary(slot)
        if not (summary and summary.source_digest and summary.source_path == str(self._source)):
            return False
        changed_prefixes = self._changed_prefixes_by_digest.get(summary.source_digest)
        if changed_prefixes is None:
            if not (manifest := load_manifest(slot / MANIFEST_NAME)):
                return False
            changed_prefixes = find_changed_source_directories(
                self._source, manifest, self._on_progress
            )
            self._changed_prefixes_by_digest[summary.source_digest] = changed_prefixes
        # A template is never replaced, so even its caches must not fall ever further behind.
        return not changed_prefixes or (
            not is_template_slot(slot) and all(map(is_volatile_path, changed_prefixes))
        )

    def repair_slot(self, slot: Path) -> bool:
        previous = load_manifest(slot / MANIFEST_NAME)
        try:
            manifest = sync_spare(self._source, slot / TREE_NAME, previous, None, self._on_progress)
        except SourceChangedError:  # An install is running. A later round builds a new slot.
            return False
        save_manifest(manifest, slot / MANIFEST_NAME)
        summary = summarize_manifest(manifest)._replace(
            source_path=str(self._source), source_digest=manifest.compute_source_digest()
        )
        save_slot_summary(slot, summary)
        self._changed_prefixes_by_digest[summary.source_digest] = []
        return manifest.entry_count >= spare_policy.MIN_SPARE_ENTRY_COUNT

    def _can_clone_source(self, probe_directory: Path) -> bool:
        """Try to clone one small file, because the source must not be written to."""
        paths = (directory / name for directory, _, names in self._source.walk() for name in names)
        files = (path for path in paths if path.is_file(follow_symlinks=False))
        sample_file = next((path for path in files if 0 < path.stat().st_size < 1e6), None)
        (probe_directory / "files").mkdir()
        return sample_file is not None and copy_file(sample_file, probe_directory / "files")
