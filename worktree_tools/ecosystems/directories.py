"""Operations on an installed directory, dispatched on the layout that it has."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from worktree_tools.ecosystems.bundler import GemDirectory
from worktree_tools.ecosystems.cargo import CargoTarget
from worktree_tools.ecosystems.cmake import CMakeBuild
from worktree_tools.ecosystems.composer import ComposerVendor
from worktree_tools.ecosystems.node.node_modules import NODE_MODULES, NodeModules
from worktree_tools.ecosystems.node.pnp import PnpMap, YarnData
from worktree_tools.ecosystems.parsing import call_or_default
from worktree_tools.ecosystems.python.conda_prefix import CondaPrefix
from worktree_tools.ecosystems.python.virtualenv_directory import VirtualenvDirectory
from worktree_tools.ecosystems.relocation import InstallDirectory, Location, PathRewriter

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


def find_reproducible_paths(directory: Path, inner_paths: Iterable[str]) -> set[str]:
    """Return the `inner_paths` that a locked install writes, according to the manager's records.

    This reads their content, and the lockfile in an ancestor of `directory`.
    """
    return call_or_default(lambda: _open(directory).find_reproducible_paths(set(inner_paths)), set)


def relocate_copy(
    copy: Path,
    relative_path: str,
    source: Path,
    worktree: Path,
    checkouts: Iterable[Path],
    outward_links: Iterable[str] = (),
) -> RelocationResult:
    """Relocate `copy` from `source / relative_path` to `worktree / relative_path`.

    `outward_links` are the symlinks in `copy` that are known to lead out of it. `checkouts` are
    the repository's worktrees.
    """
    rewriter = PathRewriter(worktree, source, checkouts)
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
