"""Adding and removing our hook entries in the text of a settings file.

The text is JSON that may have comments, and no other byte of it changes. Errors name `path`.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from worktree_tools.agents.adapters.base import Adapter, AgentEvent, JsonObject, list_handlers
from worktree_tools.errors import ErrorCode, WttError

type KeyPath = Sequence[str | int]

# An unterminated string or comment extends to the end, which keeps the search linear.
_STRING = r'"(?:[^"\\]|\\.?)*+"?'
_STRING_OR_COMMENT = re.compile(rf"{_STRING}|(//[^\r\n]*|/\*.*?\*/|\A\ufeff)|/\*.*", re.DOTALL)
_STRING_OR_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[]}}])", re.DOTALL)
_WHITESPACE = " \t\r\n"  # JSON's own. A line comment may end with any other.
_SEPARATORS = re.compile(r"[\s,:]*")


class _Member(NamedTuple):
    key: str | int
    start: int
    value_start: int
    end: int


def add_hook_entries(
    adapter: Adapter, text: str | None, path: Path, omitted_events: Collection[AgentEvent] = ()
) -> str:
    """Return `text` with the adapter's entries. If it has exactly those, it is unchanged."""
    if adapter.plugin_source:
        return adapter.plugin_source.read_text(encoding="utf-8")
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
    if adapter.plugin_source:
        return ""
    while key_path := next(_iterate_own_key_paths(adapter, parse_settings(text, path)), None):
        text = remove_member(text, key_path)
    return text


def parse_settings(text: str | None, path: Path) -> JsonObject:
    remedy = "Correct it, then run the command again. The file is unchanged."
    text = _replace_blank_text(text)
    try:
        settings = parse_jsonc(text)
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
    # The agent reads only the last of equal keys, so removing that one would activate another.
    masked = _mask_comments(text)
    keys: list[str | int] = [
        member.key for member in _parse_container(masked, [])[0] if member.key == "hooks"
    ]
    keys += [member.key for member in _parse_container(masked, ["hooks"])[0]] if keys else []
    if repeated_keys := [key for key, count in Counter(keys).items() if count > 1]:
        message = f"{path} has the key {repeated_keys[0]!r} more than once."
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
            own_flags = list(map(adapter.is_own_hook, list_handlers(group)))
            if not any(own_flags):
                continue
            if "hooks" in group:
                key_path = [*candidates[0][0], "hooks", own_flags.index(True)]
                candidates.insert(0, (key_path, len(own_flags)))
            yield next(key_path for key_path, member_count in candidates if member_count != 1)


def parse_jsonc(text: str, *, allows_trailing_commas: bool = False) -> Any:
    """Parse JSON that may have comments and a byte-order mark."""
    masked = _mask_comments(text)
    if allows_trailing_commas:
        masked = _STRING_OR_TRAILING_COMMA.sub(lambda match: match[0].strip(","), masked)
    return json.loads(masked)


def has_comments(text: str) -> bool:
    text = text.removeprefix("\ufeff")
    return _mask_comments(text) != text


def append_member(text: str, key_path: KeyPath, key: str | None, value: object) -> str:
    """Add a member to the object at `key_path`, or with no `key` an item to the array there."""
    members, closing_offset = _parse_container(_mask_comments(text), key_path)
    newline = "\r\n" if "\r\n" in text else "\n"
    indent_match = re.search(r'\n([ \t]+)"', text)
    indent = indent_match[1] if indent_match else "  "
    name = "" if key is None else f"{json.dumps(key)}: "
    margin = newline + indent * len(key_path)
    addition = f"\n{name}{json.dumps(value, indent=indent)}".replace("\n", margin + indent)
    # Insert after any comment that follows the last member, so that it stays beside that member.
    offset = len(text[:closing_offset].rstrip(_WHITESPACE))
    if not members:
        return (
            text[:offset]
            + addition
            + (text[offset:closing_offset] or margin)
            + text[closing_offset:]
        )
    last_end = members[-1].end
    return f"{text[:last_end]},{text[last_end:offset]}{addition}{text[offset:]}"


def remove_member(text: str, key_path: KeyPath) -> str:
    masked = _mask_comments(text)
    members, _ = _parse_container(masked, key_path[:-1])
    member = _get_member(members, key_path[-1])
    start = len(text[: member.start].rstrip(_WHITESPACE))
    if member != members[-1]:
        comma = masked.index(",", member.end)
        return (
            text[: member.start] + text[member.end : comma] + text[comma + 1 :].lstrip(_WHITESPACE)
        )
    # A line comment before the member must still end before whatever follows it.
    if masked[start - 1] != text[start - 1] and text[member.end] not in "\r\n":
        start = member.start
    text = text[:start] + text[member.end :]
    if len(members) == 1:
        return text
    comma = masked.index(",", members[-2].end)
    return text[:comma] + text[comma + 1 :]


def _mask_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda m: " " * len(m[0]) if m[1] else m[0], text)


def _get_member(members: list[_Member], key: str | int) -> _Member:
    return next(member for member in reversed(members) if member.key == key)  # The last wins.


def _parse_container(masked: str, key_path: KeyPath) -> tuple[list[_Member], int]:
    """Return the members of the container at `key_path`, and its closing bracket's offset."""
    members, closing_offset = _parse_members(masked, _skip_separators(masked, 0))
    for key in key_path:
        members, closing_offset = _parse_members(masked, _get_member(members, key).value_start)
    return members, closing_offset


def _parse_members(masked: str, opening_offset: int) -> tuple[list[_Member], int]:
    decode = json.JSONDecoder().raw_decode
    members: list[_Member] = []
    offset = _skip_separators(masked, opening_offset + 1)
    while masked[offset] not in "]}":
        key, value_start = len(members), offset
        if masked[opening_offset] == "{":
            key, key_end = decode(masked, offset)
            value_start = _skip_separators(masked, key_end)
        members.append(_Member(key, offset, value_start, decode(masked, value_start)[1]))
        offset = _skip_separators(masked, members[-1].end)
    return members, offset


def _skip_separators(masked: str, offset: int) -> int:
    separators = _SEPARATORS.match(masked, offset)
    assert separators
    return separators.end()
