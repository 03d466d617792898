"""Go, Maven and Gradle, which keep dependencies in a shared cache that needs no copy."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from worktree_tools.ecosystems.base import BuildTool, MarkerFiles, list_outermost_roots


class Go(BuildTool):
    manager = "go"
    lockfile_name = "go.mod"

    def iterate_path_dependencies(self) -> Iterator[str]:
        text = "\n".join(map(self.read_file, ("go.mod", "go.work")))
        return map(self.join_path, re.findall(r'[\s"](\.\./[^\s"]+)', text))

    def propose_checks(self) -> list[str]:
        return ["go vet ./...", "go test ./..."]


class Maven(BuildTool):
    manager = "maven"
    lockfile_name = "pom.xml"

    def propose_checks(self) -> list[str]:
        # `install` would publish the branch's artifacts to the cache that all checkouts share.
        return [f"{_select_wrapper(self.directory, 'mvnw', 'mvn')} --batch-mode verify"]


class Gradle(BuildTool):
    manager = "gradle"
    lockfile_name = "settings.gradle"

    def iterate_path_dependencies(self) -> Iterator[str]:
        text = "\n".join(map(self.read_file, ("settings.gradle", "settings.gradle.kts")))
        return map(self.join_path, re.findall(r"""includeBuild[ (]*["']([^"']+)""", text))

    def propose_checks(self) -> list[str]:
        # A daemon would be terminated with the check, perhaps while it serves another checkout.
        return [f"{_select_wrapper(self.directory, 'gradlew', 'gradle')} --no-daemon check"]


def detect_go_projects(checkout: Path, source: Path, marker_files: MarkerFiles) -> list[Go]:
    return [Go(checkout, source, root) for root in marker_files]


def detect_maven_projects(checkout: Path, source: Path, marker_files: MarkerFiles) -> list[Maven]:
    return [Maven(checkout, source, root) for root in list_outermost_roots(marker_files)]


def detect_gradle_projects(checkout: Path, source: Path, marker_files: MarkerFiles) -> list[Gradle]:
    return [Gradle(checkout, source, root) for root in list_outermost_roots(marker_files)]


def _select_wrapper(directory: Path, wrapper: str, program: str) -> str:
    if not (directory / wrapper).is_file():
        return program
    return f"./{wrapper}" if os.access(directory / wrapper, os.X_OK) else f"sh {wrapper}"
