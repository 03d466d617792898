"""Turning a hook's payload into its response. A failure never approves anything."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
lazy import zlib

from worktree_tools.agents.adapters.base import (
    TOOL_EVENTS,
    WORKTREE_EVENTS,
    Adapter,
    AgentEvent,
    JsonObject,
    Payload,
    Permission,
    PermissionDecision,
    ToolCall,
    parse_payload,
)
from worktree_tools.agents.adapters.registry import get_adapter, select_adapter
from worktree_tools.agents.sessions import (
    HookCaller,
    SessionContext,
    SessionScope,
    acquire_lease,
    find_lease_holder,
    find_scope,
    list_checkouts,
    map_paths_to_scopes,
    record_session_activity,
    resolve_path,
)
from worktree_tools.errors import WttError
from worktree_tools.git_hooks.repair import is_repair_needed, repair_hooks
from worktree_tools.storage.paths import get_user_state_paths, hash_path
from worktree_tools.storage.sessions import Activity, open_user_store
lazy from worktree_tools.agents import (
    changes,
    checkpointing,
    guards,
    messages,
    shared_state,
    turns,
    worktree_hooks,
)
lazy from worktree_tools.agents.programs import Access
lazy from worktree_tools.storage.logs import diagnose_exception, log_failure

_REPEAT_TIMEOUT_SECONDS = 3600
_REPEAT_ADVICE = "The same call is allowed if repeated."


class HookResponse(NamedTuple):
    stdout: str
    stderr: str = ""
    exit_status: int = 0


def handle_hook(agent_name: str, data: bytes) -> HookResponse:
    adapter, caller, scope, event, call = None, None, None, None, None
    try:
        adapter = get_adapter(agent_name)
        payload = parse_payload(data)
        if not (adapter := select_adapter(agent_name, payload)):
            return HookResponse("{}")
        payload = adapter.normalize_payload(payload)
        if not (event := adapter.events.get(payload.require_string("hook_event_name"))):
            return HookResponse(adapter.empty_response)
        directory = resolve_path(adapter.get_working_directory(payload))
        scope = find_scope(directory) if directory.is_dir() else None
        if event in WORKTREE_EVENTS:
            return HookResponse(worktree_hooks.handle_worktree_event(event, payload, directory))
        for checkout in list_checkouts(scope):
            if is_repair_needed(checkout.common_directory):
                repair_hooks(checkout.repository)
        caller = _parse_caller(adapter, payload, directory, scope)
        response = None
        if event not in (*TOOL_EVENTS, AgentEvent.AFTER_EDIT):
            response = turns.handle_turn_event(adapter, event, payload, caller)
        elif call := _parse_tool_call(adapter, event, payload, directory):
            response = _handle_tool_event(adapter, event, payload, caller, call)
        elif (
            event is AgentEvent.AFTER_TOOL
            and payload.get_string("tool_name") in adapter.relocation_tool_names
        ):
            record_session_activity(caller, Activity.WORKING, may_relocate=not caller.subagent_id)
        return HookResponse(json.dumps(response) if response else adapter.empty_response)
    except Exception as exception:
        error = diagnose_exception(exception)
        with suppress(WttError, OSError):
            scope = scope or find_scope(Path.cwd())
        store = scope.store if scope else open_user_store()
        log_failure(store.database.paths, f"the {agent_name} agent's hook", error)
        stdout = adapter.empty_response if adapter else ""
        if adapter and caller and call and event is AgentEvent.BEFORE_TOOL:
            with suppress(Exception):  # The first failure is the one to report.
                if decision := _guard_call_after_failure(caller, call, error):
                    stdout = json.dumps(adapter.build_decision_response(decision))
        # The worktree hooks replace the agent's own action, so it must learn of their failure.
        return HookResponse(stdout, f"worktree-tools: {error}", int(event in WORKTREE_EVENTS))


def _parse_caller(
    adapter: Adapter, payload: Payload, cwd: Path, scope: SessionScope | None
) -> HookCaller:
    conversation_id, pid = adapter.get_conversation_id(payload), adapter.get_agent_pid()
    subagent_id = payload.get_string("agent_id")
    is_isolated = adapter.isolates_subagents and bool(subagent_id)
    return HookCaller(adapter.name, conversation_id, cwd, scope, pid, subagent_id, is_isolated)


def _parse_tool_call(
    adapter: Adapter, event: AgentEvent, payload: Payload, cwd: Path
) -> ToolCall | None:
    if event is AgentEvent.AFTER_EDIT:
        call = ToolCall(paths=(Path(payload.require_path("file_path")),))
    elif (tool_name := payload.require_string("tool_name")) in adapter.edit_tool_names:
        call = adapter.parse_edit_call(payload.require_object("tool_input"))
    elif tool_name in adapter.shell_tool_names:
        call = adapter.parse_shell_call(tool_name, payload.require_object("tool_input"))
    else:
        return None
    directory = cwd / adapter.get_tool_directory(payload) / call.directory
    return call._replace(
        id=payload.get_string("tool_use_id") or str(zlib.crc32(ascii(call.command).encode())),
        directory=resolve_path(directory),
        paths=tuple(resolve_path(directory / path) for path in call.paths),
        prompting=adapter.get_prompting(payload),
    )


def _handle_tool_event(
    adapter: Adapter, event: AgentEvent, payload: Payload, caller: HookCaller, call: ToolCall
) -> JsonObject | None:
    is_before = event is AgentEvent.BEFORE_TOOL
    context = record_session_activity(caller, Activity.WORKING if is_before else None)
    if context and is_before:
        decision = _guard_and_start_call(context, call)
        return adapter.build_decision_response(decision) if decision else None
    if context:
        has_failed = event is AgentEvent.TOOL_FAILURE or adapter.has_tool_error(payload)
        _record_call_result(context, call._replace(paths=()) if has_failed else call)
    return None


def _guard_and_start_call(context: SessionContext, call: ToolCall) -> PermissionDecision | None:
    """Run the steps before a tool call. Unless it is refused, it has its leases and checkpoints."""
    session, analysis = context.session, guards.analyze_call(context, call)
    # 1. Refuse what is certainly wrong, or needs an approval that this agent cannot ask for.
    if reason := guards.check_directories_exist(context, analysis):
        return PermissionDecision(Permission.DENY, reason)
    if session.is_read_only:
        return guards.decide_read_only_call(session, call, analysis)
    approval = guards.decide_approval(context, call, analysis)
    if approval and approval.permission is Permission.DENY:
        return approval
    if reason := (
        guards.check_confinement(context, analysis, Access.WRITES)
        or (analysis.commands and shared_state.check_stash(analysis.commands))
        # 2. Refuse once what may be wrong.
        or _record_first_refusal(context.caller, call, _check_possible_writes(context, analysis))
        # 3. Become the only writer, and make sure that `wtt undo` can reverse the call.
        or _acquire_leases(context, analysis.list_scopes(Access.MAY_WRITE))
        or _record_checkpoints(context, call, analysis)
    ):
        return PermissionDecision(Permission.DENY, reason)
    # 4. Record what the hook after the call, and the next turn, need to know.
    if analysis.directories:
        session.store.record_command_start(session.id, call.id, None)
        _record_shell_directory(context, analysis.directories[-1])
    return approval


def _check_possible_writes(context: SessionContext, analysis: guards.CallAnalysis) -> str | None:
    if reason := guards.check_confinement(context, analysis, Access.NAMES):
        return reason
    for scope in analysis.targets_by_scope.keys() - analysis.list_scopes(Access.MAY_WRITE):
        if (holder := find_lease_holder(scope)) and holder.id != context.session.id:
            return messages.format_lease_refusal(scope, holder)
    return None


def _record_first_refusal(
    caller: HookCaller, call: ToolCall, reason: str | None, kind: str = "write"
) -> str | None:
    """Record and return `reason`, unless `call` was recently refused for that `kind` of reason.

    The record is an empty file, which can be created on a full disk, unlike a row.
    """
    if not reason:
        return None
    key = ascii(
        (kind, caller.conversation_id, caller.subagent_id, call.command, call.paths, call.directory)
    )
    # This directory exists already. A full disk has no block for a new one.
    marker = get_user_state_paths().state_directory / "locks" / f"{hash_path(key)}.refusal"
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        for path in marker.parent.glob(f"*{marker.suffix}"):
            if time.time() - path.stat().st_mtime > _REPEAT_TIMEOUT_SECONDS:
                path.unlink()
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return None
    except OSError:  # A failure of ours must not block every command.
        return None if kind == "checkpoint" else reason
    return f"{reason} {_REPEAT_ADVICE}"


def _acquire_leases(context: SessionContext, scopes: list[SessionScope]) -> str | None:
    """Acquire the lease on each scope, or return the reason to refuse the call."""
    session_id, subagent_id = context.session.id, context.caller.subagent_id
    for scope in scopes:
        if holder := acquire_lease(scope, session_id):
            return messages.format_lease_refusal(scope, holder)
        # The model reads added context only after the edit, so the first call is refused.
        head = changes.read_new_head(scope, session_id, subagent_id)
        if head and (switch := changes.record_head(scope, session_id, head, subagent_id)):
            description = messages.format_branch_switch(scope, *switch)
            return f"Not run, this once: {description} Its files may differ. {_REPEAT_ADVICE}"
    return None


def _record_checkpoints(
    context: SessionContext, call: ToolCall, analysis: guards.CallAnalysis
) -> str | None:
    """Checkpoint each scope that `call` may write in. Refuse the call once if that fails."""
    session_id, descriptions = context.session.id, {}
    for scope, targets in analysis.targets_by_scope.items():
        if call.command is not None:
            descriptions[scope] = call.command
        elif paths := [
            p for p, _ in targets if changes.record_unsaved_content(scope, session_id, p)
        ]:
            descriptions[scope] = f"edit {paths[0].relative_to(scope.directory)}"
        # `wtt undo` finds a removed worktree through the checkpoint of the caller's own.
        if context.caller_scope and (scope.directory, Access.REMOVES) in targets:
            descriptions[context.caller_scope] = descriptions[scope]
    if reason := _start_checkpoints(context.caller, call, session_id, descriptions):
        return reason
    for scope in descriptions:
        scope.store.record_command_start(session_id, call.id, scope.directory)
    return None


def _start_checkpoints(
    caller: HookCaller, call: ToolCall, session_id: str, descriptions: dict[SessionScope, str]
) -> str | None:
    checkouts = [scope for scope in descriptions if scope.git_directory]
    failures = (checkpointing.start_command(c.git, descriptions[c], session_id) for c in checkouts)
    if reason := " ".join(filter(None, failures)):
        return _record_first_refusal(caller, call, f"Not run, this once. {reason}", "checkpoint")
    return None


def _guard_call_after_failure(
    caller: HookCaller, call: ToolCall, error: WttError
) -> PermissionDecision | None:
    """Run the guards without the stored state. If they fail again, checkpoint and refuse once."""
    checkouts = list_checkouts(caller.scope)
    with suppress(Exception):
        for store in {open_user_store(), *(checkout.store for checkout in checkouts)}:
            store.database.switch_to_memory()
        context = record_session_activity(caller, Activity.WORKING)
        return _guard_and_start_call(context, call) if context else None
    descriptions = dict.fromkeys(checkouts, call.command or "an edit")
    reason = _start_checkpoints(caller, call, caller.conversation_id, descriptions)
    failure = f"Not run, this once. The guards could not check this call: {error.message}"
    reason = reason or _record_first_refusal(caller, call, failure, "checkpoint")
    return PermissionDecision(Permission.DENY, reason) if reason else None


def _record_shell_directory(context: SessionContext, directory: Path) -> None:
    """Keep the session from following a `cd` into a checkout that it may not write to."""
    caller, session = context.caller, context.session
    if directory == caller.working_directory or caller.subagent_id or not directory.is_dir():
        return
    if guards.find_confining_scope(context, scope := find_scope(directory)):
        session.store.update_session(session, reported_directory=scope.directory)


def _record_call_result(context: SessionContext, call: ToolCall) -> None:
    """Run the steps after a tool call: close its checkpoints, and record what it has changed."""
    session, subagent_id = context.session, context.caller.subagent_id
    if session.activity is Activity.WAITING:
        session.store.update_session(session, activity=Activity.WORKING)
    start_times = changes.end_commands(session, call.id, is_running=call.is_background)
    for path, scopes in map_paths_to_scopes(context, call.paths).items():
        for scope in scopes:
            changes.record_edit(scope, session.id, path, time.time())
    if call.command is None:
        return
    analysis = guards.analyze_call(context, call)
    for scope in analysis.targets_by_scope:
        if start_time := start_times.get(scope.directory):
            changes.record_command_outputs(scope, session.id, analysis.commands, start_time)
            # Any other switch during the command was made by another process, and is reported.
            head = changes.read_new_head(scope, session.id, subagent_id)
            if head and any(changes.may_switch_to(c, head.branch) for c in analysis.commands):
                changes.record_head(scope, session.id, head, subagent_id)
    if start_times and any(map(changes.may_create_worktree, analysis.commands)):
        for scope in list_checkouts(context.caller_scope):
            changes.record_created_worktrees(scope, session.id, min(start_times.values()))
