"""The adapter interface. Its defaults implement the protocol that most agents share."""

import os
import re
from collections.abc import Mapping
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import NamedTuple

from worktree_tools.agents.adapters.payload import JsonObject, Payload, validate_path
from worktree_tools.storage.sessions import Activity


class AgentEvent(Enum):
    SESSION_START = auto()
    TURN_START = auto()
    BEFORE_TOOL = auto()
    AFTER_TOOL = auto()
    TOOL_FAILURE = auto()
    AFTER_EDIT = auto()
    PROMPT = auto()  # The agent waits for the user.
    TURN_END = auto()
    SESSION_END = auto()
    WORKTREE_CREATE = auto()
    WORKTREE_REMOVE = auto()


TOOL_EVENTS = (AgentEvent.BEFORE_TOOL, AgentEvent.AFTER_TOOL, AgentEvent.TOOL_FAILURE)
START_EVENTS = (AgentEvent.SESSION_START, AgentEvent.TURN_START)
WORKTREE_EVENTS = (AgentEvent.WORKTREE_CREATE, AgentEvent.WORKTREE_REMOVE)


class Prompting(Enum):
    """Whether `Permission.ASK` makes the agent prompt the user."""

    AVAILABLE = auto()
    PRESUMED = auto()  # The payload does not name the permission mode.
    UNAVAILABLE = auto()


class ToolCall(NamedTuple):
    """An edit of `paths`, or a shell `command`."""

    paths: tuple[Path, ...] = ()
    command: str | None = None
    directory: Path = Path()  # The working directory. The handler resolves this and `paths`.
    is_background: bool = False
    is_bash: bool = True
    id: str = ""
    prompting: Prompting = Prompting.UNAVAILABLE


class Permission(StrEnum):
    DENY = "deny"
    ASK = "ask"


class PermissionDecision(NamedTuple):
    permission: Permission
    reason: str


class Adapter:
    name: str
    program: str
    events: Mapping[str, AgentEvent]
    edit_tool_names: tuple[str, ...]
    edit_path_keys: tuple[str, ...] = ("file_path",)  # The first that `tool_input` has is used.
    edit_path_pattern = ""  # Finds the paths in that value, if it is not itself the path.
    shell_tool_names: tuple[str, ...]
    relocation_tool_names: tuple[str, ...] = ()  # The tools that move it to another checkout.
    isolates_subagents = False  # A subagent's `cwd` is its own worktree, not a tool's argument.
    writable_paths_setting: str  # How the user lets its sandbox write to PATHS, a JSON array.
    short_timeout_events: tuple[str, ...] = ()  # The agent allows these at most 3 s.
    empty_response = ""  # Expresses no decision. "allow" would skip the user's own prompt.
    required_settings: Mapping[str, object] = frozendict()  # Top-level keys besides `hooks`.
    installation_advice = ""
    task_args: tuple[str, ...] = ()  # Needed for the hooks to inherit WTT_SESSION.
    read_only_args: tuple[str, ...] = ()
    hook_disabling_options: tuple[str, ...] = ()

    @property
    def tool_names(self) -> tuple[str, ...]:
        return self.edit_tool_names + self.shell_tool_names

    def get_conversation_id(self, payload: Payload) -> str:
        return payload.require_string("session_id")

    def get_working_directory(self, payload: Payload) -> Path:
        return Path(validate_path(payload.get_string("cwd")) or os.getcwd())

    def get_prompt(self, payload: Payload) -> str:
        return payload.get_string("prompt")

    def get_agent_pid(self) -> int | None:
        return None

    def parse_edit_call(self, tool_input: Payload) -> ToolCall:
        text = tool_input.require_string(*self.edit_path_keys)
        names = re.findall(self.edit_path_pattern, text) if self.edit_path_pattern else [text]
        return ToolCall(paths=tuple(Path(validate_path(name)) for name in names))

    def parse_shell_call(self, tool_name: str, tool_input: Payload) -> ToolCall:
        return ToolCall(command=tool_input.require_string("command"))

    def get_tool_directory(self, payload: Payload) -> Path:
        """Return the tool's directory, which may be relative to `get_working_directory`."""
        return Path()

    def has_tool_error(self, payload: Payload) -> bool:
        """Return whether an `AFTER_TOOL` payload reports a failure."""
        return False

    def get_prompting(self, payload: Payload) -> Prompting:
        return Prompting.UNAVAILABLE

    def get_prompt_activity(self, payload: Payload) -> Activity | None:
        """Return the activity that a `PROMPT` payload reports, if any."""
        return Activity.WAITING

    def list_background_task_types(self, payload: Payload) -> list[str]:
        """Return the type of each task that is still running at `TURN_END`."""
        return []

    def build_context_response(self, event_name: str, context: str) -> JsonObject:
        return {"hookSpecificOutput": {"hookEventName": event_name, "additionalContext": context}}

    def build_decision_response(self, decision: PermissionDecision) -> JsonObject:
        output = {
            "hookEventName": "PreToolUse",
            "permissionDecision": decision.permission,
            "permissionDecisionReason": decision.reason,
        }
        return {"hookSpecificOutput": output}

    def build_fork_args(self, conversation_id: str) -> tuple[str, ...]:
        return ()

    def build_hook_command(self, event: AgentEvent) -> str:
        """Return a line that has no path, so it can be committed, and succeeds without `wtt`."""
        fallback = f"echo '{self.empty_response}'" if self.empty_response else "true"
        return f"wtt agent {self.name} || {fallback}"

    def build_hook_entry(self, matcher: JsonObject, command: str, timeout: int) -> JsonObject:
        return {**matcher, "hooks": [{"type": "command", "command": command, "timeout": timeout}]}

    def build_hook_entries(self) -> dict[str, JsonObject]:
        """Return the settings entry for each event name."""
        entries = {}
        for event_name, event in self.events.items():
            pattern = f"^({'|'.join(self.tool_names + self.relocation_tool_names)})$"
            matcher = {"matcher": pattern} if event in TOOL_EVENTS else {}
            timeout = 600 if event in (*START_EVENTS, *WORKTREE_EVENTS) else 60  # For a setup.
            timeout = 3 if event_name in self.short_timeout_events else timeout
            command = self.build_hook_command(event)
            entries[event_name] = self.build_hook_entry(matcher, command, timeout)
        return entries

    def is_own_hook(self, hook: object) -> bool:
        command = hook.get("command") if isinstance(hook, dict) else None
        return bool(re.search(rf"\bwtt agent {self.name}\b", str(command)))
