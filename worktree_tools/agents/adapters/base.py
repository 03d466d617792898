"""Hook payloads, and the adapter interface, whose defaults are the protocol of most agents."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.storage.paths import AGENT_SETTINGS_PATHS
from worktree_tools.storage.sessions import Activity

MAX_PAYLOAD_BYTES = 64 << 20

type JsonObject = dict[str, Any]


class PayloadError(WttError):
    def __init__(self, reason: str) -> None:
        message = f"A hook's payload is invalid: {reason}."
        super().__init__(ErrorCode.BAD_PAYLOAD, message, "The agent continued without the hook.")


class Payload:
    """A JSON object from an agent. Every access validates the type, and null counts as absent."""

    def __init__(self, data: object, name: str = "the payload") -> None:
        if not isinstance(data, dict):
            raise PayloadError(f"{name} is not a JSON object")
        self._data = data

    def get_value(self, key: str, value_type: type) -> Any:
        """Return the value or None."""
        value = self._data.get(key)
        if value is None or isinstance(value, value_type):
            return value
        raise PayloadError(f"`{key}` has type {type(value).__name__}, not {value_type.__name__}")

    def replace(self, **values: object) -> Payload:
        return Payload(self._data | values)

    def is_truthy(self, key: str) -> bool:
        return bool(self._data.get(key))

    def get_string(self, *keys: str) -> str:
        """Return the first non-empty value among `keys`, or ""."""
        return next(filter(None, (self.get_value(key, str) for key in keys)), "")

    def require_string(self, *keys: str) -> str:
        if all(self._data.get(key) is None for key in keys):
            raise PayloadError(f"`{keys[0]}` is missing")
        return self.get_string(*keys)

    def require_path(self, *keys: str) -> str:
        return validate_path(self.require_string(*keys))

    def require_object(self, key: str) -> Payload:
        return Payload(self._data.get(key), f"`{key}`")


def validate_path(path: object) -> str:
    if not isinstance(path, str) or "\0" in path:
        raise PayloadError(f"{path!r:.60} is not a path")
    return path


def read_payload_data(stream: BinaryIO) -> bytes:
    """Return the input, truncated to one byte more than the limit."""
    data = stream.read(MAX_PAYLOAD_BYTES + 1)
    while stream.read(1 << 20):  # Draining the input spares the agent a broken pipe.
        pass
    return data


def parse_payload(data: bytes) -> Payload:
    if len(data) > MAX_PAYLOAD_BYTES:
        raise PayloadError("it is larger than the limit of 64 MB")
    try:
        return Payload(json.loads(data.decode(errors="surrogateescape").removeprefix("\ufeff")))
    except (ValueError, RecursionError) as error:
        raise PayloadError(f"it is not JSON ({error})") from error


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
_PATCH_PATH_PATTERN = r"(?m)^[ \t]*\*\*\* (?:(?:Add|Update|Delete) File|Move to): *(.*\S)"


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


class SettingsLayers(NamedTuple):
    """The settings files that an agent reads when it starts in `directory`."""

    directory: Path
    root: Path  # The directory whose `.git` is the common git directory, or else `directory`.
    files: Mapping[Path, JsonObject]  # Highest precedence first.

    def list_values(self, *keys: str) -> list[tuple[Path, Any]]:
        """Return each file that has a value under the nested `keys`, with that value."""
        values: list[tuple[Path, Any]] = list(self.files.items())
        for key in keys:
            values = [(path, v[key]) for path, v in values if isinstance(v, dict) and key in v]
        return values

    def list_items(self, *keys: str) -> list[tuple[Path, Any]]:
        """Return the items of the arrays under `keys`, each with its file."""
        arrays = [(path, v) for path, v in self.list_values(*keys) if isinstance(v, list)]
        return [(path, item) for path, items in arrays for item in items]

    def is_inside(self, ancestor: str) -> bool:
        ancestor = os.path.realpath(ancestor)
        return self.directory.is_relative_to(ancestor) or self.root.is_relative_to(ancestor)


class Adapter:
    name: str
    program: str
    events: Mapping[str, AgentEvent] = frozendict(
        SessionStart=AgentEvent.SESSION_START,
        UserPromptSubmit=AgentEvent.TURN_START,
        PreToolUse=AgentEvent.BEFORE_TOOL,
        PostToolUse=AgentEvent.AFTER_TOOL,
        Stop=AgentEvent.TURN_END,
        SessionEnd=AgentEvent.SESSION_END,
    )
    edit_tool_names: tuple[str, ...]
    edit_path_keys: tuple[str, ...] = ("file_path",)  # The first that `tool_input` has is used.
    patch_keys: tuple[str, ...] = ()  # The keys that hold a patch, which names its own paths.
    shell_tool_names: tuple[str, ...]
    relocation_tool_names: tuple[str, ...] = ()  # The tools that move it to another checkout.
    isolates_subagents = False  # A subagent's `cwd` is its own worktree, not a tool's argument.
    writable_paths_setting: str  # How the user lets its sandbox write to PATHS, a JSON array.
    short_timeout_events: tuple[str, ...] = ()  # The agent allows these at most 3 s.
    empty_response = ""  # Expresses no decision. "allow" would skip the user's own prompt.
    required_settings: Mapping[str, object] = frozendict()  # Top-level keys besides `hooks`.
    plugin_source: Path | None = None  # A file that is installed whole, in place of hook entries.
    # An agent ignores all of a settings file whose syntax it does not allow.
    allows_comments = True
    allows_byte_order_mark = True
    reads_hooks_from_root = False  # In a linked worktree, it reads those of `SettingsLayers.root`.
    installation_advice = ""
    read_only_args: tuple[str, ...] = ()
    sandbox_options: tuple[str, ...] = ()  # These override `read_only_args`.
    hook_disabling_options: tuple[str, ...] = ()
    hook_disabling_variables: tuple[str, ...] = ()
    headless_options: tuple[str, ...] = ()  # With these it starts without `find_pending_approval`.
    recent_event_names: tuple[str, ...] = ()  # Those that release 0.2.0 did not install.

    @property
    def settings_path(self) -> str:
        return AGENT_SETTINGS_PATHS[self.name]

    @property
    def tool_names(self) -> tuple[str, ...]:
        return self.edit_tool_names + self.shell_tool_names

    def normalize_payload(self, payload: Payload) -> Payload:
        return payload

    def get_conversation_id(self, payload: Payload) -> str:
        return payload.require_string("session_id")

    def get_working_directory(self, payload: Payload) -> Path:
        return Path(validate_path(payload.get_string("cwd")) or os.getcwd())

    def get_prompt(self, payload: Payload) -> str:
        return payload.get_string("prompt")

    def get_agent_pid(self) -> int | None:
        return None

    def parse_edit_call(self, tool_input: Payload) -> ToolCall:
        if patch := tool_input.get_string(*self.patch_keys):
            names = re.findall(_PATCH_PATH_PATTERN, patch)
        else:
            names = [tool_input.require_string(*self.edit_path_keys)]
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

    def list_task_args(self, program: str) -> tuple[str, ...]:
        """Return the options without which the hooks of `program` do not inherit WTT_SESSION."""
        return ()

    def list_settings_paths(self, directory: Path, root: Path) -> list[Path]:
        """Return the files that it reads in `directory`, highest precedence first."""
        return [directory / self.settings_path, Path.home() / self.settings_path]

    def iterate_disabling_settings(self, layers: SettingsLayers) -> Iterator[str]:
        """Describe each setting that keeps the agent from running our hooks."""
        return iter(())

    def find_pending_approval(self, layers: SettingsLayers, args: Sequence[str]) -> str | None:
        """Return the step that the user must take before the agent runs our hooks, if any."""
        return None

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
        pattern = f"^({'|'.join(self.tool_names + self.relocation_tool_names)})$"
        for event_name, event in self.events.items():
            matcher = {"matcher": pattern} if event in TOOL_EVENTS else {}
            timeout = 600 if event in (*START_EVENTS, *WORKTREE_EVENTS) else 60  # For a setup.
            timeout = 3 if event_name in self.short_timeout_events else timeout
            command = self.build_hook_command(event)
            entries[event_name] = self.build_hook_entry(matcher, command, timeout)
        return entries

    def is_own_hook(self, hook: object) -> bool:
        command = hook.get("command") if isinstance(hook, dict) else None
        return bool(re.search(rf"\bwtt agent {self.name}\b", str(command)))


def list_handlers(group: object) -> list[Any]:
    """Return the hooks of an event's entry. In Cursor's format, the entry is itself the hook."""
    handlers = group.get("hooks", [group]) if isinstance(group, dict) else None
    return handlers if isinstance(handlers, list) else []
