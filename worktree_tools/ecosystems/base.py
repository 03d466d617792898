"""The interface that every package manager implements."""

import copy
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Self
lazy import hashlib

from worktree_tools.ecosystems.parsing import READ_ERRORS, call_or_default, read_bytes, read_text
from worktree_tools.errors import convert_exception
from worktree_tools.fs import is_directory
from worktree_tools.hashing import hash_values
from worktree_tools.relative_paths import list_enclosing_directories
lazy from worktree_tools.ecosystems.toolchain import VERSION_MANAGER_FILES, identify_program

# The marker file names in each directory of a checkout, outer directories first.
type MarkerFiles = dict[str, set[str]]


class Project(ABC):
    """The code that one lockfile covers, in one checkout.

    Paths are relative to the checkout. Commands are shell commands to run in `directory`.
    """

    manager: str
    lockfile_name: str  # The file that says what to install.
    is_locked = True  # Whether that file fixes every version of a separate install step.
    has_install_step = True  # False for a tool that fetches its dependencies in every build.
    runtimes: tuple[str, ...] = ()  # The programs that determine an install, besides the manager.
    can_be_copied = True  # Whether an installation can be relocated to another path.
    can_install_from_store = False  # Whether the manager links packages from a shared store.
    ignores_own_install = False  # Whether an installation contains its own .gitignore.

    def __init__(self, checkout: Path, source: Path, root: str) -> None:
        self.checkout = checkout
        self.source = source  # The checkout that dependencies are copied from.
        self.root = root

    @property
    def identifier(self) -> str:
        return f"{self.manager}:{self.root}"

    @property
    def directory(self) -> Path:
        return self.checkout / self.root

    @property
    def lockfile(self) -> str | None:
        return self.join_path(self.lockfile_name) if self.is_locked else None

    def for_checkout(self, checkout: Path) -> Self:
        project = copy.copy(self)
        project.checkout = checkout
        return project

    def join_path(self, *names: str) -> str:
        """Convert a path relative to the project into one relative to the checkout."""
        return posixpath.normpath(posixpath.join(self.root, *names))

    def read_file(self, name: str) -> str:
        return read_text(self.directory / name)

    def list_manifest_paths(self) -> list[str]:
        """Return the files that determine an install, whether they exist or not."""
        return list(map(self.join_path, (self.lockfile_name, *VERSION_MANAGER_FILES)))

    def list_input_paths(self) -> list[str]:
        """Return every path that staleness depends on, whether it exists or not."""
        return self.list_manifest_paths()

    def read_install_input(self, path: str) -> bytes:
        """Return the part of the manifest `path` that can affect an install."""
        return (
            read_bytes(self.checkout / path).removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        )

    def compute_input_digest(self) -> str:
        return self.compute_digest(self.list_manifest_paths())

    def compute_patch_digest(self) -> str:
        """Return a digest of each patch that an update cannot undo, separated by spaces."""
        return ""

    def compute_digest(self, paths: Iterable[str]) -> str:
        digest = hashlib.sha256()
        for path in sorted(set(paths)):
            if content := self.read_install_input(path):
                digest.update(f"{path!a} {len(content)}\n".encode() + content)
        return digest.hexdigest()[:32]

    def describe_toolchain(self, environment: Mapping[str, str]) -> str:
        """Return text that identifies what determines an install, other than files."""
        programs = (self.manager, *self.runtimes)
        return "\n".join(identify_program(name, environment, self.checkout) for name in programs)

    def compute_install_key(self, environment: Mapping[str, str]) -> str:
        """Return a digest that is equal in all checkouts where an install has the same result."""
        parts = (self.identifier, self.compute_input_digest(), self.describe_toolchain(environment))
        return hash_values(*parts)

    def list_install_directories(self) -> list[str]:
        """Return the directories that an install writes, outermost first, existing or not."""
        return []

    def list_installed_paths(self) -> list[str]:
        """Return the paths that the manager has installed and that are worth copying."""
        # A symlink does not count, because a copy of it would be shared.
        paths = self.list_install_directories()
        return [path for path in paths if is_directory(self.checkout / path, follow_symlinks=False)]

    def list_generated_files(self) -> list[str]:
        """Return the files of a new installation that the manager's records do not prove."""
        return []

    def is_installed(self) -> bool:
        """Return whether the checkout has an installation, inside itself or elsewhere."""
        return bool(self.list_installed_paths())

    def has_complete_install(self) -> bool:
        """Return False if the manager's records show an install that is unfinished."""
        return True

    def declares_dependencies(self) -> bool:
        return self.lockfile is not None

    def list_undeclared_packages(self) -> list[str]:
        """Return the installed packages that a clean install would not contain."""
        return []

    def list_external_path_dependencies(self) -> list[str]:
        """Return the directories outside the checkout that dependencies name by relative path."""
        paths: list[str] = call_or_default(lambda: list(self.iterate_path_dependencies()), list)
        # Only the outermost directory, since a package may need other files of its repository.
        matches = (re.match(r"(\.\./)+[^/]+(?<!\.\.)(?=/|$)", posixpath.normpath(p)) for p in paths)
        return sorted({match[0] for match in matches if match})

    def iterate_path_dependencies(self) -> Iterator[str]:
        """Yield the paths of the dependencies that are not taken from a registry."""
        return iter(())

    def find_stale_reason(self, *, allow_undeclared: bool = False) -> str | None:
        """Return why the installation does not match the lockfile, without running a program.

        With `allow_undeclared`, a package that is installed but not locked is accepted.
        """
        for path in self.list_manifest_paths():
            if not os.access(self.checkout / path, os.R_OK) and (self.checkout / path).exists():
                return f"{path} cannot be read (permission denied)"
        try:
            reason = self.find_mismatch()
            for name in () if reason or allow_undeclared else self.list_unlocked_packages():
                return self.format_mismatch(name, "", None)
            return reason
        except READ_ERRORS as error:
            cause = convert_exception(error).message
            lockfile = self.join_path(self.lockfile_name)
            return f"{lockfile} or a related file cannot be read ({cause})"

    def find_mismatch(self) -> str | None:
        """Implement `find_stale_reason`, raising `ParseError` for a damaged file."""
        return None

    def list_unlocked_packages(self) -> list[str]:
        """Return the installed packages that an update would remove."""
        return []

    def format_mismatch(self, name: str, installed: str | None, locked: str | None) -> str:
        lockfile = self.join_path(self.lockfile_name)
        if installed is None:
            return f"{name} is in {lockfile} but is not installed"
        if locked is None:
            return f"{name} is installed but is not in {lockfile}"
        if installed == locked:
            return f"{name} {installed} is installed from another source than {lockfile} names"
        return f"{name} {installed} is installed, but {lockfile} has {locked}"

    @abstractmethod
    def build_update_command(self) -> str:
        """Return a command that creates or updates the installation and changes no tracked file."""

    def build_clean_install_command(self) -> str | None:
        """Return a locked install for a checkout without an installation, if it needs one."""
        return self.build_update_command() if self.has_install_step else None

    def defer_own_scripts(self) -> AbstractContextManager[None]:
        """Return a context for the clean install, in which it skips the project's own scripts.

        The result is then valid for every commit with the same install key. The context edits
        tracked files until it exits, so it is only for a disposable checkout.
        """
        return nullcontext()

    def build_lifecycle_command(self) -> str | None:
        """Return a command that regenerates what an install derives from the project's code."""
        return None

    def build_lock_command(self) -> str | None:
        """Return a command that makes the lockfile match the manifests, keeping existing pins."""
        return None

    def propose_checks(self) -> list[str]:
        return []

    def propose_setup_commands(self) -> list[str]:
        return []

    def propose_cached_paths(self) -> list[str]:
        """Return the build output that is safe to keep between runs of the checks."""
        return []

    def is_selected_manager(self) -> bool:
        """Return whether the checkout uses this manager, where two have a lockfile."""
        return False


class BuildTool(Project):
    """A tool that fetches its dependencies in every build, so there is nothing to install."""

    is_locked = False
    has_install_step = False

    def list_manifest_paths(self) -> list[str]:
        return []

    def build_update_command(self) -> str:
        return "true"


def list_outermost_roots(marker_files: MarkerFiles) -> list[str]:
    return [
        root
        for root in marker_files
        if marker_files.keys().isdisjoint(list_enclosing_directories(root))
    ]


def select_package_manager[P: Project](candidates: Sequence[P]) -> P:
    """Choose among the managers that have a lockfile in one directory."""
    first = candidates[0]
    for checkout in (first.checkout, first.source) if len(candidates) > 1 else ():
        for candidate in candidates:
            if candidate.for_checkout(checkout).is_selected_manager():
                return candidate
    return first


def compute_closure[T](roots: Iterable[T], get_children: Callable[[T], Iterable[T]]) -> list[T]:
    """Return `roots` and everything that is reachable from them, breadth first."""
    nodes = list(dict.fromkeys(roots))
    visited = set(nodes)
    for node in nodes:
        children = [child for child in dict.fromkeys(get_children(node)) if child not in visited]
        visited.update(children)
        nodes += children
    return nodes
