"""The table of ecosystems. A module is imported only for a checkout that has its marker files."""

import fnmatch
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from worktree_tools.ecosystems.base import MarkerFiles, Project
lazy from worktree_tools.ecosystems.build_tools import CMake, Go, Gradle, Maven
lazy from worktree_tools.ecosystems.cargo import detect_cargo_projects
lazy from worktree_tools.ecosystems.node import detect_node_projects
lazy from worktree_tools.ecosystems.php import detect_composer_projects
lazy from worktree_tools.ecosystems.python.managers import detect_python_projects
lazy from worktree_tools.ecosystems.ruby import detect_bundler_projects

type Detector = Callable[[Path, Path, MarkerFiles], Sequence[Project]]

_DETECTORS: dict[tuple[str, ...], Callable[[], Detector]] = {
    (
        *("package.json", "package-lock.json", "npm-shrinkwrap.json"),
        *("pnpm-lock.yaml", "yarn.lock", "bun.lock", "bun.lockb"),
    ): lambda: detect_node_projects,
    (
        *("pyproject.toml", "setup.py", "setup.cfg", "uv.lock", "poetry.lock"),
        *("*requirements*.txt", "environment.yml", "environment.yaml"),
    ): lambda: detect_python_projects,
    ("Cargo.toml", "Cargo.lock"): lambda: detect_cargo_projects,
    ("composer.json", "composer.lock"): lambda: detect_composer_projects,
    ("Gemfile", "Gemfile.lock"): lambda: detect_bundler_projects,
    ("CMakeLists.txt",): lambda: CMake.detect_projects,
    ("go.mod",): lambda: Go.detect_projects,
    ("pom.xml",): lambda: Maven.detect_projects,
    ("settings.gradle", "settings.gradle.kts", "build.gradle", "build.gradle.kts"): lambda: (
        Gradle.detect_projects
    ),
}
MARKER_PATTERNS = tuple(pattern for patterns in _DETECTORS for pattern in patterns)
LOCKFILE_NAMES = frozenset(
    name for name in MARKER_PATTERNS if "lock" in name or "shrinkwrap" in name
)

# Files that tools read and that projects often ignore, since they hold credentials or local paths.
_TOOL_CONFIG_NAMES = frozenset(
    {
        *(".npmrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "uv.toml", "poetry.toml"),
        *("auth.json", "local.properties", "gradle.properties", "CMakeUserPresets.json"),
        *("go.work", "go.work.sum", "mise.local.toml", ".mise.local.toml", ".tool-versions"),
        *(".nvmrc", ".node-version", ".python-version", ".ruby-version"),
    }
)
TOOL_CONFIG_PATHS = (".cargo/config.toml", ".cargo/config", ".bundle/config")


def is_tool_config_name(name: str) -> bool:
    return name in _TOOL_CONFIG_NAMES


def detect_projects(
    checkout: Path, tracked_paths: Iterable[str], source: Path | None = None
) -> list[Project]:
    """Return the projects in `checkout`, whose dependencies are copied from `source`."""
    tracked_paths = sorted(tracked_paths)
    suffixes = tuple(pattern.rpartition("*")[2] for pattern in MARKER_PATTERNS)
    endings = {suffix[-4:] for suffix in suffixes}
    marker_paths = [
        path
        for path in tracked_paths
        if path[-4:] in endings  # Each test is several times as fast as the next one.
        and path.endswith(suffixes)
        and _matches_any(path.rpartition("/")[2], MARKER_PATTERNS)
        and "/node_modules/" not in f"/{path}"
        and os.path.exists(f"{checkout}/{path}")  # A sparse checkout lacks some tracked files.
    ]
    marker_paths.sort(key=lambda path: (path.count("/"), path))
    projects: list[Project] = []
    for patterns, get_detector in _DETECTORS.items():
        marker_files: MarkerFiles = {}
        for directory, name in map(os.path.split, marker_paths):
            if _matches_any(name, patterns):
                marker_files.setdefault(directory or ".", set()).add(name)
        if marker_files:
            projects += get_detector()(checkout, source or checkout, marker_files)
    for project in projects:
        project.tracked_paths = tracked_paths
    return projects


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    return name in patterns or any("*" in p and fnmatch.fnmatchcase(name, p) for p in patterns)
