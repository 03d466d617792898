"""The interface that every package manager implements.

A project names files and builds commands. Only the manager interprets its lockfile.
"""

import copy
import posixpath
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self
lazy import hashlib

from worktree_tools.ecosystems.parsing import call_or_default, read_bytes, read_text
from worktree_tools.fs import is_directory, list_directory
from worktree_tools.hashing import hash_values
lazy from worktree_tools.ecosystems.toolchain import VERSION_MANAGER_FILES, identify_program

# The marker file names in each directory of a checkout, outer directories first.
type MarkerFiles = dict[str, set[str]]
# Runs a shell command in a project's directory. Returns its output, or None if it fails.
type QueryRunner = Callable[[str], str | None]

_SOURCE_SUFFIXES = frozenset(
    {
        *("js", "jsx", "mjs", "cjs", "ts", "tsx", "mts", "cts", "vue", "svelte", "astro"),
        *("py", "pyi", "ipynb", "rb", "erb", "php", "go", "rs", "java", "kt", "swift", "cs"),
        *("c", "h", "cc", "cpp", "hpp", "ex", "exs", "html", "css", "scss", "sass", "less"),
        *("md", "mdx", "rst", "adoc", "pdf", "snap", "po"),
        *("png", "jpg", "jpeg", "gif", "svg", "ico", "webp", "avif", "mp3", "mp4", "webm"),
        *("woff", "woff2", "ttf", "otf"),
    }
)


class DryRun(NamedTuple):
    """A command that asks a manager whether an installation is current, and installs nothing."""

    command: str
    change_pattern: str | None = None  # Matches the output if an install has work to do.

    def reports_no_changes(self, run_query: QueryRunner) -> bool:
        if (output := run_query(self.command)) is None:
            return False
        return not (self.change_pattern and re.search(self.change_pattern, output))


class Project:
    """The code that one lockfile covers, in one checkout.

    Paths are relative to the checkout. Commands are shell commands to run in `directory`.
    """

    manager: str
    lockfile_name: str  # The file that says what to install.
    is_locked = True  # Whether that file fixes every version of a separate install step.
    has_install_step = True  # False for a tool that fetches its dependencies in every build.
    runtimes: tuple[str, ...] = ()  # The programs that determine an install, besides the manager.
    user_config_paths: tuple[str, ...] = ()  # The manager's settings, relative to `$HOME`.
    can_be_copied = True  # Whether an installation can be relocated to another path.
    can_install_from_store = False  # Whether the manager links packages from a shared store.
    has_install_options = False  # Whether the user selects extras or groups to install.
    ignores_own_install = False  # Whether an installation contains its own .gitignore.
    tracked_paths: Sequence[str] = ()  # Of the whole checkout, sorted.

    def __init__(self, checkout: Path, source: Path, root: str, has_lockfile: bool = True) -> None:
        self.checkout = checkout
        self.source = source  # The checkout that dependencies are copied from.
        self.root = root
        self.is_locked &= has_lockfile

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

    def list_tracked_files(self, directory: str) -> Sequence[str]:
        """Return the tracked files at any depth below `directory`."""
        if directory == ".":
            return self.tracked_paths
        # "0" is the character after "/".
        start, end = (bisect_left(self.tracked_paths, directory + suffix) for suffix in "/0")
        return self.tracked_paths[start:end]

    def is_selected_manager(self) -> bool:
        """Return whether the checkout uses this manager, where two have a lockfile."""
        return False

    def declares_dependencies(self) -> bool:
        return self.lockfile is not None

    # The inputs of an install.

    def list_manifest_paths(self) -> list[str]:
        """Return the files that the manager reads by name, whether they exist or not."""
        return list(map(self.join_path, (self.lockfile_name, *VERSION_MANAGER_FILES)))

    def list_referenced_paths(self) -> list[str]:
        """Return the tracked files, other than source, that a manifest mentions.

        These are local archives, patches, and files from which a build backend reads metadata.
        """
        manifests, paths = self.list_manifest_paths(), set()
        for manifest in set(manifests) - {self.lockfile}:
            text = self.read_install_input(manifest).decode(errors="replace")
            for word in set(re.findall(r"[\w@+%./-]*\.[A-Za-z]\w*", text)):
                for directory in {posixpath.dirname(manifest), self.root}:
                    paths.add(posixpath.normpath(posixpath.join(directory, word.lstrip("/"))))
        return sorted(
            path
            for path in paths.difference(manifests)
            if not has_source_suffix(path) and self._is_tracked_file(path)
        )

    def list_input_paths(self) -> list[str]:
        return [*self.list_manifest_paths(), *self.list_referenced_paths()]

    def list_patch_paths(self) -> list[str]:
        """Return the patches that a script applies to installed packages. No update reverts one."""
        return []

    def list_copied_files(self) -> list[str]:
        """Return the tracked files of each local package that is installed as a copy."""
        return []

    def read_install_input(self, path: str) -> bytes:
        """Return the part of the input `path` that can affect an install."""
        content = read_bytes(self.checkout / path)
        return content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")

    def compute_input_digest(self) -> str:
        return self.compute_digest(self.list_input_paths())

    def compute_digest(self, paths: Iterable[str]) -> str:
        digest = hashlib.sha256()
        for path in sorted(set(paths)):
            if content := self.read_install_input(path):
                digest.update(f"{path!a} {len(content)}\n".encode() + content)
        return digest.hexdigest()[:32]

    def describe_toolchain(self, environment: Mapping[str, str]) -> str:
        """Return text that identifies what determines an install, outside the checkout."""
        programs = (self.manager, *self.runtimes)
        parts = [identify_program(name, environment, self.checkout) for name in programs]
        parts += (read_text(f"{environment.get('HOME')}/{path}") for path in self.user_config_paths)
        return "\n".join(parts)

    def iterate_path_dependencies(self) -> Iterator[str]:
        """Yield the paths of the dependencies that are not taken from a registry."""
        return iter(())

    def list_path_dependencies(self) -> list[str]:
        """As `iterate_path_dependencies`, but a damaged manifest has none."""
        return call_or_default(lambda: list(self.iterate_path_dependencies()), list)

    def list_external_path_dependencies(self) -> list[str]:
        """Return the directories outside the checkout that dependencies name by relative path."""
        paths = self.list_path_dependencies()
        # Only the outermost directory, since a package may need other files of its repository.
        matches = (re.match(r"(\.\./)+[^/]+(?<!\.\.)(?=/|$)", posixpath.normpath(p)) for p in paths)
        return sorted({match[0] for match in matches if match})

    def has_build_scripts(self) -> bool:
        """Return whether an install derives files from the project's source code."""
        return False

    def has_only_third_party_packages(self) -> bool:
        """Return whether the installation has no copy of, and no output of, the repository."""
        return False

    # The installation.

    def list_install_directories(self) -> list[str]:
        """Return the directories that an install writes, outermost first, existing or not."""
        return []

    def list_installed_paths(self) -> list[str]:
        """Return the paths that the manager has installed and that are worth copying."""
        # A symlink does not count, because a copy of it would be shared.
        paths = self.list_install_directories()
        return [path for path in paths if is_directory(self.checkout / path, follow_symlinks=False)]

    def list_regenerated_files(self) -> list[str]:
        """Return the files that every install writes again, even if nothing has changed."""
        return []

    def is_installed(self) -> bool:
        """Return whether the checkout has an installation, inside itself or elsewhere."""
        return bool(self.list_installed_paths())

    def has_complete_install(self) -> bool:
        """Return False if the file that the manager writes last is missing."""
        return True

    def list_state_paths(self) -> list[str]:
        """Return the files and directories that change when the installed packages do."""
        return self.list_install_directories()

    def compute_state_digest(self) -> str:
        """Hash the content of each state file, and the package names in each state directory."""
        paths = self.list_state_paths()
        listings = (list_directory(self.checkout / path) for path in paths)
        names = [sorted(name for name in listing if name[0] not in "._") for listing in listings]
        return hash_values(self.list_installed_paths(), names, self.compute_digest(paths))

    def list_undeclared_packages(self) -> list[str]:
        """Return the installed packages whose names the lockfile does not contain."""
        return []

    def list_added_package_paths(self, former_lockfile: str) -> list[str]:
        """Return the paths of the hand-added packages, if an update would delete them."""
        return []

    # Commands. `options` are those that `find_install_options` returned for the source.

    def find_install_options(self, run_query: QueryRunner) -> list[str]:
        """Return the options, such as extras and groups, with which the project is installed."""
        return []

    def build_dry_run(self, options: Sequence[str]) -> DryRun | None:
        """Return None if only an install shows whether the installation is current."""
        return None

    def build_install_command(self, options: Sequence[str]) -> str:
        """Return the locked install of a fresh clone, scripts included."""
        raise NotImplementedError

    def build_update_command(self, options: Sequence[str]) -> str:
        """Return an install that starts from the existing packages, and runs the scripts too."""
        return self.build_install_command(options)

    def build_exact_update_command(self, options: Sequence[str]) -> str:
        """Return an update that is as strict as the install of a fresh clone."""
        return self.build_update_command(options)

    def build_manual_command(self, options: Sequence[str]) -> str:
        """Return the update as a user would type it."""
        return self.build_update_command(options)

    def build_removal_command(self, former_lockfile: str) -> str | None:
        """Return a command for the packages that left the lockfile, if an update keeps them."""
        return None

    def build_lock_command(self) -> str | None:
        """Return a command that makes the lockfile match the manifests, keeping existing pins."""
        return None

    def _is_tracked_file(self, path: str) -> bool:
        index = bisect_left(self.tracked_paths, path)
        return path in self.tracked_paths[index : index + 1]


def has_source_suffix(path: str) -> bool:
    """Return whether `path` is source code, documentation or an asset, judged by its suffix."""
    return path.rpartition(".")[2].lower() in _SOURCE_SUFFIXES


def select_package_manager[P: Project](candidates: Sequence[P]) -> P:
    """Choose among the managers that have a lockfile in one directory."""
    first = candidates[0]
    if len(candidates) > 1:
        for checkout in (first.checkout, first.source):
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
