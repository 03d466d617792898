"""The live agent sessions in each worktree."""

from contextlib import suppress
from pathlib import Path

from worktree_tools.errors import WttError
from worktree_tools.process.caller import is_called_by_agent
from worktree_tools.process.inspection import iterate_ancestor_pids
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.sessions import Activity, Session, SessionStore, get_current_session_id


def group_sessions_by_worktree(snapshot: RepositorySnapshot) -> dict[Path, list[Session]]:
    sessions: dict[Path, list[Session]] = {}
    with suppress(WttError):  # `wtt doctor` reports an unusable database.
        for session in SessionStore(snapshot.database).list_live_sessions():
            if worktree := snapshot.find_containing_worktree(session.path):
                sessions.setdefault(worktree.path, []).append(session)
    return sessions


def find_busy_sessions(snapshot: RepositorySnapshot) -> dict[Path, Session]:
    """Return, by worktree, a session whose turn is running, other than the one that called us."""
    return {
        path: session
        for path, sessions in group_sessions_by_worktree(snapshot).items()
        for session in sessions
        if session.activity is not Activity.IDLE
        and not _is_caller(session, is_in_current_worktree=path == snapshot.work_tree)
    }


def _is_caller(session: Session, *, is_in_current_worktree: bool) -> bool:
    if caller_id := get_current_session_id():
        return caller_id in (session.id, session.conversation_id)
    # Some agents export no session id, and one process of theirs can serve several worktrees.
    is_ancestor = session.process is not None and session.process.pid in iterate_ancestor_pids()
    return is_ancestor and is_in_current_worktree and is_called_by_agent()
