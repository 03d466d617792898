"""The environment variables of a worktree and of the commands that run in it."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from worktree_tools.fs import create_ignored_directory
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import get_child_environment
from worktree_tools.provision.allocation import BASE_PORTS, get_allocation
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import TOOL_CACHE_DIRECTORY_NAME
lazy from worktree_tools.databases.isolation import get_database_variables
lazy from worktree_tools.ecosystems.environment import isolate_environment
lazy from worktree_tools.ecosystems.relocation.directories import (
    is_dependency_name,
    is_dependency_path,
)
lazy from worktree_tools.git.index import list_index_entries
lazy from worktree_tools.process.inspection import get_process_environment, iterate_ancestor_pids

_DROPPED_PREFIXES = (
    *("GIT_CONFIG_COUNT", "GIT_CONFIG_KEY_", "GIT_CONFIG_PARAMETERS", "GIT_CONFIG_VALUE_"),
    *("PRE_COMMIT", "_PRE_COMMIT", "WTT_SKIP"),
)
_KEPT_NAMES = ("PRE_COMMIT_HOME", "PRE_COMMIT_COLOR", "PRE_COMMIT_ALLOW_NO_CONFIG")
# The state of the caller's shell, and our own variables, name other checkouts on purpose.
_UNREDIRECTED_NAME = r"_|HOME|PWD|OLDPWD|(WTT|DIRENV|__MISE|_OLD_VIRTUAL)_.*"


def get_worktree_variables(snapshot: RepositorySnapshot, worktree: Worktree) -> dict[str, str]:
    """Return the `WTT_*` variables, those of the worktree's databases, and `worktree.env`."""
    allocation = get_allocation(snapshot, worktree)
    return get_project_variables(snapshot, worktree) | {
        "WTT_PATH": str(worktree.path),
        "WTT_BRANCH": worktree.branch or "",
        "WTT_SOURCE": str(snapshot.source.path) if snapshot.source else "",
        "WTT_SLUG": allocation.slug,
        "WTT_PORT": str(allocation.port),
    }


def get_project_variables(snapshot: RepositorySnapshot, worktree: Worktree) -> dict[str, str]:
    """Return `worktree.env`, and the databases' variables that no env file passes to programs."""
    templates = {} if worktree == snapshot.source else expand_env_templates(snapshot, worktree)
    return get_database_variables(snapshot, worktree, os.environ, templates) | templates


def expand_env_templates(snapshot: RepositorySnapshot, worktree: Worktree) -> dict[str, str]:
    """Return `worktree.env` with its placeholders replaced."""
    if not snapshot.config.env_templates:
        return {}
    port, slug = get_allocation(snapshot, worktree)
    values = {"{port}": str(port), "{slug}": slug, "{path}": str(worktree.path)}
    values |= {f"{{port+{offset}}}": str(port + offset) for offset in range(BASE_PORTS.step)}
    return {
        name: re.sub(r"\{[^{}]+\}", lambda match: values.get(match[0], match[0]), template)
        for name, template in snapshot.config.env_templates.items()
    }


def build_caller_environment() -> dict[str, str]:
    """Return the user's environment, without what git and pre-commit add for a hook."""
    environment = {
        name: value
        for name, value in get_child_environment().items()
        if name in _KEPT_NAMES or not name.startswith(_DROPPED_PREFIXES)
    }
    if os.environ.get("PRE_COMMIT") and environment.get("VIRTUAL_ENV") == sys.prefix:
        _deactivate_hook_virtualenv(environment)
    return environment


def build_command_environment(snapshot: RepositorySnapshot, worktree: Worktree) -> dict[str, str]:
    """Return the caller's environment, changed so that it leads to no other checkout."""
    environment = _isolate_caller_environment(snapshot, worktree)
    return environment | get_worktree_variables(snapshot, worktree) | {"PWD": str(worktree.path)}


def build_shell_exports(snapshot: RepositorySnapshot, worktree: Worktree) -> dict[str, str | None]:
    """Return the variables that the caller's shell must set, or unset if their value is None."""
    original, isolated = build_caller_environment(), _isolate_caller_environment(snapshot, worktree)
    names = sorted(name for name in original | isolated if original.get(name) != isolated.get(name))
    return {name: isolated.get(name) for name in names} | get_worktree_variables(snapshot, worktree)


def _isolate_caller_environment(snapshot: RepositorySnapshot, worktree: Worktree) -> dict[str, str]:
    environment = build_caller_environment()
    if not snapshot.find_worktree_at(worktree.path):
        snapshot = snapshot.reload()
    for name, value in environment.items():
        if "/" in value and not re.fullmatch(_UNREDIRECTED_NAME, name):
            environment[name] = _redirect_variable(snapshot, worktree, name, value)
    cache_directory = worktree.path / TOOL_CACHE_DIRECTORY_NAME
    environment = isolate_environment(environment, worktree.path, cache_directory)
    if any(str(cache_directory) in value for value in environment.values()):
        with suppress(OSError):  # Then the tool cannot write there either.
            create_ignored_directory(cache_directory)
    return environment


def _redirect_variable(
    snapshot: RepositorySnapshot, worktree: Worktree, name: str, value: str
) -> str:
    """Redirect the paths in `value`: entries of a list, and operands as in `--require /app/x`."""

    def redirect_text(text: str) -> str:
        path = _redirect_path(snapshot, worktree, text, is_search_path=name.endswith("PATH"))
        return f"{path}{'/' * text.endswith('/')}" if path else text

    def redirect_entry(entry: str) -> str:
        if re.match("/[^/]", entry) and (" " not in entry or os.path.lexists(entry)):
            return redirect_text(entry)
        checkouts = [re.escape(str(w.path)) for w in snapshot.worktrees if str(w.path) in entry]
        if not checkouts:
            return entry
        start, rest = r"(?:(?<![\w.-])|(?<=-[A-Z]))", r"""[^\s"',;?]*"""
        pattern = f"{start}(?:{'|'.join(sorted(checkouts, reverse=True))}){rest}"
        return re.sub(pattern, lambda match: redirect_text(match[0]), entry)

    return os.pathsep.join(map(redirect_entry, value.split(os.pathsep)))


def _redirect_path(
    snapshot: RepositorySnapshot, worktree: Worktree, text: str, *, is_search_path: bool
) -> Path | None:
    """Return the equivalent in `worktree` of the absolute path `text`, or None to keep it."""
    for path in (Path(os.path.normpath(text)), Path(os.path.realpath(text))):
        owner = snapshot.find_containing_worktree(path)
        if not (owner and path.is_relative_to(owner.path)):
            continue
        if owner.path == worktree.path or path.is_relative_to(snapshot.common_directory):
            return None
        relative_path = path.relative_to(owner.path)
        own_path = worktree.path / relative_path
        if own_path.exists() or not path.exists() or (is_search_path and path.is_dir()):
            return own_path
        # A key or a data set that only the other checkout has must stay reachable.
        return own_path if _is_code_path(owner, relative_path) else None
    return None


def _is_code_path(checkout: Worktree, relative_path: Path) -> bool:
    """Return whether `relative_path` is tracked, or is in a dependency directory."""
    return any(
        is_dependency_name(path.name) or is_dependency_path(checkout.path / path)
        for path in (relative_path, *relative_path.parents[:-1])
    ) or bool(list_index_entries(checkout.git, f":(literal){relative_path}"))


def _deactivate_hook_virtualenv(environment: dict[str, str]) -> None:
    """Undo pre-commit's activation of the virtualenv in which it runs this program."""
    del environment["VIRTUAL_ENV"]
    for pid in iterate_ancestor_pids():
        virtualenv = (get_process_environment(pid) or {}).get("VIRTUAL_ENV")
        if virtualenv != sys.prefix:
            environment |= {"VIRTUAL_ENV": virtualenv} if virtualenv else {}
            break
    own_bin = os.path.join(sys.prefix, "bin")
    environment["PATH"] = os.pathsep.join(p for p in os.get_exec_path(environment) if p != own_bin)
