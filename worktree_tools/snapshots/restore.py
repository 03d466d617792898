"""Carrying out an undo. A file is never overwritten: it is moved into the undo's own checkpoint."""

import filecmp
import itertools
import os
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools import fs
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.filetree.sqlite_files import SIDECAR_SUFFIXES, is_sqlite_file
from worktree_tools.git import index_state
from worktree_tools.git.checkout import list_obstructions
from worktree_tools.git.diff import TreeDiffEntry, list_changed_paths
from worktree_tools.git.index import list_index_entries
from worktree_tools.git.keep_alive import restore_pack
from worktree_tools.git.prepared_checkout import reset_files
from worktree_tools.git.refs import resolve_commit, update_ref
from worktree_tools.git.runner import Git
from worktree_tools.git.sparse import set_sparse_directories
from worktree_tools.git.submodules import update_submodules
from worktree_tools.git.tree_files import refresh_index
from worktree_tools.git.worktrees import Worktree, get_effective_branch
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.capture import (
    MAX_FILE_BYTES,
    OPERATION_DIRECTORY_NAMES,
    capture_work_state,
)
from worktree_tools.snapshots.plan import UndoPlan, diff_states, is_listed, plan_undo
from worktree_tools.snapshots.store import (
    MAX_AGE_DAYS,
    Checkpoint,
    CheckpointStore,
    WorkState,
    find_store,
    list_stores,
    open_store,
)
from worktree_tools.storage.paths import Lock, WorktreePaths
from worktree_tools.storage.sessions import CLOCK_TICK_SECONDS

_STAGING_DIRECTORY_NAME = ".wtt-undo"


class UndoErrorCode(StrEnum):
    NOTHING_TO_UNDO = "nothing-to-undo"
    UNKNOWN_CHECKPOINT = "unknown-checkpoint"


class UndoResult(NamedTuple):
    restored: Checkpoint
    previous: Checkpoint  # The undo's own checkpoint, with the states before and after it.
    kept_branches: list[str]
    deleted_paths: list[str]
    replaced_paths: list[str]  # They had content that no commit has.
    unrestored_paths: list[str]


class RemovedWorktree(NamedTuple):
    path: Path
    branch: str | None
    store: CheckpointStore
    checkpoint: Checkpoint  # The latest.


def restore_checkpoint(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    checkpoint_id: int | None = None,
    *,
    is_recreated: bool = False,
) -> UndoResult:
    """Restore `checkpoint_id`, or else finish an interrupted undo or reverse a command."""
    git, store = worktree.git, open_store(worktree.git)
    with (
        fs.acquire_lock(snapshot.paths.get_lock(Lock.TARGET_UPDATE)),  # No merge lands meanwhile.
        fs.acquire_lock(store.lock_path),
        _open_staging_directory(git, store) as staging_directory,
    ):
        present = capture_work_state(git, store)
        plan = plan_undo(git, store, present, checkpoint_id, is_recreated)
        if plan is None:
            raise _build_selection_error(worktree, checkpoint_id)
        restored, target = plan.checkpoint, plan.target
        _require_free_branches(snapshot, worktree.path, {*target.branch_tips, target.head.branch})
        tips = {name: resolve_commit(git, f"refs/heads/{name}") for name in target.get_all_tips()}
        other_tips = {
            name: tip for name, tip in tips.items() if tip and name != present.head.branch
        }
        present = present._replace(branch_tips={**present.branch_tips, **other_tips})
        command = f"wtt undo --to {restored.restoring_id or restored.id}"
        own = Checkpoint(0, time.time(), command, present, path=worktree.path)
        if restored.restoring_id:  # Continue it. A backup holds what has been written since.
            previous, own = restored, store.add_checkpoint(own._replace(is_backup=True))
            checkpoints = store.iterate_checkpoints()
            restored = next((c for c in checkpoints if c.id == previous.restoring_id), previous)
        else:
            own = own._replace(end_state=target, restoring_id=restored.id)
            previous = own = store.add_checkpoint(own)

        # Everything that needs disk space comes first, then the index, which git may have locked.
        restore_pack(git, store.get_pack_path(restored.state))
        writer = _FileWriter(git, store, staging_directory, own.id, previous.state, target)
        writer.stage_files(restored.time)
        index_state.write_index(git, target.head.commit, target.staged_entries)
        index_state.mark_intent_to_add(git, target.intent_to_add_paths)
        message = f"reset: moving to checkpoint {restored.id} (wtt undo)"
        for name, tip in target.get_all_tips().items():
            if tips[name] != tip:  # This fails if a commit has arrived since the plan was made.
                expected_id = previous.state.get_all_tips().get(name, "")
                update_ref(git, f"refs/heads/{name}", tip, expected_id=expected_id, message=message)
        if target.head.branch != present.head.branch or not target.head.branch:
            index_state.set_head(git, target.head, message)
        writer.restore_operation(present)
        writer.remove_extra_files()
        writer.publish_files(in_submodules=False)
        writer.restore_submodules(snapshot.source_path, set(previous.state.deleted_paths))
        writer.publish_files(in_submodules=True)
        writer.reset_submodule_files()
        refresh_index(git)
        end_state = capture_work_state(git, store, previous.state.get_all_tips())
        previous = store.update_checkpoint(
            previous._replace(end_state=end_state, restoring_id=None)
        )
    return _build_result(plan._replace(checkpoint=restored), previous, writer)


def list_removed_worktrees(snapshot: RepositorySnapshot) -> list[RemovedWorktree]:
    """Return the worktrees that have checkpoints and were deleted without us, newest first."""
    git_directories = [w.git_directory for w in snapshot.worktrees if not w.is_missing]
    git_directories += snapshot.paths.trash_index.glob("*/admin")
    used_stores = (find_store(snapshot.common_directory, path) for path in git_directories)
    used_directories, removed = {store.directory for store in used_stores if store}, []
    for store in list_stores(snapshot.common_directory):
        if store.directory not in used_directories:
            latest = next((c for c in store.iterate_checkpoints() if not c.is_backup), None)
            if latest and latest.path:
                branch = (latest.end_state or latest.state).head.branch
                removed.append(RemovedWorktree(latest.path, branch, store, latest))
    return sorted(removed, key=lambda worktree: worktree.checkpoint.time, reverse=True)


def recreate_worktree(snapshot: RepositorySnapshot, removed: RemovedWorktree) -> UndoResult:
    """Check out the worktree again, and restore its last known state. Its branch does not move."""
    path, store, latest = removed.path, removed.store, removed.checkpoint
    state = latest.end_state or latest.state
    _require_free_branches(snapshot, path, {removed.branch})
    with fs.acquire_lock(store.lock_path):  # After an interruption, an undo finds this checkpoint.
        clean_state = WorkState(state.head, (), (), {}, (), (), {}, {})
        command = "the removal of the worktree" if latest.end_state else latest.command
        store.add_checkpoint(Checkpoint(0, time.time(), command, state, clean_state, path=path))
    with fs.acquire_lock(snapshot.paths.get_lock(Lock.WORKTREES)):
        if registered := snapshot.find_worktree_at(path):  # Only its directory was deleted.
            if registered.is_locked or not registered.is_missing:
                message = f"Cannot recreate {path}: that worktree is locked or was created again."
                raise WttError(ErrorCode.PATH_TAKEN, message, "Unlock or move it first.")
            path.mkdir(parents=True, exist_ok=True)
            registered.git.run("checkout-index", "--all", "--quiet", allowed_statuses=(0, 1))
            (path / ".git").write_bytes(os.fsencode(f"gitdir: {registered.git_directory}\n"))
        else:
            _add_worktree(snapshot, path, state)
        key_path = WorktreePaths(Git.for_work_tree(path).git_directory).checkpoint_key
        fs.write_atomically(key_path, store.directory.name.encode())
    snapshot = snapshot.reload()
    worktree = snapshot.resolve_worktree(str(path))
    update_submodules(worktree.git, snapshot.source_path)
    return restore_checkpoint(snapshot, worktree, is_recreated=True)


def _add_worktree(snapshot: RepositorySnapshot, path: Path, state: WorkState) -> None:
    branch, commit = state.head
    if branch and branch not in snapshot.branches:
        update_ref(snapshot.git, f"refs/heads/{branch}", commit or "", expected_id="")
    checkout_option = "--no-checkout" if state.sparse_directories else "--checkout"
    snapshot.git.run("worktree", "add", "-q", checkout_option, "--", path, branch or commit or "")
    if state.sparse_directories:
        set_sparse_directories(Git.for_work_tree(path), state.sparse_directories)
        reset_files(Git.for_work_tree(path))


def _require_free_branches(
    snapshot: RepositorySnapshot, path: Path, branches: Collection[str | None]
) -> None:
    """Raise `WttError` if a worktree other than the one at `path` has one of `branches`."""
    for other in snapshot.worktrees:
        branch = get_effective_branch(other)
        if other.path != path and branch and branch in branches:
            message = f"The checkpoint is on {branch}, which is now checked out in {other.path}."
            remedy = "Nothing was changed. Switch that worktree to another branch first."
            raise WttError(ErrorCode.ALREADY_CHECKED_OUT, message, remedy)


def _build_selection_error(worktree: Worktree, checkpoint_id: int | None) -> WttError:
    list_command = format_wtt_command("undo", "--list", worktree.path)
    if checkpoint_id is not None:
        message = f"{worktree.name} has no checkpoint {checkpoint_id}. Nothing was changed."
        return WttError(
            UndoErrorCode.UNKNOWN_CHECKPOINT, message, f"`{list_command}` shows the ids."
        )
    message = f"No command of the last {MAX_AGE_DAYS} days is left to reverse in {worktree.name}."
    remedy = (
        f"`{list_command}` shows the checkpoints, and `--to ID` restores one. They are recorded "
        "before `wtt sync`, `wtt apply` and an agent's commands. For commits, see `git reflog`."
    )
    return WttError(UndoErrorCode.NOTHING_TO_UNDO, message, remedy)


def _build_result(plan: UndoPlan, previous: Checkpoint, writer: _FileWriter) -> UndoResult:
    uncommitted_paths = {*previous.state.files, *(e.path for e in previous.state.staged_entries)}
    return UndoResult(
        plan.checkpoint,
        previous,
        plan.kept_branches,
        deleted_paths=sorted(writer.moved_paths - writer.written_paths),
        replaced_paths=sorted(writer.moved_paths & writer.written_paths & uncommitted_paths),
        unrestored_paths=sorted({*writer.unrestored_paths, *plan.kept_paths}),
    )


def _has_changed_since(path: Path, timestamp: float) -> bool:
    """Return whether `path` is absent, or it or anything below it changed after `timestamp`."""
    paths = itertools.chain([path], path.rglob("*"))
    try:
        return any(p.lstat().st_ctime >= timestamp - CLOCK_TICK_SECONDS for p in paths)
    except OSError:
        return True


@contextmanager
def _open_staging_directory(git: Git, store: CheckpointStore) -> Iterator[Path]:
    """Yield a directory in the worktree, because the store may be on another file system.

    Afterwards, and after a killed undo, the replaced files move from there to the store.
    """
    directory = git.directory / _STAGING_DIRECTORY_NAME

    def flush_directory() -> None:
        for source in directory.glob("old/*"):
            destination = store.get_replaced_directory(source.name)
            destination.parent.mkdir(exist_ok=True)
            try:
                source.rename(destination)
            except OSError:
                for path in source.rglob("*"):  # A killed copy may have left a symlink here.
                    if path.is_symlink():
                        (destination / path.relative_to(source)).unlink(missing_ok=True)
                shutil.copytree(source, destination, symlinks=True, dirs_exist_ok=True)
        for name in ("new", "old", ""):  # The `.gitignore` is deleted last.
            remove_tree(directory / name)

    flush_directory()
    try:
        yield directory
    finally:
        flush_directory()


class _FileWriter:
    """Changes the paths that differ between the states `start` and `target`, and no others."""

    def __init__(
        self,
        git: Git,
        store: CheckpointStore,
        staging_directory: Path,
        checkpoint_id: int,
        start: WorkState,
        target: WorkState,
    ) -> None:
        self._git, self._root, self._store, self._target = git, git.directory, store, target
        self._new_directory = fs.create_ignored_directory(staging_directory) / "new"
        self._old_directory = staging_directory / "old" / str(checkpoint_id)
        changed_paths = list_changed_paths(git, start.head.commit, target.head.commit)
        self._paths = diff_states(start, target).union(changed_paths)
        self.submodule_commits: dict[str, str] = {}
        self.written_paths: set[str] = set()
        self.moved_paths: set[str] = set()
        self.unrestored_paths = (self._paths & set(target.omitted_paths)) - set(target.files)

    def stage_files(self, checkpoint_time: float) -> None:
        """Write the verified new content to the staging directory."""
        target = self._target
        paths = self._paths - self.unrestored_paths
        self.unrestored_paths.update(
            path
            for path in target.omitted_paths
            if _has_changed_since(self._root / path, checkpoint_time)
        )
        for path in paths.intersection(target.files):
            is_written = self._store.export_file(target.files[path], self._new_directory / path)
            (self.written_paths if is_written else self.unrestored_paths).add(path)
        paths = paths.difference(target.files, target.deleted_paths)
        with self._git.temporary_index(copy_from=self._git.git_directory / "index") as git:
            index_state.write_index(git, target.head.commit, target.staged_entries)
            for entry in (entry for entry in list_index_entries(git) if entry.path in paths):
                if entry.tag in "Ss" and not os.path.lexists(self._root / entry.path):
                    continue  # It is outside the sparse checkout.
                if entry.is_submodule:
                    commit = target.submodule_commits.get(entry.path, entry.object_id)
                    self.submodule_commits[entry.path] = commit
                else:
                    self.written_paths.add(entry.path)
            index_state.export_index_paths(git, self.written_paths & paths, self._new_directory)

    def remove_extra_files(self) -> None:
        target = self._target
        unsaved_paths = {*target.omitted_paths, *(f"{p}/" for p in target.dependency_paths)}
        for path in self._paths - self.written_paths - self.unrestored_paths:
            if not is_listed(path, unsaved_paths) and path in (paths := self._list_occupants(path)):
                self._move_away(path, paths)
                fs.remove_empty_parents(self._root, path)

    def publish_files(self, *, in_submodules: bool) -> None:
        """Move the staged files into place: those inside a submodule to restore, or the others."""
        for path in sorted(self.written_paths):
            if in_submodules != any(p in self.submodule_commits for p in list_parent_paths(path)):
                continue
            occupants = self._list_occupants(path)
            is_current = occupants == [path] and self._reuse_file(path)
            if not is_current and self._move_away(path, occupants):
                self._publish_file(path)

    def reset_submodule_files(self) -> None:
        """Check out the absent files of submodules, where the target has no change to them."""
        paths_by_submodule = defaultdict[str, list[str]](list)
        for path in self._paths.difference(self._target.files, self._target.deleted_paths):
            if not os.path.lexists(self._root / path):
                parents = reversed(list_parent_paths(path))
                if prefix := next((p for p in parents if (self._root / p / ".git").exists()), None):
                    paths_by_submodule[prefix].append(path.removeprefix(f"{prefix}/"))
        for prefix, paths in paths_by_submodule.items():
            index_state.reset_absent_files(Git.for_work_tree(self._root / prefix), paths)
            paths = [f"{prefix}/{path}" for path in paths]
            self.written_paths.update(p for p in paths if os.path.lexists(self._root / p))

    def restore_operation(self, present: WorkState) -> None:
        git_directory, files = self._git.git_directory, self._target.operation_files
        if present.operation_files != files:
            for path in (*present.operation_files, *OPERATION_DIRECTORY_NAMES):
                remove_tree(git_directory / path)
            for path, version in files.items():
                if not self._store.export_file(version, git_directory / path):
                    self.unrestored_paths.add(f".git/{path}")

    def restore_submodules(self, source: Path | None, deleted_paths: set[str]) -> None:
        deleted_paths = deleted_paths.intersection(self.submodule_commits)
        for path in self.submodule_commits:
            if not fs.path_exists(self._root / path):
                deleted_paths.add(path)
                (self._root / path).mkdir(parents=True)
        if deleted_paths and update_submodules(self._git, source):
            self.unrestored_paths |= deleted_paths
        for path, commit in self.submodule_commits.items():
            git = Git.for_work_tree(self._root / path)
            if fs.path_exists(git.git_directory) and resolve_commit(git, "HEAD") != commit:
                args = ("checkout", "--quiet", "--no-overwrite-ignore", "--detach", commit, "--")
                if git.run(*args, allowed_statuses=None).status:
                    self.unrestored_paths.add(path)

    def _list_occupants(self, path: str) -> list[str]:
        """Return the files in the way of `path`. SQLite would apply a log to another database."""
        occupants = list(list_obstructions(self._root, TreeDiffEntry("A", "100644", path)))
        sidecars = [path + s for s in SIDECAR_SUFFIXES if os.path.lexists(self._root / (path + s))]
        if sidecars and any(is_sqlite_file(d / path) for d in (self._root, self._new_directory)):
            occupants += sidecars
        return occupants

    def _reuse_file(self, path: str) -> bool:
        """Keep a file that has the right content, because a program may have it open."""
        old, new = self._root / path, self._new_directory / path
        if old.is_symlink() or new.is_symlink():
            return old.is_symlink() and new.is_symlink() and old.readlink() == new.readlink()
        filecmp.clear_cache()
        with suppress(OSError):
            if filecmp.cmp(old, new, shallow=False):
                # Git records only whether a file is executable.
                mask = 0o7777 if path in self._target.files else stat.S_IXUSR
                if (old.stat().st_mode ^ new.stat().st_mode) & mask:
                    shutil.copymode(new, old)
                return True
        return False

    def _move_away(self, path: str, occupants: list[str]) -> bool:
        """Move the files that are in the way of `path`, unless a checkpoint cannot hold one."""
        statuses = (fs.stat_if_exists(self._root / occupant) for occupant in occupants)
        if any(status and status.st_size > MAX_FILE_BYTES for status in statuses) or (
            not self.moved_paths.isdisjoint(occupants)
        ):
            self.unrestored_paths.add(path)
            return False
        for occupant in occupants:
            (self._old_directory / occupant).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                (self._root / occupant).rename(self._old_directory / occupant)
                self.moved_paths.add(occupant)
        return True

    def _publish_file(self, path: str) -> None:
        source, destination = self._new_directory / path, self._root / path
        if fs.is_directory(destination, follow_symlinks=False):  # Its files have been moved away.
            for directory, _, _ in destination.walk(top_down=False):
                directory.rmdir()
        for parent in list_parent_paths(path):
            mode = 0o700 if parent in self._target.private_directories else 0o777
            (self._root / parent).mkdir(mode, exist_ok=True)
        try:  # Unlike a rename, a link fails if a program has just saved the file again.
            os.link(source, destination, follow_symlinks=False)
        except OSError:
            if fs.path_exists(destination):
                self.unrestored_paths.add(path)
            else:  # The file system has no hard links.
                source.rename(destination)
