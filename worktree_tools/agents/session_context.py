"""Resolving the session that a hook belongs to."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.agents.sessions import SessionScope, find_scope, is_scope_missing
from worktree_tools.git_hooks.repair import is_repair_needed, repair_hooks
from worktree_tools.process import inspection
from worktree_tools.storage.sessions import (
    Activity,
    Session,
    find_session_records,
    validate_session_id,
)

# The programs that may be between an agent and its hook in the process tree.
_WRAPPER_NAMES = ("sh", "ash", "bash", "dash", "ksh", "zsh", "fish", "timeout", "uv", "uvx")


class HookCaller(NamedTuple):
    agent: str
    conversation_id: str
    working_directory: Path
    pid: int | None
    subagent_id: str  # Empty for the main agent.
    is_isolated_subagent: bool


class SessionContext(NamedTuple):
    caller: HookCaller
    session: Session
    caller_scope: SessionScope | None  # None if the caller's working directory is missing.


def resolve_session(
    caller: HookCaller,
    activity: Activity | None,
    *,
    may_relocate: bool = False,
    is_session_start: bool = False,
) -> SessionContext | None:
    """Find or register the caller's session. Return None for a new one in a missing directory.

    With `may_relocate`, the session follows its agent to another checkout.
    """
    directory = caller.working_directory
    scope = find_scope(directory) if directory.is_dir() else None
    if scope and scope.git_directory and is_repair_needed(scope.common_directory):
        repair_hooks(scope.repository)
    if not (session := _find_or_add_session(caller, scope)):
        return None
    if is_scope_missing(session.store, session.path):
        scope = None if directory.is_relative_to(session.path) else scope
    elif scope and not scope.git_directory and scope.directory.is_relative_to(session.path):
        scope = scope._replace(directory=session.path)
    # `wtt session move` holds until the agent itself moves.
    elif may_relocate and scope and scope.directory != session.reported_directory:
        replica = replicate_session(scope, session)
        path = scope.directory
        session = scope.store.update_session(replica, path=path, reported_directory=path)
    process = session.process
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


def replicate_session(scope: SessionScope, session: Session) -> Session:
    """Return the record of `session` in the store of `scope`, added or refreshed as needed."""
    if scope.store is session.store:
        return session
    if replica := scope.store.get_session(session.id):
        return scope.store.update_session(
            replica, process=session.process, activity=session.activity, last_activity=time.time()
        )
    return scope.store.add_session(session._replace(path=scope.directory, is_task=False))


def _find_or_add_session(caller: HookCaller, scope: SessionScope | None) -> Session | None:
    session_id = os.environ.get("WTT_SESSION") or caller.conversation_id
    session = _find_session(session_id, scope)
    if session and _is_unrelated(caller, session):
        session_id = caller.conversation_id
        session = _find_session(session_id, scope)
    if session or not scope:
        return session
    path = scope.directory
    new_session = Session(scope.store, session_id, "", path, reported_directory=path)
    return scope.store.add_session(new_session)


def _find_session(session_id: str, scope: SessionScope | None) -> Session | None:
    validate_session_id(session_id)
    session = scope.store.get_session(session_id) if scope else None
    return session or next(iter(find_session_records(session_id)), None)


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
    pid = caller.pid or 0
    for pid in () if caller.pid else inspection.iterate_ancestor_pids():
        if inspection.get_process_name(pid) not in _WRAPPER_NAMES:
            break
    return inspection.identify_process(pid) if pid else None
