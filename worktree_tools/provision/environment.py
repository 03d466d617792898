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
lazy from worktree_tools.ecosystems.environment import PATH_LIST_VARIABLES, isolate_environment
lazy from worktree_tools.process.inspection import get_process_environment, iterate_ancestor_pids

_DROPPED_PREFIXES = (
    *("GIT_CONFIG_COUNT", "GIT_CONFIG_KEY_", "GIT_CONFIG_PARAMETERS", "GIT_CONFIG_VALUE_"),
    *("PRE_COMMIT", "_PRE_COMMIT", "WTT_SKIP"),
)
_KEPT_NAMES = ("PRE_COMMIT_HOME", "PRE_COMMIT_COLOR", "PRE_COMMIT_ALLOW_NO_CONFIG")


def get_worktree_variables(snapshot: RepositorySnapshot, worktree: Worktree) -> dict[str, str]:
    """Return the `WTT_*` variables and, except for the source, `worktree.env`."""
    allocation = get_allocation(snapshot, worktree)
    values = {} if worktree == snapshot.source else expand_env_templates(snapshot, worktree)
    return values | {
        "WTT_PATH": str(worktree.path),
        "WTT_BRANCH": worktree.branch or "",
        "WTT_SOURCE": str(snapshot.source.path) if snapshot.source else "",
        "WTT_SLUG": allocation.slug,
        "WTT_PORT": str(allocation.port),
    }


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
    for name in environment.keys() & PATH_LIST_VARIABLES:
        entries = environment[name].split(os.pathsep)
        environment[name] = os.pathsep.join(_redirect_path(snapshot, e, worktree) for e in entries)
    cache_directory = worktree.path / TOOL_CACHE_DIRECTORY_NAME
    environment = isolate_environment(environment, worktree.path, cache_directory)
    if any(str(cache_directory) in value for value in environment.values()):
        with suppress(OSError):  # Then the tool cannot write there either.
            create_ignored_directory(cache_directory)
    return environment


def _redirect_path(snapshot: RepositorySnapshot, entry: str, worktree: Worktree) -> str:
    if os.path.isabs(entry):
        for path in (Path(os.path.normpath(entry)), Path(os.path.realpath(entry))):
            owner = snapshot.find_containing_worktree(path)
            if owner and path.is_relative_to(owner.path):
                return str(worktree.path / path.relative_to(owner.path))
    return entry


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
