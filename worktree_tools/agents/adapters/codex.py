"""Codex CLI."""

from worktree_tools.agents.adapters.base import Adapter, AgentEvent


class CodexAdapter(Adapter):
    name = program = "codex"
    events = frozendict(
        SessionStart=AgentEvent.SESSION_START,
        UserPromptSubmit=AgentEvent.TURN_START,
        PreToolUse=AgentEvent.BEFORE_TOOL,
        PostToolUse=AgentEvent.AFTER_TOOL,
        PermissionRequest=AgentEvent.PROMPT,
        Stop=AgentEvent.TURN_END,
        Interrupt=AgentEvent.TURN_END,
        SessionEnd=AgentEvent.SESSION_END,
    )
    edit_tool_names = ("apply_patch",)
    edit_path_keys = ("command",)
    edit_path_pattern = r"(?m)^[ \t]*\*\*\* (?:(?:Add|Update|Delete) File|Move to): +(.*\S)"
    shell_tool_names = ("Bash",)
    writable_paths_setting = (
        "Codex: set `writable_roots = PATHS` under [sandbox_workspace_write] "
        "in ~/.codex/config.toml"
    )
    short_timeout_events = ("Interrupt", "SessionEnd")
    installation_advice = "Codex runs these hooks after you approve them: type /hooks in Codex."
    # The shared daemon runs hooks in the environment of the Codex process that started it.
    task_args = ("--no-daemon",)
    # Whether the user has approved the hooks is not visible, so Codex's sandbox applies too.
    read_only_args = ("--sandbox=read-only",)
    hook_disabling_options = (
        *("--dangerously-bypass-approvals-and-sandbox", "--yolo"),
        *("--sandbox", "-s"),
    )

    def build_fork_args(self, conversation_id: str) -> tuple[str, ...]:
        return ("fork", conversation_id)
