"""Cursor."""

from pathlib import Path

from worktree_tools.agents.adapters.base import (
    Adapter,
    AgentEvent,
    JsonObject,
    Payload,
    PermissionDecision,
    ToolCall,
    validate_path,
)


class CursorAdapter(Adapter):
    name = "cursor"
    program = "cursor-agent"
    events = frozendict(
        sessionStart=AgentEvent.SESSION_START,
        beforeSubmitPrompt=AgentEvent.TURN_START,
        preToolUse=AgentEvent.BEFORE_TOOL,
        postToolUse=AgentEvent.AFTER_TOOL,
        postToolUseFailure=AgentEvent.TOOL_FAILURE,
        afterFileEdit=AgentEvent.AFTER_EDIT,
        stop=AgentEvent.TURN_END,
        sessionEnd=AgentEvent.SESSION_END,
    )
    edit_tool_names = ("Write", "Delete")
    edit_path_keys = ("file_path", "path", "target_file")  # Cursor does not document the key.
    shell_tool_names = ("Shell",)
    writable_paths_setting = (
        'Cursor: add {"additionalReadwritePaths": PATHS} to .cursor/sandbox.json'
    )
    empty_response = "{}"  # Cursor blocks on empty output, but `permission` is optional.
    required_settings = frozendict(version=1)

    def get_conversation_id(self, payload: Payload) -> str:
        return payload.require_string("conversation_id", "session_id")

    def get_working_directory(self, payload: Payload) -> Path:
        """Return the workspace root of the tool's directory, which changes with each command."""
        roots = [Path(validate_path(r)) for r in payload.get_value("workspace_roots", list) or ()]
        cwd = self.get_tool_directory(payload)
        default = roots[0] if roots else super().get_working_directory(payload)
        return next((root for root in roots if cwd.is_relative_to(root)), default)

    def get_tool_directory(self, payload: Payload) -> Path:
        return Path(validate_path(payload.get_string("cwd")))

    def parse_shell_call(self, tool_name: str, tool_input: Payload) -> ToolCall:
        directory = Path(validate_path(tool_input.get_string("working_directory", "cwd")))
        return ToolCall(command=tool_input.require_string("command"), directory=directory)

    def build_context_response(self, event_name: str, context: str) -> JsonObject:
        required_fields = {"continue": True} if event_name == "beforeSubmitPrompt" else {}
        return {**required_fields, "additional_context": context}

    def build_decision_response(self, decision: PermissionDecision) -> JsonObject:
        permission, reason = decision
        return {"permission": permission, "agent_message": reason, "user_message": reason}

    def build_hook_entry(self, matcher: JsonObject, command: str, timeout: int) -> JsonObject:
        return {"command": command, **matcher, "timeout": timeout}
