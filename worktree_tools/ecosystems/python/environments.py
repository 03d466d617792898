"""Finding, reading and activating Python environments, without starting their Python."""

import base64
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
lazy import hashlib
lazy import shutil
lazy from urllib.parse import unquote

from worktree_tools.ecosystems.base import compute_closure
from worktree_tools.ecosystems.parsing import read_text
from worktree_tools.fs import StrPath, list_directory

CONDA_PREFIX_NAME = ".conda"
# Written after creation, because conda's own records do not name the prefix.
CONDA_ORIGIN_FILE_NAME = "conda-meta/wtt-prefix"
SEED_PACKAGES = frozenset({"pip", "setuptools", "wheel"})
_MANAGER_PROGRAMS = ("uv", "poetry", "conda", "mamba", "micromamba")


class LocalInstall(NamedTuple):
    """A package that was installed from a directory."""

    name: str
    directory: str
    is_editable: bool
    metadata_path: str

    def list_installed_files(self) -> list[str]:
        names = re.findall(r"(?m)^([^,\n]+),", read_text(f"{self.metadata_path}/RECORD"))
        return [os.path.join(os.path.dirname(self.metadata_path), name) for name in names]


class Virtualenv:
    """A virtualenv, or another prefix such as a conda environment. It may not exist."""

    def __init__(self, path: Path) -> None:
        self.path = path
        lines = (line.partition("=") for line in read_text(path / "pyvenv.cfg").splitlines())
        self.settings = {key.strip(): value.strip() for key, _, value in lines}
        self._sites = list_site_packages(path)
        self.exists = bool(self.settings or self._sites) or (path / "conda-meta").is_dir()
        version = self.settings.get("version_info") or self.settings.get("version") or ""
        if not version and self._sites:
            version = re.sub(r"[^\d.]", "", Path(self._sites[0]).parent.name)
        self.python_version = ".".join(version.split(".")[:3])

    @cached_property
    def packages(self) -> dict[str, str]:
        """The dist-info directory, or the older egg-info or egg-link, of each package by name."""
        # A change of the interpreter leaves the packages of the previous one behind.
        minor_version = ".".join(self.python_version.split(".")[:2])
        sites = [s for s in self._sites if minor_version in Path(s).parent.name] or [*self._sites]
        if self.settings.get("include-system-site-packages") == "true":
            prefix = os.path.dirname(self.settings.get("home", ""))
            sites += [*list_site_packages(prefix), f"{prefix}/lib/python3/dist-packages"]
        packages: dict[str, str] = {}
        for site in sites:
            for entry in sorted(list_directory(site)):
                if entry.endswith((".dist-info", ".egg-info", ".egg-link")):
                    name = re.split(r"-(?=\d|py\d)", entry.rpartition(".")[0])[0]
                    packages.setdefault(normalize_name(name), f"{site}/{entry}")
        return packages

    def list_installers(self) -> set[str]:
        """Return the tools that installed the packages, other than pip's own."""
        paths = (path for name, path in self.packages.items() if name not in SEED_PACKAGES)
        return {read_text(f"{path}/INSTALLER").strip() for path in paths}

    def add_indirect_dependencies(self, names: Iterable[str]) -> set[str]:
        """Return `names` and what they require, according to the installed metadata."""

        def list_required_names(name: str) -> Iterator[str]:
            if path := self.packages.get(name):
                header = read_text(f"{path}/METADATA").partition("\n\n")[0]
                lines = re.findall(r"(?m)^Requires-Dist: ([\w.-]+)(.*)", header)
                yield from (normalize_name(n) for n, rest in lines if "extra ==" not in rest)

        return set(compute_closure(names, list_required_names))

    def has_packages_from_paths(self) -> bool:
        """Return whether any package came from a local directory or archive."""
        return any(
            path.endswith(".egg-link") or '"file:' in read_text(f"{path}/direct_url.json")
            for path in self.packages.values()
        )

    def iterate_local_installs(self, checkout: Path) -> Iterator[LocalInstall]:
        """Yield the packages that were installed from a directory that exists in `checkout`."""
        for name, path in self.packages.items():
            origin = read_text(f"{path}/direct_url.json")
            if path.endswith(".egg-link"):
                directory = read_text(path).partition("\n")[0].removesuffix("/src")
            elif url := re.search(r'"url": ?"file://([^"]*)"', origin):
                directory = unquote(url[1], errors="surrogateescape").rstrip("/")
            else:
                continue
            if Path(directory).is_relative_to(checkout) and os.path.isdir(directory):
                is_editable = not origin or bool(re.search(r'"editable": ?true', origin))
                yield LocalInstall(name, directory, is_editable, path)


def list_virtualenv_names(directory: Path) -> list[str]:
    """Return the virtualenvs in `directory`, starting with the one that the project uses."""
    names = [
        name
        for name in list_directory(directory)
        if os.path.isfile(f"{directory}/{name}/pyvenv.cfg")
        and not os.path.islink(f"{directory}/{name}")
    ]
    return sorted(names, key=lambda name: (name != ".venv", name != "venv", name))


def list_site_packages(prefix: StrPath) -> list[str]:
    libraries = [f"{prefix}/{n}" for n in ("lib", "lib64") if not os.path.islink(f"{prefix}/{n}")]
    paths = (f"{path}/{name}/site-packages" for path in libraries for name in list_directory(path))
    return sorted(filter(os.path.isdir, paths))


def normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def iterate_dedicated_environments(directory: Path) -> Iterator[Path]:
    """Yield the virtualenvs elsewhere that a tool has assigned to the project in `directory`."""
    home, variables = Path.home(), os.environ
    if os.path.isabs(path := variables.get("UV_PROJECT_ENVIRONMENT", "")):
        yield Path(path)
    if redirect := read_text(directory / ".venv").partition("\n")[0]:  # PEP 832
        yield directory / redirect
    if (directory / "poetry.lock").exists():
        digest = hashlib.sha256(os.fsencode(directory.resolve())).digest()
        pattern = f"*-{base64.urlsafe_b64encode(digest)[:8].decode()}-py*"
        caches = [Path(variables.get("XDG_CACHE_HOME") or home / ".cache"), home / "Library/Caches"]
        for cache in (variables.get("POETRY_CACHE_DIR"), *(path / "pypoetry" for path in caches)):
            if parent := variables.get("POETRY_VIRTUALENVS_PATH") or (
                cache and f"{cache}/virtualenvs"
            ):
                yield from sorted(Path(parent).glob(pattern), reverse=True)
    if name := read_requested_python(directory):  # pyenv-virtualenv
        yield Path(variables.get("PYENV_ROOT") or home / ".pyenv", "versions", name)
    virtualenvwrapper_home = Path(variables.get("WORKON_HOME") or home / ".virtualenvs")
    for project_file in sorted(virtualenvwrapper_home.glob("*/.project")):
        if read_text(project_file).strip() == str(directory):
            yield project_file.parent


def iterate_active_environments(directory: Path) -> Iterator[Path]:
    """Yield the environments that the caller's commands in `directory` may use."""
    yield from (Path(os.environ[n]) for n in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(n))
    yield Path(os.environ.get("WORKON_HOME") or Path.home() / ".virtualenvs", directory.name)
    pyenv_root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    name = os.environ.get("PYENV_VERSION") or read_requested_python(directory)
    if name := name or read_text(pyenv_root / "version").strip():
        yield pyenv_root / "versions" / name


def read_requested_python(directory: Path) -> str:
    """Return the first entry of the project's .python-version."""
    entry = re.search(r"(?m)^[^#\s]\S*", read_text(directory / ".python-version"))
    return entry[0] if entry else ""


def activate_own_environment(environment: dict[str, str], checkout: Path) -> None:
    """Activate the environment of `checkout`, in place of one that would import other code."""
    outside = {
        name: Path(environment[name])
        for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "UV_PROJECT_ENVIRONMENT")
        if os.path.isabs(environment.get(name, ""))
        and not Path(environment[name]).is_relative_to(checkout)
    }
    if "UV_PROJECT_ENVIRONMENT" in outside:
        del environment["UV_PROJECT_ENVIRONMENT"]
    prefix = _find_own_prefix(checkout, search_subdirectories=bool(outside))
    if prefix is None:
        return
    variable = "CONDA_PREFIX" if prefix.name == CONDA_PREFIX_NAME else "VIRTUAL_ENV"
    if variable in environment and variable not in outside:  # It is already one of the checkout's.
        prefix = checkout / environment[variable]
    directories = os.get_exec_path(environment)
    for name, path in outside.items():
        # A conda environment that the project is not installed in only supplies other tools.
        if name != "CONDA_PREFIX" or name == variable or _share_local_install(path, prefix):
            directories = _remove_bin_directory(directories, str(path / "bin"))
            environment.pop(name, None)
    environment[variable] = str(prefix)
    own_bin = str(prefix / "bin")
    environment["PATH"] = os.pathsep.join([own_bin, *(d for d in directories if d != own_bin)])


def _find_own_prefix(checkout: Path, *, search_subdirectories: bool) -> Path | None:
    prefixes = [checkout / name for name in list_virtualenv_names(checkout)]
    for parent in ("", "*/", "*/*/") if search_subdirectories else ("",):
        for marker in (".venv/pyvenv.cfg", f"{CONDA_PREFIX_NAME}/conda-meta"):
            prefixes = prefixes or sorted(path.parent for path in checkout.glob(parent + marker))
    return prefixes[0] if prefixes else None


def _share_local_install(first: Path, second: Path) -> bool:
    first_names, second_names = (
        {install.name for install in Virtualenv(path).iterate_local_installs(Path("/"))}
        for path in (first, second)
    )
    return not first_names.isdisjoint(second_names)


def _remove_bin_directory(directories: list[str], bin_directory: str) -> list[str]:
    """Remove `bin_directory`, or move it to the end if it has the only copy of a manager."""
    others = [directory for directory in directories if directory != bin_directory]
    is_needed = bin_directory in directories and any(
        shutil.which(name, path=bin_directory)
        and not shutil.which(name, path=os.pathsep.join(others))
        for name in _MANAGER_PROGRAMS
    )
    return [*others, bin_directory] if is_needed else others
