"""Cargo, which builds from its lockfile every time, so a copied `target` is only a cache."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from worktree_tools.ecosystems.base import MarkerFiles, compute_closure
from worktree_tools.ecosystems.build_tools import BuildTool
from worktree_tools.ecosystems.parsing import read_bytes, read_text
from worktree_tools.ecosystems.relocation.rewriter import (
    InstallDirectory,
    Location,
    PathRewriter,
    read_exact_text,
)
from worktree_tools.relative_paths import list_enclosing_directories
lazy from worktree_tools.filetree.removal import remove_tree

_MAX_PROFILE_DEPTH = 3
_TARGET_CACHES = {"doc", "tmp", "package", "CACHEDIR.TAG", ".rustc_info.json"}
_TARGET_CACHES |= {".rustdoc_fingerprint.json", ".future-incompat-report.json"}
_PROFILE_CACHES = {".fingerprint", "build", "deps", "examples", "incremental"}


class Cargo(BuildTool):
    manager = "cargo"
    lockfile_name = "Cargo.lock"

    def __init__(self, checkout: Path, source: Path, root: str) -> None:
        super().__init__(checkout, source, root)
        self.members = [root]

    def list_installed_paths(self) -> list[str]:
        target = self.directory / "target"
        is_built = not target.is_symlink() and _is_target_directory(str(target))
        return [self.join_path("target")] if is_built else []

    def iterate_path_dependencies(self) -> Iterator[str]:
        def list_dependencies(crate: str) -> list[str]:
            base = self.source if crate.startswith("../") else self.checkout
            manifest = re.sub(r"(?m)^\s*#.*", "", read_text(base / crate / "Cargo.toml"))
            paths = re.findall(r"""\bpath *= *["'](\.\./[^"']+)""", manifest)
            return [os.path.normpath(f"{crate}/{path}") for path in paths]

        # Cargo resolves `..` lexically, so it also looks for indirect ones beside the worktree.
        return iter(compute_closure(self.members, list_dependencies))

    def build_lock_command(self) -> str:
        return "cargo update --workspace"


class CargoTarget(InstallDirectory):
    def is_recognized(self) -> bool:
        return _is_target_directory(self.path)

    def is_disposable(self, inner_path: str) -> bool:
        """Other tools and users also keep files here, such as keys in `deploy`."""
        parts = inner_path.split("/")
        for depth, name in enumerate(parts[: _MAX_PROFILE_DEPTH + 1]):
            parent = os.path.join(self.path, *parts[:depth])
            if _is_profile(parent):
                is_cache = name in _PROFILE_CACHES or name.startswith(".cargo-")
                return is_cache or _is_artifact(f"{parent}/{name}")
        return parts[0] in _TARGET_CACHES or parts[1:] == ["CACHEDIR.TAG"]

    def relocate_paths(self, rewriter: PathRewriter) -> None:
        """Delete all output but that of registry and git packages, whose sources never change.

        Cargo compares mtimes, so it would take the source's builds of the workspace as fresh.
        """
        immutable_packages = self._list_immutable_packages(rewriter)
        for profile in _iterate_profiles(self.location):
            outputs = [
                entry
                for entry in profile.list_entries()
                if entry.name == "incremental" or _is_artifact(entry.path)
            ]
            outputs += profile.join("examples").list_entries()
            outputs += [
                entry
                for name in (".fingerprint", "build")
                for entry in profile.join(name).list_entries()
                if re.sub(r"-[0-9a-f]{16}$", "", entry.name) not in immutable_packages
            ]
            for entry in outputs:
                remove_tree(Path(entry.path))

    def find_external_reference(self, rewriter: PathRewriter) -> str | None:
        # The dep-info file beside each artifact is a Makefile rule that names its sources.
        rules = (
            read_exact_text(entry.path).partition(": ")[2].strip()
            for profile in _iterate_profiles(self.location)
            for entry in profile.list_entries()
            if entry.name.endswith(".d")
        )
        sources = (re.split(r"(?<!\\) ", rule)[0].replace("\\ ", " ") for rule in rules)
        return rewriter.find_external_reference(self.location, sources)

    def _list_immutable_packages(self, rewriter: PathRewriter) -> set[str]:
        """Return the packages that neither checkout takes from a path."""
        packages: list[tuple[str, str]] = []
        for checkout in (rewriter.source, rewriter.worktree):
            parents = Path(self.location.relative_path).parents
            lockfiles = (read_text(Path(checkout, parent, "Cargo.lock")) for parent in parents)
            lockfile = next(filter(None, lockfiles), "")
            packages += re.findall(r'\nname = "(.*)"\n.*\n(source)?', lockfile)
        return {name for name, _ in packages} - {name for name, source in packages if not source}


def detect_cargo_projects(checkout: Path, source: Path, marker_files: MarkerFiles) -> list[Cargo]:
    projects: dict[str, Cargo] = {}
    for root in (root for root, names in marker_files.items() if "Cargo.toml" in names):
        ancestors = (
            projects[parent] for parent in list_enclosing_directories(root) if parent in projects
        )
        workspace = next((p for p in ancestors if _is_workspace(p.directory)), None)
        is_separate = "Cargo.lock" in marker_files[root] or (checkout / root / "target").is_dir()
        if workspace and not is_separate and not _is_workspace(checkout / root):
            workspace.members.append(root)
        else:
            projects[root] = Cargo(checkout, source, root)
    return list(projects.values())


def isolate_cargo_output(
    environment: dict[str, str], checkout: Path, cache_directory: Path
) -> None:
    """Replace output directories that checkouts share, where Cargo would run another's build."""
    cargo_home = Path(environment.get("CARGO_HOME") or f"{environment.get('HOME')}/.cargo")
    directories = [path / ".cargo" for path in (checkout, *checkout.parents)]
    directories += [*checkout.glob("*/.cargo"), cargo_home]
    for key, variables in (
        ("target-dir", ("CARGO_TARGET_DIR", "CARGO_BUILD_TARGET_DIR")),
        ("build-dir", ("CARGO_BUILD_BUILD_DIR",)),
    ):
        paths = [checkout / environment[name] for name in variables if environment.get(name)]
        paths += [
            directory.parent / value
            for directory in directories
            for name in ("config.toml", "config")
            for value in re.findall(
                rf"""(?m)^[^#\n]*{key} *= *["']([^"']+)""", read_text(directory / name)
            )
        ]
        path = os.path.normpath(paths[0]) if paths else checkout
        if not Path(path).is_relative_to(checkout) and "{workspace-" not in str(path):
            environment[variables[0]] = str(cache_directory / f"cargo-{key}")


def _is_workspace(directory: Path) -> bool:
    return "\n[workspace" in "\n" + read_text(directory / "Cargo.toml")


def _is_target_directory(path: str) -> bool:
    tag = f"{path}/CACHEDIR.TAG"
    return os.path.isfile(f"{path}/.rustc_info.json") or (
        os.access(tag, os.R_OK) and b"by cargo" in read_bytes(tag)
    )


def _is_profile(path: str) -> bool:
    return any(os.path.exists(f"{path}/{name}") for name in (".fingerprint", ".cargo-lock"))


def _is_artifact(path: str) -> bool:
    """Return whether `path` is a dep-info file, or the program or library that one describes."""
    stem, extension = os.path.splitext(path)
    extensions = ("", ".d", ".rlib", ".a", ".so", ".dylib", ".dSYM", ".dwp", ".wasm", ".exe")
    return extension in extensions and os.path.isfile(f"{stem}.d")


def _iterate_profiles(location: Location, depth: int = 0) -> Iterator[Location]:
    """Yield the profile directories, such as debug or x86_64-unknown-linux-musl/release."""
    for entry in location.list_entries() if depth < _MAX_PROFILE_DEPTH else ():
        if _is_profile(entry.path):
            yield location.join(entry.name)
        elif entry.is_dir(follow_symlinks=False) and entry.name != "doc":
            yield from _iterate_profiles(location.join(entry.name), depth + 1)
