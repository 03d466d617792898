"""Selection of the ignored paths that a worktree receives from the source checkout."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from worktree_tools.ecosystems.base import Project
from worktree_tools.ecosystems.directories import is_dependency_name, is_dependency_path
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.formatting import escape_control_characters
from worktree_tools.fs import list_directory
from worktree_tools.git import index
from worktree_tools.git.hooks import find_generated_hooks_directory
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.provision.dependencies.projects import detect_checkout_projects
from worktree_tools.provision.files import path_patterns
from worktree_tools.provision.files.path_patterns import INCLUDE_FILE_NAME
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.relative_paths import is_env_file, list_parent_paths
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import AGENT_SETTINGS_PATHS

COPY_KEY, LINK_KEY, CUSTOM_KEY = "worktree.copy", "worktree.link", "worktree.dependencies"

# Files that tools read and that projects often ignore, since they hold credentials or local paths.
_LOCAL_CONFIG_NAMES = frozenset(
    {
        *(".npmrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "uv.toml", "poetry.toml"),
        *("auth.json", "local.properties", "gradle.properties", "CMakeUserPresets.json"),
        *("go.work", "go.work.sum", ".tool-versions", ".nvmrc", ".node-version"),
        *(".python-version", ".ruby-version", ".mcp.json", "local_settings.py"),
        *("local.settings.json", ".pre-commit-config.yaml"),  # Nix and devenv generate the last.
    }
)
# Relative to a project.
_LOCAL_CONFIG_PATHS = (
    *(".cargo/config.toml", ".cargo/config", ".bundle/config"),
    *("config/master.key", "config/database.yml"),
    *("config/credentials/development.key", "config/credentials/test.key"),
)
# An env file with any other word in its name may be for a deployed environment.
_DEVELOPMENT_WORDS = frozenset(
    {
        *("env", "envrc", "flaskenv", "vars", "local", "localhost", "override", "overrides"),
        *("dev", "devel", "develop", "development", "devcontainer", "docker", "compose", "debug"),
        *("test", "tests", "testing", "e2e", "integration", "dusk", "ci"),
        *("example", "sample", "template", "default", "defaults", "dist", "schema"),
    }
)
_DEPLOYMENT_WORDS = frozenset(
    {"prod", "production", "prd", "preprod", "staging", "stage", "stg", "live", "uat", "qa"}
)
# Ignored files that no command needs, or, for SQLite, that the database step copies.
_UNREPORTED_PATH = (
    r"(^|/)(\.wtt[^/]*|\.idea|\.coverage|htmlcov|coverage|\.hypothesis|\.tox|\.nox|Thumbs\.db)$"
    r"|\.(pyc|log|swp|sqlite3(-\w+)?)$"
)


class CopyPlanEntry(NamedTuple):
    path: str
    key: str | None = None  # The config key or file that names it. None if it was detected.
    required_directory: str = "."  # A branch without this directory does not receive it.

    @property
    def is_link(self) -> bool:
        return self.key == LINK_KEY

    def build_finding(self, code: FindingCode, predicate: str) -> Finding:
        origin = f" (from `{self.key}`)" if self.key else ""
        return Finding(code, self.path, self.key or COPY_KEY, f"{self.path}{origin} {predicate}")


class SourcePlan(NamedTuple):
    entries: Sequence[CopyPlanEntry] = ()
    projects: Sequence[Project] = ()


def build_copy_plan(
    snapshot: RepositorySnapshot, ignored_paths: Sequence[str], projects: Sequence[Project]
) -> list[CopyPlanEntry]:
    """Return what the config or detection selects, given the source's `ignored_paths`."""
    source, config = snapshot.source_directory, snapshot.config
    entries = list(_expand_patterns(source, config.link_patterns, LINK_KEY))
    if config.copy_patterns is None:
        entries += _detect_entries(source, ignored_paths, projects)
        paths = path_patterns.iterate_included_paths(source, ignored_paths, snapshot.worktree_root)
        entries += [CopyPlanEntry(path, INCLUDE_FILE_NAME) for path in paths]
    else:
        entries += _expand_patterns(source, config.copy_patterns, COPY_KEY)
    custom_paths = (os.path.normpath(custom.path) for custom in config.custom_dependencies)
    entries += [CopyPlanEntry(p, CUSTOM_KEY) for p in custom_paths if (source / p).exists()]
    entries += _find_ignored_files(source, ignored_paths, AGENT_SETTINGS_PATHS.values())
    if hooks_directory := find_generated_hooks_directory(snapshot.source_git):
        entries.append(CopyPlanEntry(hooks_directory))
    # The first entry for a path wins, and a directory includes everything below it.
    by_path: dict[str, CopyPlanEntry] = {}
    for entry in entries:
        for part in _split_around_worktrees(snapshot, entry):
            by_path.setdefault(part.path, part)
    return [e for e in by_path.values() if by_path.keys().isdisjoint(list_parent_paths(e.path))]


def validate_copy_plan(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    tracked_paths: index.TrackedPathSet,
    entries: Iterable[CopyPlanEntry],
) -> tuple[list[CopyPlanEntry], list[Finding]]:
    """Return the entries that `worktree` can receive, and findings about the others."""
    source, checkout = snapshot.source_directory, worktree.path
    findings, candidates = [], {}
    for entry in entries:
        origin, parent = source / entry.path, (checkout / entry.path).parent
        if obstacle := _find_source_obstacle(snapshot, tracked_paths, entry.path):
            is_expected = not entry.key and obstacle[0] is FindingCode.TRACKED
            findings += [] if is_expected else [entry.build_finding(*obstacle)]
        elif os.path.realpath(parent) != str(parent) or any(
            (checkout / path).is_file() for path in list_parent_paths(entry.path)
        ):
            predicate = "is below a symbolic link or a file on this branch."
            findings.append(entry.build_finding(FindingCode.TRACKED, predicate))
        elif (checkout / entry.required_directory).is_dir():
            candidates[entry.path + "/" * origin.is_dir()] = entry
    ignored_spellings = index.select_ignored_paths(worktree.git, candidates)
    accepted = []
    for spelling, entry in candidates.items():
        if spelling in ignored_spellings or is_self_ignoring(source / entry.path):
            accepted.append(entry)
        else:
            predicate = "is not ignored, so it could be committed. Add it to .gitignore."
            findings.append(entry.build_finding(FindingCode.NOT_IGNORED, predicate))
    return accepted, findings


def is_development_env_file(path: str) -> bool:
    """Return whether `path` is an env file that every worktree receives by default."""
    # As in `deploy/production/.env`, a directory may name the environment.
    *directories, name = path.lower().split("/")
    is_deployed = not _DEPLOYMENT_WORDS.isdisjoint(directories)
    return is_env_file(path) and not is_deployed and _split_words(name) <= _DEVELOPMENT_WORDS


def find_skipped_env_files(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    ignored_paths: Iterable[str],
    entries: Iterable[CopyPlanEntry],
) -> Iterator[Finding]:
    """Yield a finding for each env file that detection has left out of `entries`."""
    if snapshot.config.copy_patterns is not None:
        return
    planned_paths = {entry.path for entry in entries}
    for path in filter(is_env_file, ignored_paths):
        is_planned = not planned_paths.isdisjoint([path, *list_parent_paths(path)])
        is_present = os.path.lexists(worktree.path / path)
        if not (is_planned or is_present or is_development_env_file(path)):
            predicate = (
                "was not copied, because it may contain the secrets of a deployed environment. "
                f"To copy it, add it to {INCLUDE_FILE_NAME}."
            )
            yield CopyPlanEntry(path).build_finding(FindingCode.SKIPPED, predicate)


def list_uncopied_paths(snapshot: RepositorySnapshot) -> list[str]:
    """Return the source's ignored paths that a new worktree does not receive, except caches."""
    if not (source := snapshot.source) or source.is_missing:
        return []
    planned_paths = {entry.path for entry in build_source_plan(snapshot).entries}
    planned_parents = {parent for path in planned_paths for parent in list_parent_paths(path)}
    listed = {path.rstrip("/") for path in index.start_ignored_listing(source.git).wait()}
    pending = [path for path in listed if listed.isdisjoint(list_parent_paths(path))]
    checkouts = {snapshot.worktree_root, *(worktree.path for worktree in snapshot.worktrees)}
    paths = []
    for path in pending:
        origin = source.path / path
        if path in planned_paths or origin in checkouts or _is_unreported_path(origin, path):
            continue
        if not origin.is_dir(follow_symlinks=False):
            paths.append(path)
            continue
        children = [f"{path}/{name}" for name in list_directory(origin)]
        if path in planned_parents or _contains_checkout(snapshot, origin):
            pending += children
        elif not all(_is_unreported_path(source.path / child, child) for child in children):
            paths.append(f"{path}/")
    return sorted(paths, key=lambda path: (path.endswith("/"), path.count("/"), path))


def describe_uncopied_paths(
    snapshot: RepositorySnapshot, output: str = "", *, limit: int | None = 10
) -> str:
    """Name the paths of `list_uncopied_paths` with the remedy, or return "" if there are none.

    At most `limit` are named, and those that a failed command's `output` mentions come first.
    """
    paths = sorted(list_uncopied_paths(snapshot), key=lambda path: Path(path).name not in output)
    if not paths:
        return ""
    line = "/" + re.sub(r"[][*?\\]", r"\\\g<0>", paths[0])
    remedy = f"add a line such as `{line}` to {INCLUDE_FILE_NAME}"
    if snapshot.config.copy_patterns is not None:
        remedy = f"add it to `{COPY_KEY}`, which replaces {INCLUDE_FILE_NAME}"
    names = ", ".join(map(escape_control_characters, paths[:limit]))
    if limit and len(paths) > limit:
        names += f" and {len(paths) - limit} more, which `{format_wtt_command('doctor')}` lists"
    return (
        f"These ignored paths are not copied to worktrees or merge checks: {names}. "
        f"If a command needs one, {remedy}."
    )


@lru_cache(maxsize=1)
def build_source_plan(snapshot: RepositorySnapshot) -> SourcePlan:
    """Return the source's projects, and what a worktree of its own commit would receive."""
    if not (source := snapshot.source) or source.is_missing:
        return SourcePlan()
    ignored_listing = index.start_ignored_listing(source.git)
    tracked_paths = index.start_tracked_listing(source.git).wait()
    projects = detect_checkout_projects(snapshot, source.path, tracked_paths).installable
    entries = build_copy_plan(snapshot, ignored_listing.wait(), projects)
    return SourcePlan(validate_copy_plan(snapshot, source, tracked_paths, entries)[0], projects)


def _expand_patterns(source: Path, patterns: Iterable[str], key: str) -> Iterator[CopyPlanEntry]:
    for pattern in patterns:
        yield from (CopyPlanEntry(p, key) for p in path_patterns.expand_pattern(source, pattern))


def _detect_entries(
    source: Path, ignored_paths: Sequence[str], projects: Sequence[Project]
) -> Iterator[CopyPlanEntry]:
    for project in projects:
        yield from map(CopyPlanEntry, project.for_checkout(source).list_installed_paths())
    # The top directory is listed too, so that a path there that is not ignored gets a finding.
    for path in (entry.rstrip("/") for entry in (*sorted(os.listdir(source)), *ignored_paths)):
        directory, name = os.path.split(path)
        is_config_file = _is_default_config_file(path) and not (source / path).is_dir()
        if is_config_file or is_dependency_name(name):
            yield CopyPlanEntry(path, None, directory)
    for root in dict.fromkeys([".", *(project.root for project in projects)]):
        paths = (os.path.normpath(f"{root}/{path}") for path in _LOCAL_CONFIG_PATHS)
        yield from _find_ignored_files(source, ignored_paths, paths)


def _is_default_config_file(path: str) -> bool:
    name = os.path.basename(path)
    if is_env_file(name):
        return is_development_env_file(path)
    if ".local." in name or ".override." in name:
        return _DEPLOYMENT_WORDS.isdisjoint(_split_words(name))
    return name in _LOCAL_CONFIG_NAMES


def _split_words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))


def _is_unreported_path(origin: Path, path: str) -> bool:
    """Return whether `path` is a cache, or dependencies that setup installs or reports."""
    if is_cache_path(path) or re.search(_UNREPORTED_PATH, path):
        return True
    return origin.is_dir() and (is_dependency_name(origin.name) or is_dependency_path(origin))


def _find_ignored_files(
    source: Path, ignored_paths: Sequence[str], paths: Iterable[str]
) -> Iterator[CopyPlanEntry]:
    for path in paths:
        spellings = (path, *(f"{parent}/" for parent in list_parent_paths(path)))
        if (source / path).is_file() and any(name in ignored_paths for name in spellings):
            yield CopyPlanEntry(path)


def _split_around_worktrees(
    snapshot: RepositorySnapshot, entry: CopyPlanEntry
) -> Iterator[CopyPlanEntry]:
    """Yield `entry`, or its children if it is a directory that also contains worktrees."""
    origin = snapshot.source_directory / entry.path
    is_checkout = origin == snapshot.worktree_root or os.path.lexists(origin / ".git")
    if is_checkout or not _contains_checkout(snapshot, origin):
        yield entry
        return
    for name in sorted(list_directory(origin)):
        yield from _split_around_worktrees(snapshot, entry._replace(path=f"{entry.path}/{name}"))


def _contains_checkout(snapshot: RepositorySnapshot, directory: Path) -> bool:
    checkouts = (snapshot.worktree_root, *(worktree.path for worktree in snapshot.worktrees))
    return any(f"{checkout}/".startswith(f"{directory}/") for checkout in checkouts)


def _find_source_obstacle(
    snapshot: RepositorySnapshot, tracked_paths: index.TrackedPathSet, path: str
) -> tuple[FindingCode, str] | None:
    origin = Path(os.path.realpath(snapshot.source_directory / path))
    if path in tracked_paths:
        return FindingCode.TRACKED, "is tracked, so git provides it."
    if not (origin.is_dir() or origin.is_file() or origin.is_fifo()):
        return FindingCode.ABSENT, f"is not a file or directory in {snapshot.source_directory}."
    if _contains_checkout(snapshot, origin):
        return FindingCode.ABSENT, "contains a worktree, so it was not copied."
    return None


def is_self_ignoring(directory: Path) -> bool:
    """Virtualenvs and some caches contain a `.gitignore` that matches everything."""
    ignore_file = directory / ".gitignore"
    return ignore_file.is_file() and b"*" in ignore_file.read_bytes().splitlines()
