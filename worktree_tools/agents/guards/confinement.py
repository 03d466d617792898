"""Confining a session in a linked worktree to that worktree and to those that it created."""

from pathlib import Path

from worktree_tools.agents.session_context import SessionContext
from worktree_tools.agents.sessions import SessionScope, find_session_scope, resolve_path
from worktree_tools.storage.sessions import quote_text


def find_confining_scope(context: SessionContext, scope: SessionScope) -> SessionScope | None:
    """Return the caller's own worktree if `scope` is a checkout that it may not write to."""
    session, caller_scope = context.session, context.caller_scope
    # An isolated subagent shares its parent's session, but has its own worktree.
    if context.caller.is_isolated_subagent and caller_scope and caller_scope.is_linked_worktree():
        own_scope: SessionScope | None = caller_scope
    else:
        own_scope = (
            scope if scope.directory == session.path else find_session_scope(session, caller_scope)
        )
    if not (own_scope and own_scope.is_linked_worktree() and scope.store is own_scope.store):
        return None
    if scope.directory == own_scope.directory:
        return None
    creator_id = scope.store.get_worktree_creator(scope.directory)
    return None if creator_id and creator_id in (session.id, session.conversation_id) else own_scope


def check_confinement(context: SessionContext, scope: SessionScope, path: Path) -> str | None:
    """Return the reason to refuse a write to `path`, which is in the checkout `scope`."""
    if not (own_scope := find_confining_scope(context, scope)):
        return None
    relative_path = path.relative_to(scope.directory)
    is_git_metadata = relative_path.parts[:1] == (".git",)
    own_path = own_scope.directory / ("" if is_git_metadata else relative_path)
    # `worktree.link` shares a path with the main checkout on purpose.
    is_shared = resolve_path(own_path) == path or path.is_relative_to(own_scope.git.git_directory)
    if is_shared or not own_scope.repository.read_snapshot().config.confine_agents:
        return None
    return (
        f"Not run: it would write to {quote_text(path)}, which is in another checkout of this "
        f"repository. This session works in {quote_text(own_scope.directory)}, where the same path "
        f"is {quote_text(own_path)}. Reading other checkouts is allowed."
    )
