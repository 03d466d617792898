"""Storing the conditions under which `edit_permit` may skip the full check of an edit."""

import json
import time
from contextlib import suppress

from worktree_tools.agents.adapters.base import Adapter, AgentEvent, ToolCall
from worktree_tools.agents.adapters.payload import Payload
from worktree_tools.agents.change_tracking import is_on_recorded_branch, parse_ctime_ns
from worktree_tools.agents.edit_permit import PERMIT_VERSION, get_reservation_path, identify_caller
from worktree_tools.agents.guards.confinement import find_confining_scope
from worktree_tools.agents.guards.gate_guard import list_gate_paths
from worktree_tools.agents.session_context import SessionContext
from worktree_tools.agents.sessions import SessionScope
from worktree_tools.errors import WttError
from worktree_tools.fs import read_ctime_ns, write_atomically
from worktree_tools.git_hooks.repair import load_installation
from worktree_tools.storage.paths import RepositoryPaths
from worktree_tools.storage.sessions import CLOCK_TICK_SECONDS

# The fast path does not record activity, so this is well below the lease's idle timeout.
_LIFETIME_SECONDS = 120
_MAX_FILE_COUNT = 1000


def write_edit_permit(
    adapter: Adapter, payload: Payload, context: SessionContext, call: ToolCall
) -> None:
    """Permit edits in the caller's checkout, after `call` was allowed or has completed.

    A free lease on the session's own directory is reserved. The store deletes the permit whenever
    the lease changes. After a failure, the next edit takes the full check.
    """
    with suppress(WttError, OSError):
        _write_permit(adapter, payload, context, call)


def _write_permit(
    adapter: Adapter, payload: Payload, context: SessionContext, call: ToolCall
) -> None:
    session, scope = context.session, context.caller_scope
    if (
        not (scope and scope.git_directory)
        or session.is_read_only
        or find_confining_scope(context, scope)
    ):
        return
    paths, caller = RepositoryPaths(scope.common_directory), identify_caller(adapter.name, payload)
    permit_path, installation = paths.get_edit_permit(scope.directory), load_installation(paths)
    watched = dict(installation.watched_ctimes) if installation else {}
    for path in (scope.git_directory / "HEAD", paths.hooks_installation):
        watched[str(path)] = read_ctime_ns(str(path))  # Before the comparison of HEAD below.
    files, clean_before = _find_safe_ctimes(scope, session.id)
    with scope.store.database.begin_transaction():
        if not is_on_recorded_branch(scope, session.id, context.caller.subagent_id):
            return
        scope.store.cancel_lease_reservation(scope.directory)
        owner = scope.store.get_lease_owner(scope.directory)
        if not owner and (scope.store, scope.directory) == (session.store, session.path):
            scope.store.set_lease_owner(scope.directory, session.id)
            permit_path = get_reservation_path(paths, scope.directory, caller)
        elif not (owner and owner.id == session.id):
            return
        permit = {
            "format": PERMIT_VERSION,
            "issued": time.time(),
            "expires": time.time() + _LIFETIME_SECONDS,
            "caller": caller,
            "event": next(n for n, e in adapter.events.items() if e is AgentEvent.BEFORE_TOOL),
            "tools": adapter.edit_tool_names,
            "path_keys": adapter.edit_path_keys,
            "path_pattern": adapter.edit_path_pattern,
            "response": adapter.empty_response,
            "watched": watched,
            "excluded": [f"{path}/" for path in list_gate_paths(scope)],
            "clean_before": clean_before,
            "files": files | {str(path): read_ctime_ns(str(path)) for path in call.paths},
        }
        write_atomically(permit_path, json.dumps(permit).encode())


def _find_safe_ctimes(scope: SessionScope, session_id: str) -> tuple[dict[str, int], int]:
    """Return the ctime at which each listed file needs no checkpoint, and the limit for others."""
    baseline = scope.store.load_baseline(session_id)
    ctimes, clean_before = {}, 1
    if (
        baseline
        and baseline.directory == scope.directory
        and len(baseline.signatures) < _MAX_FILE_COUNT
    ):
        ctimes = dict.fromkeys(baseline.signatures, -1)  # No file has this ctime.
        clean_before = int((baseline.time - CLOCK_TICK_SECONDS) * 1e9)
    for edit in scope.store.list_tool_edits(scope.directory, session_id, _MAX_FILE_COUNT):
        ctime = parse_ctime_ns(edit.signature)
        if edit.relative_path in ctimes or ctime >= clean_before:
            ctimes[edit.relative_path] = ctime
    return {f"{scope.directory}/{name}": ctime for name, ctime in ctimes.items()}, clean_before
