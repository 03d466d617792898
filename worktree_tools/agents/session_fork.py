"""Forking a session: a second session that starts from the state of the first."""

from worktree_tools.agents.messages import format_missing_directory
from worktree_tools.agents.notes import register_session
from worktree_tools.agents.sessions import SessionScope, find_scope, find_session_scope
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.refs import read_head, resolve_commit
from worktree_tools.lifecycle import create_and_set_up_worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.setup import SetupResult
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
from worktree_tools.storage.sessions import Session, derive_title, generate_session_id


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
    scope = _require_scope(parent) if carry else find_session_scope(parent)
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
    return _register_fork(parent, name, find_scope(setup.path), is_read_only=False), setup


def _register_fork(
    parent: Session, name: str | None, scope: SessionScope, *, is_read_only: bool
) -> Session:
    title = derive_title(name or f"Fork of {parent.title or parent.id}")
    fork = Session(scope.store, generate_session_id(), title, scope.directory, agent=parent.agent)
    return register_session(scope, fork._replace(parent_id=parent.id, is_read_only=is_read_only))


def _require_scope(session: Session) -> SessionScope:
    if scope := find_session_scope(session):
        return scope
    remedy = "Or fork it into a new worktree, without `--carry`."
    message = format_missing_directory(session, session.path)
    raise WttError(ErrorCode.DIRECTORY_MISSING, message, remedy)


def _find_last_commit(
    snapshot: RepositorySnapshot, session: Session, scope: SessionScope | None, carry: bool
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
