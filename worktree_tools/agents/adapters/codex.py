"""Codex CLI."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from worktree_tools.agents.adapters.base import Adapter, AgentEvent, SettingsLayers, list_handlers


class CodexAdapter(Adapter):
    name = program = "codex"
    events = frozendict(
        Adapter.events,
        PermissionRequest=AgentEvent.PROMPT,
        Interrupt=AgentEvent.TURN_END,
    )
    edit_tool_names = ("apply_patch",)
    edit_path_keys = patch_keys = ("command",)
    shell_tool_names = ("Bash",)
    writable_paths_setting = (
        "Codex: set `writable_roots = PATHS` under [sandbox_workspace_write] "
        "in ~/.codex/config.toml"
    )
    short_timeout_events = ("Interrupt", "SessionEnd")
    installation_advice = "Codex runs these hooks after you approve them: type /hooks in Codex."
    allows_byte_order_mark = allows_comments = False
    reads_hooks_from_root = True
    # Whether the user has approved the hooks is not visible, so Codex's sandbox applies too.
    read_only_args = ("--sandbox=read-only",)
    sandbox_options = (
        "--dangerously-bypass-approvals-and-sandbox",
        "--yolo",
        "--sandbox",
        "-s",
    )

    def list_task_args(self, program: str) -> tuple[str, ...]:
        # The shared daemon runs hooks in the environment of the Codex process that started it.
        return ("--no-daemon",)

    def list_settings_paths(self, directory: Path, root: Path) -> list[Path]:
        home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
        return [
            Path("/etc/codex/requirements.toml"),
            Path("/etc/codex/managed_config.toml"),
            directory / ".codex/config.toml",
            root / self.settings_path,
            home / "config.toml",
            home / "hooks.json",
            Path("/etc/codex/config.toml"),
        ]

    def iterate_disabling_settings(self, layers: SettingsLayers) -> Iterator[str]:
        for name in ("hooks", "codex_hooks"):
            for path, is_enabled in layers.list_values("features", name)[:1]:
                if is_enabled is False:
                    yield f"`features.{name}` is false in {path}"
        for path, is_set in layers.list_values("allow_managed_hooks_only"):
            if is_set and path.name == "requirements.toml":
                yield f"`allow_managed_hooks_only` is set in {path}"
        trust_levels = [
            *layers.list_values("projects", str(layers.directory), "trust_level"),
            *layers.list_values("projects", str(layers.root), "trust_level"),
        ]
        if trust_levels and trust_levels[0][1] == "untrusted":
            yield f"the project is marked as untrusted in {trust_levels[0][0]}"
        for key in self._iterate_state_keys(layers):
            for path, is_enabled in layers.list_values("hooks", "state", key, "enabled")[:1]:
                if is_enabled is False:
                    yield f"the hook {key} is disabled in {path}"

    def _iterate_state_keys(self, layers: SettingsLayers) -> Iterator[str]:
        """Yield the name of each of our hooks in `hooks.state`, which `/hooks` writes."""
        for event_name in self.events:
            label = re.sub(r"\B[A-Z]", r"_\g<0>", event_name).lower()
            for path, groups in layers.list_values("hooks", event_name):
                for group_index, group in enumerate(groups if isinstance(groups, list) else []):
                    for index, hook in enumerate(list_handlers(group)):
                        if self.is_own_hook(hook):
                            yield f"{path}:{label}:{group_index}:{index}"

    def build_fork_args(self, conversation_id: str) -> tuple[str, ...]:
        return ("fork", conversation_id)
