"""Operations on an installed directory, dispatched on the layout that it has."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from worktree_tools.ecosystems.cargo import CargoTarget
from worktree_tools.ecosystems.parsing import read_text
from worktree_tools.ecosystems.relocation.node import NODE_MODULES, NodeModules, PnpMap, YarnData
from worktree_tools.ecosystems.relocation.python import CondaPrefix, VirtualenvDirectory
from worktree_tools.ecosystems.relocation.rewriter import (
    InstallDirectory,
    Location,
    PathRewriter,
    quote_for_string_literal,
    quote_nothing,
)

_COMPOSER_GENERATED_FILE = (
    r"autoload\.php|composer/((autoload_\w+|platform_check|installed)\.php|installed\.json)"
)
# How deep to search a directory of no known layout. Build directories and environments are near
# the top, as in out/build/debug or .tox/py311, and the caller supplies the deeper symlinks.
_MAX_SEARCH_DEPTH = 4


class RelocationResult(NamedTuple):
    external_reference: str | None  # Describes a reference to another checkout that remains.
    rewritten_paths: list[str]  # The changed files and symlinks, relative to the checkout.


def is_dependency_name(name: str) -> bool:
    """Return whether a path called `name` holds dependencies, whatever its content."""
    return name == NODE_MODULES


def is_dependency_path(path: Path) -> bool:
    """Return whether a package manager generated `path` and can generate it again."""
    layout = _identify_layout(Location(str(path), str(path)))
    return layout is not None and layout.is_dependencies


def build_disposable_filter(directory: Path) -> Callable[[str], bool]:
    """Return a predicate that accepts the caches and the build output in `directory`."""
    layout = _open(directory)
    return lambda path: "__pycache__" in path.split("/") or layout.is_disposable(path)


def relocate_copy(
    copy: Path,
    relative_path: str,
    source: Path,
    worktree: Path,
    checkouts: Iterable[Path],
    outward_links: Iterable[str] = (),
    siblings: Iterable[Path] = (),
) -> RelocationResult:
    """Relocate `copy` from `source / relative_path` to `worktree / relative_path`.

    `outward_links` are the symlinks in `copy` that are known to lead out of it. `checkouts` are
    the repository's worktrees, and `siblings` the members of the task directory of `worktree`.
    """
    rewriter = PathRewriter(worktree, source, checkouts, siblings)
    location = Location(str(copy), relative_path)
    if (source / relative_path).is_symlink():
        rewriter.add_former_path(os.path.realpath(source / relative_path), relative_path)
    for link in outward_links:
        rewriter.retarget_symlink(location.join(link))
    parts = list(_iterate_parts(location))
    for part in parts:
        part.relocate_paths(rewriter)
    paths = [relative_path + path.removeprefix(str(copy)) for path in rewriter.rewritten_paths]
    return RelocationResult(_find_first_reference(parts, rewriter), paths)


def find_external_reference(
    checkout: Path, relative_path: str, checkouts: Iterable[Path]
) -> str | None:
    """Describe how `checkout / relative_path` resolves into another of `checkouts`, if it does."""
    parts = _iterate_parts(Location(f"{checkout}/{relative_path}", relative_path))
    return _find_first_reference(parts, PathRewriter(checkout, checkout, checkouts))


class _Symlink(InstallDirectory):
    def relocate_paths(self, rewriter: PathRewriter) -> None:
        rewriter.retarget_symlink(self.location)

    def find_external_reference(self, rewriter: PathRewriter) -> str | None:
        target, name = rewriter.resolve_symlink(self.location), self.location.relative_path
        if reference := rewriter.find_external_reference(self.location, [target]):
            return reference
        # An environment outside the checkout runs the code of whichever checkout installed it.
        is_installation = is_dependency_path(Path(target)) or is_dependency_name(Path(name).name)
        if is_installation and not rewriter.is_in_worktree(target):
            return f"{name} is a link to {target}, which other checkouts share"
        return None


class ComposerVendor(InstallDirectory):
    def is_recognized(self) -> bool:
        return os.path.isfile(f"{self.path}/composer/installed.json")

    def is_disposable(self, inner_path: str) -> bool:
        return re.fullmatch(_COMPOSER_GENERATED_FILE, inner_path) is not None

    def relocate_paths(self, rewriter: PathRewriter) -> None:
        for entry in self.location.join("composer").list_entries():
            if entry.name.endswith(".php") and self.is_disposable(f"composer/{entry.name}"):
                rewriter.rewrite_file(entry.path, quote_for_string_literal)
        for link in self._list_package_links():
            rewriter.retarget_symlink(link)

    def find_external_reference(self, rewriter: PathRewriter) -> str | None:
        return rewriter.find_external_link(self._list_package_links())

    def _list_package_links(self) -> list[Location]:
        vendors = (self.location.join(entry.name) for entry in self.location.list_entries())
        return [link for vendor in vendors for link in vendor.list_symlinks()]


class GemDirectory(InstallDirectory):
    def is_recognized(self) -> bool:
        versions = self.location.join("ruby").list_entries()
        return any(os.path.isdir(f"{entry.path}/specifications") for entry in versions)

    def relocate_paths(self, rewriter: PathRewriter) -> None:
        """The clone of a git gem fetches from Bundler's cache, by absolute path."""
        for path in Path(self.path).glob("ruby/*/bundler/gems/*/.git/config"):
            rewriter.rewrite_file(str(path), quote_nothing)


class CMakeBuild(InstallDirectory):
    """CMake writes absolute paths throughout a build directory, so a copy is unusable."""

    is_dependencies = False

    def is_recognized(self) -> bool:
        return os.path.isfile(f"{self.path}/CMakeCache.txt")

    def find_external_reference(self, rewriter: PathRewriter) -> str | None:
        for line in read_text(f"{self.path}/CMakeCache.txt").splitlines():
            path = line.partition("=")[2]
            if (
                line.startswith("CMAKE_HOME_DIRECTORY:") and rewriter.is_in_other_checkout(path)
            ) or (line.startswith("CMAKE_CACHEFILE_DIR:") and not rewriter.is_in_worktree(path)):
                name = self.location.relative_path
                return f"{name} is a CMake build directory that was configured for {path}"
        return None


_LAYOUTS = (
    NodeModules,
    PnpMap,
    YarnData,
    VirtualenvDirectory,
    CondaPrefix,
    CargoTarget,
    CMakeBuild,
    ComposerVendor,
    GemDirectory,
)


def _identify_layout(location: Location) -> InstallDirectory | None:
    candidates = (layout(location) for layout in _LAYOUTS)
    return next((candidate for candidate in candidates if candidate.is_recognized()), None)


def _open(directory: Path) -> InstallDirectory:
    location = Location(str(directory), str(directory))
    return _identify_layout(location) or InstallDirectory(location)


def _iterate_parts(location: Location, depth: int = 0) -> Iterator[InstallDirectory]:
    """Yield the symlinks and the recognized layouts in a tree, which may itself be one."""
    if os.path.islink(location.path):
        yield _Symlink(location)
    elif layout := _identify_layout(location):
        yield layout
    elif depth < _MAX_SEARCH_DEPTH:
        for entry in location.list_entries():
            if not entry.is_file(follow_symlinks=False) or entry.name in PnpMap.names:
                yield from _iterate_parts(location.join(entry.name), depth + 1)


def _find_first_reference(parts: Iterable[InstallDirectory], rewriter: PathRewriter) -> str | None:
    return next(filter(None, (part.find_external_reference(rewriter) for part in parts)), None)
