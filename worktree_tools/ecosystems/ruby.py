"""Bundler, with its gems in the project or in Ruby's own directory, which checkouts share."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
lazy import glob

from worktree_tools.ecosystems.base import DryRun, MarkerFiles, Project
from worktree_tools.ecosystems.parsing import read_text


class Bundler(Project):
    manager = "bundler"
    lockfile_name = "Gemfile.lock"
    runtimes = ("bundle", "ruby")
    user_config_paths = (".bundle/config",)

    def list_manifest_paths(self) -> list[str]:
        names = ["Gemfile", ".ruby-version", ".bundle/config"]
        names += glob.glob("*.gemspec", root_dir=self.directory)
        names += re.findall(r"""eval_gemfile[ (]*["']([^"']+)""", self.read_file("Gemfile"))
        return [*super().list_manifest_paths(), *map(self.join_path, names)]

    def iterate_path_dependencies(self) -> Iterator[str]:
        paths = re.findall(r"""\bpath(?::| *=>|) *["']([^"']+)""", self.read_file("Gemfile"))
        return map(self.join_path, paths)

    def has_only_third_party_packages(self) -> bool:
        """Bundler reads a local gem's specification, which may load any file, in each install."""
        return self.is_locked and not re.search(r"(?m)^PATH$", self.read_file(self.lockfile_name))

    def list_install_directories(self) -> list[str]:
        name = self._get_bundle_path()
        return [self.join_path(name)] if name else []

    def list_state_paths(self) -> list[str]:
        patterns = (f"{glob.escape(path)}/*/*/gems" for path in self.list_install_directories())
        paths = (path for p in patterns for path in glob.glob(p, root_dir=self.checkout))
        return [*self.list_install_directories(), *sorted(paths)]

    def build_dry_run(self, options: Sequence[str]) -> DryRun:
        return DryRun(self._format_command("check --dry-run"))

    def build_install_command(self, options: Sequence[str]) -> str:
        return self._format_command("install")

    def build_lock_command(self) -> str:
        return "bundle lock"

    def _format_command(self, subcommand: str) -> str:
        variables = ["BUNDLE_FROZEN=true"] if self.is_locked else []
        if name := self._get_bundle_path():
            variables.append(f"BUNDLE_PATH={shlex.quote(name)}")
        return " ".join([*variables, "bundle", subcommand])

    def _get_bundle_path(self) -> str | None:
        """Return the directory for gems, if it is inside the project."""
        config = self.read_file(".bundle/config") or read_text(
            self.source / self.root / ".bundle/config"
        )
        config += f"\nBUNDLE_PATH: {os.environ.get('BUNDLE_PATH', '')}\n"
        config += read_text(os.path.expanduser("~/.bundle/config"))
        if setting := re.search(r"""(?m)^BUNDLE_PATH: ["']?([^"'\n]+)""", config):
            return None if setting[1].startswith(("/", "~", "..")) else setting[1]
        return "vendor/bundle" if re.search(r"BUNDLE_DEPLOYMENT: .?true", config) else None


def detect_bundler_projects(
    checkout: Path, source: Path, marker_files: MarkerFiles
) -> list[Bundler]:
    return [
        Bundler(checkout, source, root, "Gemfile.lock" in names)
        for root, names in marker_files.items()
        if "Gemfile" in names
    ]
