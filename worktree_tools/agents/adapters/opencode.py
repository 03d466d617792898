"""OpenCode. It has plugins in place of hooks, and ours sends payloads in Claude Code's shape."""

import os
from collections.abc import Iterator
from pathlib import Path
lazy import fnmatch
lazy import subprocess

from worktree_tools.agents.adapters.base import (
    Adapter,
    AgentEvent,
    Payload,
    SettingsLayers,
    ToolCall,
    validate_path,
)

_PLUGIN_ID = "worktree-tools"


class OpenCodeAdapter(Adapter):
    name = program = "opencode"
    events = frozendict(Adapter.events, PostToolUseFailure=AgentEvent.TOOL_FAILURE)
    plugin_source = Path(__file__).with_name("opencode.js")
    # Versions 2 and 1 have different names for some tools and keys.
    edit_tool_names = ("write", "edit", "patch", "apply_patch")
    edit_path_keys = ("path", "filePath")
    patch_keys = ("patchText",)
    shell_tool_names = ("shell", "bash")
    writable_paths_setting = "OpenCode: let the sandbox that it runs in write to PATHS"
    hook_disabling_options = ("--pure", "--server", "--attach", "--dir")
    hook_disabling_variables = (
        "OPENCODE_PURE",
        "OPENCODE_DISABLE_PROJECT_CONFIG",
        "OPENCODE_CONFIG_PROJECT_DISABLE",
    )

    def parse_shell_call(self, tool_name: str, tool_input: Payload) -> ToolCall:
        return ToolCall(
            command=tool_input.require_string("command"),
            directory=Path(validate_path(tool_input.get_string("workdir"))),
            is_background=tool_input.is_truthy("background"),
        )

    def list_task_args(self, program: str) -> tuple[str, ...]:
        """Bypass the shared server of version 2. Version 1 has none, and rejects the option."""
        try:
            usage = subprocess.run([program, "--help"], input=b"", capture_output=True, timeout=60)
        except OSError, subprocess.TimeoutExpired:
            return ()
        return ("--standalone",) if b"--standalone" in usage.stdout else ()

    def list_settings_paths(self, directory: Path, root: Path) -> list[Path]:
        config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        home = Path(os.environ.get("OPENCODE_CONFIG_DIR") or config_home / "opencode")
        ancestors = (directory, *directory.parents)
        directories = (*(path / ".opencode" for path in ancestors), *ancestors, home)
        paths = [d / name for d in directories for name in ("opencode.jsonc", "opencode.json")]
        custom_path = os.environ.get("OPENCODE_CONFIG")
        return [*paths, Path(custom_path)] if custom_path else paths

    def iterate_disabling_settings(self, layers: SettingsLayers) -> Iterator[str]:
        for path, entries in layers.list_values("plugins"):
            for entry in map(str, reversed(entries if isinstance(entries, list) else [])):
                if fnmatch.fnmatchcase(_PLUGIN_ID, entry.removeprefix("-")):  # The last match wins.
                    if entry.startswith("-"):
                        yield f"`plugins` has {entry!r} in {path}"
                    return
