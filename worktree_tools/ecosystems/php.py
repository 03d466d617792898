"""Composer."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from worktree_tools.ecosystems.base import DryRun, MarkerFiles, Project
from worktree_tools.ecosystems.parsing import Table, parse_json

# A class map lists the project's own files, and a script or a plugin may read any of them.
_BUILD_SETTING = r'"(classmap[\w-]*|optimize-autoloader|(pre|post)-(autoload-dump|install-cmd))"'


class Composer(Project):
    manager = "composer"
    lockfile_name = "composer.lock"
    runtimes = ("php",)

    def declares_dependencies(self) -> bool:
        # Names without a vendor are platform packages.
        pattern = r'"require(-dev)?"\s*:\s*\{[^}]*/'
        return self.is_locked or bool(re.search(pattern, self.read_file("composer.json")))

    def list_manifest_paths(self) -> list[str]:
        return [
            *super().list_manifest_paths(),
            *map(self.join_path, ("composer.json", "patches.lock.json")),
            *self.list_tracked_files(self.join_path("patches")),
        ]

    def iterate_path_dependencies(self) -> Iterator[str]:
        repositories = parse_json(self.read_file("composer.json")).get("repositories")
        if isinstance(repositories, dict):
            repositories = list(repositories.values())
        for repository in Table({"repositories": repositories}).get_list("repositories"):
            if isinstance(repository, dict) and repository.get("type") == "path":
                yield self.join_path(Table(repository).get_string("url"))

    def has_build_scripts(self) -> bool:
        has_plugin = '"type": "composer-plugin"' in self.read_file(self.lockfile_name)
        return has_plugin or bool(re.search(_BUILD_SETTING, self.read_file("composer.json")))

    def list_install_directories(self) -> list[str]:
        path = self.join_path(self._get_vendor_name())
        return [] if path.startswith(("/", "..")) else [path]

    def has_complete_install(self) -> bool:
        return (self.directory / self._get_vendor_name() / "autoload.php").exists()

    def list_state_paths(self) -> list[str]:
        record = self.join_path(self._get_vendor_name(), "composer/installed.json")
        return [*self.list_install_directories(), record]

    def build_dry_run(self, options: Sequence[str]) -> DryRun | None:
        if not self.is_locked:
            return None
        command = "composer install --dry-run --no-interaction --no-scripts --no-ansi"
        return DryRun(command, r"- (Installing|Upgrading|Downgrading|Removing) ")

    def build_install_command(self, options: Sequence[str]) -> str:
        if self.is_locked:
            return "composer install --no-interaction"
        if os.path.exists(self.directory / self.lockfile_name):
            return "composer update --no-interaction"
        # Without a tracked lockfile, one that the install writes would be an uncommitted change.
        return f"composer install --no-interaction && rm -f {self.lockfile_name}"

    def _get_vendor_name(self) -> str:
        setting = re.search(r'"vendor-dir"\s*:\s*"([^"]+)"', self.read_file("composer.json"))
        return setting[1].replace("\\/", "/") if setting else "vendor"


def detect_composer_projects(
    checkout: Path, source: Path, marker_files: MarkerFiles
) -> list[Composer]:
    return [
        Composer(checkout, source, root, "composer.lock" in names)
        for root, names in marker_files.items()
        if "composer.json" in names and "vendor" not in root.split("/")
    ]
