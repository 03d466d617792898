"""The text and JSON forms of an approved configuration."""

import json

from worktree_tools.config.schema import ConfigLayer
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME


def serialize_approval(approved_layer: ConfigLayer) -> dict[str, object]:
    """Return the values by key name. Only a name that two sections have keeps its section."""
    return {
        key if key.endswith(".dependencies") else key.partition(".")[2]: value
        for key, value in approved_layer.items()
    }


def format_approval(approved_layer: ConfigLayer) -> str:
    # JSON escapes the control characters that could hide part of a command on a terminal.
    lines = (
        f"  {name} = {json.dumps(value, ensure_ascii=False)}"
        for name, value in serialize_approval(approved_layer).items()
    )
    return "\n".join([f"Approved {PROJECT_CONFIG_NAME}:", *lines])
