"""The directory that holds the spares of one source directory, or the spare checkouts.

`<root>/.wtt/spares/<repository>/<pool>/` contains slots, each with a tree and its summary. A
slot's name gives its state and changes only by rename, so a killed process leaves it consistent.
"""

import time
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.filetree.listing_detection import list_directory_undetected
from worktree_tools.filetree.manifest import Manifest
from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.filetree.subvolume import is_subvolume
from worktree_tools.fs import list_directory
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import hash_path
from worktree_tools.storage.records import (
    BOOLEAN,
    INTEGER,
    STRING,
    RecordFormat,
    define_record,
    define_sequence,
    load_record,
    save_record,
)

TREE_NAME = "tree"
MANIFEST_NAME = "manifest"
CHECKOUT_POOL_KEY = "."  # The key of every other pool is the relative path of its directory.

_SUMMARY_NAME = "facts"
_CLONE_BYTES_PER_ENTRY = 1024  # Inodes, directory entries and extent records.
_SUBVOLUME_BYTES_PER_ENTRY = 5120  # Btrfs stores small files in its metadata, twice.


class SlotState(StrEnum):
    """The prefix of a slot's name."""

    READY = "ready-"
    UNVERIFIED = "used-"  # Recycled, out of date, or possibly modified.
    VERIFYING = "syncing-"
    DISPOSABLE = "gone-"  # Being built, or being deleted.


RETAINED_STATES = (SlotState.READY, SlotState.UNVERIFIED, SlotState.VERIFYING)


class SlotSummary(NamedTuple):
    """What a new worktree needs to know about a slot, without loading its large manifest."""

    is_cloned: bool
    size_bytes: int
    entry_count: int = 0
    source_path: str = ""  # Empty for a checkout.
    source_digest: str = ""
    source_inode: int = 0  # Zero if it is unknown.
    external_symlinks: Sequence[str] = ()

    def estimate_disk_usage(self, *, is_template: bool = False) -> int:
        if not self.is_cloned:
            return self.size_bytes
        bytes_per_entry = _SUBVOLUME_BYTES_PER_ENTRY if is_template else _CLONE_BYTES_PER_ENTRY
        return min(self.size_bytes, self.entry_count * bytes_per_entry)


_SUMMARY_FORMAT = RecordFormat(
    define_record(
        SlotSummary,
        is_cloned=("cloned", BOOLEAN),
        size_bytes=("size", INTEGER),
        entry_count=("entries", INTEGER),
        source_path=("source", STRING),
        source_digest=("digest", STRING),
        source_inode=("inode", INTEGER),
        external_symlinks=("symlinks", define_sequence(STRING)),
    ),
    version=1,
)


class SparePool(NamedTuple):
    """List it only through `list_slots`: any other listing marks its spares as unverified."""

    directory: Path

    def list_slots(self, *states: SlotState) -> list[Path]:
        """Return the slots in each of `states`, newest first."""
        names = sorted(list_directory_undetected(self.directory), reverse=True)
        return [self.directory / name for s in states for name in names if name.startswith(s)]

    def has_template(self) -> bool:
        return any(map(is_template_slot, self.list_slots(*RETAINED_STATES)))

    def build_slot_path(self, state: SlotState) -> Path:
        return self.directory / f"{state}{time.time_ns()}"

    def set_slot_state(self, slot: Path, state: SlotState) -> Path | None:
        """Return the slot's new path, or None if a new worktree has taken it."""
        try:
            return slot.rename(self.build_slot_path(state))
        except FileNotFoundError:
            return None

    def remove_slot(self, slot: Path, on_progress: ProgressCallback | None = None) -> None:
        if disposable_slot := self.set_slot_state(slot, SlotState.DISPOSABLE):
            remove_tree(disposable_slot / TREE_NAME, on_progress)
            remove_tree(disposable_slot)

    def remove(self, on_progress: ProgressCallback | None = None) -> None:
        for slot in self.list_slots(*SlotState):
            self.remove_slot(slot, on_progress)
        remove_tree(self.directory)


def is_template_slot(slot: Path) -> bool:
    """Return whether the slot's tree is a Btrfs subvolume, which is snapshotted and never taken."""
    return is_subvolume(slot / TREE_NAME)


def summarize_manifest(manifest: Manifest) -> SlotSummary:
    return SlotSummary(
        manifest.is_cloned,
        manifest.size_bytes,
        manifest.entry_count,
        source_inode=manifest.source_inode,
        external_symlinks=tuple(manifest.list_external_symlinks()),
    )


def load_slot_summary(slot: Path) -> SlotSummary | None:
    return load_record(_SUMMARY_FORMAT, slot / _SUMMARY_NAME)


def save_slot_summary(slot: Path, summary: SlotSummary) -> None:
    save_record(_SUMMARY_FORMAT, slot / _SUMMARY_NAME, summary)


def estimate_slot_disk_usage(slot: Path) -> int:
    summary = load_slot_summary(slot)
    return summary.estimate_disk_usage(is_template=is_template_slot(slot)) if summary else 0


def get_pools_directory(snapshot: RepositorySnapshot) -> Path:
    return snapshot.root_paths.spares_directory / hash_path(snapshot.common_directory)


def get_spare_pool(snapshot: RepositorySnapshot, key: str) -> SparePool:
    return SparePool(get_pools_directory(snapshot) / hash_path(key))


def list_spare_pools(snapshot: RepositorySnapshot) -> list[SparePool]:
    directory = get_pools_directory(snapshot)
    return [SparePool(directory / name) for name in list_directory(directory)]
