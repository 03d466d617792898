"""Adding and removing our hook entries in the text of one settings file. Errors name `path`."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from worktree_tools.agents.adapters.base import TOOL_EVENTS, WORKTREE_EVENTS, Adapter, AgentEvent
from worktree_tools.agents.adapters.payload import JsonObject
from worktree_tools.agents.jsonc import KeyPath, append_member, parse_jsonc, remove_member
from worktree_tools.errors import ErrorCode, WttError


def add_hook_entries(
    adapter: Adapter, text: str | None, path: Path, omitted_events: Collection[AgentEvent] = ()
) -> str:
    """Return `text` with the adapter's entries. If it has exactly those, it is unchanged."""
    text = _replace_blank_text(text)
    settings = parse_settings(text, path)
    entries = adapter.build_hook_entries()
    entries = {
        name: entries[name] for name in entries if adapter.events[name] not in omitted_events
    }
    own_count = len(list(_iterate_own_key_paths(adapter, settings)))
    hooks = settings.get("hooks", {})
    if own_count == len(entries) and all(entries[name] in hooks.get(name, []) for name in entries):
        return text
    text = remove_hook_entries(adapter, text, path)
    for key, value in {**adapter.required_settings, "hooks": {}}.items():
        if key not in parse_jsonc(text):
            text = append_member(text, [], key, value)
    for event_name, entry in entries.items():
        if event_name in parse_jsonc(text)["hooks"]:
            text = append_member(text, ["hooks", event_name], None, entry)
        else:
            text = append_member(text, ["hooks"], event_name, [entry])
    return text


def remove_hook_entries(adapter: Adapter, text: str, path: Path) -> str:
    while key_path := next(_iterate_own_key_paths(adapter, parse_settings(text, path)), None):
        text = remove_member(text, key_path)
    return text


def are_hook_entries_active(adapter: Adapter, settings: JsonObject) -> bool:
    """Return whether `settings` run our hook at every event that notes and guards depend on."""
    hooks_config = settings.get("hooksConfig")
    if settings.get("disableAllHooks") or (
        isinstance(hooks_config, dict) and hooks_config.get("enabled") is False
    ):
        return False
    for event_name, event in adapter.events.items():
        groups = list_hook_groups(adapter, settings, event_name, is_own=True)
        # Earlier releases installed shorter matchers, and no hook for prompts.
        tool_names = {
            name for group in groups for name in re.findall(r"\w+", str(group.get("matcher")))
        }
        is_covered = tool_names >= set(adapter.tool_names) if event in TOOL_EVENTS else groups
        if not is_covered and event not in (AgentEvent.PROMPT, *WORKTREE_EVENTS):
            return False
    return True


def list_hook_groups(
    adapter: Adapter, settings: JsonObject, event_name: str, *, is_own: bool
) -> list[JsonObject]:
    """Return the event's entries that have a hook of ours or, if not `is_own`, another hook."""
    groups = []
    for group in settings.get("hooks", {}).get(event_name, []):
        handlers = group.get("hooks", [group]) if isinstance(group, dict) else None
        if isinstance(handlers, list) and is_own in map(adapter.is_own_hook, handlers):
            groups.append(group)
    return groups


def parse_settings(text: str | None, path: Path) -> JsonObject:
    remedy = "Correct it, then run the command again. The file is unchanged."
    try:
        settings = parse_jsonc(_replace_blank_text(text))
    except (ValueError, RecursionError) as error:
        message = f"{path} is not valid JSON: {error}."
        raise WttError(ErrorCode.BAD_SETTINGS, message, remedy) from error
    hooks = settings.get("hooks", {}) if isinstance(settings, dict) else None
    # Earlier versions of Gemini CLI stored an `enabled` flag among the events.
    if not isinstance(hooks, dict) or any(
        not isinstance(value, list) for key, value in hooks.items() if key != "enabled"
    ):
        message = f"{path} must be a JSON object whose `hooks` has a list for each event."
        raise WttError(ErrorCode.BAD_SETTINGS, message, remedy)
    return dict(settings)


def _replace_blank_text(text: str | None) -> str:
    return text if text and text.strip("\ufeff \t\r\n") else "{}\n"


def _iterate_own_key_paths(adapter: Adapter, settings: JsonObject) -> Iterator[KeyPath]:
    """Yield, for each of our hooks, the outermost member that contains nothing else."""
    hooks = settings.get("hooks", {})
    for event_name, groups in hooks.items():
        for index, group in enumerate(groups if isinstance(groups, list) else []):
            # Each candidate is a key path, and the number of members in its container.
            candidates: list[tuple[KeyPath, int]] = [
                (["hooks", event_name, index], len(groups)),
                (["hooks", event_name], len(hooks)),
                (["hooks"], 0),
            ]
            handlers = group.get("hooks") if isinstance(group, dict) else None
            own_flags = list(map(adapter.is_own_hook, handlers if type(handlers) is list else []))
            if any(own_flags):
                key_path = [*candidates[0][0], "hooks", own_flags.index(True)]
                candidates.insert(0, (key_path, len(own_flags)))
            elif not adapter.is_own_hook(group):
                continue
            yield next(key_path for key_path, member_count in candidates if member_count != 1)
