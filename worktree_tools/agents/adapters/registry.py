"""The supported agents. Each also needs an entry in `storage.paths.AGENT_SETTINGS_PATHS`."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from worktree_tools.agents.adapters.base import Adapter, Payload
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.storage.paths import AGENT_SETTINGS_PATHS
lazy from worktree_tools.agents.adapters.claude import ClaudeAdapter
lazy from worktree_tools.agents.adapters.codex import CodexAdapter
lazy from worktree_tools.agents.adapters.copilot import CopilotAdapter
lazy from worktree_tools.agents.adapters.cursor import CursorAdapter
lazy from worktree_tools.agents.adapters.gemini import GeminiAdapter
lazy from worktree_tools.agents.adapters.opencode import OpenCodeAdapter

# Each function imports only its own adapter.
_ADAPTER_FACTORIES: Mapping[str, Callable[[], Adapter]] = {
    "claude": lambda: ClaudeAdapter(),
    "codex": lambda: CodexAdapter(),
    "gemini": lambda: GeminiAdapter(),
    "cursor": lambda: CursorAdapter(),
    "copilot": lambda: CopilotAdapter(),
    "opencode": lambda: OpenCodeAdapter(),
}
AGENT_NAMES = tuple(AGENT_SETTINGS_PATHS)
HOOK_MARKER = b"wtt agent "


def get_adapter(agent_name: str) -> Adapter:
    if agent_name not in AGENT_NAMES:
        message = f"There is no adapter for the agent {agent_name!r}."
        raise WttError(ErrorCode.UNKNOWN_AGENT, message, f"Use one of {', '.join(AGENT_NAMES)}.")
    return _ADAPTER_FACTORIES[agent_name]()


def select_adapter(agent_name: str, payload: Payload) -> Adapter | None:
    """Return the adapter for a payload that the hook of `agent_name` has received.

    Cursor and Copilot CLI run Claude Code's hooks too. Return None if the caller also has its own
    hook, which handles the same event.
    """
    if agent_name == "claude" and payload.is_truthy("cursor_version"):
        adapter = get_adapter("cursor")
        directory = adapter.get_working_directory(payload)
    elif agent_name == "claude" and payload.is_truthy("timestamp") and "COPILOT_CLI" in os.environ:
        adapter = get_adapter("copilot")
        directory = Path(os.environ.get("COPILOT_PROJECT_DIR") or ".")
    else:
        return get_adapter(agent_name)
    return None if has_own_hooks(directory / adapter.settings_path) else adapter


def has_own_hooks(settings_path: Path) -> bool:
    return HOOK_MARKER in (read_bytes_if_exists(settings_path) or b"")
