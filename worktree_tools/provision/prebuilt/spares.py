"""Spares: prebuilt copies of large directories, which a new worktree takes by rename."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.filetree.listing_detection import may_have_been_listed
from worktree_tools.filetree.manifest import Manifest, load_manifest, save_manifest
from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.filetree.subvolume import is_subvolume, snapshot_subvolume
from worktree_tools.fs import acquire_lock, path_exists
from worktree_tools.provision.prebuilt.source_comparison import SourceScan, compare_source
from worktree_tools.provision.prebuilt.spare_policy import (
    MIN_SPARE_ENTRY_COUNT,
    are_spares_enabled,
    fits_spare_budget,
    get_max_slot_count,
    is_idle,
    log_pool_demand,
)
from worktree_tools.provision.prebuilt.spare_pool import (
    MANIFEST_NAME,
    RETAINED_STATES,
    TREE_NAME,
    SlotState,
    SlotSummary,
    SparePool,
    get_pools_directory,
    get_spare_pool,
    is_template_slot,
    list_spare_pools,
    load_slot_summary,
    save_slot_summary,
    summarize_manifest,
)
from worktree_tools.provision.worker_control import request_worker_run
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import Lock
lazy from worktree_tools.filetree.caches import is_cache_path
lazy from worktree_tools.filetree.sync import sync_tree_until_stable
lazy from worktree_tools.process.inspection import can_see_other_processes, is_directory_in_use

# Development servers write to these directories of `node_modules` continuously.
_VOLATILE_NAMES = frozenset({".cache", ".tmp", ".vite", ".vite-temp"})


class StagedCopy(NamedTuple):
    path: Path
    is_cloned: bool
    entry_count: int
    external_symlinks: Collection[str]
    used_spare: bool


def request_spares(snapshot: RepositorySnapshot) -> None:
    """Record that worktrees are being created, and have the worker build the next spares."""
    if are_spares_enabled(snapshot):
        record_spare_demand(snapshot)
        request_worker_run(snapshot)


def record_spare_demand(snapshot: RepositorySnapshot) -> None:
    snapshot.paths.state_directory.mkdir(exist_ok=True)
    snapshot.paths.spare_demand.touch()


def stage_directory_copy(
    snapshot: RepositorySnapshot,
    scan: SourceScan,
    relative_path: str,
    source_directory: Path,
    slot: Path,
    manifest_path: Path,
    on_progress: ProgressCallback | None = None,
) -> StagedCopy:
    """Create `slot` with a verified copy of `source_directory`, from a spare if there is one."""
    request_time, pool = time.time(), get_spare_pool(snapshot, relative_path)
    is_pooled = source_directory == (snapshot.source_directory / relative_path).resolve()
    is_pooled &= are_spares_enabled(snapshot)
    summary = _take_spare(pool, source_directory, slot) if is_pooled else None
    slot.mkdir(exist_ok=True)
    tree, changed_prefixes = slot / TREE_NAME, None
    if summary and (digest := summary.source_digest):
        changed_prefixes = compare_source(snapshot, scan, pool, source_directory, slot, digest)
    if summary and changed_prefixes == () and _try_move(slot / MANIFEST_NAME, manifest_path):
        symlinks = summary.external_symlinks
        staged = StagedCopy(tree, summary.is_cloned, summary.entry_count, symlinks, True)
    else:
        previous = load_manifest(slot / MANIFEST_NAME)
        manifest = sync_spare(source_directory, tree, previous, changed_prefixes, on_progress)
        if manifest is not previous or not _try_move(slot / MANIFEST_NAME, manifest_path):
            save_manifest(manifest, manifest_path)
        symlinks = tuple(manifest.list_external_symlinks())
        staged = StagedCopy(tree, manifest.is_cloned, manifest.entry_count, symlinks, bool(summary))
    if is_pooled and staged.entry_count >= MIN_SPARE_ENTRY_COUNT:
        log_pool_demand(snapshot, pool, request_time, 1)
    return staged


def sync_spare(
    source: Path,
    tree: Path,
    previous: Manifest | None,
    changed_prefixes: Collection[str] | None,
    on_progress: ProgressCallback | None,
) -> Manifest:
    return sync_tree_until_stable(
        source,
        tree,
        previous,
        changed_prefixes=changed_prefixes if previous else None,
        is_volatile=is_volatile_path,
        on_progress=on_progress,
    )


def is_volatile_path(inner_path: str) -> bool:
    """Return whether a path in a copied directory is a cache that may change at any time."""
    return inner_path.partition("/")[0] in _VOLATILE_NAMES or is_cache_path(inner_path)


def recycle_directory(
    snapshot: RepositorySnapshot, relative_path: str, directory: Path, manifest_path: Path
) -> bool:
    """Move a removed worktree's directory into the pool, and return whether it was accepted."""
    manifest, pool = load_manifest(manifest_path), get_spare_pool(snapshot, relative_path)
    if manifest is None or manifest.entry_count < MIN_SPARE_ENTRY_COUNT:
        return False
    summary = summarize_manifest(manifest)
    if not _can_recycle_into(snapshot, pool, directory, summary):
        return False
    slot = pool.build_slot_path(SlotState.DISPOSABLE)
    snapshot.root_paths.create_private_subdirectory(slot)
    save_manifest(manifest, slot / MANIFEST_NAME)
    save_slot_summary(slot, summary)
    if not _try_move(directory, slot / TREE_NAME):
        return False
    pool.set_slot_state(slot, SlotState.UNVERIFIED)
    log_pool_demand(snapshot, pool, time.time(), -1)
    return True


def _can_recycle_into(
    snapshot: RepositorySnapshot, pool: SparePool, directory: Path, summary: SlotSummary
) -> bool:
    return (
        are_spares_enabled(snapshot)
        and not is_idle(snapshot.paths.spare_demand)  # As after `wtt uninstall`.
        and not pool.has_template()
        and len(pool.list_slots(*RETAINED_STATES)) < get_max_slot_count(snapshot, pool)
        and fits_spare_budget(
            snapshot, summary.estimate_disk_usage(is_template=is_subvolume(directory))
        )
        # A write through an open descriptor would reach the next worktree at any later time.
        and can_see_other_processes()
        and not is_directory_in_use(directory)
    )


def remove_all_spares(snapshot: RepositorySnapshot) -> None:
    snapshot.paths.spare_demand.unlink(missing_ok=True)
    pools_directory = get_pools_directory(snapshot)
    private_directory = snapshot.root_paths.private_directory
    with acquire_lock(snapshot.paths.get_lock(Lock.WORKER)):
        for pool in list_spare_pools(snapshot):
            pool.remove()
        with suppress(OSError):
            pools_directory.rmdir()
            pools_directory.parent.rmdir()
            if os.listdir(private_directory) == [".gitignore"]:
                remove_tree(private_directory)
                snapshot.worktree_root.rmdir()


def _try_move(path: Path, destination: Path) -> bool:
    """Return False if `path` is absent or on another file system."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        path.rename(destination)
    except OSError:
        return False
    return True


def _take_spare(pool: SparePool, source: Path, destination_slot: Path) -> SlotSummary | None:
    """Return the spare's summary, without a digest unless its tree must equal its manifest."""
    was_listed = may_have_been_listed(pool.directory)
    for slot in pool.list_slots(*RETAINED_STATES):
        summary = load_slot_summary(slot)
        # Synchronizing a copy of an earlier install would take longer than a new copy.
        if not summary or summary.source_inode not in (0, source.stat().st_ino):
            continue
        is_verified = slot.name.startswith(SlotState.READY) and not was_listed
        if is_template_slot(slot):
            if not _snapshot_template(slot, destination_slot):
                continue
            is_verified &= path_exists(slot)  # The worker renames a slot before it writes to it.
        elif (
            slot.name.startswith(SlotState.VERIFYING)
            or (not is_verified and is_directory_in_use(slot))
            or not _try_move(slot, destination_slot)
        ):
            continue
        is_verified &= not may_have_been_listed(pool.directory)
        return summary if is_verified else summary._replace(source_digest="")
    return None


def _snapshot_template(slot: Path, destination_slot: Path) -> bool:
    destination_slot.mkdir()
    with suppress(OSError):  # The worker may have renamed the slot.
        (slot / MANIFEST_NAME).copy_into(destination_slot)  # A clone on Btrfs.
        if snapshot_subvolume(slot / TREE_NAME, destination_slot / TREE_NAME):
            return True
    remove_tree(destination_slot)
    return False
