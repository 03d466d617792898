"""Turning a hook's payload into its response. A failure neither blocks nor permits anything."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
lazy import zlib

from worktree_tools.agents.adapters.base import (
    TOOL_EVENTS,
    WORKTREE_EVENTS,
    Adapter,
    AgentEvent,
    ToolCall,
)
from worktree_tools.agents.adapters.payload import JsonObject, Payload, parse_payload
from worktree_tools.agents.adapters.registry import get_adapter
from worktree_tools.agents.session_context import HookCaller, resolve_session
from worktree_tools.agents.sessions import find_scope, resolve_path
from worktree_tools.errors import WttError
from worktree_tools.storage.sessions import Activity, open_user_store
lazy from worktree_tools.agents import turns, worktree_hooks
lazy from worktree_tools.agents.guards.write_guard import check_command, check_edit
lazy from worktree_tools.agents.messages import format_context
lazy from worktree_tools.agents.permit_writer import write_edit_permit
lazy from worktree_tools.agents.tool_results import record_command_result, record_edit_result
lazy from worktree_tools.storage.logs import diagnose_exception, log_failure


class HookResponse(NamedTuple):
    stdout: str
    stderr: str = ""
    exit_status: int = 0


def handle_hook(agent_name: str, data: bytes) -> HookResponse:
    adapter, directory, event = None, None, None
    try:
        adapter = get_adapter(agent_name)
        payload = parse_payload(data)
        if payload.is_truthy("cursor_version"):  # Cursor also runs Claude's hooks.
            adapter = get_adapter("cursor")
        event = adapter.events.get(payload.require_string("hook_event_name"))
        directory = resolve_path(adapter.get_working_directory(payload))
        if event in WORKTREE_EVENTS:
            return HookResponse(worktree_hooks.handle_worktree_event(event, payload, directory))
        response = _handle_event(adapter, event, payload, directory) if event else None
        return HookResponse(json.dumps(response) if response else adapter.empty_response)
    except Exception as exception:
        error = diagnose_exception(exception)
        _log_hook_failure(agent_name, directory, error)
        # The worktree hooks replace the agent's own action, so it must learn of their failure.
        exit_status = 1 if event in WORKTREE_EVENTS else 0
        stdout = adapter.empty_response if adapter else ""
        return HookResponse(stdout, f"worktree-tools: {error}", exit_status)


def _handle_event(
    adapter: Adapter, event: AgentEvent, payload: Payload, directory: Path
) -> JsonObject | None:
    conversation_id = adapter.get_conversation_id(payload)
    pid, subagent_id = adapter.get_agent_pid(), payload.get_string("agent_id")
    is_isolated = adapter.isolates_subagents and bool(subagent_id)
    caller = HookCaller(adapter.name, conversation_id, directory, pid, subagent_id, is_isolated)
    if event in (*TOOL_EVENTS, AgentEvent.AFTER_EDIT):
        return _handle_tool_event(adapter, event, payload, caller)
    if event is AgentEvent.PROMPT:
        turns.record_prompt(caller, adapter.get_prompt_activity(payload))
        return None
    if subagent_id:  # Its turns are part of its parent's turn.
        return None
    messages = []
    if event is AgentEvent.SESSION_START:
        messages = turns.start_session(
            caller, is_mid_turn=payload.get_string("source") == "compact"
        )
    elif event is AgentEvent.TURN_START:
        if context := resolve_session(caller, Activity.WORKING, may_relocate=True):
            messages = turns.start_turn(context, adapter.get_prompt(payload))
            write_edit_permit(adapter, payload, context, ToolCall())
    elif event is AgentEvent.TURN_END:
        turns.end_turn(caller, adapter.list_background_task_types(payload))
    else:  # After `clear` and `resume` the agent stays in the worktree, with another session.
        turns.end_session(
            caller, is_agent_exit=payload.get_string("reason") not in ("clear", "resume")
        )
    if not messages:
        return None
    event_name = payload.require_string("hook_event_name")
    return adapter.build_context_response(event_name, format_context(messages))


def _handle_tool_event(
    adapter: Adapter, event: AgentEvent, payload: Payload, caller: HookCaller
) -> JsonObject | None:
    if event is AgentEvent.AFTER_EDIT:
        call = ToolCall(paths=(Path(payload.require_path("file_path")),))
    elif (tool_name := payload.require_string("tool_name")) in adapter.edit_tool_names:
        call = adapter.parse_edit_call(payload.require_object("tool_input"))
    elif tool_name in adapter.shell_tool_names:
        call = adapter.parse_shell_call(tool_name, payload.require_object("tool_input"))
    else:
        if tool_name in adapter.relocation_tool_names and event is AgentEvent.AFTER_TOOL:
            resolve_session(caller, Activity.WORKING, may_relocate=not caller.subagent_id)
        return None
    is_before = event is AgentEvent.BEFORE_TOOL
    if not (context := resolve_session(caller, Activity.WORKING if is_before else None)):
        return None
    directory = caller.working_directory / adapter.get_tool_directory(payload) / call.directory
    call = call._replace(
        id=payload.get_string("tool_use_id") or str(zlib.crc32(ascii(call.command).encode())),
        directory=resolve_path(directory),
        paths=tuple(resolve_path(directory / path) for path in call.paths),
        prompting=adapter.get_prompting(payload),
    )
    if is_before:
        decision = (check_edit if call.command is None else check_command)(context, call)
        if not decision and call.command is None:
            write_edit_permit(adapter, payload, context, call)
        return adapter.build_decision_response(decision) if decision else None
    if (session := context.session).activity is Activity.WAITING:
        session.store.update_session(session, activity=Activity.WORKING)
    if call.command is not None:
        record_command_result(context, call)
    elif event is AgentEvent.TOOL_FAILURE or adapter.has_tool_error(payload):
        return None
    else:
        record_edit_result(context, call)
    write_edit_permit(adapter, payload, context, call)
    return None


def _log_hook_failure(agent_name: str, directory: Path | None, error: WttError) -> None:
    store = open_user_store()
    with suppress(WttError, OSError):
        store = find_scope(
            directory if directory and os.path.isdir(directory) else Path.cwd()
        ).store
    log_failure(store.database.paths, f"the {agent_name} agent's hook", error)
