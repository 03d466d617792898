"""Gemini CLI."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from worktree_tools.agents.adapters.base import (
    Adapter,
    AgentEvent,
    JsonObject,
    Payload,
    PermissionDecision,
    SettingsLayers,
    ToolCall,
    validate_path,
)

_SYSTEM_DIRECTORY = Path(
    "/Library/Application Support/GeminiCli" if sys.platform == "darwin" else "/etc/gemini-cli"
)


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

    def list_settings_paths(self, directory: Path, root: Path) -> list[Path]:
        def get_path(variable: str, default: Path) -> Path:
            return Path(os.environ.get(f"GEMINI_CLI_{variable}") or default)

        home = get_path("HOME", Path.home())
        system_path = get_path("SYSTEM_SETTINGS_PATH", _SYSTEM_DIRECTORY / "settings.json")
        return [
            system_path,
            directory / self.settings_path,
            home / self.settings_path,
            get_path("SYSTEM_DEFAULTS_PATH", system_path.with_name("system-defaults.json")),
            get_path("TRUSTED_FOLDERS_PATH", home / ".gemini/trustedFolders.json"),
        ]

    def iterate_disabling_settings(self, layers: SettingsLayers) -> Iterator[str]:
        for key in ("hooksConfig", "hooks"):  # Earlier versions stored these among the events.
            for path, is_enabled in layers.list_values(key, "enabled")[:1]:
                if is_enabled is False:
                    yield f"`{key}.enabled` is false in {path}"
            for path, name in layers.list_items(key, "disabled"):
                if self.is_own_hook({"command": name}):  # A hook's default name is its command.
                    yield f"`{key}.disabled` names our hook in {path}"
        for directory in (layers.directory, *layers.directory.parents):  # The nearest rule applies.
            for path, rule in layers.list_values(str(directory)):
                if rule == "DO_NOT_TRUST":
                    yield f"{directory} is marked as untrusted in {path}"
                return

    def build_hook_entry(self, matcher: JsonObject, command: str, timeout: int) -> JsonObject:
        return super().build_hook_entry(matcher, command, timeout * 1000)  # Milliseconds.
