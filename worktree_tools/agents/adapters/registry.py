"""The supported agents. Each also needs an entry in `storage.paths.AGENT_SETTINGS_PATHS`."""

from collections.abc import Callable, Mapping

from worktree_tools.agents.adapters.base import Adapter
from worktree_tools.errors import ErrorCode, WttError
lazy from worktree_tools.agents.adapters.claude import ClaudeAdapter
lazy from worktree_tools.agents.adapters.codex import CodexAdapter
lazy from worktree_tools.agents.adapters.cursor import CursorAdapter
lazy from worktree_tools.agents.adapters.gemini import GeminiAdapter

# Each function imports only its own adapter.
_ADAPTER_FACTORIES: Mapping[str, Callable[[], Adapter]] = {
    "claude": lambda: ClaudeAdapter(),
    "codex": lambda: CodexAdapter(),
    "gemini": lambda: GeminiAdapter(),
    "cursor": lambda: CursorAdapter(),
}
AGENT_NAMES = tuple(_ADAPTER_FACTORIES)


def get_adapter(agent_name: str) -> Adapter:
    if agent_name not in AGENT_NAMES:
        message = f"There is no adapter for the agent {agent_name!r}."
        raise WttError(ErrorCode.UNKNOWN_AGENT, message, f"Use one of {', '.join(AGENT_NAMES)}.")
    return _ADAPTER_FACTORIES[agent_name]()
