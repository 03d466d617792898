"""The last check result of each branch, for as long as it applies."""

import os
import zlib
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.fs import stat_if_exists
from worktree_tools.git.status import StatusEntry
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.cache import ResultCache
from worktree_tools.storage.records import (
    INTEGER,
    STRING,
    define_enum,
    define_optional,
    define_record,
)


class CheckState(StrEnum):
    PASSED = "passed"
    FAILED = "failed"


class _CheckRecord(NamedTuple):
    state: CheckState
    input_checksum: int
    target_commit: str | None  # None if the result stays valid when the target moves.


_RECORD_CODEC = define_record(
    _CheckRecord,
    state=("state", define_enum(CheckState)),
    input_checksum=("inputs", INTEGER),
    target_commit=("target", define_optional(STRING)),
)


def compute_input_checksum(
    snapshot: RepositorySnapshot, branch: str, tip: str, status_entries: Sequence[StatusEntry] = ()
) -> int:
    """Return a checksum of the checks, the commit `tip` and the uncommitted files of `branch`."""
    inputs: list[object] = [tip, [check.command for check in snapshot.config.checks]]
    if worktree := snapshot.find_worktree_on_branch(branch):
        for entry in status_entries:
            if entry.code != "!!":
                inputs += map(_describe_file, _list_files(worktree.path / entry.path))
    return zlib.crc32(ascii(inputs).encode())


def record_check_state(
    snapshot: RepositorySnapshot,
    branch: str,
    input_checksum: int,
    *,
    is_passed: bool,
    target_commit: str | None,
) -> None:
    state = CheckState.PASSED if is_passed else CheckState.FAILED
    key = os.fsencode(branch).hex()  # SQLite requires UTF-8, and git does not.
    _open_cache(snapshot).put(key, _CheckRecord(state, input_checksum, target_commit))


def record_commit_state(
    snapshot: RepositorySnapshot,
    branch: str,
    tip: str,
    *,
    is_passed: bool,
    target_commit: str | None,
) -> None:
    """Record the result for the commit `tip`, which applies while its worktree is clean."""
    checksum = compute_input_checksum(snapshot, branch, tip)
    record_check_state(snapshot, branch, checksum, is_passed=is_passed, target_commit=target_commit)


def read_check_states(
    snapshot: RepositorySnapshot, status_entries: Mapping[str, Sequence[StatusEntry]]
) -> dict[str, CheckState]:
    """Return the results that still apply, given the status of each branch's worktree."""
    states, tips = {}, {name: branch.tip for name, branch in snapshot.branches.items()}
    records = _open_cache(snapshot).get_all()
    for branch in tips:
        record = records.get(os.fsencode(branch).hex())
        if record and record.target_commit in (None, tips.get(snapshot.target)):
            entries = status_entries.get(branch, ())
            checksum = compute_input_checksum(snapshot, branch, tips[branch], entries)
            if checksum == record.input_checksum:
                states[branch] = record.state
    return states


def _open_cache(snapshot: RepositorySnapshot) -> ResultCache[_CheckRecord]:
    return ResultCache(snapshot.database, "check-states", _RECORD_CODEC)


def _list_files(path: Path) -> list[Path]:
    return sorted(parent / name for parent, _, names in path.walk() for name in names) or [path]


def _describe_file(path: Path) -> tuple[object, ...]:
    status = stat_if_exists(path)
    return os.fspath(path), status and (status.st_size, status.st_ctime_ns)
