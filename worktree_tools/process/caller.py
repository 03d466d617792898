"""Whether a person or a coding agent runs this command, and the remedies that depend on that."""

import os
import sys

from worktree_tools.process.spawning import format_wtt_command

# Variables that each agent sets for its shell commands.
_AGENT_BY_VARIABLE = frozendict(
    CLAUDE_CODE_CHILD_SESSION="claude",  # Its editor extension sets CLAUDECODE for the user too.
    CODEX_THREAD_ID="codex",
    CODEX_SANDBOX="codex",
    GEMINI_CLI="gemini",
    CURSOR_AGENT="cursor",
    COPILOT_CLI="copilot",
    OPENCODE="opencode",
    OPENCODE_SESSION_ID="opencode",
)


def get_calling_agent() -> str | None:
    return next((agent for name, agent in _AGENT_BY_VARIABLE.items() if os.environ.get(name)), None)


def is_called_by_agent() -> bool:
    is_agent_hook = sys.argv[1:2] == ["agent"]
    return is_agent_hook or "WTT_SESSION" in os.environ or get_calling_agent() is not None


def format_approval_remedy() -> str:
    """Return the remedy for an unapproved config. An agent is not told how to approve it."""
    if is_called_by_agent():
        return "Ask the user to review and approve it."
    return f"Review it, then run `{format_wtt_command('trust')}`."
