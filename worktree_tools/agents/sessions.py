"""Scopes, their write leases, and the session that a hook belongs to.

A scope is the directory that a lease or a note applies to: a checkout, or the directory of a
session outside any checkout.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.gitfile import find_plain_work_tree, get_common_directory
from worktree_tools.git.names import get_stored_path
from worktree_tools.process import inspection
from worktree_tools.storage.paths import RepositoryPaths
from worktree_tools.storage.sessions import (
    Activity,
    Session,
    SessionStore,
    open_store,
    open_user_store,
    validate_session_id,
)
from worktree_tools.storage.task_directory import (
    TASK_DIRECTORY_MARKER,
    is_task_directory,
    list_task_members,
)
lazy from worktree_tools.git.discovery import read_repository_paths
lazy from worktree_tools.git.runner import Git
lazy from worktree_tools.repository import Repository

IDLE_TIMEOUT_SECONDS = 300
# An editor starts processes of its own, which can be mistaken for a command that never ends.
_COMMAND_TIMEOUT_SECONDS = 3600
# The programs that may be between an agent and its hook in the process tree.
_WRAPPER_NAMES = ("sh", "ash", "bash", "dash", "ksh", "zsh", "fish", "timeout", "uv", "uvx")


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


class HookCaller(NamedTuple):
    agent: str
    conversation_id: str
    working_directory: Path
    scope: SessionScope | None  # None if the working directory is missing.
    pid: int | None
    subagent_id: str  # Empty for the main agent.
    is_isolated_subagent: bool


class SessionContext(NamedTuple):
    caller: HookCaller
    session: Session
    caller_scope: SessionScope | None  # None if the caller's working directory is missing.


def resolve_path(path: Path) -> Path:
    return Path(os.path.realpath(path))


def find_scope(working_directory: Path) -> SessionScope:
    """Return the scope of a process in `working_directory`, which must exist."""
    directory = resolve_path(working_directory)
    if is_task_directory(directory):  # It is inside the main checkout if the worktree root is.
        return SessionScope(directory, open_user_store())
    # Importing `repository` is a tenth of a hook's time, and an ordinary checkout does not need it.
    if not (paths := find_plain_work_tree(directory)):
        try:
            paths = read_repository_paths(working_directory)
        except WttError as error:
            if error.code not in (ErrorCode.NO_REPOSITORY, ErrorCode.NO_GIT):
                raise
            return SessionScope(directory, open_user_store())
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


def map_paths_to_scopes(
    context: SessionContext, paths: Iterable[Path]
) -> dict[Path, list[SessionScope]]:
    """Return the checkout of each resolved path, or else the sessions' directories, inner first."""
    hint = context.caller_scope

    @cache
    def find_checkout(path: str) -> SessionScope | None:
        if hint and hint.git_directory and path == str(hint.directory):
            return hint
        names = (".git", TASK_DIRECTORY_MARKER) if os.path.isdir(path) else ()
        if any(os.path.lexists(f"{path}/{name}") for name in names):
            return scope if (scope := find_scope(Path(path))).git_directory else None
        return find_checkout(os.path.dirname(path)) if path != "/" else None

    @cache
    def list_plain_scopes() -> list[SessionScope]:
        store = open_user_store()
        directories = sorted({session.path for session in store.list_sessions()}, reverse=True)
        return [SessionScope(directory, store) for directory in directories]

    def list_scopes(path: Path) -> list[SessionScope]:
        # A deeper path would exceed the recursion limit, and no checkout is that deep.
        if checkout := find_checkout("/".join(str(path).split("/")[:100])):
            return [checkout]
        return [s for s in list_plain_scopes() if f"{path}/".startswith(f"{s.directory}/")]

    return {path: list_scopes(path) for path in paths}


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


def list_checkouts(scope: SessionScope | None) -> list[SessionScope]:
    """Return `scope` if it is a checkout, or its worktrees if it is a task directory."""
    if not scope:
        return []
    scopes = [scope] if scope.git_directory else map(find_scope, list_task_members(scope.directory))
    return [checkout for checkout in scopes if checkout.git_directory]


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


def record_session_activity(
    caller: HookCaller, activity: Activity | None, *, may_relocate: bool = False
) -> SessionContext | None:
    """Update or add the caller's session. Return None if it is new and has no scope.

    With `may_relocate`, the session follows its agent to another checkout.
    """
    scope = caller.scope
    if not (session := _find_or_add_session(caller, scope)):
        return None
    is_inside = caller.working_directory.is_relative_to(session.path)
    has_moved = may_relocate and scope and scope.directory != session.reported_directory
    if is_scope_missing(session.store, session.path):
        scope = None if is_inside else scope
    elif is_inside and scope and (not scope.git_directory or is_task_directory(session.path)):
        scope = scope if scope.git_directory else scope._replace(directory=session.path)
    # `wtt session move` holds until the agent itself moves. A task stays in its repository.
    elif has_moved and scope and (scope.store is session.store or not session.is_task):
        session, path = scope.store.adopt_session(session), scope.directory
        session = scope.store.update_session(session, path=path, reported_directory=path)
    process = session.process
    is_session_start = may_relocate and activity is Activity.IDLE  # Another process may resume it.
    if not session.is_task and (is_session_start or _is_stale(process, caller)):
        process = _identify_agent_process(caller)
    session = session.store.update_session(
        session,
        agent=caller.agent,
        conversation_id=caller.conversation_id,
        last_activity=time.time(),
        process=process,
        activity=activity or session.activity,
    )
    return SessionContext(caller, session, scope)


def _find_or_add_session(caller: HookCaller, scope: SessionScope | None) -> Session | None:
    store = scope.store if scope else open_user_store()
    session_id = os.environ.get("WTT_SESSION") or caller.conversation_id
    session = store.find_session(validate_session_id(session_id))
    if session and _is_unrelated(caller, session):
        session_id = caller.conversation_id
        session = store.find_session(validate_session_id(session_id))
    if session or not scope:
        return session
    path = scope.directory
    return store.add_session(Session(store, session_id, "", path, reported_directory=path))


def _is_unrelated(caller: HookCaller, session: Session) -> bool:
    """Detect an agent that inherited WTT_SESSION from a server, such as tmux, that a task began."""
    is_same_conversation = caller.conversation_id in (session.id, session.conversation_id)
    is_inside = caller.working_directory.is_relative_to(session.path)
    return not (is_same_conversation or session.is_read_only or is_inside)


def _is_stale(process: inspection.ProcessId | None, caller: HookCaller) -> bool:
    """Test the recorded process without importing psutil, which is a fifth of a hook's time."""
    if process and caller.pid in (None, process.pid):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, 0)
            return False
    return True


def _identify_agent_process(caller: HookCaller) -> inspection.ProcessId | None:
    ancestors = inspection.iterate_ancestor_pids()
    candidates = (p for p in ancestors if inspection.get_process_name(p) not in _WRAPPER_NAMES)
    pid = caller.pid or next(candidates, None)
    return inspection.identify_process(pid) if pid else None
