"""Claude Code."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from worktree_tools.agents.adapters.base import (
    Adapter,
    AgentEvent,
    Payload,
    Prompting,
    SettingsLayers,
    ToolCall,
)
from worktree_tools.storage.sessions import Activity

_FINAL_STATUSES = ("completed", "failed", "killed", "stopped")
_ACTIVITY_BY_NOTIFICATION = {
    "": Activity.WAITING,  # A PermissionRequest has no type.
    "permission_prompt": Activity.WAITING,
    "elicitation_dialog": Activity.WAITING,
    "idle_prompt": Activity.IDLE,
}
_MANAGED_DIRECTORY = Path(
    "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
)
_WORKTREE_COMMANDS = {
    # This hook replaces Claude's `git worktree add`, so it must run that where `wtt` is missing.
    AgentEvent.WORKTREE_CREATE: (
        "if command -v wtt >/dev/null; then wtt agent claude; else "
        'd="$(git rev-parse --show-toplevel)/.claude/worktrees/agent-$$" && '
        'git worktree add "$d" >&2 && echo "$d"; fi'
    ),
    AgentEvent.WORKTREE_REMOVE: "if command -v wtt >/dev/null; then exec wtt agent claude; fi",
}


class ClaudeAdapter(Adapter):
    name = program = "claude"
    events = frozendict(
        Adapter.events,
        PreSkillShellCommand=AgentEvent.BEFORE_TOOL,  # A command in a skill's text.
        PostToolUseFailure=AgentEvent.TOOL_FAILURE,
        PermissionRequest=AgentEvent.PROMPT,
        Notification=AgentEvent.PROMPT,
        StopFailure=AgentEvent.TURN_END,
        Interrupt=AgentEvent.TURN_END,
        WorktreeCreate=AgentEvent.WORKTREE_CREATE,
        WorktreeRemove=AgentEvent.WORKTREE_REMOVE,
    )
    edit_tool_names = ("Write", "Edit", "MultiEdit", "NotebookEdit")
    edit_path_keys = ("file_path", "notebook_path")
    shell_tool_names = ("Bash", "PowerShell", "Monitor")
    relocation_tool_names = ("EnterWorktree", "ExitWorktree")
    isolates_subagents = True
    writable_paths_setting = (
        'Claude Code: add {"sandbox": {"filesystem": {"allowWrite": PATHS}}} '
        "to .claude/settings.local.json. Its sandbox keeps .git/worktrees read-only even then, so "
        'also add "excludedCommands": ["wtt new *", "wtt merge *"] under "sandbox". Setup and '
        "checks then run outside the sandbox."
    )
    allows_comments = False
    hook_disabling_options = (
        "--bare",
        "--safe-mode",
        "--restricted",
        "--setting-sources",
        "--settings",
    )
    hook_disabling_variables = (
        "CLAUDE_CODE_SIMPLE",
        "CLAUDE_CODE_SAFE_MODE",
        "CLAUDE_CODE_RESTRICTED",
    )
    recent_event_names = ("Interrupt", "PreSkillShellCommand")

    def get_agent_pid(self) -> int | None:
        pid = os.environ.get("CLAUDE_PID", "")
        return int(pid) if pid.isdecimal() else None

    def parse_shell_call(self, tool_name: str, tool_input: Payload) -> ToolCall:
        return ToolCall(
            command=tool_input.require_string("command"),
            is_background=tool_name == "Monitor" or tool_input.is_truthy("run_in_background"),
            is_bash=tool_name != "PowerShell",
        )

    def get_prompting(self, payload: Payload) -> Prompting:
        # With `-p` there is no user, and the other modes do not always show the prompt.
        is_headless = os.environ.get("CLAUDE_CODE_ENTRYPOINT", "").startswith("sdk")
        mode = payload.get_string("permission_mode")
        is_skill_command = payload.get_string("hook_event_name") == "PreSkillShellCommand"
        if is_headless or is_skill_command or mode not in ("", "default", "acceptEdits", "plan"):
            return Prompting.UNAVAILABLE
        return Prompting.AVAILABLE if mode else Prompting.PRESUMED

    def get_prompt_activity(self, payload: Payload) -> Activity | None:
        return _ACTIVITY_BY_NOTIFICATION.get(payload.get_string("notification_type"))

    def list_background_task_types(self, payload: Payload) -> list[str]:
        items = payload.get_value("background_tasks", list) or ()
        tasks = (Payload(item if isinstance(item, dict) else {}) for item in items)
        return [
            task.get_string("type")
            for task in tasks
            if task.get_string("status") not in _FINAL_STATUSES
        ]

    def list_settings_paths(self, directory: Path, root: Path) -> list[Path]:
        return [
            *sorted(_MANAGED_DIRECTORY.glob("managed-settings.d/*.json"), reverse=True),
            _MANAGED_DIRECTORY / "managed-settings.json",
            root / self.settings_path,
            directory / self.settings_path,
            directory / ".claude/settings.json",
            Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude", "settings.json"),
        ]

    def iterate_disabling_settings(self, layers: SettingsLayers) -> Iterator[str]:
        for path, value in layers.list_values("disableAllHooks"):
            if value:
                yield f"`disableAllHooks` is set in {path}"
            elif path != layers.directory / ".claude/settings.json":
                break  # Only the project's shared file cannot override the user's value.
        for key in ("allowManagedHooksOnly", "strictPluginOnlyCustomization"):
            for path, value in layers.list_values(key):
                is_set = "hooks" in value if isinstance(value, list) else value
                if is_set and path.is_relative_to(_MANAGED_DIRECTORY):
                    yield f"`{key}` is set in {path}"

    def build_fork_args(self, conversation_id: str) -> tuple[str, ...]:
        return ("--resume", conversation_id, "--fork-session")

    def build_hook_command(self, event: AgentEvent) -> str:
        return _WORKTREE_COMMANDS.get(event) or super().build_hook_command(event)
