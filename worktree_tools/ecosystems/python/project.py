"""What the Python managers share: the environment, the interpreter and the local packages."""

import json
import os
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

lazy from packaging.specifiers import InvalidSpecifier, SpecifierSet

from worktree_tools.ecosystems.base import Project, compute_closure
from worktree_tools.ecosystems.parsing import (
    Table,
    call_or_default,
    parse_toml,
    read_bytes,
    read_text,
)
from worktree_tools.ecosystems.python.environments import (
    SEED_PACKAGES,
    LocalInstall,
    Virtualenv,
    iterate_active_environments,
    iterate_dedicated_environments,
    list_site_packages,
    list_virtualenv_names,
    normalize_name,
    read_requested_python,
)
from worktree_tools.fs import list_directory

_BUILD_FILE_NAMES = ("pyproject.toml", "setup.cfg", "setup.py")
# These only link the source directory, unless a setting below adds a build step.
_LINKING_BACKENDS = ("setuptools", "hatchling", "flit_core", "poetry", "pdm", "uv_build")
_BUILD_SETTING = (
    r"ext[-_]modules|cmdclass|cythonize|rust[-_]extensions|setuptools-rust|cffi_modules"
    r"|version[-_]file|write[-_]to\b|\.hooks\b|backend-path|tool\.poetry\.build"
    r"|(?m:^build *= *[\"'{])"
)
_TOOLS_WITHOUT_EFFECT = {
    *("black", "codespell", "coverage", "importlinter", "isort", "mypy", "pylint", "pyright"),
    *("pytest", "ruff", "tox", "ty"),
}


class PythonProject(Project):
    has_install_options = True
    ignores_own_install = True
    user_config_paths = (".config/uv/uv.toml", ".config/pip/pip.conf", ".pip/pip.conf")
    config_names: tuple[str, ...] = ()  # The manager's own settings files.

    def read_pyproject(self, directory: str | None = None) -> Table:
        """Return the pyproject.toml in `directory`, which is empty if the file is damaged."""
        text = read_text(self.checkout / (directory or self.root) / "pyproject.toml")
        return call_or_default(lambda: parse_toml(text), Table)

    def read_setting(self, *keys: str, directory: str | None = None) -> object:
        """Return a value of pyproject.toml, or None if it is absent."""
        value: object = self.read_pyproject(directory).values
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def read_strings(self, *keys: str, directory: str | None = None) -> list[str]:
        """Return the strings in an array of pyproject.toml, or the keys of a table."""
        value = self.read_setting(*keys, directory=directory)
        return [v for v in value if isinstance(v, str)] if isinstance(value, list | dict) else []

    def list_declared_requirements(self) -> list[str]:
        """Return the project's own requirements, as far as they are static."""
        return self.read_strings("project", "dependencies")

    def list_package_directories(self) -> list[str]:
        """Return the project's directory, and those of its path dependencies in the checkout."""
        paths = (self.root, *self.iterate_path_dependencies())
        return [path for path in dict.fromkeys(paths) if not path.startswith(("/", ".."))]

    def list_manifest_paths(self) -> list[str]:
        directories = self.list_package_directories()
        return [
            *super().list_manifest_paths(),
            *map(self.join_path, (".python-version", *self.config_names)),
            *(posixpath.normpath(f"{d}/{name}") for d in directories for name in _BUILD_FILE_NAMES),
        ]

    def iterate_path_dependencies(self) -> Iterator[str]:
        def list_dependencies(directory: str) -> Iterator[str]:
            pattern = r"""[{,]\s*path *= *["']([^"']+)"""
            for path in re.findall(
                pattern, read_text(self.checkout / directory / "pyproject.toml")
            ):
                yield posixpath.normpath(posixpath.join(directory, path))
            keys = ("tool", "uv", "workspace", "members")
            for member_pattern in self.read_strings(*keys, directory=directory):
                paths = Path(self.checkout, directory).glob(f"./{member_pattern}/pyproject.toml")
                yield from sorted(os.path.relpath(path.parent, self.checkout) for path in paths)

        return iter(compute_closure([self.root], list_dependencies)[1:])

    def list_copied_files(self) -> list[str]:
        installs = self.open_virtualenv().iterate_local_installs(self.checkout)
        paths = (os.path.relpath(i.directory, self.checkout) for i in installs if not i.is_editable)
        return [path for directory in paths for path in self.list_tracked_files(directory)]

    def read_install_input(self, path: str) -> bytes:
        if os.path.basename(path) == "pyproject.toml":
            return _serialize_install_settings(self.checkout / path)
        return super().read_install_input(path)

    def describe_toolchain(self, environment: Mapping[str, str]) -> str:
        """Include what a new environment takes from that of the source."""
        template = self.open_source_virtualenv()
        interpreter = os.path.realpath(template.path / "bin/python"), template.python_version
        installs = [(i.name, i.is_editable) for i in template.iterate_local_installs(self.source)]
        return f"{super().describe_toolchain(environment)}\n{interpreter}\n{installs}"

    def has_build_scripts(self) -> bool:
        installs = self.open_virtualenv().iterate_local_installs(self.checkout)
        return any(not i.is_editable or _has_build_step(Path(i.directory)) for i in installs)

    def has_only_third_party_packages(self) -> bool:
        return not self.open_virtualenv().has_packages_from_paths()

    def open_virtualenv(self) -> Virtualenv:
        """Return the checkout's environment. Only the source may have it outside itself."""
        if names := list_virtualenv_names(self.directory):
            return Virtualenv(self.directory / names[0])
        external = self._find_external_virtualenv() if self.checkout == self.source else None
        name = [*list_virtualenv_names(self.source / self.root), ".venv"][0]
        return external or Virtualenv(self.directory / name)

    def open_source_virtualenv(self) -> Virtualenv:
        return self.for_checkout(self.source).open_virtualenv()

    def format_virtualenv_path(self) -> str:
        """Return the environment's path for a command, relative if it is in the project."""
        path = self.open_virtualenv().path
        return f"./{path.name}" if path.parent == self.directory else str(path)

    def list_local_installs(self) -> list[LocalInstall]:
        """Return the packages that the environment, or else the source's, has from the checkout."""
        if (virtualenv := self.open_virtualenv()).exists:
            return list(virtualenv.iterate_local_installs(self.checkout))
        installs = []
        for install in self.open_source_virtualenv().iterate_local_installs(self.source):
            directory = Path(self.checkout, os.path.relpath(install.directory, self.source))
            if directory.is_dir():
                installs.append(install._replace(directory=str(directory)))
        return installs

    def list_local_package_names(self) -> list[str]:
        """Return the name of each package that an install may build from the checkout."""
        names = {install.name for install in self.list_local_installs()}
        for directory in self.list_package_directories():
            files = (read_text(self.checkout / directory / name) for name in _BUILD_FILE_NAMES)
            setting = re.search(r"""(?m)(?:^|\() *name *= *["']?(\w[\w.-]*)""", "\n".join(files))
            name = self.read_setting("project", "name", directory=directory)
            if name := name or (setting and setting[1]):
                names.add(normalize_name(str(name)))
        return sorted(name for name in names if re.fullmatch(r"[a-z\d]+(-[a-z\d]+)*", name))

    def list_install_directories(self) -> list[str]:
        path = self.open_virtualenv().path
        return [self.join_path(path.name if path.parent == self.directory else ".venv")]

    def list_installed_paths(self) -> list[str]:
        names = list_virtualenv_names(self.directory)
        return list(map(self.join_path, [*names, *self._iterate_build_outputs()])) if names else []

    def is_installed(self) -> bool:
        return self.open_virtualenv().exists

    def list_regenerated_files(self) -> list[str]:
        installs = self.open_virtualenv().iterate_local_installs(self.checkout)
        paths = (path for install in installs for path in install.list_installed_files())
        return [os.path.relpath(path, self.checkout) for path in paths]

    def list_state_paths(self) -> list[str]:
        virtualenv = self.open_virtualenv()
        directories = [f"{virtualenv.path}/bin", *list_site_packages(virtualenv.path)]
        return [os.path.relpath(directory, self.checkout) for directory in directories]

    def compute_state_digest(self) -> str:
        has_interpreter = (self.open_virtualenv().path / "bin/python").exists()
        return super().compute_state_digest() if has_interpreter else "no interpreter"

    def list_undeclared_packages(self) -> list[str]:
        virtualenv = self.open_virtualenv()
        text = "\n".join(read_text(self.checkout / path) for path in self.list_manifest_paths())
        names = virtualenv.add_indirect_dependencies(list_mentioned_names(text))
        return sorted(virtualenv.packages.keys() - names - SEED_PACKAGES)

    def list_dropped_packages(self, former_lockfile: str) -> list[str]:
        """Return the installed packages that only `former_lockfile` names."""
        lockfile = self.read_file(self.lockfile_name)
        names = sorted(self.open_virtualenv().packages.keys() - SEED_PACKAGES)
        return [n for n in names if f'"{n}"\n' in former_lockfile and f'"{n}"\n' not in lockfile]

    def has_usable_interpreter(self, virtualenv: Virtualenv) -> bool:
        """Return whether `virtualenv` has an interpreter of a version that the project allows."""
        if not (virtualenv.path / "bin/python").exists():
            return False
        version, requested = virtualenv.python_version, self.get_requested_python()
        if version and requested and not f"{version}.".startswith(f"{requested}."):
            return False
        try:
            specifier = SpecifierSet(str(self.read_setting("project", "requires-python") or ""))
        except InvalidSpecifier:
            return True  # The manager reports it.
        return not version or specifier.contains(version, prereleases=True)

    def get_requested_python(self) -> str:
        """Return the minor version in .python-version, unless the source overrides that file."""
        request = read_requested_python(self.directory)
        match = re.match(r"(?:c?python[@-]?)?(\d\.\d+)", request)
        if match and request == read_requested_python(self.source / self.root):
            source_version = self.open_source_virtualenv().python_version
            if source_version and not f"{source_version}.".startswith(f"{match[1]}."):
                return ""
        return match[1] if match else ""

    def find_source_interpreter(self) -> str | None:
        """Return the interpreter of the source's environment, if this checkout can use it."""
        template = self.open_source_virtualenv()
        is_usable = self.has_usable_interpreter(template)
        return os.path.realpath(template.path / "bin/python") if is_usable else None

    def list_virtualenv_commands(self, *, uses_uv: bool = False) -> list[str]:
        """Return the commands that create the environment or replace its interpreter, if needed."""
        if self.has_usable_interpreter(self.open_virtualenv()):
            return []
        python = self.find_source_interpreter() or f"python{self.get_requested_python() or 3}"
        creator = [python, "-m", "venv"]
        if uses_uv:
            creator = ["uv", "venv", "--allow-existing", "--python", python]
        if self.open_source_virtualenv().settings.get("include-system-site-packages") == "true":
            creator.append("--system-site-packages")
        path = shlex.quote(self.format_virtualenv_path())
        return [
            f"rm -f {path}/bin/python {path}/bin/python3*",  # Other files may have been edited.
            f"{shlex.join(creator)} {path}",
            f"echo '*' > {path}/.gitignore",
        ]

    def _find_external_virtualenv(self) -> Virtualenv | None:
        for path in iterate_dedicated_environments(self.directory):
            if (virtualenv := Virtualenv(path)).settings:
                return virtualenv
        candidates = map(Virtualenv, iterate_active_environments(self.directory))
        return next(filter(self._is_installed_in, candidates), None)

    def _is_installed_in(self, virtualenv: Virtualenv) -> bool:
        # An environment that another directory is installed in belongs to that project.
        if installs := list(virtualenv.iterate_local_installs(Path("/"))):
            return any(Path(install.directory) == self.directory for install in installs)
        names = list_required_names(self.list_declared_requirements())
        return bool(virtualenv.settings and names) and names <= virtualenv.packages.keys()

    def _iterate_build_outputs(self) -> Iterator[str]:
        """Yield the files beside the code that an editable install writes and depends on."""
        build_names = list_directory(self.directory / "build")
        yield from (f"build/{name}" for name in build_names if name.startswith("__editable__."))
        setting = r"""^(?:version[-_]file|write_to) *= *["']([\w./-]+)["']"""
        for name in re.findall(setting, self.read_file("pyproject.toml"), re.M):
            if not name.startswith("/") and ".." not in name and (self.directory / name).is_file():
                yield name
        if any(path.endswith(".egg-link") for path in self.open_virtualenv().packages.values()):
            for parent in (".", "src"):
                names = list_directory(self.directory / parent)
                yield from (f"{parent}/{name}" for name in names if name.endswith(".egg-info"))


def list_mentioned_names(text: str) -> set[str]:
    """Return every word of `text` that could be the name of a package."""
    return set(map(normalize_name, set(re.findall(r"\w[\w.-]*", text))))


def list_required_names(requirements: Iterable[str]) -> set[str]:
    """Return the names in the `requirements` that have no environment marker."""
    matches = (re.fullmatch(r"(\w[\w.-]*) *([\[(<>=!~@][^;]*)?", line) for line in requirements)
    return {normalize_name(match[1]) for match in matches if match}


def _has_build_step(directory: Path) -> bool:
    """Return whether an editable install may generate files from the source code."""
    text = "\n".join(read_text(directory / name) for name in _BUILD_FILE_NAMES)
    backend = re.search(r"""build-backend *= *["']([\w.]+)""", text)
    return (
        (backend is not None and not backend[1].startswith(_LINKING_BACKENDS))
        or re.search(_BUILD_SETTING, text) is not None
        or bool(read_bytes(directory / "pdm_build.py"))
    )


def _serialize_install_settings(pyproject_path: Path) -> bytes:
    """Return the parts of a pyproject.toml, and of the code, that determine an install."""
    text, directory = read_text(pyproject_path), pyproject_path.parent
    pyproject = call_or_default(lambda: parse_toml(text), lambda: Table({"damaged": text}))
    values = dict(pyproject.values)
    if isinstance(tools := values.pop("tool", {}), dict):
        values["tool"] = {
            name: tools[name] for name in sorted(tools.keys() - _TOOLS_WITHOUT_EFFECT)
        }
    if "build-system" in pyproject:
        # An editable install may map each top-level package by name, and read the version from it.
        packages = sorted([*directory.glob("*/__init__.py"), *directory.glob("src/*/__init__.py")])
        names = ("__init__.py", "__about__.py") if "dynamic" in text else ()
        values["packages"] = {
            path.parent.name: [
                re.findall(r"(?m)^__version__.*", read_text(path.with_name(n))) for n in names
            ]
            for path in packages
        }
    return json.dumps(values, default=str).encode() if text else b""
