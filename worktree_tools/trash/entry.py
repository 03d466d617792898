"""Trash entries on disk. They depend on neither the database nor the current configuration.

    COMMON-GIT-DIR/worktree-tools-trash/ID/entry.json   the record
    COMMON-GIT-DIR/worktree-tools-trash/ID/admin/       the worktree's git directory
    COMMON-GIT-DIR/worktree-tools-trash/ID/pruned-files.json   what a restore takes from git
    COMMON-GIT-DIR/worktree-tools-trash/ID/objects.pack        staged content
    ROOT/.wtt/trash/ID/files/                           the worktree's files
    ROOT/.wtt/trash/ID/entry.json                       a copy, for a user who finds the files

Each half stays on its own file system, so both are moved by a rename.
"""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import is_directory, list_directory, path_exists
from worktree_tools.git.refs import is_reachable_from_refs, resolve_commit
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import RepositorySnapshot, select_by_name
from worktree_tools.storage import records
from worktree_tools.storage.paths import (
    TRASH_DELETED_ENTRY_NAME,
    TRASH_ENTRY_NAME,
    TRASH_FILES_NAME,
    TRASH_GIT_DIRECTORY_NAME,
    RepositoryPaths,
    RootPaths,
    WorktreePaths,
)

EXPIRY_SECONDS = 30 * 86400


class EntryPhase(StrEnum):
    MOVING = "moving"  # Into or out of the trash.
    TRASHED = "trashed"
    DELETING = "dropping"  # It can no longer be restored.


class TrashEntry(NamedTuple):
    id: str
    phase: EntryPhase
    removal_time: float
    common_directory: Path
    storage_directory: Path  # The parent of `files_directory`.
    path: Path  # Where the worktree was.
    branch: str | None
    head: str | None
    git_directory_name: str  # Its name under `worktrees/` in the common directory.
    unique_items: Sequence[str] = ()  # What exists nowhere else.
    pending_directories: Sequence[str] = ()  # The worker deletes these if they are reproducible.
    pruned_directories: Sequence[str] = ()  # Deleted, or reduced to their unproven files.
    submodules: Mapping[str, str] = frozendict()  # As in `Inventory.submodules`.
    branch_config: Mapping[str, Sequence[str]] = frozendict()
    is_merged: bool = False
    is_torn_down: bool = False
    size_bytes: int | None = None  # None until the worker has measured it.
    deleted_paths: Sequence[str] = ()  # What the user had deleted from the reduced directories.
    is_pruned: bool = False  # Whether the worker has deleted the files that git can restore.
    merge_commit: str | None = None  # The commit of the target that has the branch's work.

    @property
    def name(self) -> str:
        return self.branch or str(self.path)

    @property
    def record_directory(self) -> Path:
        return RepositoryPaths(self.common_directory).trash_index / self.id

    @property
    def git_directory(self) -> Path:
        return self.record_directory / TRASH_GIT_DIRECTORY_NAME

    @property
    def registered_git_directory(self) -> Path:
        """The location of the git directory while the worktree is not in the trash."""
        return self.common_directory / "worktrees" / self.git_directory_name

    @property
    def files_directory(self) -> Path:
        return self.storage_directory / TRASH_FILES_NAME

    @property
    def ref_name(self) -> str:
        return f"trash-{self.id}"

    @property
    def expiry_time(self) -> float | None:
        return None if self.unique_items else self.removal_time + EXPIRY_SECONDS

    def format_restore_command(self) -> str:
        return format_wtt_command("restore", *["--"] * self.name.startswith("-"), self.name)


_STRINGS = records.define_sequence(records.STRING)
ENTRY_FORMAT = records.RecordFormat(
    records.define_record(
        TrashEntry,
        id=("id", records.STRING),
        phase=("phase", records.define_enum(EntryPhase)),
        removal_time=("time", records.NUMBER),
        common_directory=("repository", records.PATH),
        storage_directory=("holder", records.PATH),
        path=("path", records.PATH),
        branch=("branch", records.define_optional(records.STRING)),
        head=("head", records.define_optional(records.STRING)),
        git_directory_name=("admin_name", records.STRING),
        unique_items=("holds", _STRINGS),
        pending_directories=("pending", _STRINGS),
        pruned_directories=("dropped", _STRINGS),
        submodules=("submodules", records.define_mapping(records.STRING)),
        branch_config=("branch_settings", records.define_mapping(_STRINGS)),
        is_merged=("landed", records.BOOLEAN),
        is_torn_down=("torn_down", records.BOOLEAN),
        size_bytes=("size", records.define_optional(records.INTEGER)),
        deleted_paths=("deleted_paths", _STRINGS),
        is_pruned=("pruned", records.BOOLEAN),
        merge_commit=("merge_commit", records.define_optional(records.STRING)),
    ),
    version=2,
)


def generate_entry_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def save_entry(entry: TrashEntry) -> TrashEntry:
    if is_directory(entry.storage_directory):
        records.save_record(ENTRY_FORMAT, entry.storage_directory / TRASH_ENTRY_NAME, entry)
    entry.record_directory.mkdir(0o700, parents=True, exist_ok=True)
    records.save_record(ENTRY_FORMAT, entry.record_directory / TRASH_ENTRY_NAME, entry)
    return entry


def mark_entry_deleted(entry: TrashEntry) -> None:
    """Set the phase to `DELETING` by renaming the record, which works on a full disk."""
    directory = entry.record_directory
    with suppress(FileNotFoundError):
        (directory / TRASH_ENTRY_NAME).rename(directory / TRASH_DELETED_ENTRY_NAME)


def add_unreachable_commits(snapshot: RepositorySnapshot, entry: TrashEntry) -> TrashEntry:
    """List the entry's commits as unique if no branch or tag has them now, as after a reset."""
    if entry.unique_items or not entry.head:
        return entry
    merge_commit = entry.merge_commit
    if entry.is_merged and not merge_commit:  # An earlier format. The target had the work by then.
        merge_commit = f"{snapshot.target_ref}@{{{int(entry.removal_time)}}}"
    for revision in filter(None, (entry.head, merge_commit)):
        commit = resolve_commit(snapshot.git, revision)
        if commit and is_reachable_from_refs(snapshot.git, commit):
            return entry
    return entry._replace(unique_items=["commits that no branch contains"])


def measure_entry_size(entry: TrashEntry) -> int:
    if entry.size_bytes is not None:
        return entry.size_bytes
    size_bytes = 0
    for directory, _, names in (
        *os.walk(d) for d in (entry.files_directory, entry.record_directory)
    ):
        for name in names:
            with suppress(OSError):
                size_bytes += os.lstat(f"{directory}/{name}").st_blocks * 512
    return size_bytes


def load_entry(snapshot: RepositorySnapshot, entry_id: str) -> TrashEntry | None:
    """Return the entry with its current paths, or None if it is absent or cannot be decoded."""
    directory = snapshot.paths.trash_index / entry_id
    try:
        if entry := records.load_record(ENTRY_FORMAT, directory / TRASH_DELETED_ENTRY_NAME):
            entry = entry._replace(phase=EntryPhase.DELETING, pending_directories=())
        else:
            entry = records.load_record(ENTRY_FORMAT, directory / TRASH_ENTRY_NAME)
    except WttError:  # A later format.
        return None
    if entry is None or not entry.id == entry_id == entry.storage_directory.name:
        return None
    with suppress(PermissionError):  # An unreadable directory has not necessarily moved.
        return _relocate_entry(snapshot, entry)
    return entry if entry.common_directory == snapshot.common_directory else None


def load_entries(snapshot: RepositorySnapshot) -> list[TrashEntry]:
    """Return every entry, oldest first."""
    entries = (load_entry(snapshot, name) for name in list_directory(snapshot.paths.trash_index))
    return sorted(filter(None, entries), key=lambda entry: entry.removal_time)


def list_unreadable_records(snapshot: RepositorySnapshot) -> list[Path]:
    """List the records that are damaged or of a later format. Their entries are never deleted."""
    index = snapshot.paths.trash_index
    names = (name for name in list_directory(index) if not load_entry(snapshot, name))
    return list(filter(path_exists, (index / name / TRASH_ENTRY_NAME for name in names)))


def find_entry(
    snapshot: RepositorySnapshot, entries: Iterable[TrashEntry], name: str | None
) -> TrashEntry:
    """Return the newest restorable entry with the id, branch or path `name`, or of any name."""
    entries = [entry for entry in entries if entry.phase is not EntryPhase.DELETING]
    if name is not None:
        entries = (
            [entry for entry in entries if entry.id == name]
            or select_by_name(name, entries)
            or [entry for entry in entries if entry.branch == snapshot.prefix_name(name)]
        )
    if entries:
        return max(entries, key=lambda entry: entry.removal_time)
    if unreadable_records := list_unreadable_records(snapshot):
        message = f"{unreadable_records[0]} is damaged, or was written by a newer worktree-tools."
        raise WttError(ErrorCode.TRASH_UNREADABLE, message, "Upgrade, or copy the files by hand.")
    message = "The trash is empty." if name is None else f"The trash has no entry named {name!r}."
    remedy = f"`{format_wtt_command('trash')}` lists what can be restored."
    raise WttError(ErrorCode.NOT_IN_TRASH, message, remedy)


def _relocate_entry(snapshot: RepositorySnapshot, entry: TrashEntry) -> TrashEntry:
    """Adjust the paths if the user has moved the repository, the worktree root or both."""
    old_common, new_common = entry.common_directory, snapshot.common_directory
    old_storage = entry.storage_directory
    if old_common == new_common and is_directory(old_storage):
        return entry

    def move_with_repository(path: Path) -> Path:
        return Path(os.path.normpath(new_common / os.path.relpath(path, old_common)))

    under_root = RootPaths(snapshot.worktree_root).trash_directory / entry.id
    candidates = [old_storage, move_with_repository(old_storage), under_root]
    # A copy of the repository must not use the original's trash.
    if old_common != new_common and path_exists(entry.record_directory):
        candidates = [candidate for candidate in candidates if candidate != old_storage]
    storage = next(filter(is_directory, candidates), candidates[0])
    path, old_root = entry.path, old_storage.parents[2]
    if path.is_relative_to(old_root) and not old_common.is_relative_to(old_root):
        path = storage.parents[2] / path.relative_to(old_root)
    elif path.is_relative_to(old_common.parent) or storage == move_with_repository(old_storage):
        path = move_with_repository(path)
    return entry._replace(common_directory=new_common, storage_directory=storage, path=path)


class _Exemption(NamedTuple):
    head: str | None


_EXEMPTION_FORMAT = records.RecordFormat(
    records.define_record(_Exemption, head=("head", records.define_optional(records.STRING))),
    version=2,
)


def set_automatic_cleanup_exemption(worktree: Worktree, is_exempt: bool) -> None:
    """Exempt a restored or explicitly kept worktree until its HEAD moves."""
    path = WorktreePaths(worktree.git_directory).restore_record
    if is_exempt:
        records.save_record(_EXEMPTION_FORMAT, path, _Exemption(worktree.head))
    else:
        path.unlink(missing_ok=True)


def is_exempt_from_automatic_cleanup(worktree: Worktree) -> bool:
    path = WorktreePaths(worktree.git_directory).restore_record
    return records.load_record(_EXEMPTION_FORMAT, path) == _Exemption(worktree.head)
