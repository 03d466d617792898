"""The git process that runs the gate: its command line, its liveness and its lock files."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.fs import acquire_lock, stat_if_exists
from worktree_tools.git.refs import resolve_commit
from worktree_tools.process.inspection import (
    ProcessId,
    get_command_line,
    identify_process,
    is_running,
    iterate_ancestor_pids,
)
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
from worktree_tools.storage.paths import Lock, RepositoryPaths

_GLOBAL_OPTIONS_WITH_VALUE = (
    *("-C", "-c", "--git-dir", "--work-tree"),
    *("--namespace", "--config-env", "--attr-source"),
)
_POLL_INTERVAL_SECONDS = 0.02  # Git retries a ref's lock for 0.1 s.


class GitCommand(NamedTuple):
    process: ProcessId
    subcommand: str
    args: Sequence[str]


class _PlainMerge(NamedTuple):
    target_commit: str
    pid: int
    start_time: float
    namespace: int | None = None
    lock_ctimes: Mapping[str, int] = frozendict()  # The lock files that the process holds.

    @property
    def is_process_running(self) -> bool:
        return is_running(ProcessId(self.pid, self.start_time, self.namespace), if_hidden=False)


_PLAIN_MERGE_FORMAT = records.RecordFormat(
    records.define_record(
        _PlainMerge,
        target_commit=("commit", records.STRING),
        pid=("pid", records.INTEGER),
        start_time=("start_time", records.NUMBER),
        namespace=("namespace", records.define_optional(records.INTEGER)),
        lock_ctimes=("locks", records.define_mapping(records.INTEGER)),
    ),
    version=2,
)


def find_calling_git_command() -> GitCommand | None:
    """Return the nearest git process above this one, or None if it is not visible."""
    for pid in iterate_ancestor_pids():
        program, *args = get_command_line(pid) or [""]
        name, _, subcommand = os.path.basename(program).partition("-")
        if name == "git" and (process := identify_process(pid)):
            while not subcommand and args:
                word = args.pop(0)
                if word in _GLOBAL_OPTIONS_WITH_VALUE:
                    del args[:1]
                elif not word.startswith("-"):
                    subcommand = word
            return GitCommand(process, subcommand, args)
    return None


@contextmanager
def register_plain_merge(
    snapshot: RepositorySnapshot,
    command: GitCommand | None,
    target_commit: str,
    locked_ref: str | None = None,
) -> Iterator[None]:
    """Make the queue wait for `command`. If it is killed, remove its lock on `locked_ref`."""
    paths = snapshot.paths
    if not command:
        yield
        return
    lock_ctimes = _read_ref_lock_ctimes(snapshot, locked_ref) if locked_ref else {}
    pid, start_time, namespace = command.process
    merge = _PlainMerge(target_commit, pid, start_time, namespace, lock_ctimes)
    if lock_ctimes:
        _start_lock_watchdog(merge)
    # The lock shows that the gate is running to processes in other PID namespaces.
    with acquire_lock(paths.get_lock(Lock.PLAIN_MERGE), shared=True):
        records.save_record(_PLAIN_MERGE_FORMAT, paths.plain_merge_record, merge)
        if lock_ctimes:
            records.save_record(_PLAIN_MERGE_FORMAT, paths.held_git_locks, merge)
        try:
            yield
        finally:
            paths.held_git_locks.unlink(missing_ok=True)


def wait_for_plain_merge(
    snapshot: RepositorySnapshot, target_commit: str, progress: ProgressReporter
) -> bool:
    """Wait for a gated git command that started at `target_commit`. Return False if none runs."""
    if not _is_plain_merge_running(snapshot, target_commit):
        return False
    progress.report_message(f"Waiting for a `git merge` into {snapshot.target}")
    while _is_plain_merge_running(snapshot, target_commit):
        if resolve_commit(snapshot.git, snapshot.target_ref) != target_commit:
            break
        time.sleep(0.1)
    return True


def _is_plain_merge_running(snapshot: RepositorySnapshot, target_commit: str) -> bool:
    merge = records.load_record(_PLAIN_MERGE_FORMAT, snapshot.paths.plain_merge_record)
    if not merge or merge.target_commit != target_commit:
        return False
    # A merge that has written MERGE_HEAD may be waiting for the user to edit the message.
    checkout = snapshot.find_worktree_on_branch(snapshot.target)
    if checkout and (checkout.git_directory / "MERGE_HEAD").exists():
        return False
    return merge.is_process_running or _is_gate_running(snapshot.paths)


def remove_abandoned_git_locks(paths: RepositoryPaths) -> None:
    """Remove the lock files of a gated command that died with its watchdog, as in a reboot."""
    merge = records.load_record(_PLAIN_MERGE_FORMAT, paths.held_git_locks)
    if merge and not (_is_gate_running(paths) or merge.is_process_running):
        for path in _list_remaining_locks(merge):
            path.unlink(missing_ok=True)
        paths.held_git_locks.unlink(missing_ok=True)


def _is_gate_running(paths: RepositoryPaths) -> bool:
    with acquire_lock(paths.get_lock(Lock.PLAIN_MERGE), wait=False) as is_acquired:
        return not is_acquired


def _read_ref_lock_ctimes(snapshot: RepositorySnapshot, ref: str) -> dict[str, int]:
    directory = snapshot.common_directory if ref.startswith("refs/") else snapshot.git_directory
    paths = (directory / f"{name}.lock" for name in (ref, "reftable/tables.list"))
    return {str(path): status.st_ctime_ns for path in paths if (status := stat_if_exists(path))}


def _list_remaining_locks(merge: _PlainMerge) -> list[Path]:
    """Return the lock files of `merge` that exist. A later lock has a different change time."""
    return [
        Path(path)
        for path, ctime_ns in merge.lock_ctimes.items()
        if (status := stat_if_exists(path)) and status.st_ctime_ns == ctime_ns
    ]


def _start_lock_watchdog(merge: _PlainMerge) -> None:
    """Fork a process that outlives a killed git, whose locks would block the next git command."""
    if os.fork():
        return
    with suppress(BaseException):
        os.setsid()
        os.chdir("/")
        os.closerange(0, 256)  # A caller that captures git's output waits for every writer.
        while _list_remaining_locks(merge) and merge.is_process_running:
            time.sleep(_POLL_INTERVAL_SECONDS)
        for path in _list_remaining_locks(merge):
            path.unlink()
    os._exit(0)
