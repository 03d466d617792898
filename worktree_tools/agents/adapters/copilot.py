"""GitHub Copilot CLI. With Claude Code's event names, it sends payloads in Claude Code's shape."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from worktree_tools.agents.adapters.base import (
    Adapter,
    AgentEvent,
    JsonObject,
    Payload,
    SettingsLayers,
    ToolCall,
)
from worktree_tools.storage.sessions import Activity


class CopilotAdapter(Adapter):
    name = program = "copilot"
    events = frozendict(
        Adapter.events,
        PostToolUseFailure=AgentEvent.TOOL_FAILURE,
        Notification=AgentEvent.PROMPT,
    )
    edit_tool_names = ("Write", "Edit")
    edit_path_keys = ("path", "file_path")
    patch_keys = ("input", "patch")
    shell_tool_names = ("Bash",)
    writable_paths_setting = "Copilot CLI: allow writing to PATHS with /sandbox"
    required_settings = frozendict(version=1)
    allows_byte_order_mark = allows_comments = False
    hook_disabling_options = ("-C",)
    headless_options = ("-p", "--prompt")

    def normalize_payload(self, payload: Payload) -> Payload:
        patch = payload.get_value("tool_input", object)  # `apply_patch` has no named arguments.
        return payload.replace(tool_input={"input": patch}) if isinstance(patch, str) else payload

    def get_conversation_id(self, payload: Payload) -> str:
        return payload.require_string("parent_agent_id", "session_id")  # A subagent has its own id.

    def parse_shell_call(self, tool_name: str, tool_input: Payload) -> ToolCall:
        is_background = tool_input.get_string("mode") == "async" or tool_input.is_truthy("detach")
        return ToolCall(command=tool_input.require_string("command"), is_background=is_background)

    def get_prompt_activity(self, payload: Payload) -> Activity | None:
        notification_type = payload.get_string("notification_type")
        is_waiting = notification_type in ("permission_prompt", "elicitation_dialog")
        return Activity.WAITING if is_waiting else None

    def build_context_response(self, event_name: str, context: str) -> JsonObject:
        return {"additionalContext": context}

    def list_settings_paths(self, directory: Path, root: Path) -> list[Path]:
        home = Path(os.environ.get("COPILOT_HOME") or Path.home() / ".copilot")
        names = ("settings.local.json", "settings.json")
        return [
            directory / self.settings_path,
            *(
                directory / parent / name
                for parent in (".github/copilot", ".claude")
                for name in names
            ),
            *sorted(home.glob("hooks/*.json")),
            home / "settings.json",
            home / "config.json",
        ]

    def iterate_disabling_settings(self, layers: SettingsLayers) -> Iterator[str]:
        for path, value in layers.list_values("disableAllHooks"):
            if value:
                yield f"`disableAllHooks` is set in {path}"

    def find_pending_approval(self, layers: SettingsLayers, args: Sequence[str]) -> str | None:
        if "--trust-folder" in args or os.environ.get("COPILOT_ALLOW_ALL") == "true":
            return None
        for _, trusted_path in layers.list_items("trustedFolders"):
            if layers.is_inside(str(trusted_path)):
                return None
        return (
            f"Copilot CLI runs no hook in {layers.directory} until you trust it: start `copilot` "
            "there once, or pass `--trust-folder`."
        )
