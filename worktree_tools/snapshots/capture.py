"""Recording a checkpoint, without changing the user's index, stash or branches."""

import itertools
import marshal
import math
import os
import re
import stat
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
lazy import tempfile

from worktree_tools import fs
from worktree_tools.errors import WttError
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.signature import pack_signature, pack_stable_signature
from worktree_tools.filetree.sqlite_files import SIDECAR_SUFFIXES, find_sqlite_file, is_sqlite_file
from worktree_tools.git.index import list_hidden_edits, list_index_entries
from worktree_tools.git.index_state import IndexState, start_index_state
from worktree_tools.git.refs import resolve_commit
from worktree_tools.git.runner import Git
from worktree_tools.git.sparse import list_sparse_directories
from worktree_tools.git.worktrees import Worktree, get_effective_branch
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.snapshots.store import (
    MAX_CHECKPOINT_BYTES,
    Checkpoint,
    CheckpointStore,
    FileVersion,
    WorkState,
    open_store,
)
from worktree_tools.storage.paths import BACKUP_DIRECTORY_NAME
from worktree_tools.storage.sessions import CLOCK_TICK_SECONDS
lazy from worktree_tools.databases.sqlite import copy_sqlite_file
lazy from worktree_tools.ecosystems.relocation.directories import is_dependency_path
lazy from worktree_tools.git.submodules import list_submodules

MAX_FILE_BYTES = 5 * 10**7
MAX_FILE_COUNT = 5000
OPERATION_DIRECTORY_NAMES = ("rebase-merge", "rebase-apply", "sequencer")
_OPERATION_FILE_PATTERN = (
    r"MERGE_(HEAD|MODE|MSG|AUTOSTASH)|SQUASH_MSG|(CHERRY_PICK|REVERT|REBASE)_HEAD"
)
_MAX_WALKED_ENTRY_COUNT = 20_000  # In all ignored directories together.
_MAX_LISTED_OMISSION_COUNT = 100
_MAX_COMMAND_LENGTH = 500
_SQLITE_LOCK_TIMEOUT_SECONDS = 5


def create_checkpoint(git: Git, command: str, session_id: str | None = None) -> Checkpoint:
    """Record the work tree of `git` before `command` runs, or raise `WttError` or `OSError`."""
    store = open_store(git)
    with fs.acquire_lock(store.lock_path):
        state, command = capture_work_state(git, store), command[:_MAX_COMMAND_LENGTH]
        checkpoint = Checkpoint(0, time.time(), command, state, None, session_id, git.directory)
        latest = next(store.iterate_checkpoints(), None)
        if (
            latest
            and latest.state == state == (latest.end_state or state)
            and latest.session_id == session_id
            and not latest.is_backup
        ):
            checkpoint = checkpoint._replace(id=latest.id)  # That command changed nothing.
        return store.add_checkpoint(checkpoint)


def finish_checkpoint(git: Git, session_id: str | None = None) -> None:
    """Record the state that the session's latest command left, which limits what undo reverses."""
    store = open_store(git)
    with fs.acquire_lock(store.lock_path):
        for checkpoint in store.iterate_checkpoints():
            if checkpoint.session_id == session_id and not checkpoint.is_backup:
                end_state = capture_work_state(git, store, checkpoint.state.get_all_tips())
                store.update_checkpoint(checkpoint._replace(end_state=end_state))
                return


@contextmanager
def record_command(git: Git, command: str) -> Iterator[None]:
    """Record the start and the end of one of our own commands, which the block runs."""
    create_checkpoint(git, command)
    try:
        yield
    finally:
        with suppress(WttError, OSError):  # Undo then uses the next checkpoint as the end.
            finish_checkpoint(git)


def capture_work_state(
    git: Git, store: CheckpointStore, branches: Iterable[str] = (), extra_paths: Iterable[str] = ()
) -> WorkState:
    """Store the unsaved files and `extra_paths`, and return the state with the `branches`' tips."""
    index = _read_index_state(git)
    ignored = _IgnoredFiles(git.directory, index.ignored_paths, _MAX_WALKED_ENTRY_COUNT)
    status_paths = _replace_sidecar_paths(
        git.directory, [*index.modified_paths, *index.untracked_paths]
    )
    ignored_paths = _replace_sidecar_paths(git.directory, [*ignored.file_paths, *extra_paths])
    ignored_paths -= status_paths
    files, omitted_paths = _capture_work_files(
        git.directory, store, [*status_paths, *ignored_paths], set(index.modified_paths)
    )
    operation_paths = _list_operation_paths(git.git_directory)
    worktree = Worktree(git.directory, *index.head, git.git_directory, False, False)
    other_branches = {*branches, get_effective_branch(worktree)} - {index.head.branch}
    tips = {name: resolve_commit(git, f"refs/heads/{name}") for name in other_branches if name}
    commits = {
        path: resolve_commit(Git.for_work_tree(git.directory / path), "HEAD")
        for path in index.moved_submodule_paths
    }
    return WorkState(
        head=index.head,
        staged_entries=tuple(index.staged_entries),
        intent_to_add_paths=tuple(index.intent_to_add_paths),
        files=files,
        deleted_paths=tuple(index.deleted_paths),
        omitted_paths=tuple(sorted({*omitted_paths, *ignored.omitted_directories})),
        operation_files=capture_files(git.git_directory, store, operation_paths),
        branch_tips={name: tip for name, tip in tips.items() if tip},
        ignored_paths=tuple(sorted(ignored_paths.intersection(files))),
        dependency_paths=tuple(sorted(ignored.dependency_paths)),
        submodule_commits={path: commit for path, commit in commits.items() if commit},
        private_directories=_list_private_directories(git.directory, files),
        sparse_directories=tuple(list_sparse_directories(git) or ()),
    )


def list_unsaved_paths(git: Git) -> set[str]:
    """Return the files that a checkpoint would hold if it had no limits."""
    index = _read_index_state(git)
    ignored = _IgnoredFiles(git.directory, index.ignored_paths, sys.maxsize)
    paths = [*index.modified_paths, *index.untracked_paths, *ignored.file_paths]
    return _replace_sidecar_paths(git.directory, paths)


def capture_files(
    directory: Path, store: CheckpointStore, paths: Iterable[str]
) -> dict[str, FileVersion]:
    """Store each of `paths` that is a readable file or a symlink, and return their versions."""
    files = {}
    for path, status in _read_statuses(directory, _replace_sidecar_paths(directory, paths)).items():
        content = _read_file(directory / path) if status.st_size <= MAX_FILE_BYTES else None
        if content is not None:
            files[path] = FileVersion(status.st_mode, store.write_content(content))
    return files


def _read_file(path: Path) -> bytes | None:
    """Return the content of a file or the target of a symlink, or None if it is unreadable."""
    with suppress(OSError):
        if path.is_symlink():
            return os.readlink(os.fsencode(path))
        return _read_sqlite_file(path) if is_sqlite_file(path) else path.read_bytes()
    return None


def _read_sqlite_file(path: Path) -> bytes:
    """Return the committed state of a database as one file, although it may be in use."""
    suffixes = ("", "-wal", "-journal")

    def read_change_times() -> list[float]:
        statuses = (fs.stat_if_exists(f"{path}{suffix}") for suffix in suffixes)
        return [status.st_ctime for status in statuses if status]

    change_times = read_change_times()
    if time.time() - max(change_times, default=0) < CLOCK_TICK_SECONDS:
        time.sleep(CLOCK_TICK_SECONDS)  # A write within the same tick would keep the timestamp.
    with tempfile.TemporaryDirectory() as directory:
        # A database that nobody writes is copied without its lock, which a program may hold.
        copy = Path(directory, "database")
        for suffix in suffixes:
            with suppress(FileNotFoundError):
                Path(f"{path}{suffix}").copy(f"{copy}{suffix}")
        if change_times != read_change_times():
            copy_sqlite_file(path, copy, _SQLITE_LOCK_TIMEOUT_SECONDS)
        elif len(change_times) > 1:
            copy_sqlite_file(copy, copy)  # This applies the log.
        return copy.read_bytes()


def _replace_sidecar_paths(root: Path, paths: Iterable[str]) -> set[str]:
    """Return `paths` with each SQLite log replaced by its database, whose copy includes it."""
    return {
        (path.endswith(SIDECAR_SUFFIXES) and find_sqlite_file(root, path)) or path for path in paths
    }


def _capture_work_files(
    root: Path, store: CheckpointStore, paths: list[str], tracked_paths: Collection[str]
) -> tuple[dict[str, FileVersion], list[str]]:
    """Return the versions of the `paths` that fit the limits, and the omitted paths."""
    cache_path, start_time_ns = store.directory / "digests", time.time_ns()
    old_digests: dict[bytes, str] = {}  # By stat signature.
    with suppress(OSError, EOFError, ValueError, TypeError):
        old_digests = marshal.loads(cache_path.read_bytes())
    statuses, omitted_paths = _select_files(root, paths, tracked_paths)
    # The signature of a SQLite file does not cover the transactions in its write-ahead log.
    cacheable = {p: s for p, s in statuses.items() if not os.access(f"{root}/{p}-wal", os.F_OK)}
    files = {
        path: FileVersion(status.st_mode, digest)
        for path, status in cacheable.items()
        if (digest := old_digests.get(pack_signature(status)))
        and store.touch_content(digest, status.st_size)
    }
    files |= capture_files(root, store, statuses.keys() - files)
    digests = {
        pack_stable_signature(cacheable[path], start_time_ns): files[path].digest
        for path in cacheable.keys() & files
    }
    if digests != old_digests:
        fs.write_atomically(cache_path, marshal.dumps(digests))
    return files, [*omitted_paths, *statuses.keys() - files]


def _list_private_directories(root: Path, paths: Iterable[str]) -> tuple[str, ...]:
    """Return the parents of `paths` that only their owner may enter."""
    directories = {*list_parent_paths(path) for path in paths}
    statuses = ((path, fs.stat_if_exists(f"{root}/{path}")) for path in sorted(directories))
    return tuple(path for path, status in statuses if status and not status.st_mode & 0o077)


def _select_files(
    root: Path, paths: list[str], tracked_paths: Collection[str]
) -> tuple[dict[str, os.stat_result], list[str]]:
    """Return the statuses of the files that fit the limits, and the omitted paths.

    Hand-written files come first: tracked ones, then small, recent ones in small directories.
    """
    directories = {path.rpartition("/")[0] for path in paths}
    directories |= {*list_parent_paths(directory) for directory in directories}
    entries = itertools.chain(paths, directories)
    entry_counts = Counter(entry.rpartition("/")[0] for entry in entries)
    entry_counts[""] = 1  # The top directory is common to all.
    # The product of the numbers of entries on the way to a directory is large for generated trees.
    directory_costs = {
        directory: math.prod(entry_counts[p] for p in (*list_parent_paths(directory), directory))
        for directory in directories
    }
    # This limits the time and the memory for `stat`, which the final order needs.
    paths.sort(key=lambda p: (p not in tracked_paths, directory_costs[p.rpartition("/")[0]], p))
    statuses, now = _read_statuses(root, paths[:_MAX_WALKED_ENTRY_COUNT]), time.time()

    def compute_cost(path: str) -> tuple[bool, float]:
        size_bytes, age = statuses[path].st_size, abs(now - statuses[path].st_mtime)
        cost = directory_costs[path.rpartition("/")[0]] ** 2 * (size_bytes + 4096)
        return path not in tracked_paths, cost * math.sqrt(age + 3600)

    selected: dict[str, os.stat_result] = {}
    remaining_bytes = MAX_CHECKPOINT_BYTES
    for path in sorted(statuses, key=compute_cost)[:MAX_FILE_COUNT]:
        if statuses[path].st_size <= min(remaining_bytes, MAX_FILE_BYTES):
            selected[path] = statuses[path]
            remaining_bytes -= statuses[path].st_size
    omitted_paths = [*statuses.keys() - selected, *paths[_MAX_WALKED_ENTRY_COUNT:]]
    if len(omitted_paths) > _MAX_LISTED_OMISSION_COUNT:  # Name their top directories instead.
        omitted_paths = [
            path if path in tracked_paths else "".join(path.partition("/")[:2])
            for path in omitted_paths
        ]
    return selected, omitted_paths


def _read_statuses(root: Path, paths: Iterable[str]) -> dict[str, os.stat_result]:
    statuses = {}
    for path in paths:
        with suppress(OSError):
            status = os.lstat(f"{root}/{path}")
            if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                statuses[path] = status
    return statuses


class _IgnoredFiles:
    """The files at and below `paths`, outside dependency directories, caches and worktrees."""

    def __init__(self, root: Path, paths: list[str], max_entry_count: int) -> None:
        self._root = root
        self.file_paths: list[str] = []
        self.dependency_paths: set[str] = set()
        self.omitted_directories: list[str] = []
        self._is_excluded = cache(self._exclude_directory)
        # Git lists the entries of a directory that ignores itself, such as a virtualenv.
        paths = [p for p in paths if not any(map(self._is_excluded, list_parent_paths(p)))]
        self.file_paths += (path for path in paths if path[-1] != "/" and not is_cache_path(path))
        directories = [path for path in paths if path[-1] == "/"]
        for directory in directories:
            self._walk(directory, max(200, max_entry_count // len(directories)))

    def _walk(self, top_directory: str, remaining_count: int) -> None:
        directories = [top_directory]
        for directory in directories:  # The list grows during the iteration.
            try:
                with os.scandir(self._root / directory) as iterator:
                    entries = list(itertools.islice(iterator, remaining_count))
            except OSError:
                self.omitted_directories.append(directory)
                continue
            for entry in entries:
                path = directory + entry.name
                if entry.name == ".git":
                    self.omitted_directories.append(f"{path}/")
                elif not entry.is_dir(follow_symlinks=False):
                    if not is_cache_path(path):
                        self.file_paths.append(path)
                elif not self._is_excluded(path):
                    directories.append(f"{path}/")
            if not (remaining_count := remaining_count - len(entries)):
                self.omitted_directories.append(top_directory)
                return

    def _exclude_directory(self, path: str) -> bool:
        name = path.rpartition("/")[2]
        if is_cache_path(path) or (name.startswith(".wtt") and name != BACKUP_DIRECTORY_NAME):
            return True
        with suppress(OSError):
            gitfile = fs.read_bytes_if_exists(self._root / path / ".git") or b""
            if re.search(rb"/worktrees/[^/]+$", gitfile):
                return True
            # The first test spares most hooks the import of every ecosystem.
            if name == "node_modules" or is_dependency_path(self._root / path):
                self.dependency_paths.add(path)
        return path in self.dependency_paths


def _read_index_state(git: Git) -> IndexState:
    """Return the status, with the edits that index flags hide and the files of every submodule."""
    pending_index = start_index_state(git)
    has_flags = re.search(rb"\0[^H]", b"\0" + git.run("ls-files", "-z", "-v").stdout)
    submodules = list_submodules(git) if fs.path_exists(git.directory / ".gitmodules") else []
    index = pending_index.wait()
    if has_flags:
        index.modified_paths.extend(list_hidden_edits(git, list_index_entries(git)))
    for prefix in sorted({*index.dirty_submodule_paths, *(s.path for s in submodules)}):
        if not fs.path_exists(git.directory / prefix / ".git"):
            continue
        inner = _read_index_state(Git.for_work_tree(git.directory / prefix))
        # A submodule's index is not restored, so a staged change counts as a change of the file.
        for entry in inner.staged_entries:
            is_present = fs.path_exists(git.directory / prefix / entry.path)
            (inner.modified_paths if is_present else inner.deleted_paths).append(entry.path)
        for name in ("modified_paths", "deleted_paths", "untracked_paths", "ignored_paths"):
            getattr(index, name).extend(f"{prefix}/{path}" for path in getattr(inner, name))
    return index


def _list_operation_paths(git_directory: Path) -> list[str]:
    paths = [n for n in os.listdir(git_directory) if re.fullmatch(_OPERATION_FILE_PATTERN, n)]
    for name in OPERATION_DIRECTORY_NAMES:
        paths += (f"{name}/{child}" for child in fs.list_directory(git_directory / name))
    return paths
