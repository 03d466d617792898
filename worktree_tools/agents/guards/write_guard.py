"""Deciding whether a tool call may run, and preparing its scopes for it."""

import re
from collections.abc import Sequence
from pathlib import Path

from worktree_tools.agents.adapters.base import Permission, PermissionDecision, Prompting, ToolCall
from worktree_tools.agents.change_tracking import detect_branch_switch, prepare_edit
from worktree_tools.agents.guards import tool_analysis
from worktree_tools.agents.guards.confinement import check_confinement, find_confining_scope
from worktree_tools.agents.guards.gate_guard import (
    find_gate_bypass,
    find_gate_bypass_in_text,
    find_gate_file_write,
)
from worktree_tools.agents.session_context import SessionContext, replicate_session
from worktree_tools.agents.sessions import SessionScope, acquire_lease, is_scope_missing
from worktree_tools.storage.sessions import Session
lazy from worktree_tools.agents import messages
lazy from worktree_tools.agents.checkpointing import checkpoint_scope
lazy from worktree_tools.agents.guards.stash_guard import check_stash_commands
lazy from worktree_tools.agents.shell.effect import CommandEffect
lazy from worktree_tools.agents.shell.git_commands import parse_git_invocation
lazy from worktree_tools.agents.shell.parser import SimpleCommand


def check_edit(context: SessionContext, call: ToolCall) -> PermissionDecision | None:
    """Return a refusal or a prompt. Unless it is a refusal, the session now has the leases."""
    session = context.session
    paths_by_scope = tool_analysis.map_paths_to_scopes(context, call.paths)
    gate_decision = _decide_on_gate(call, find_gate_file_write(context.caller_scope, call.paths))
    if reason := (
        _check_directories_exist(session, call.paths)
        or (session.is_read_only and messages.format_read_only_refusal(session, "edit files"))
        or _get_refusal_reason(gate_decision)
        or _check_confinement(context, paths_by_scope)
        or _acquire_scopes(context, list(paths_by_scope))
    ):
        return PermissionDecision(Permission.DENY, reason)
    for scope, paths in paths_by_scope.items():
        if unsaved_paths := [path for path in paths if prepare_edit(scope, session.id, path)]:
            checkpoint_scope(scope, f"edit {unsaved_paths[0].relative_to(scope.directory)}")
    return gate_decision


def check_command(context: SessionContext, call: ToolCall) -> PermissionDecision | None:
    """Like `check_edit`. If the command may write, its scopes also get a checkpoint."""
    session, text = context.session, call.command or ""
    effect = tool_analysis.classify_shell_call(context, call)
    may_write = effect is CommandEffect.WRITES
    needs_parsing = may_write or re.search(r"\bcd\b", text)
    commands = tool_analysis.parse_shell_call(call) if needs_parsing else []
    directories = [command.directory for command in commands] or [call.directory]
    if effect is not CommandEffect.LEAVES_FILES and (
        reason := _check_directories_exist(session, directories)
    ):
        return PermissionDecision(Permission.DENY, reason)
    if session.is_read_only:
        return _check_read_only_command(session, call, effect)
    scopes, gate_decision = [], None
    if may_write:
        paths = tool_analysis.list_written_paths(commands)
        scopes = tool_analysis.list_command_scopes(context, commands)
        gate_decision = _decide_on_gate(call, _find_gate_effect(context, call, commands, paths))
        if reason := (
            _get_refusal_reason(gate_decision)
            or _check_confinement(context, tool_analysis.map_paths_to_scopes(context, paths))
            or _check_stash(context, commands)
            or _acquire_scopes(context, scopes)
        ):
            return PermissionDecision(Permission.DENY, reason)
    _record_shell_directory(context, directories[-1])
    for scope in scopes:
        checkpoint_scope(scope, text)
        scope.store.record_command_start(session.id, call.id, scope.directory)
    if not scopes:
        session.store.record_command_start(session.id, call.id, None)
    return gate_decision


def _check_directories_exist(session: Session, paths: Sequence[Path]) -> str | None:
    for directory in filter(None, (session.path, session.reported_directory)):
        is_used = any(path.is_relative_to(directory) for path in paths)
        if is_used and is_scope_missing(session.store, directory):
            return f"Not run. {messages.format_missing_directory(session, directory)}"
    return None


def _check_read_only_command(
    session: Session, call: ToolCall, effect: CommandEffect
) -> PermissionDecision | None:
    if call.is_background:
        action = "run commands in the background"
    elif call.prompting is not Prompting.UNAVAILABLE:
        reason = "This session is read-only, so each command needs your approval."
        return PermissionDecision(Permission.ASK, reason)
    elif effect is CommandEffect.READS:
        return None
    else:
        action = "run a command that may write"
    return PermissionDecision(Permission.DENY, messages.format_read_only_refusal(session, action))


def _find_gate_effect(
    context: SessionContext, call: ToolCall, commands: Sequence[SimpleCommand], paths: list[Path]
) -> str | None:
    if not call.is_bash:
        return find_gate_bypass_in_text(call.command or "")
    bypass = next(filter(None, map(find_gate_bypass, commands)), None)
    return bypass or find_gate_file_write(context.caller_scope, paths)


def _decide_on_gate(call: ToolCall, gate_effect: str | None) -> PermissionDecision | None:
    if gate_effect is None:
        return None
    if call.prompting is Prompting.AVAILABLE:
        return PermissionDecision(Permission.ASK, f"This {gate_effect}, so it needs your approval.")
    reason = f"Not run: it {gate_effect}, and only the user may do that."
    return PermissionDecision(Permission.DENY, reason)


def _get_refusal_reason(decision: PermissionDecision | None) -> str | None:
    return decision.reason if decision and decision.permission is Permission.DENY else None


def _check_confinement(
    context: SessionContext, paths_by_scope: dict[SessionScope, list[Path]]
) -> str | None:
    pairs = ((scope, path) for scope, paths in paths_by_scope.items() for path in paths)
    return next(filter(None, (check_confinement(context, *pair) for pair in pairs)), None)


def _check_stash(context: SessionContext, commands: Sequence[SimpleCommand]) -> str | None:
    invocations = filter(None, map(parse_git_invocation, commands))
    stash_invocations = [git for git in invocations if git.subcommand == "stash"]
    return (
        check_stash_commands(stash_invocations, context.caller_scope) if stash_invocations else None
    )


def _acquire_scopes(context: SessionContext, scopes: Sequence[SessionScope]) -> str | None:
    """Acquire the lease on each scope, or return the reason to refuse the call."""
    for scope in scopes:
        replicate_session(scope, context.session)
        if holder := acquire_lease(scope, context.session.id):
            return messages.format_lease_refusal(scope, holder)
        # The model reads added context only after the edit, so the first call is refused.
        if switch := detect_branch_switch(scope, context.session.id, context.caller.subagent_id):
            return (
                f"Not run, this once: {messages.format_branch_switch(scope, *switch)} "
                "Its files may differ. The same call is allowed if repeated."
            )
    return None


def _record_shell_directory(context: SessionContext, directory: Path) -> None:
    """Keep the session from following a `cd` into a checkout that it may not write to."""
    if directory != context.caller.working_directory and not context.caller.subagent_id:
        for scope in tool_analysis.map_paths_to_scopes(context, [directory]):
            if find_confining_scope(context, scope):
                session = context.session
                session.store.update_session(session, reported_directory=scope.directory)
