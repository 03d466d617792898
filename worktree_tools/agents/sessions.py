"""Scopes and leases."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.gitfile import find_plain_work_tree, get_common_directory
from worktree_tools.git.names import get_stored_path
from worktree_tools.process import inspection
from worktree_tools.storage.paths import RepositoryPaths
from worktree_tools.storage.sessions import (
    CLOCK_TICK_SECONDS,
    Session,
    SessionStore,
    open_store,
    open_user_store,
)
lazy from worktree_tools.git.discovery import read_repository_paths
lazy from worktree_tools.git.runner import Git
lazy from worktree_tools.git.worktrees import map_linked_git_directories
lazy from worktree_tools.repository import Repository


class SessionScope(NamedTuple):
    directory: Path
    store: SessionStore
    git_directory: Path | None = None  # Set if `directory` is a checkout, as the properties need.

    @property
    def git(self) -> Git:
        assert self.git_directory
        return Git(self.git_directory, self.directory)

    @property
    def common_directory(self) -> Path:
        assert self.git_directory
        return get_common_directory(self.git_directory)

    @property
    def repository(self) -> Repository:
        return Repository(self.common_directory, self.git.git_directory, self.directory)

    def is_linked_worktree(self) -> bool:
        return self.git_directory is not None and self.git_directory != self.common_directory


def resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def find_scope(working_directory: Path) -> SessionScope:
    """Return the scope of a process in `working_directory`, which must exist."""
    # Importing `repository` is a tenth of a hook's time, and an ordinary checkout does not need it.
    if not (paths := find_plain_work_tree(resolve_path(working_directory))):
        try:
            paths = read_repository_paths(working_directory)
        except WttError as error:
            if error.code not in (ErrorCode.NO_REPOSITORY, ErrorCode.NO_GIT):
                raise
            return SessionScope(resolve_path(working_directory), open_user_store())
    common_directory, git_directory, *work_trees = (get_stored_path(paths[0], p) for p in paths)
    store = open_store(RepositoryPaths(common_directory).state_directory)
    if not work_trees:
        return SessionScope(common_directory, store)
    work_tree = work_trees[0]
    if git_directory == common_directory != work_tree / ".git" and "modules" in git_directory.parts:
        superproject = find_scope(work_tree.parent)  # A submodule's files are also its files.
        if superproject.git_directory:
            return superproject
    return SessionScope(work_tree, store, git_directory)


def _find_work_tree(path: Path) -> Path | None:
    return next((p for p in (path, *path.parents) if os.path.lexists(f"{p}/.git")), None)


def find_current_scope() -> SessionScope | None:
    """Return the scope of this process, or None if its working directory has been deleted."""
    try:
        return find_scope(Path.cwd())
    except FileNotFoundError:
        return None


def require_current_scope() -> SessionScope:
    if scope := find_current_scope():
        return scope
    message = "The current directory no longer exists."
    raise WttError(ErrorCode.DIRECTORY_MISSING, message, "Change to an existing directory.")


def list_containing_scopes(path: Path, hint: SessionScope | None) -> list[SessionScope]:
    """Return the checkout that contains the resolved `path`, or else the sessions' directories.

    The innermost scope is first. `hint` is returned without a lookup if it is that checkout.
    """
    work_tree = _find_work_tree(path)
    if hint and hint.git_directory and work_tree == hint.directory:
        return [hint]
    if work_tree and (scope := find_scope(work_tree)).git_directory:
        return [scope]
    store = open_user_store()
    session_directories = {session.path for session in store.list_sessions()}
    ancestors = [path, *path.parents]
    return [SessionScope(parent, store) for parent in ancestors if parent in session_directories]


def is_scope_missing(store: SessionStore, directory: Path) -> bool:
    """Return whether `directory` is absent, or is a former checkout that now has no `.git`."""
    if store.is_user_store() or directory == store.state_directory.parent:
        return not directory.is_dir()
    return not os.path.lexists(directory / ".git")


def find_session_scope(session: Session, hint: SessionScope | None = None) -> SessionScope | None:
    """Return the scope of the session's own directory, or None if that is missing."""
    if is_scope_missing(session.store, session.path):
        return None
    scope = hint if hint and hint.directory == session.path else find_scope(session.path)
    return scope._replace(store=session.store) if scope.directory == session.path else None


IDLE_TIMEOUT_SECONDS = 300
# An editor starts processes of its own, which can be mistaken for a command that never ends.
_COMMAND_TIMEOUT_SECONDS = 3600


def acquire_lease(
    scope: SessionScope, session_id: str, *, preempted_id: str | None = None
) -> Session | None:
    """Acquire the lease, or return its holder. The lease of session `preempted_id` is taken."""
    store = scope.store
    while True:
        owner = store.get_lease_owner(scope.directory)
        if owner and owner.id == session_id:
            return None
        if owner and owner.id != preempted_id and _is_lease_valid(owner):
            return owner
        # Validation is slow, so it runs outside the transaction, which confirms the owner.
        with store.database.begin_transaction():
            store.cancel_lease_reservation(scope.directory)
            if store.get_lease_owner(scope.directory) == owner:
                store.set_lease_owner(scope.directory, session_id)
                return None


def find_lease_holder(scope: SessionScope) -> Session | None:
    owner = scope.store.get_lease_owner(scope.directory)
    return owner if owner and _is_lease_valid(owner) else None


def _is_lease_valid(owner: Session) -> bool:
    if not (owner.process and owner.is_process_running()):
        return False
    if owner.is_task or time.time() - owner.last_activity < IDLE_TIMEOUT_SECONDS:
        return True
    # An interrupted or declined command reports no end, so look for its process.
    start_times = owner.store.list_running_command_start_times(owner.id)
    start_times = [start for start in start_times if time.time() - start < _COMMAND_TIMEOUT_SECONDS]
    return bool(start_times) and _has_descendant_since(owner.process.pid, min(start_times))


def _has_descendant_since(pid: int, start_time: float) -> bool:
    # One process can serve several sessions, so this hook may be among its descendants.
    own_pids = {os.getpid(), *inspection.iterate_ancestor_pids()}
    pids = set(inspection.list_descendant_pids(pid)) - own_pids
    descendants = filter(None, map(inspection.identify_process, pids))
    # A start time is too early by up to 1.01 s: it adds truncated ticks to a truncated boot time.
    return any(process.start_time > start_time - 2 for process in descendants)


def record_worktrees_created_since(scope: SessionScope, session_id: str, start_time: float) -> None:
    """Record the session as the creator of each new worktree that has no creator yet."""
    for path, git_directory in map_linked_git_directories(scope.common_directory).items():
        # Git writes `commondir` once, when it adds the worktree.
        is_new = (git_directory / "commondir").stat().st_ctime >= start_time - CLOCK_TICK_SECONDS
        if is_new and scope.store.get_worktree_creator(resolve_path(path)) is None:
            scope.store.record_worktree_creator(resolve_path(path), session_id)
