"""Recording a checkpoint, without changing the user's index, stash or branches."""

import itertools
import marshal
import math
import os
import re
import stat
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from worktree_tools import fs
from worktree_tools.errors import WttError
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.signature import pack_signature, pack_stable_signature
from worktree_tools.git.index import list_hidden_edits, list_index_entries
from worktree_tools.git.index_state import IndexState, start_index_state
from worktree_tools.git.refs import resolve_commit
from worktree_tools.git.runner import Git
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
lazy from worktree_tools.ecosystems.relocation.directories import is_dependency_path

MAX_FILE_BYTES = 5 * 10**7
MAX_FILE_COUNT = 5000
OPERATION_DIRECTORY_NAMES = ("rebase-merge", "rebase-apply", "sequencer")
_OPERATION_FILE_PATTERN = (
    r"MERGE_(HEAD|MODE|MSG|AUTOSTASH)|SQUASH_MSG|(CHERRY_PICK|REVERT|REBASE)_HEAD"
)
_MAX_WALKED_ENTRY_COUNT = 20_000  # In all ignored directories together.
_MAX_LISTED_OMISSION_COUNT = 100
_MAX_COMMAND_LENGTH = 500
_READ_ATTEMPT_COUNT = 3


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
    pending_index = start_index_state(git)
    has_flags = re.search(rb"\0[^H]", b"\0" + git.run("ls-files", "-z", "-v").stdout)
    index = pending_index.wait()
    hidden_paths = list_hidden_edits(git, list_index_entries(git)) if has_flags else []
    tracked_paths = {*index.modified_paths, *hidden_paths}
    ignored = _IgnoredFiles(git.directory, [*index.ignored_paths, *_iterate_submodules(git, index)])
    ignored_paths = {*ignored.file_paths, *extra_paths} - {*index.untracked_paths} - tracked_paths
    paths = [*tracked_paths, *index.untracked_paths, *ignored_paths]
    files, omitted_paths = _capture_work_files(git.directory, store, paths, tracked_paths)
    operation_paths = _list_operation_paths(git.git_directory)
    worktree = Worktree(git.directory, *index.head, git.git_directory, False, False)
    other_branches = {*branches, get_effective_branch(worktree)} - {index.head.branch}
    tips = {name: resolve_commit(git, f"refs/heads/{name}") for name in other_branches if name}
    commits = {
        path: resolve_commit(Git.for_work_tree(git.directory / path), "HEAD")
        for path in index.moved_submodule_paths
    }
    return WorkState(
        index.head,
        tuple(index.staged_entries),
        tuple(index.intent_to_add_paths),
        files,
        tuple(index.deleted_paths),
        tuple(sorted({*omitted_paths, *ignored.omitted_directories})),
        capture_files(git.git_directory, store, operation_paths),
        {name: tip for name, tip in tips.items() if tip},
        tuple(sorted(ignored_paths.intersection(files))),
        tuple(sorted(ignored.dependency_paths)),
        {path: commit for path, commit in commits.items() if commit},
    )


def capture_files(
    directory: Path, store: CheckpointStore, paths: Iterable[str]
) -> dict[str, FileVersion]:
    """Store each of `paths` that is a readable file or a symlink, and return their versions."""
    files = {}
    for relative_path in paths:
        path, content = directory / relative_path, None
        with suppress(OSError):
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(os.fsencode(path))
            elif stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES:
                content = path.read_bytes()
        if content is not None:
            files[relative_path] = FileVersion(status.st_mode, store.write_content(content))
    return files


def _capture_work_files(
    root: Path, store: CheckpointStore, paths: list[str], tracked_paths: Collection[str]
) -> tuple[dict[str, FileVersion], list[str]]:
    """Return the versions of the `paths` that fit the limits, and the omitted paths."""
    cache_path, start_time_ns = store.directory / "digests", time.time_ns()
    old_digests: dict[bytes, str] = {}  # By stat signature.
    with suppress(OSError, EOFError, ValueError, TypeError):
        old_digests = marshal.loads(cache_path.read_bytes())
    statuses, omitted_paths = _select_files(root, paths, tracked_paths)
    files = {
        path: FileVersion(status.st_mode, digest)
        for path, status in statuses.items()
        if (digest := old_digests.get(pack_signature(status)))
        and store.touch_content(digest, status.st_size)
    }
    # A database and its log are consistent only if neither changed while both were read.
    changed_paths = read_paths = statuses.keys() - files
    for _ in range(_READ_ATTEMPT_COUNT):
        files |= capture_files(root, store, changed_paths)
        new_statuses = _read_statuses(root, read_paths)
        changed_paths = {
            path
            for path, status in new_statuses.items()
            if pack_signature(status) != pack_signature(statuses[path])
        }
        statuses |= new_statuses
        if not changed_paths:
            break
    digests = {pack_stable_signature(statuses[p], start_time_ns): files[p].digest for p in files}
    if digests != old_digests:
        fs.write_atomically(cache_path, marshal.dumps(digests))
    return files, [*omitted_paths, *statuses.keys() - files]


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

    def __init__(self, root: Path, paths: list[str]) -> None:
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
            self._walk(directory, max(200, _MAX_WALKED_ENTRY_COUNT // len(directories)))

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
                    self.file_paths += [] if is_cache_path(path) else [path]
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
            if b"/worktrees/" in (gitfile := _read_gitfile(self._root / path)):
                return b"/modules/" not in gitfile
            # The first test spares most hooks the import of every ecosystem.
            if name == "node_modules" or is_dependency_path(self._root / path):
                self.dependency_paths.add(path)
        return path in self.dependency_paths


def _read_gitfile(directory: Path) -> bytes:
    return fs.read_bytes_if_exists(directory / ".git") or b""


def _iterate_submodules(git: Git, index: IndexState) -> Iterator[str]:
    """Yield the modified, untracked and ignored paths of each submodule that has changes."""
    for prefix in index.dirty_submodule_paths:
        submodule_git = Git.for_work_tree(git.directory / prefix)
        inner = start_index_state(submodule_git).wait()
        paths = [*inner.modified_paths, *inner.untracked_paths, *inner.ignored_paths]
        yield from (f"{prefix}/{p}" for p in (*paths, *_iterate_submodules(submodule_git, inner)))


def _list_operation_paths(git_directory: Path) -> list[str]:
    paths = [n for n in os.listdir(git_directory) if re.fullmatch(_OPERATION_FILE_PATTERN, n)]
    for name in OPERATION_DIRECTORY_NAMES:
        paths += (f"{name}/{child}" for child in fs.list_directory(git_directory / name))
    return paths
