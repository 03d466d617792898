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
    generate_session_id,
    open_user_store,
    quote_text,
    validate_session_id,
)
lazy from worktree_tools.agents.messages import format_missing_directory
lazy from worktree_tools.agents.notes import collect_turn_notes
lazy from worktree_tools.cleanup.policy import RemovalReport
lazy from worktree_tools.cleanup.removal import remove_worktree
lazy from worktree_tools.git.refs import read_head, resolve_commit
lazy from worktree_tools.lifecycle import create_and_set_up_worktree
lazy from worktree_tools.provision.setup import SetupResult
lazy from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot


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
        matches = list(filter(None, [open_user_store().find_session(name)]))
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
        session = open_user_store().find_session(session_id)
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
    session.release_leases()
    session = scope.store.adopt_session(session)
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
    return resolve_session_name(name).release_leases()


def delete_session(
    session: Session, *, with_worktree: bool, progress: ProgressReporter
) -> RemovalReport:
    """Delete every record of `session` and, if `with_worktree`, remove its clean worktree."""
    _require_no_running_task(session)
    scope = scopes.find_session_scope(session)
    for store in session.list_stores():
        store.delete_session(session.id)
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


def fork_read_only(parent: Session, name: str | None) -> Session:
    return _register_fork(parent, name, _require_scope(parent), is_read_only=True)


def fork_into_worktree(
    parent: Session, name: str | None, *, carry: bool, progress: ProgressReporter
) -> tuple[Session, SetupResult]:
    """Fork into a new worktree, which receives the parent's uncommitted work if `carry`."""
    remedy = f"Run `{format_wtt_command('session', 'fork', parent.id, '--read-only')}`."
    if parent.store.is_user_store():
        message = f"{parent.path} is not in a git repository, so a fork there must be read-only."
        raise WttError(ErrorCode.NO_REPOSITORY, message, remedy)
    scope = _require_scope(parent) if carry else scopes.find_session_scope(parent)
    snapshot = read_repository_snapshot(
        parent.path if scope else parent.store.state_directory.parent
    )
    if not (commit := _find_last_commit(snapshot, parent, scope, carry)):
        raise WttError(ErrorCode.NO_COMMITS, "The session has no commit to start from.", remedy)
    setup = create_and_set_up_worktree(
        snapshot,
        name or f"fork-{generate_session_id()}",
        start_point=None if carry else commit,
        carry_from=snapshot.current_worktree if carry else None,
        always_new_branch=True,
        progress=progress,
    )
    return _register_fork(parent, name, scopes.find_scope(setup.path), is_read_only=False), setup


def _register_fork(
    parent: Session, name: str | None, scope: scopes.SessionScope, *, is_read_only: bool
) -> Session:
    title = derive_title(name or f"Fork of {parent.title or parent.id}")
    fork = Session(scope.store, generate_session_id(), title, scope.directory, agent=parent.agent)
    return register_session(scope, fork._replace(parent_id=parent.id, is_read_only=is_read_only))


def _require_scope(session: Session) -> scopes.SessionScope:
    if scope := scopes.find_session_scope(session):
        return scope
    remedy = "Or fork it into a new worktree, without `--carry`."
    message = format_missing_directory(session, session.path)
    raise WttError(ErrorCode.DIRECTORY_MISSING, message, remedy)


def _find_last_commit(
    snapshot: RepositorySnapshot, session: Session, scope: scopes.SessionScope | None, carry: bool
) -> str | None:
    """Return the tip of the session's branch, even if its checkout has switched to another."""
    recorded_head = session.store.load_head(session.id, "", session.path)
    head = read_head(snapshot.current_git) if scope else None
    if head and (carry or not recorded_head or recorded_head.branch == head.branch):
        return head.commit
    if recorded_head and recorded_head.branch and recorded_head.branch in snapshot.branches:
        return snapshot.branches[recorded_head.branch].tip
    commit = recorded_head.commit if recorded_head else None
    return resolve_commit(snapshot.git, commit) if commit else None
