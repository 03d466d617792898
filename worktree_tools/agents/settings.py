"""Installing our hooks in the agents' settings files, and finding what disables them.

An untracked file is excluded from `git status` and written in every worktree. A tracked file is
changed only in the main checkout, for the user to commit.
"""

import codecs
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
lazy import tomllib

from worktree_tools.agents import settings_text
from worktree_tools.agents.adapters.base import (
    TOOL_EVENTS,
    WORKTREE_EVENTS,
    Adapter,
    AgentEvent,
    JsonObject,
    SettingsLayers,
    list_handlers,
)
from worktree_tools.agents.adapters.registry import (
    AGENT_NAMES,
    HOOK_MARKER,
    get_adapter,
    has_own_hooks,
)
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import read_bytes_if_exists, read_user_text, write_atomically
from worktree_tools.git.gitfile import find_common_directory
from worktree_tools.git.index import list_index_entries, select_ignored_paths
from worktree_tools.git.refs import read_blob
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
from worktree_tools.storage.paths import AGENT_SETTINGS_PATHS
from worktree_tools.storage.task_directory import is_task_directory, list_task_members

_EXCLUDE_REASON = "an agent's hooks"  # Stored in info/exclude.


class _SettingsBackup(NamedTuple):
    texts: Mapping[str, str | None]  # Each file before the first installation; None if absent.


_BACKUP_FORMAT = records.RecordFormat(
    records.define_record(
        _SettingsBackup,
        texts=("originals", records.define_mapping(records.define_optional(records.STRING))),
    ),
    version=2,
    migrate=lambda document, version: {"originals": document},
)


def install_agent_hooks(snapshot: RepositorySnapshot, agent_name: str) -> Path:
    """Add the hooks, and return the settings file of the main checkout."""
    adapter, relative_path = get_adapter(agent_name), AGENT_SETTINGS_PATHS[agent_name]
    source = _get_source(snapshot)
    source_path, is_tracked = source.path / relative_path, _is_tracked(source, relative_path)
    paths = _list_settings_files(snapshot, adapter, includes_worktrees=not is_tracked)
    # Every file is read and validated before the first is written.
    old_texts = {path: read_settings_text(path) for path in paths}
    # The agent runs every hook of an event, so a second one would create a second worktree.
    layers = read_settings_layers(agent_name, source.path)
    has_custom_hook = _list_hook_groups(adapter, layers, "WorktreeCreate", is_own=False)
    omitted_events = WORKTREE_EVENTS if has_custom_hook else ()
    new_texts = {
        path: settings_text.add_hook_entries(
            adapter, text or old_texts[source_path], path, omitted_events
        )
        for path, text in old_texts.items()
    }
    original_texts = _load_original_texts(snapshot)
    original_texts |= {str(path): old_texts[path] for path in paths if not has_own_hooks(path)}
    backup = records.encode_record(_BACKUP_FORMAT, _SettingsBackup(original_texts))
    write_atomically(snapshot.paths.agent_settings_record, backup, mode=0o600)
    if not is_tracked and not select_ignored_paths(source.git, [relative_path]):
        snapshot.repository.add_exclude_rule(_EXCLUDE_REASON, relative_path)
    for path, text in new_texts.items():
        if text != old_texts[path]:
            if old_texts[path] is None and old_texts[source_path] is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source_path, path)  # Copies the mode, since the file may hold keys.
            write_atomically(path.resolve(), text.encode())
    _update_task_directories(snapshot)
    return source_path


def uninstall_agent_hooks(snapshot: RepositorySnapshot) -> list[Path]:
    """Remove the hooks of all agents, and return the files that changed."""
    original_texts = _load_original_texts(snapshot)
    changed_paths = []
    for adapter in map(get_adapter, AGENT_NAMES):
        paths = _list_settings_files(snapshot, adapter, includes_worktrees=True)
        for path in filter(has_own_hooks, paths):
            text, restored_text = read_settings_text(path) or "", original_texts.get(str(path))
            # A worktree without its own file received a copy of the main checkout's.
            base_text = restored_text or original_texts.get(str(paths[0]))
            installed_text = settings_text.add_hook_entries(adapter, base_text, path)
            # Compared without our entries, which differ between releases.
            remaining_text = settings_text.remove_hook_entries(adapter, text, path)
            if remaining_text != settings_text.remove_hook_entries(adapter, installed_text, path):
                restored_text = remaining_text
            _replace_settings(adapter, path, restored_text)
            changed_paths.append(path)
    _update_task_directories(snapshot)
    snapshot.paths.agent_settings_record.unlink(missing_ok=True)
    snapshot.repository.remove_exclude_rules(_EXCLUDE_REASON)
    return changed_paths


def update_task_directory_hooks(directory: Path) -> None:
    """Give a task directory the hooks of each agent that has them in one of its members."""
    members = list_task_members(directory)
    for adapter in map(get_adapter, AGENT_NAMES):
        path = directory / adapter.settings_path
        text = read_settings_text(path)
        if any(has_own_hooks(member / adapter.settings_path) for member in members):
            # The worktree hooks need one repository.
            text = settings_text.add_hook_entries(adapter, text, path, WORKTREE_EVENTS)
            write_atomically(path, text.encode())
        elif text and has_own_hooks(path):
            text = settings_text.remove_hook_entries(adapter, text, path)
            keys = settings_text.parse_settings(text, path).keys() - adapter.required_settings
            _replace_settings(adapter, path, text if keys else None)


def list_installed_agents(snapshot: RepositorySnapshot) -> list[str]:
    source_path = _get_source(snapshot).path
    return [name for name in AGENT_NAMES if has_own_hooks(source_path / AGENT_SETTINGS_PATHS[name])]


def read_settings_text(path: Path) -> str | None:
    """Return the text of `path` including its byte-order mark, or None if it is absent."""
    text = read_user_text(path)
    return f"\ufeff{text}" if read_bytes_if_exists(path, 3) == codecs.BOM_UTF8 else text


def read_settings_layers(agent_name: str, directory: Path) -> SettingsLayers:
    """Return the settings that the agent reads when it starts in `directory`."""
    root, files = _find_root(directory), {}
    for path in get_adapter(agent_name).list_settings_paths(directory, root):
        # The agent reports its own invalid files.
        with suppress(WttError, OSError, ValueError, RecursionError):
            if text := read_user_text(path):
                if path.suffix == ".toml":
                    files[path] = tomllib.loads(text)
                else:
                    files[path] = settings_text.parse_jsonc(text, allows_trailing_commas=True)
    return SettingsLayers(directory, root, files)


def find_inactive_hooks_error(
    agent_name: str, directory: Path, args: Sequence[str] = ()
) -> WttError | None:
    """Return why the agent, started in `directory` with `args`, would not run our hooks."""
    adapter, layers = get_adapter(agent_name), read_settings_layers(agent_name, directory)
    for cause, remedy in _iterate_inactivity_causes(adapter, layers, args):
        message = f"The hooks for {agent_name} do not run in {directory}: {cause}."
        return WttError(ErrorCode.AGENT_HOOKS, message, remedy)
    return None


def list_installation_advice(snapshot: RepositorySnapshot, agent_name: str) -> list[str]:
    """Return the steps that remain for the user after `install_agent_hooks`."""
    steps = [f"{error.message} {error.remedy}" for error in _find_problems(snapshot, agent_name)]
    steps += list_agent_hook_notes(snapshot, agent_name)
    return [*steps, *filter(None, [get_adapter(agent_name).installation_advice])]


def list_agent_hook_notes(snapshot: RepositorySnapshot, agent_name: str) -> list[str]:
    """Describe an approval that the agent will ask for, and hooks from an earlier release."""
    adapter, directory = get_adapter(agent_name), _get_source(snapshot).path
    layers = read_settings_layers(agent_name, directory)
    notes = list(filter(None, [adapter.find_pending_approval(layers, ())]))
    is_current = all(_is_event_hooked(adapter, layers, name) for name in adapter.recent_event_names)
    if adapter.plugin_source:
        installed_text = read_settings_text(directory / adapter.settings_path)
        is_current = installed_text == adapter.plugin_source.read_text(encoding="utf-8")
    if not is_current:
        command = format_wtt_command("install", "--agent", agent_name)
        notes.append(f"The hooks for {agent_name} are not the current ones: run `{command}`.")
    return notes


def find_agent_hook_problems(snapshot: RepositorySnapshot) -> list[WttError]:
    agent_names = list_installed_agents(snapshot)
    return [problem for name in agent_names for problem in _find_problems(snapshot, name)]


def _find_problems(snapshot: RepositorySnapshot, agent_name: str) -> Iterator[WttError]:
    adapter, source = get_adapter(agent_name), _get_source(snapshot)
    relative_path, layers = adapter.settings_path, read_settings_layers(agent_name, source.path)
    custom_groups = _list_hook_groups(adapter, layers, "WorktreeCreate", is_own=False)
    if custom_groups and _list_hook_groups(adapter, layers, "WorktreeCreate", is_own=True):
        message = f"{custom_groups[0][0]} has its own WorktreeCreate hook, and ours runs as well."
        command = format_wtt_command("install", "--agent", agent_name)
        yield WttError(ErrorCode.AGENT_HOOKS, message, f"Run `{command}`, which removes ours.")
    directories = [source.path]
    if not _is_tracked(source, relative_path):
        directories += [w.path for w in snapshot.user_worktrees if not w.is_missing]
    elif HOOK_MARKER not in (read_blob(source.git, "HEAD", relative_path) or b""):
        message = (
            f"Git tracks {relative_path}, so other worktrees get its hooks only from a commit."
        )
        yield WttError(ErrorCode.AGENT_UNCOMMITTED, message, "Commit it.")
    elif snapshot.work_tree:
        directories.append(snapshot.work_tree)
    errors = (find_inactive_hooks_error(agent_name, path) for path in dict.fromkeys(directories))
    if error := next(filter(None, errors), None):  # One cause usually affects every worktree.
        yield error
    if not shutil.which("wtt"):
        message = f"The hooks in {relative_path} do nothing, because `wtt` is not on PATH."
        remedy = f"Put `{format_wtt_command()}` on the agent's PATH."
        yield WttError(ErrorCode.AGENT_NO_WTT, message, remedy)


def _iterate_inactivity_causes(
    adapter: Adapter, layers: SettingsLayers, args: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """Yield each cause for which the agent would not run our hooks, with its remedy."""
    options = {arg.partition("=")[0] for arg in args}
    for option in options.intersection(adapter.hook_disabling_options):
        yield f"it is given {option}", "Remove that option."
    for variable in adapter.hook_disabling_variables:
        if os.environ.get(variable, "").lower() not in ("", "0", "false"):
            yield f"{variable} is set", "Unset that variable."
    for cause in adapter.iterate_disabling_settings(layers):
        yield cause, "Change that setting."
    remedy = f"Run `{format_wtt_command('install', '--agent', adapter.name)}`."
    parent = layers.root if adapter.reads_hooks_from_root else layers.directory
    own_path = parent / adapter.settings_path
    if adapter.plugin_source:
        if not has_own_hooks(own_path):
            yield f"{own_path} is missing", remedy
        return
    for path in filter(has_own_hooks, dict.fromkeys([own_path, *layers.files])):
        if syntax := _find_rejected_syntax(adapter, path):
            yield f"it ignores {path}, which has {syntax}", "Correct that file."
    for name, event in adapter.events.items():
        is_optional = event in (AgentEvent.PROMPT, *WORKTREE_EVENTS)
        is_optional |= name in adapter.recent_event_names
        if not (is_optional or _is_event_hooked(adapter, layers, name)):
            yield f"our {name} hook is missing from {own_path}", remedy
    if options.intersection(adapter.headless_options) and (
        approval := adapter.find_pending_approval(layers, args)
    ):
        yield "the directory is not trusted", approval


def _find_rejected_syntax(adapter: Adapter, path: Path) -> str | None:
    if path.suffix != ".json":
        return None
    text = read_settings_text(path) or ""
    if text.startswith("\ufeff") and not adapter.allows_byte_order_mark:
        return "a byte-order mark"
    if settings_text.has_comments(text) and not adapter.allows_comments:
        return "a comment"
    try:
        settings_text.parse_jsonc(text)
    except (ValueError, RecursionError) as error:
        return f"invalid JSON ({error})"
    return None


def _is_event_hooked(adapter: Adapter, layers: SettingsLayers, event_name: str) -> bool:
    groups = _list_hook_groups(adapter, layers, event_name, is_own=True)
    matchers = [str(group.get("matcher") or "*") for _, group in groups]
    if adapter.events[event_name] not in TOOL_EVENTS or {"*", ".*"}.intersection(matchers):
        return bool(groups)
    return set(re.findall(r"\w+", " ".join(matchers))).issuperset(adapter.tool_names)


def _list_hook_groups(
    adapter: Adapter, layers: SettingsLayers, event_name: str, *, is_own: bool
) -> list[tuple[Path, JsonObject]]:
    """Return the event's entries that have a hook of ours or, if not `is_own`, another hook."""
    return [
        (path, group)
        for path, group in layers.list_items("hooks", event_name)
        if is_own in map(adapter.is_own_hook, list_handlers(group))
    ]


def _find_root(directory: Path) -> Path:
    """Return the directory whose `.git` is the common git directory, or else `directory`."""
    common_directory = find_common_directory(directory)
    if common_directory and find_common_directory(common_directory.parent) == common_directory:
        return common_directory.parent
    return directory


def _update_task_directories(snapshot: RepositorySnapshot) -> None:
    for directory in filter(is_task_directory, {w.path.parent for w in snapshot.worktrees}):
        update_task_directory_hooks(directory)


def _replace_settings(adapter: Adapter, path: Path, text: str | None) -> None:
    """Write `text`. If it is None, remove the file and the directories that contained only it."""
    if text is not None:
        write_atomically(path.resolve(), text.encode())
        return
    path.unlink()
    with suppress(OSError):
        for directory in path.parents[: adapter.settings_path.count("/")]:
            directory.rmdir()


def _get_source(snapshot: RepositorySnapshot) -> Worktree:
    return snapshot.source or snapshot.current_worktree


def _list_settings_files(
    snapshot: RepositorySnapshot, adapter: Adapter, *, includes_worktrees: bool
) -> list[Path]:
    """Return the file in the main checkout, then the untracked ones that the agent also reads."""
    source = _get_source(snapshot)
    directories = [source.path]
    if adapter.reads_hooks_from_root:  # In a bare layout, that is not a checkout.
        directories.append(_find_root(source.path))
    if includes_worktrees:
        others = (w for w in snapshot.worktrees if w != source and not w.is_missing)
        directories += [w.path for w in others if not _is_tracked(w, adapter.settings_path)]
    return [directory / adapter.settings_path for directory in dict.fromkeys(directories)]


def _is_tracked(worktree: Worktree, relative_path: str) -> bool:
    return bool(list_index_entries(worktree.git, relative_path))


def _load_original_texts(snapshot: RepositorySnapshot) -> dict[str, str | None]:
    backup = records.load_record(_BACKUP_FORMAT, snapshot.paths.agent_settings_record)
    return dict(backup.texts) if backup else {}
