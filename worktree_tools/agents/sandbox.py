"""Agents' sandboxes: the setting that makes a path writable, and code that must stay inside."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from worktree_tools.agents.adapters.registry import get_adapter
from worktree_tools.agents.settings import list_installed_agents, read_settings_layers
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.refs import is_ancestor
from worktree_tools.process.caller import get_calling_agent
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot


def format_sandbox_remedy(path: Path | None = None) -> str | None:
    """Return the setting that makes the repository writable, or None if no sandbox is the cause.

    `path` is the file that could not be written, if that is known.
    """
    snapshot, directories = None, []
    with suppress(WttError, OSError):
        snapshot = read_repository_snapshot()
        directories = _list_unwritable_directories(snapshot)
    if path and not any(path.is_relative_to(directory) for directory in directories):
        directories += filter(_is_denied_by_sandbox, [_find_existing_ancestor(path.parent)])
    return _format_remedy(snapshot, directories)


def find_sandbox_problems(snapshot: RepositorySnapshot) -> list[WttError]:
    directories = _list_unwritable_directories(snapshot)
    if not (remedy := _format_remedy(snapshot, directories)):
        return []
    message = (
        f"Creating and merging worktrees needs write access to {', '.join(map(str, directories))}."
    )
    return [WttError(ErrorCode.PERMISSION, message, remedy)]


def is_sandboxed_commit(snapshot: RepositorySnapshot, commit: str | None) -> bool:
    """Return whether Claude Code's sandbox is enabled and `commit` is not merged.

    Its hooks run outside the sandbox, so they must not run the code of such a commit.
    """
    is_enabled = any(
        value
        for directory in (snapshot.current_git.directory, snapshot.source_directory)
        for _, value in read_settings_layers("claude", directory).list_values("sandbox", "enabled")
    )
    if not is_enabled or commit is None:
        return False
    return not any(is_ancestor(snapshot.git, commit, tip) for tip in snapshot.target_tips)


def _list_unwritable_directories(snapshot: RepositorySnapshot) -> list[Path]:
    # Agents protect `.git` inside a writable directory, so it is listed in its own right.
    directories = [snapshot.common_directory, snapshot.worktree_root, snapshot.source_directory]
    if os.access(snapshot.common_directory, os.W_OK):  # Claude Code protects only this part.
        directories.append(snapshot.common_directory / "worktrees")
    return list(filter(_is_denied_by_sandbox, dict.fromkeys(directories)))


def _is_denied_by_sandbox(directory: Path) -> bool:
    """Return whether `directory` is not writable although its owner and mode allow it."""
    directory = _find_existing_ancestor(directory)
    status = directory.stat()
    is_permitted = os.geteuid() in (0, status.st_uid) and status.st_mode & 0o200
    return bool(is_permitted) and not os.access(directory, os.W_OK)


def _find_existing_ancestor(path: Path) -> Path:
    return next(filter(os.path.exists, (path.absolute(), *path.absolute().parents)))


def _format_remedy(snapshot: RepositorySnapshot | None, directories: Sequence[Path]) -> str | None:
    agent_names = list(filter(None, [get_calling_agent()]))
    if not agent_names and snapshot and (snapshot.source or snapshot.work_tree):
        agent_names = list_installed_agents(snapshot)
    if not (agent_names and directories):
        return None
    paths = json.dumps(list(map(str, directories)), ensure_ascii=False)  # Also valid TOML.
    settings = (
        get_adapter(name).writable_paths_setting.replace("PATHS", paths) for name in agent_names
    )
    lines = ["An agent's sandbox needs write access there. Only the user can grant it:", *settings]
    if absent_paths := [str(directory) for directory in directories if not directory.exists()]:
        lines.append(f"Create {', '.join(absent_paths)} first, outside the sandbox.")
    return "\n".join(lines)
