"""Tools that need no install step, and tools that only the configuration describes."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
lazy import glob

from worktree_tools.ecosystems.base import MarkerFiles, Project
from worktree_tools.hashing import hash_values
from worktree_tools.relative_paths import list_enclosing_directories
lazy from worktree_tools.ecosystems.toolchain import identify_program


class BuildTool(Project):
    """A tool that fetches its dependencies in every build, so there is nothing to install."""

    is_locked = False
    has_install_step = False

    @classmethod
    def detect_projects(cls, checkout: Path, source: Path, markers: MarkerFiles) -> list[Project]:
        projects = (cls(checkout, source, root) for root in markers)
        return [project for project in projects if project.is_separate_build(markers)]

    def is_separate_build(self, markers: MarkerFiles) -> bool:
        return markers.keys().isdisjoint(list_enclosing_directories(self.root))

    def list_manifest_paths(self) -> list[str]:
        return []


class Go(BuildTool):
    manager = "go"
    lockfile_name = "go.mod"

    def is_separate_build(self, markers: MarkerFiles) -> bool:
        return True

    def iterate_path_dependencies(self) -> Iterator[str]:
        text = "\n".join(map(self.read_file, ("go.mod", "go.work")))
        return map(self.join_path, re.findall(r'[\s"](\.\./[^\s"]+)', text))


class Maven(BuildTool):
    manager = "maven"
    lockfile_name = "pom.xml"


class Gradle(BuildTool):
    manager = "gradle"
    lockfile_name = "settings.gradle"

    def iterate_path_dependencies(self) -> Iterator[str]:
        text = "\n".join(map(self.read_file, ("settings.gradle", "settings.gradle.kts")))
        return map(self.join_path, re.findall(r"""includeBuild[ (]*["']([^"']+)""", text))


class CMake(BuildTool):
    manager = "cmake"
    lockfile_name = "CMakeLists.txt"

    def is_separate_build(self, markers: MarkerFiles) -> bool:
        """A Python build backend or cmake-js configures its CMake project itself."""
        return super().is_separate_build(markers) and not (
            "build-backend" in self.read_file("pyproject.toml")
            or "cmake-js" in self.read_file("package.json")
        )


class CustomProject(Project):
    """An entry of `worktree.dependencies`: a directory, its input files and an install command."""

    manager = "custom"

    def __init__(
        self, checkout: Path, source: Path, *, path: str, inputs: Sequence[str], command: str
    ) -> None:
        super().__init__(checkout, source, ".")
        self._path = posixpath.normpath(path)
        self._input_patterns = inputs
        self._install_command = command
        self.lockfile_name = inputs[0] if inputs else self._path

    @property
    def identifier(self) -> str:
        return f"{self.manager}:{self._path}"

    def list_manifest_paths(self) -> list[str]:
        paths = []
        for pattern in map(posixpath.normpath, self._input_patterns):
            paths.append(pattern)
            for suffixed_pattern in (pattern, f"{pattern}/**"):
                paths += glob.glob(suffixed_pattern, root_dir=self.checkout, recursive=True)
        return [path for path in paths if not f"{path}/".startswith(f"{self._path}/")]

    def list_referenced_paths(self) -> list[str]:
        return []

    def compute_input_digest(self) -> str:
        return hash_values(super().compute_input_digest(), self._install_command)

    def describe_toolchain(self, environment: Mapping[str, str]) -> str:
        words = (word for word in self._install_command.split() if "=" not in word)
        program = next(words, "")
        return "" if "/" in program else identify_program(program, environment, self.checkout)

    def has_only_third_party_packages(self) -> bool:
        """The configuration declares every file of the repository that the command reads."""
        return True

    def list_install_directories(self) -> list[str]:
        return [self._path]

    def list_state_paths(self) -> list[str]:
        return []

    def build_install_command(self, options: Sequence[str]) -> str:
        return self._install_command
