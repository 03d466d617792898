"""Gemini CLI."""

from pathlib import Path

from worktree_tools.agents.adapters.base import Adapter, AgentEvent, PermissionDecision, ToolCall
from worktree_tools.agents.adapters.payload import JsonObject, Payload, validate_path


class GeminiAdapter(Adapter):
    name = program = "gemini"
    events = frozendict(
        SessionStart=AgentEvent.SESSION_START,
        BeforeAgent=AgentEvent.TURN_START,
        BeforeTool=AgentEvent.BEFORE_TOOL,
        AfterTool=AgentEvent.AFTER_TOOL,
        Notification=AgentEvent.PROMPT,
        AfterAgent=AgentEvent.TURN_END,
        SessionEnd=AgentEvent.SESSION_END,
    )
    edit_tool_names = ("write_file", "replace")
    shell_tool_names = ("run_shell_command",)
    writable_paths_setting = (
        'Gemini CLI: add {"tools": {"sandboxAllowedPaths": PATHS}} to .gemini/settings.json'
    )
    empty_response = "{}"
    installation_advice = "Gemini CLI runs these hooks only in directories that you have trusted."
    hook_disabling_options = ("--worktree", "-w", "--sandbox", "-s")

    def get_prompt(self, payload: Payload) -> str:
        # With `--prompt`, the context from SessionStart hooks precedes the user's text.
        return super().get_prompt(payload).rpartition("</hook_context>")[2]

    def parse_shell_call(self, tool_name: str, tool_input: Payload) -> ToolCall:
        return ToolCall(
            command=tool_input.require_string("command"),
            directory=Path(validate_path(tool_input.get_string("dir_path"))),
            is_background=tool_input.is_truthy("is_background"),
        )

    def has_tool_error(self, payload: Payload) -> bool:
        response = payload.get_value("tool_response", object)
        return isinstance(response, dict) and bool(response.get("error"))

    def build_decision_response(self, decision: PermissionDecision) -> JsonObject:
        return {"decision": decision.permission, "reason": decision.reason}

    def build_hook_entry(self, matcher: JsonObject, command: str, timeout: int) -> JsonObject:
        return super().build_hook_entry(matcher, command, timeout * 1000)  # Milliseconds.
