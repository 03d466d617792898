"""Spare checkouts: the tracked files of a large repository, with an index but no worktree."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from worktree_tools.filetree.listing_detection import may_have_been_listed
from worktree_tools.filetree.manifest import round_up_to_block_size
from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.fs import read_user_text
from worktree_tools.git import prepared_checkout
from worktree_tools.git.config import read_config_boolean
from worktree_tools.git.diff import TreeDiffEntry, diff_trees
from worktree_tools.git.runner import Git, GitError
from worktree_tools.git.worktrees import Worktree
from worktree_tools.provision.files.copy_plan import INCLUDE_FILE_NAME
from worktree_tools.provision.prebuilt.spare_policy import are_spares_enabled, log_pool_demand
from worktree_tools.provision.prebuilt.spare_pool import (
    CHECKOUT_POOL_KEY,
    TREE_NAME,
    SlotState,
    SlotSummary,
    get_spare_pool,
    save_slot_summary,
)
from worktree_tools.relative_paths import is_env_file
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.records import (
    BOOLEAN,
    STRING,
    RecordFormat,
    define_record,
    load_record,
    save_record,
)
lazy from worktree_tools.ecosystems.registry import is_tool_config_name
lazy from worktree_tools.ecosystems.relocation.directories import (
    is_dependency_name,
    is_dependency_path,
)
lazy from worktree_tools.process.inspection import is_directory_in_use

_MAX_OUTDATED_FRACTION = 0.1
_MAX_RACY_ENTRY_COUNT = 2000  # Git rereads this many files in about 20 ms.
_RECORD_NAME = "checkout"
_INDEX_NAME = "index"
_PENDING_INDEX_NAME = "index.pending"


class _CheckoutRecord(NamedTuple):
    commit: str
    settings_digest: str
    has_omitted_files: bool  # A filter's output may depend on the worktree, so it runs there.


class _TakenCheckout(NamedTuple):
    changes: list[TreeDiffEntry]  # From the spare's commit to the worktree's.
    has_omitted_files: bool


_FORMAT = RecordFormat(
    define_record(
        _CheckoutRecord,
        commit=("commit", STRING),
        settings_digest=("settings", STRING),
        has_omitted_files=("omitted", BOOLEAN),
    ),
    version=1,
)


def can_use_spare_checkouts(snapshot: RepositorySnapshot) -> bool:
    git = snapshot.source_git
    return (
        prepared_checkout.has_large_index(git.git_directory)
        and are_spares_enabled(snapshot)
        and not _may_copy_build_output(snapshot)
        and not read_config_boolean(git, "core.sparseCheckout")
    )


def take_spare_checkout(snapshot: RepositorySnapshot, worktree: Worktree) -> bool:
    """Fill a worktree that has no files yet from a spare. Return False if none is ready."""
    log_pool_demand(snapshot, get_spare_pool(snapshot, CHECKOUT_POOL_KEY), time.time(), 1)
    # The index gets its real name last, so that an interrupted checkout is recognizable.
    pending_index = worktree.git_directory / _PENDING_INDEX_NAME
    spare = _move_spare_checkout(snapshot, worktree, worktree.head or "", pending_index)
    if spare is None:
        pending_index.unlink(missing_ok=True)
        return False
    git = worktree.git._replace(index_file=pending_index)
    if spare.has_omitted_files:
        prepared_checkout.reset_files(git)
    elif spare.changes:
        prepared_checkout.apply_tree_changes(git, spare.changes)
    pending_index.rename(worktree.git_directory / _INDEX_NAME)
    return True


class CheckoutBuilder:
    """The `SpareBuilder` of the checkout pool."""

    def __init__(self, snapshot: RepositorySnapshot, on_progress: ProgressCallback) -> None:
        self._snapshot = snapshot
        self._on_progress = on_progress
        self._commit = snapshot.latest_target_commit or ""
        self._settings_digest = prepared_checkout.compute_checkout_settings_digest(
            snapshot.source_git, snapshot.common_directory
        )

    def estimate_disk_usage(self) -> int | None:
        sizes = self._commit and prepared_checkout.list_blob_sizes(self._snapshot.git, self._commit)
        return sum(map(round_up_to_block_size, sizes)) if sizes else None

    def build_slot(self, slot: Path) -> bool:
        if (size_bytes := self.estimate_disk_usage()) is None:
            return False
        (slot / TREE_NAME).mkdir()
        git = _get_slot_git(self._snapshot, slot)
        has_omitted_files = prepared_checkout.check_out_unfiltered_files(
            git, self._commit, self._on_progress
        )
        if prepared_checkout.read_index_entry_count(slot) > _MAX_RACY_ENTRY_COUNT:
            time.sleep(1.02 - time.time() % 1)  # Git may compare timestamps in whole seconds.
            prepared_checkout.rewrite_index(git)
        record = _CheckoutRecord(self._commit, self._settings_digest, has_omitted_files)
        save_record(_FORMAT, slot / _RECORD_NAME, record)
        save_slot_summary(slot, SlotSummary(is_cloned=False, size_bytes=size_bytes))
        return True

    def is_slot_current(self, slot: Path) -> bool:
        record = load_record(_FORMAT, slot / _RECORD_NAME)
        if not (
            record
            and record.settings_digest == self._settings_digest
            and (slot / TREE_NAME).is_dir()
        ):
            return False
        changes = _list_applicable_changes(self._snapshot.git, record.commit, self._commit)
        max_count = _MAX_OUTDATED_FRACTION * prepared_checkout.read_index_entry_count(slot)
        return changes is not None and len(changes) <= max_count

    def repair_slot(self, slot: Path) -> bool:
        return self.is_slot_current(slot) and _is_slot_intact(self._snapshot, slot)


def _may_copy_build_output(snapshot: RepositorySnapshot) -> bool:
    """A spare's files have old mtimes, so `make` would take any copied output as up to date."""
    source, patterns = snapshot.source_directory, snapshot.config.copy_patterns
    if patterns is None:
        patterns = tuple((read_user_text(source / INCLUDE_FILE_NAME) or "").splitlines())
    paths = (source / p.strip("/ ") for p in patterns if p.strip() and p[0] not in "#!")
    return bool(snapshot.config.custom_dependencies) or not all(
        is_env_file(path.name)
        or is_dependency_name(path.name)
        or is_tool_config_name(path.name)
        or is_dependency_path(path)
        for path in paths
    )


def _get_slot_git(snapshot: RepositorySnapshot, slot: Path) -> Git:
    return Git(snapshot.source_git.git_directory, slot / TREE_NAME, slot / _INDEX_NAME)


def _is_slot_intact(snapshot: RepositorySnapshot, slot: Path) -> bool:
    record = load_record(_FORMAT, slot / _RECORD_NAME)
    try:
        return record is not None and prepared_checkout.is_prepared_checkout_intact(
            _get_slot_git(snapshot, slot), has_omitted_files=record.has_omitted_files
        )
    except GitError:  # Another worktree has taken it, or its index is damaged.
        return False


def _list_applicable_changes(
    git: Git, old_commit: str, new_commit: str
) -> list[TreeDiffEntry] | None:
    """Return None if a checkout of `old_commit` cannot be turned into one of `new_commit`."""
    try:
        changes = [] if old_commit == new_commit else diff_trees(git, old_commit, new_commit)
    except GitError:  # The old commit has been pruned.
        return None
    # Other attributes can change the bytes of files that are equal in both commits.
    return None if any(c.path.endswith(".gitattributes") for c in changes) else changes


def _move_spare_checkout(
    snapshot: RepositorySnapshot, worktree: Worktree, commit: str, index_path: Path
) -> _TakenCheckout | None:
    pool = get_spare_pool(snapshot, CHECKOUT_POOL_KEY)
    was_listed = may_have_been_listed(pool.directory)
    digest = prepared_checkout.compute_checkout_settings_digest(
        worktree.git, snapshot.common_directory
    )
    for slot in pool.list_slots(SlotState.READY):
        record = load_record(_FORMAT, slot / _RECORD_NAME)
        if (
            record is None
            or record.settings_digest != digest
            or (changes := _list_applicable_changes(snapshot.git, record.commit, commit)) is None
            or (was_listed and (is_directory_in_use(slot) or not _is_slot_intact(snapshot, slot)))
        ):
            continue
        gitfile = worktree.path / ".git"
        gitfile_content = gitfile.read_bytes()
        try:
            (slot / _INDEX_NAME).copy(index_path, preserve_metadata=True)
            gitfile.unlink()
            os.rename(slot / TREE_NAME, worktree.path)
        except OSError:  # Another worktree took it, or it is on another file system.
            continue
        finally:
            gitfile.write_bytes(gitfile_content)
        pool.remove_slot(slot)
        return _TakenCheckout(changes, record.has_omitted_files)
    return None
