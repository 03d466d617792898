"""The operations of `wtt session` and `wtt notes`."""

import time
from pathlib import Path

from worktree_tools.agents import sessions as scopes
from worktree_tools.agents.notes import Note, register_session, reset_baseline
from worktree_tools.agents.sessions import find_lease_holder
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.progress import ProgressReporter
from worktree_tools.storage.sessions import (
    Session,
    SessionStore,
    derive_title,
    find_session_records,
    list_session_replicas,
    open_user_store,
    quote_text,
    validate_session_id,
)
lazy from worktree_tools.agents.notes import collect_turn_notes
lazy from worktree_tools.cleanup.removal import remove_worktree
lazy from worktree_tools.cleanup.results import RemovalReport


def open_current_store() -> SessionStore:
    scope = scopes.find_current_scope()
    return scope.store if scope else open_user_store()


def resolve_session_name(name: str) -> Session:
    """Return the session whose id, id prefix or title is `name`."""
    sessions = open_current_store().list_sessions()
    matches = [session for session in sessions if session.id == name]
    matches = matches or [
        s for s in sessions if name and (s.id.startswith(name) or s.title == name)
    ]
    if not matches and name.isprintable():
        matches = find_session_records(name)[:1]
    if len(matches) == 1:
        return matches[0]
    code = ErrorCode.AMBIGUOUS_SESSION if matches else ErrorCode.UNKNOWN_SESSION
    message = f"{len(matches) or 'No'} sessions match {quote_text(name)}."
    raise WttError(code, message, f"`{format_wtt_command('session', 'list')}` shows their ids.")


def read_session_notes(session_id: str, *, peek: bool) -> list[Note]:
    """Return the session's notes. The first call registers it in the current directory."""
    validate_session_id(session_id)
    scope = scopes.find_current_scope()
    session = scope.store.get_session(session_id) if scope else None
    if not (session or (scope and scope.git_directory)):  # Each repository has its own ids.
        session = next(iter(find_session_records(session_id)), None)
    if session is None:
        scope = scope or scopes.require_current_scope()
        register_session(scope, Session(scope.store, session_id, "", scope.directory))
        return []
    session = session.store.update_session(session, last_activity=time.time())
    return collect_turn_notes(session, scope, peek=peek)


def rename_session(session: Session, text: str) -> Session:
    if not (title := derive_title(text)):
        raise WttError(ErrorCode.BAD_TITLE, "A title cannot be empty.", "Pass a non-empty TITLE.")
    return session.store.update_session(session, title=title)


def move_session(session: Session, destination: str) -> Session:
    """Assign `session` to `destination`, which is a directory or the name of a worktree."""
    scope = _resolve_destination(destination)
    if not scopes.is_scope_missing(session.store, session.path):
        _require_no_running_task(session)
    session.store.release_leases(session.id)
    if scope.store is not session.store:
        scope.store.add_session(session)
        session.store.delete_session(session.id)
        session = scope.store.get_session(session.id) or session
    moved_session = scope.store.update_session(session, path=scope.directory)
    if moved_session.path != session.path:
        reset_baseline(scope, session.id)
    return moved_session


def release_session_leases(name: str | None) -> list[Path]:
    """Release the leases of session `name`, or the lease on the current directory."""
    if name is None:
        scope = scopes.require_current_scope()
        holder = find_lease_holder(scope)
        return scope.store.release_leases(holder.id, scope.directory) if holder else []
    replicas = list_session_replicas(resolve_session_name(name))
    return [path for replica in replicas for path in replica.store.release_leases(replica.id)]


def delete_session(
    session: Session, *, with_worktree: bool, progress: ProgressReporter
) -> RemovalReport:
    """Delete every record of `session` and, if `with_worktree`, remove its clean worktree."""
    _require_no_running_task(session)
    scope = scopes.find_session_scope(session)
    for replica in list_session_replicas(session):
        replica.store.delete_session(session.id)
    if with_worktree and scope and scope.git_directory:
        snapshot = scope.repository.read_snapshot()
        return remove_worktree(snapshot, snapshot.current_worktree, progress=progress)
    if with_worktree and scope:
        progress.report_message(f"Kept {scope.directory}: it is not a worktree.")
    return RemovalReport()


def _require_no_running_task(session: Session) -> None:
    if session.is_task and session.is_live():
        message = f"The task of {session.label} is still running."
        raise WttError(ErrorCode.SESSION_RUNNING, message, "Wait for it, or terminate it first.")


def _resolve_destination(name: str) -> scopes.SessionScope:
    current_scope = scopes.find_current_scope()
    if (current_scope or Path(name).is_absolute()) and Path(name).is_dir():
        return scopes.find_scope(scopes.resolve_path(Path(name)))
    if current_scope and current_scope.git_directory:
        worktree = current_scope.repository.read_snapshot().resolve_worktree(name)
        if not worktree.is_missing:
            return scopes.find_scope(worktree.path)
    remedy = (
        f"Name an existing directory, or create one with `{format_wtt_command('new', 'NAME')}`."
    )
    raise WttError(
        ErrorCode.DIRECTORY_MISSING, f"There is no directory {quote_text(name)}.", remedy
    )
