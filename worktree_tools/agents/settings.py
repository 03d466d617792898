"""Installing our hooks in the agents' settings files.

An untracked file is excluded from `git status` and written in every worktree. A tracked file is
changed only in the main checkout, for the user to commit.
"""

import codecs
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.agents import settings_text
from worktree_tools.agents.adapters.base import WORKTREE_EVENTS
from worktree_tools.agents.adapters.payload import JsonObject
from worktree_tools.agents.adapters.registry import AGENT_NAMES, get_adapter
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import read_bytes_if_exists, read_user_text, write_atomically
from worktree_tools.git.index import list_index_entries, select_ignored_paths
from worktree_tools.git.refs import read_blob
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
from worktree_tools.storage.paths import AGENT_SETTINGS_PATHS

_EXCLUDE_REASON = "an agent's hooks"  # Stored in info/exclude.
_HOOK_MARKER = b"wtt agent "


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
    paths = [source_path] if is_tracked else _list_settings_files(snapshot, relative_path)
    # Every file is read and validated before the first is written.
    old_texts = {path: read_settings_text(path) for path in paths}
    # The agent runs every hook of an event, so a second one would create a second worktree.
    has_custom_hook = _find_worktree_hook_file(agent_name, source.path, is_own=False)
    omitted_events = WORKTREE_EVENTS if has_custom_hook else ()
    new_texts = {
        path: settings_text.add_hook_entries(
            adapter, text or old_texts[source_path], path, omitted_events
        )
        for path, text in old_texts.items()
    }
    original_texts = _load_original_texts(snapshot)
    original_texts |= {str(path): old_texts[path] for path in paths if not _has_hooks(path)}
    backup = records.encode_record(_BACKUP_FORMAT, _SettingsBackup(original_texts))
    write_atomically(snapshot.paths.agent_settings_record, backup, mode=0o600)
    if not is_tracked and not select_ignored_paths(source.git, [relative_path]):
        snapshot.repository.add_exclude_rule(_EXCLUDE_REASON, relative_path)
    for path, text in new_texts.items():
        if text != old_texts[path]:
            if old_texts[path] is None and old_texts[source_path] is not None:
                path.parent.mkdir(exist_ok=True)
                shutil.copy(source_path, path)  # Copies the mode, since the file may hold keys.
            write_atomically(path.resolve(), text.encode())
    return source_path


def uninstall_agent_hooks(snapshot: RepositorySnapshot) -> list[Path]:
    """Remove the hooks of all agents, and return the files that changed."""
    original_texts = _load_original_texts(snapshot)
    changed_paths = []
    for agent_name, relative_path in AGENT_SETTINGS_PATHS.items():
        adapter, paths = get_adapter(agent_name), _list_settings_files(snapshot, relative_path)
        for path in filter(_has_hooks, paths):
            text, restored_text = read_settings_text(path) or "", original_texts.get(str(path))
            # A worktree without its own file received a copy of the main checkout's.
            base_text = restored_text or original_texts.get(str(paths[0]))
            installed_text = settings_text.add_hook_entries(adapter, base_text, path)
            # Compared without our entries, which differ between releases.
            remaining_text = settings_text.remove_hook_entries(adapter, text, path)
            if remaining_text != settings_text.remove_hook_entries(adapter, installed_text, path):
                restored_text = remaining_text
            if restored_text is None:
                path.unlink()
                with suppress(OSError):
                    path.parent.rmdir()
            else:
                write_atomically(path.resolve(), restored_text.encode())
            changed_paths.append(path)
    snapshot.paths.agent_settings_record.unlink(missing_ok=True)
    snapshot.repository.remove_exclude_rules(_EXCLUDE_REASON)
    return changed_paths


def list_installed_agents(snapshot: RepositorySnapshot) -> list[str]:
    source_path = _get_source(snapshot).path
    return [name for name in AGENT_NAMES if _has_hooks(source_path / AGENT_SETTINGS_PATHS[name])]


def read_settings_layers(agent_name: str, work_tree: Path) -> dict[Path, JsonObject]:
    """Return the settings that the agent reads in `work_tree`, highest precedence first."""
    relative_path = AGENT_SETTINGS_PATHS[agent_name]
    shared_path = relative_path.replace(".local", "")
    paths = (work_tree / relative_path, work_tree / shared_path, Path.home() / shared_path)
    layers = {paths[0]: settings_text.parse_settings(read_settings_text(paths[0]), paths[0])}
    for path in paths[1:]:
        with suppress(WttError):  # We do not write these files, and the agent reports their errors.
            layers[path] = settings_text.parse_settings(read_settings_text(path), path)
    return layers


def are_hooks_active(agent_name: str, work_tree: Path) -> bool:
    """Return whether the agent, started in `work_tree`, is configured to run our hooks."""
    adapter, layers = get_adapter(agent_name), read_settings_layers(agent_name, work_tree).values()
    return any(settings_text.are_hook_entries_active(adapter, layer) for layer in layers)


def _find_worktree_hook_file(agent_name: str, work_tree: Path, *, is_own: bool) -> Path | None:
    """Return a settings file with our WorktreeCreate hook or, if not `is_own`, with another."""
    adapter = get_adapter(agent_name)
    for path, layer in read_settings_layers(agent_name, work_tree).items():
        if settings_text.list_hook_groups(adapter, layer, "WorktreeCreate", is_own=is_own):
            return path
    return None


def read_settings_text(path: Path) -> str | None:
    """Return the text of `path` including its byte-order mark, or None if it is absent."""
    text = read_user_text(path)
    return f"\ufeff{text}" if read_bytes_if_exists(path, 3) == codecs.BOM_UTF8 else text


def list_installation_advice(snapshot: RepositorySnapshot, agent_name: str) -> list[str]:
    """Return the steps that remain for the user after `install_agent_hooks`."""
    steps = [f"{error.message} {error.remedy}" for error in _find_problems(snapshot, agent_name)]
    return [*steps, *filter(None, [get_adapter(agent_name).installation_advice])]


def find_agent_hook_problems(snapshot: RepositorySnapshot) -> list[WttError]:
    agent_names = list_installed_agents(snapshot)
    return [problem for name in agent_names for problem in _find_problems(snapshot, name)]


def _find_problems(snapshot: RepositorySnapshot, agent_name: str) -> list[WttError]:
    source, relative_path = _get_source(snapshot), AGENT_SETTINGS_PATHS[agent_name]
    problems = []
    command = format_wtt_command("install", "--agent", agent_name)
    try:
        custom_hook_file = _find_worktree_hook_file(agent_name, source.path, is_own=False)
        if custom_hook_file and _find_worktree_hook_file(agent_name, source.path, is_own=True):
            message = f"{custom_hook_file} has its own WorktreeCreate hook, and ours runs as well."
            remedy = f"Run `{command}`, which removes ours."
            problems.append(WttError(ErrorCode.AGENT_HOOKS, message, remedy))
        if not are_hooks_active(agent_name, source.path):
            message = f"Some of our hooks in {source.path / relative_path} are missing or disabled."
            remedy = f"Enable hooks in that file, and run `{command}`."
            problems.append(WttError(ErrorCode.AGENT_HOOKS, message, remedy))
    except WttError as error:
        problems.append(error)
    committed_content = read_blob(source.git, "HEAD", relative_path) or b""
    if _is_tracked(source, relative_path) and _HOOK_MARKER not in committed_content:
        message = (
            f"Git tracks {relative_path}, so other worktrees get its hooks only from a commit."
        )
        problems.append(WttError(ErrorCode.AGENT_UNCOMMITTED, message, "Commit it."))
    if not shutil.which("wtt"):
        message = f"The hooks in {relative_path} do nothing, because `wtt` is not on PATH."
        remedy = f"Put `{format_wtt_command()}` on the agent's PATH."
        problems.append(WttError(ErrorCode.AGENT_NO_WTT, message, remedy))
    return problems


def _get_source(snapshot: RepositorySnapshot) -> Worktree:
    return snapshot.source or snapshot.current_worktree


def _list_settings_files(snapshot: RepositorySnapshot, relative_path: str) -> list[Path]:
    """Return the file in the main checkout, then in each worktree where git does not track it."""
    source = _get_source(snapshot)
    others = (w for w in snapshot.worktrees if w != source and not w.is_missing)
    worktrees = [source, *(w for w in others if not _is_tracked(w, relative_path))]
    return [worktree.path / relative_path for worktree in worktrees]


def _is_tracked(worktree: Worktree, relative_path: str) -> bool:
    return bool(list_index_entries(worktree.git, relative_path))


def _has_hooks(path: Path) -> bool:
    return _HOOK_MARKER in (read_bytes_if_exists(path) or b"")


def _load_original_texts(snapshot: RepositorySnapshot) -> dict[str, str | None]:
    backup = records.load_record(_BACKUP_FORMAT, snapshot.paths.agent_settings_record)
    return dict(backup.texts) if backup else {}
