"""How long the copy of a database is kept. A drop that fails is retried by the worker."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.databases.client import DatabaseError
from worktree_tools.databases.copies import (
    DatabaseCopy,
    drop_copy,
    load_copies,
    measure_copy,
    save_copy,
)
from worktree_tools.databases.detection import Server
from worktree_tools.formatting import format_size, format_truncated_list
from worktree_tools.fs import is_locked
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import Lock
lazy from worktree_tools.databases.isolation import EnvFiles, load_owner

_RETENTION_DAYS = 7
_RETENTION_SECONDS = _RETENTION_DAYS * 86400


class CopyState(StrEnum):
    IN_USE = "in-use"
    IN_TRASH = "in-trash"
    ORPHAN = "orphan"


class DatabaseStatus(NamedTuple):
    name: str
    server: str
    owner: str
    state: CopyState
    size_bytes: int | None
    problem: str | None  # Why the size is unknown.

    def describe(self) -> str:
        size = self.problem if self.size_bytes is None else format_size(self.size_bytes)
        usage = {
            CopyState.IN_USE: f"used by {self.owner}",
            CopyState.IN_TRASH: f"in the trash with {self.owner}",
            CopyState.ORPHAN: f"an orphan of {self.owner}, dropped within {_RETENTION_DAYS} days",
        }
        return f"{self.name} on {self.server} ({size}): {usage[self.state]}."


def describe_kept_databases(snapshot: RepositorySnapshot, git_directory: Path) -> str:
    """Return a sentence about the databases of a removed worktree, or "" if it has none."""
    names = sorted({copy.name for copy in _list_owned_copies(snapshot, git_directory)})
    subject = "database {} is" if len(names) == 1 else "databases {} are"
    subject = subject.format(format_truncated_list(names))
    return f"Its {subject} kept for {_RETENTION_DAYS} days." if names else ""


def release_databases(
    snapshot: RepositorySnapshot, git_directory: Path, files_directory: Path
) -> None:
    """Drop the databases of a trash entry that is being deleted."""
    for copy in _list_owned_copies(snapshot, git_directory):
        with suppress(OSError):  # The trash is also emptied when the disk is full.
            save_copy(copy._replace(expiry_time=0))
        _try_drop(snapshot, copy, [files_directory])


def drop_check_databases(snapshot: RepositorySnapshot) -> None:
    """Drop the databases of this check run and of killed ones. The caller holds the check lock."""
    for copy in load_copies(snapshot.common_directory):
        if copy.is_for_check:
            _try_drop(snapshot, copy)


def expire_databases(snapshot: RepositorySnapshot, removal_times: Mapping[Path, float]) -> None:
    """Drop the copies whose time is over. `removal_times` has the git directories in the trash."""
    copies = load_copies(snapshot.common_directory)
    if not copies:
        return
    # The records were read first, so a check that starts later has none among them.
    is_check_running = is_locked(snapshot.paths.get_lock(Lock.CHECK))
    trashed_owners, now = _load_trashed_owners(removal_times), time.time()
    live_owners = _load_live_owners(snapshot)  # Last, because of a concurrent restore.
    for copy in copies:
        expiry_time = None
        if copy.is_for_check:
            is_expired = not is_check_running
        elif copy.owner_id in live_owners:
            is_expired = False
        elif copy.owner_id in trashed_owners:
            is_expired = trashed_owners[copy.owner_id] + _RETENTION_SECONDS <= now
        else:  # Plain git removed its worktree, or its trash entry was deleted.
            expiry_time = now + _RETENTION_SECONDS if copy.expiry_time is None else copy.expiry_time
            is_expired = expiry_time <= now
        if is_expired:
            _try_drop(snapshot, copy)
        elif expiry_time != copy.expiry_time and copy.record_path.exists():
            save_copy(copy._replace(expiry_time=expiry_time))


def list_databases(
    snapshot: RepositorySnapshot, removal_times: Mapping[Path, float]
) -> list[DatabaseStatus]:
    """Return every copy that this repository has created, with its size."""
    copies = load_copies(snapshot.common_directory)
    if not copies:
        return []
    states = dict.fromkeys(_load_trashed_owners(removal_times), CopyState.IN_TRASH)
    states |= dict.fromkeys(_load_live_owners(snapshot), CopyState.IN_USE)
    statuses = []
    for copy in sorted(copies, key=lambda copy: copy.name):
        state = states.get(copy.owner_id, CopyState.ORPHAN)
        if copy.is_for_check and not is_locked(snapshot.paths.get_lock(Lock.CHECK)):
            state = CopyState.ORPHAN
        size_bytes, problem = None, None
        try:
            size_bytes = measure_copy(copy, _find_accounts(snapshot, copy, ()))
        except DatabaseError as error:
            problem = str(error)
        address = copy.server.address
        statuses.append(
            DatabaseStatus(copy.name, address, copy.owner_name, state, size_bytes, problem)
        )
    return statuses


def _list_owned_copies(snapshot: RepositorySnapshot, git_directory: Path) -> list[DatabaseCopy]:
    copies = load_copies(snapshot.common_directory)
    owner = load_owner(git_directory) if copies else None
    return [copy for copy in copies if owner and copy.owner_id == owner.id]


def _load_live_owners(snapshot: RepositorySnapshot) -> set[str]:
    owners = map(load_owner, snapshot.common_directory.glob("worktrees/*"))
    return {owner.id for owner in owners if owner}


def _load_trashed_owners(removal_times: Mapping[Path, float]) -> dict[str, float]:
    return {
        owner.id: removal_time
        for git_directory, removal_time in removal_times.items()
        if (owner := load_owner(git_directory))
    }


def _find_accounts(
    snapshot: RepositorySnapshot, copy: DatabaseCopy, directories: Iterable[Path]
) -> list[Server]:
    """Return the accounts that the env files of any checkout name. No record has a password."""
    checkouts = [*directories, *(worktree.path for worktree in snapshot.worktrees)]
    accounts = []
    for checkout in checkouts:
        with suppress(OSError):
            for reference in EnvFiles(checkout, copy.env_files, os.environ).references:
                accounts += reference.accounts
    return accounts


def _try_drop(
    snapshot: RepositorySnapshot, copy: DatabaseCopy, directories: Iterable[Path] = ()
) -> None:
    with suppress(DatabaseError):  # The record remains, and `wtt doctor` lists it.
        drop_copy(copy, _find_accounts(snapshot, copy, directories))
