"""The commands of uv, Poetry, pip and conda, and the choice between them."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
lazy import shutil

from worktree_tools.ecosystems.base import DryRun, MarkerFiles, QueryRunner, select_package_manager
from worktree_tools.ecosystems.parsing import read_bytes, read_text
from worktree_tools.ecosystems.python.environments import (
    CONDA_ORIGIN_FILE_NAME,
    CONDA_PREFIX_NAME,
    Virtualenv,
    list_virtualenv_names,
    normalize_name,
)
from worktree_tools.ecosystems.python.project import PythonProject, list_required_names
from worktree_tools.fs import list_directory
from worktree_tools.relative_paths import list_enclosing_directories
lazy from worktree_tools.ecosystems.toolchain import identify_program

_CONDA_FILE_NAMES = ("environment.yml", "environment.yaml")
_TEST_GROUP = r"(?<![a-z])(dev|test|base|common)"


class Uv(PythonProject):
    manager = "uv"
    lockfile_name = "uv.lock"
    config_names = ("uv.toml",)
    can_install_from_store = True

    def is_selected_manager(self) -> bool:
        virtualenv = self.open_virtualenv()
        return "uv" in virtualenv.settings or "uv" in virtualenv.list_installers()

    def find_install_options(self, run_query: QueryRunner) -> list[str]:
        def list_changes(options: Sequence[str]) -> tuple[list[str], list[str]] | None:
            flags = ["--frozen", "--dry-run", "--offline", "--color=never"]
            if (output := run_query(self._format_sync(*flags, *options))) is None:
                return None
            return re.findall(r"(?m)^ \+ ([\w.-]+)", output), re.findall(
                r"(?m)^ - ([\w.-]+)", output
            )

        return _select_options(self._list_options(), list_changes) if self.is_installed() else []

    def build_dry_run(self, options: Sequence[str]) -> DryRun:
        flags = ["--frozen", "--check", "--inexact", "--offline", *self._select_arguments(options)]
        return DryRun(self._format_sync(*flags))

    def build_install_command(self, options: Sequence[str]) -> str:
        # uv caches a local package's build until its pyproject.toml changes.
        rebuilds = (f"--reinstall-package={name}" for name in self.list_local_package_names())
        return self._format_sync("--locked", *self._select_arguments(options), *rebuilds)

    def build_update_command(self, options: Sequence[str]) -> str:
        return f"{self.build_install_command(options)} --inexact"  # Keeps what was added by hand.

    def build_manual_command(self, options: Sequence[str]) -> str:
        is_default = self.format_virtualenv_path() == "./.venv"
        return shlex.join(["uv", "sync", *options]) if is_default else self._format_sync(*options)

    def build_exact_update_command(self, options: Sequence[str]) -> str:
        return self.build_install_command(options)

    def build_removal_command(self, former_lockfile: str) -> str | None:
        command = ["uv", "pip", "uninstall", "--python", self.format_virtualenv_path()]
        names = self.list_dropped_packages(former_lockfile)
        return shlex.join([*command, *names]) if names else None

    def build_lock_command(self) -> str:
        return "uv lock"

    def _list_options(self) -> list[str]:
        options = ["--all-packages"] if self.read_setting("tool", "uv", "workspace") else []
        for directory in self.list_package_directories():
            extras = self.read_strings("project", "optional-dependencies", directory=directory)
            groups = self.read_strings("dependency-groups", directory=directory)
            options += [f"--extra={name}" for name in extras] + [f"--group={n}" for n in groups]
        return list(dict.fromkeys(options))

    def _select_arguments(self, options: Sequence[str]) -> list[str]:
        arguments = [option for option in self._list_options() if option in options]
        installs = self.list_local_installs()
        if installs and not any(install.is_editable for install in installs):
            arguments.append("--no-editable")
        if interpreter := self.find_source_interpreter():
            is_own_usable = self.has_usable_interpreter(self.open_virtualenv())
            python = self.format_virtualenv_path() if is_own_usable else interpreter
            arguments.append(f"--python={python}")
        return arguments

    def _format_sync(self, *arguments: str) -> str:
        environment = shlex.quote(self.format_virtualenv_path().removeprefix("./"))
        return f"UV_PROJECT_ENVIRONMENT={environment} uv sync {shlex.join(arguments)}"


class Poetry(PythonProject):
    manager = "poetry"
    lockfile_name = "poetry.lock"
    config_names = ("poetry.toml",)

    def is_selected_manager(self) -> bool:
        return "virtualenv" in self.open_virtualenv().settings

    def list_declared_requirements(self) -> list[str]:
        names = self.read_strings("tool", "poetry", "dependencies")
        return super().list_declared_requirements() or [n for n in names if n != "python"]

    def find_install_options(self, run_query: QueryRunner) -> list[str]:
        def list_changes(options: Sequence[str]) -> tuple[list[str], list[str]] | None:
            # `poetry sync` exists only since Poetry 2.
            command = self._format_poetry("install", "--sync", "--dry-run", "--no-root", *options)
            if (output := run_query(command)) is None:
                return None
            changes = re.findall(r"(?m)^ *\S (\w+ing) (\S+) (?!.*Skipped)", output)
            return (
                [name for action, name in changes if action != "Removing"],
                [name for action, name in changes if action != "Installing"],
            )

        return _select_options(self._list_options(), list_changes) if self.is_installed() else []

    def build_dry_run(self, options: Sequence[str]) -> DryRun | None:
        if not self.has_usable_interpreter(self.open_virtualenv()):
            return None
        arguments = [option for option in self._list_options() if option in options]
        command = self._format_poetry("install", "--dry-run", "--no-root", *arguments)
        return DryRun(command, r"(?m)^ *\S (Installing|Updating|Downgrading) (?!.*Skipped)")

    def build_install_command(self, options: Sequence[str]) -> str:
        arguments = [option for option in self._list_options() if option in options]
        template = self.open_source_virtualenv()
        if not template.exists and not self.is_installed():
            # Poetry then selects an interpreter that the project allows.
            return (
                "env -u VIRTUAL_ENV -u CONDA_PREFIX POETRY_VIRTUALENVS_CREATE=true"
                " POETRY_VIRTUALENVS_IN_PROJECT=true poetry install --no-interaction"
                " && echo '*' > .venv/.gitignore"
            )
        name = self.read_setting("project", "name") or self.read_setting("tool", "poetry", "name")
        if template.packages and normalize_name(str(name)) not in template.packages:
            arguments.append("--no-root")
        install = self._format_poetry("install", *arguments)
        return " && ".join([*self.list_virtualenv_commands(), install])

    def build_manual_command(self, options: Sequence[str]) -> str:
        return shlex.join(["poetry", "install", *options])

    def build_removal_command(self, former_lockfile: str) -> str | None:
        """Also remove the copies of local packages, which Poetry takes as current."""
        installs = self.open_virtualenv().iterate_local_installs(self.checkout)
        names = [install.name for install in installs if not install.is_editable]
        names += self.list_dropped_packages(former_lockfile)
        return self._format_poetry("run", "pip", "uninstall", "--yes", *names) if names else None

    def build_lock_command(self) -> str:
        return "poetry lock --no-interaction"

    def _list_options(self) -> list[str]:
        extras = self.read_strings("project", "optional-dependencies")
        extras += self.read_strings("tool", "poetry", "extras")
        options = [f"--extras={name}" for name in extras]
        for name in self.read_strings("tool", "poetry", "group"):
            if self.read_setting("tool", "poetry", "group", name, "optional"):
                options.append(f"--with={name}")
        return options

    def _format_poetry(self, *arguments: str) -> str:
        """Poetry installs into the active environment, unless conda's `base` is active too."""
        path = self.format_virtualenv_path()
        value = f'"$PWD"/{shlex.quote(path[2:])}' if path.startswith("./") else shlex.quote(path)
        return (
            f"env -u CONDA_DEFAULT_ENV -u CONDA_PREFIX VIRTUAL_ENV={value} "
            f"poetry --no-interaction --no-ansi {shlex.join(arguments)}"
        )


class Pip(PythonProject):
    """Requirements files and the project's own package, in a plain virtualenv."""

    manager = "pip"
    lockfile_name = "requirements.txt"
    is_locked = False

    def is_selected_manager(self) -> bool:
        return self.open_virtualenv().list_installers() == {"pip"}

    def declares_dependencies(self) -> bool:
        has_lines = any(self._read_requirement_files(*self._list_requirement_files()).values())
        scripts = self.read_file("setup.py") + self.read_file("setup.cfg")
        return has_lines or bool(self.list_declared_requirements()) or "install_requires" in scripts

    def list_declared_requirements(self) -> list[str]:
        return self._read_lines(self.lockfile_name) or super().list_declared_requirements()

    def list_manifest_paths(self) -> list[str]:
        names = self._read_requirement_files(*self._list_requirement_files())
        return [*super().list_manifest_paths(), *map(self.join_path, names)]

    def iterate_path_dependencies(self) -> Iterator[str]:
        for line in self._read_lines(*self._list_requirement_files()):
            if match := re.match(r"(?:-e |--editable[ =])? *(?:file:)?(\.[^\s\[#;]*)", line):
                yield self.join_path(match[1])

    def find_install_options(self, run_query: QueryRunner) -> list[str]:
        """pip has no exact sync to ask about, so an option counts if its names are installed."""
        options, virtualenv = self._read_options(), self.open_virtualenv()
        if not virtualenv.exists:
            return [option for option in options if re.search(_TEST_GROUP, option)]
        base_names = list_required_names(self.list_declared_requirements())
        base_names = virtualenv.add_indirect_dependencies(base_names)
        return [
            option
            for option, lines in options.items()
            if (names := list_required_names(lines) - base_names)
            and names <= virtualenv.packages.keys()
        ]

    def build_dry_run(self, options: Sequence[str]) -> DryRun | None:
        """pip would build a local package for its requirements, so this names the static ones."""
        file_names, requirements = self._select_requirements(options)
        installs = self.list_local_installs()
        if not file_names or any(Path(i.directory) == self.directory for i in installs):
            requirements += super().list_declared_requirements()
        lines = [*self._read_lines(*file_names), *requirements]
        has_direct_references = any(
            re.match(r"-e|--editable|(?!-)[^;]*[/.@](/|$)", s) for s in lines
        )
        if has_direct_references or not self.has_usable_interpreter(self.open_virtualenv()):
            return None
        argument_lists = [[f"--requirement={name}" for name in file_names], requirements]
        commands = [
            self._format_pip("install", "--dry-run", "--no-index", *arguments)
            for arguments in filter(None, argument_lists)
        ]
        if installs:
            scripts = self.read_strings("project", "scripts")
            paths = (f"{self.format_virtualenv_path()}/bin/{name}" for name in scripts)
            commands += (shlex.join(["test", "-e", path]) for path in paths)
        return DryRun(" && ".join(commands) or "true", "Would install")

    def build_install_command(self, options: Sequence[str]) -> str:
        commands = self.list_virtualenv_commands(uses_uv=self._uses_uv())
        if not (commands or self._uses_uv() or "pip" in self.open_virtualenv().packages):
            commands.append(f"{shlex.quote(self.format_virtualenv_path())}/bin/python -m ensurepip")
        file_names, requirements = self._select_requirements(options)
        directories = self.list_local_arguments()
        if "./." not in directories and self.lockfile_name not in file_names:
            requirements += super().list_declared_requirements()
        rebuilds = []
        if self._uses_uv():
            rebuilds = [f"--reinstall-package={name}" for name in self.list_local_package_names()]
        # A file with hashes accepts no other requirement in the same command.
        argument_lists = [
            [f"--requirement={name}" for name in file_names],
            directories + requirements,
        ]
        if not any("--hash" in self.read_file(name) for name in file_names):
            argument_lists = [argument_lists[0] + argument_lists[1]]
        for arguments in filter(None, argument_lists):
            commands.append(self._format_pip("install", *rebuilds, *arguments))
        return " && ".join(commands) or "true"

    def list_local_arguments(self) -> list[str]:
        """Return the arguments that install the checkout's packages as the source has them."""
        # The source has these only because of a requirement that this checkout has removed.
        dropped_paths = set(self.for_checkout(self.source).iterate_path_dependencies())
        dropped_paths.difference_update(self.iterate_path_dependencies())
        directories = {
            os.path.relpath(install.directory, self.directory): install.is_editable
            for install in self.list_local_installs()
            if os.path.relpath(install.directory, self.checkout) not in dropped_paths
        }
        is_package = "[build-system]" in self.read_file("pyproject.toml")
        is_package |= "setup(" in self.read_file("setup.py")
        if is_package and not self.open_source_virtualenv().exists:
            directories.setdefault(".", True)
        arguments = []
        for directory, is_editable in directories.items():
            arguments += ["-e", f"./{directory}"] if is_editable else [f"./{directory}"]
        return arguments

    def _uses_uv(self) -> bool:
        virtualenv = self.open_virtualenv()
        template = virtualenv if virtualenv.exists else self.open_source_virtualenv()
        return "uv" in template.settings and "pip" not in template.packages

    def _format_pip(self, action: str, *arguments: str) -> str:
        python = f"{self.format_virtualenv_path()}/bin/python"
        if self._uses_uv():
            return shlex.join(["uv", "pip", action, "--python", python, *arguments])
        return shlex.join([python, "-m", "pip", action, "--disable-pip-version-check", *arguments])

    def _read_options(self) -> dict[str, list[str]]:
        """Return the requirements of each additional file, extra and group, by option name."""
        names = (name for name in self._list_requirement_files() if name != self.lockfile_name)
        options = {f"file:{name}": self._read_lines(name) for name in names}
        own_name = normalize_name(str(self.read_setting("project", "name")))
        tables = {"extra": ("project", "optional-dependencies"), "group": ("dependency-groups",)}
        for kind, keys in tables.items():
            for name in self.read_strings(*keys):
                lines = self.read_strings(*keys, name)
                options[f"{kind}:{name}"] = [
                    line for line in lines if normalize_name(line.partition("[")[0]) != own_name
                ]
        return options

    def _select_requirements(self, options: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the requirements files to install, and the other requirements of `options`."""
        file_names = [self.lockfile_name] if (self.directory / self.lockfile_name).exists() else []
        requirements = []
        for option, lines in self._read_options().items():
            if option in options and option.startswith("file:"):
                file_names.append(option.removeprefix("file:"))
            elif option in options:
                requirements += lines
        return file_names, requirements

    def _list_requirement_files(self) -> list[str]:
        names = [name for name in list_directory(self.directory) if "requirements" in name]
        names += (
            f"requirements/{name}" for name in list_directory(self.directory / "requirements")
        )
        return sorted(name for name in names if name.endswith(".txt"))

    def _read_lines(self, *names: str) -> list[str]:
        return [line for lines in self._read_requirement_files(*names).values() for line in lines]

    def _read_requirement_files(self, *names: str) -> dict[str, list[str]]:
        """Return the lines of the files `names`, and of each file that they include."""
        files: dict[str, list[str]] = {}
        queue = list(names)
        for name in (name for name in queue if name not in files):
            data = read_bytes(self.directory / name)
            # `pip freeze >` in PowerShell writes UTF-16, which pip accepts.
            encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            files[name] = []
            for line in re.sub(r"\\\r?\n", " ", data.decode(encoding, "replace")).splitlines():
                line = re.sub(r"(^|\s)#.*|\s--hash.*", "", line).strip()
                if include := re.fullmatch(r"(?:-r|--requirement)[ =]*(.+)", line):
                    queue.append(os.path.normpath(os.path.join(os.path.dirname(name), include[1])))
                elif line:
                    files[name].append(line)
        return files


class Conda(Pip):
    """conda, mamba and micromamba. Each worktree gets a prefix of its own from environment.yml.

    The project's own packages are installed with pip, if the source's environment has them.
    """

    manager = "conda"
    can_be_copied = False

    def __init__(self, checkout: Path, source: Path, root: str, environment_file: str) -> None:
        super().__init__(checkout, source, root)
        self._environment_file = environment_file
        self.config_names = (environment_file, ".condarc")

    def declares_dependencies(self) -> bool:
        return True

    def read_dependency_names(self) -> set[str]:
        """Return the name of each conda or pip package in environment.yml."""
        text = re.sub("#.*", "", self.read_file(self._environment_file))
        section = re.search(r"(?m)^dependencies:(.*(?:\n(?:[ -].*)?)*)", text)
        # A list item, with an optional channel.
        pattern = r"""(?m)(?:^ *- +|^ *\[|, +)["']?(?:[\w-]+::)?([A-Za-z_][\w.-]*)(?![\w.+:/(-])"""
        return set(map(normalize_name, re.findall(pattern, section[1] if section else "")))

    def describe_toolchain(self, environment: Mapping[str, str]) -> str:
        program = identify_program(find_conda_program() or "conda", environment, self.checkout)
        return f"{program}\n{super().describe_toolchain(environment)}"

    def open_virtualenv(self) -> Virtualenv:
        paths = [self.directory / CONDA_PREFIX_NAME]
        if self.checkout == self.source:
            paths += self._iterate_source_prefixes()
        return Virtualenv(next((p for p in paths if (p / "conda-meta").is_dir()), paths[0]))

    def list_install_directories(self) -> list[str]:
        return [self.join_path(CONDA_PREFIX_NAME)]

    def list_installed_paths(self) -> list[str]:
        is_own = (self.directory / CONDA_PREFIX_NAME / "conda-meta").is_dir()
        return self.list_install_directories() if is_own else []

    def list_undeclared_packages(self) -> list[str]:
        return []  # Most packages of a prefix are indirect dependencies of conda packages.

    def find_install_options(self, run_query: QueryRunner) -> list[str]:
        return []

    def build_dry_run(self, options: Sequence[str]) -> None:
        return None

    def build_install_command(self, options: Sequence[str]) -> str:
        program, prefix = find_conda_program() or "conda", f"./{CONDA_PREFIX_NAME}"
        action = ["update"] if self.is_installed() else ["create"]
        if action == ["create"] or os.path.basename(program) != "conda":
            action.append("--yes")
        arguments = ["env", *action, "--prefix", prefix, "--file", self._environment_file]
        commands = [
            shlex.join([program, *arguments]),
            f"echo '*' > {prefix}/.gitignore",
            f"(cd {prefix} && pwd -P > {CONDA_ORIGIN_FILE_NAME})",
        ]
        if self.list_local_installs():
            pip = [f"{prefix}/bin/python", "-m", "pip", "install"]
            commands.append(shlex.join([*pip, *self.list_local_arguments()]))
        return " && ".join(commands)

    def _iterate_source_prefixes(self) -> Iterator[Path]:
        yield from (self.directory / name for name in sorted(list_directory(self.directory)))
        active = os.environ.get("CONDA_PREFIX", "")
        text = self.read_file(self._environment_file)
        if setting := re.search(r"""(?m)^name: *["']?([\w.-]+)""", text):
            # conda and mamba register every environment in this file.
            registered = read_text(Path.home() / ".conda/environments.txt").splitlines()
            yield from (Path(p) for p in (active, *registered) if Path(p).name == setting[1])
        if active and not Path(active, "condabin").exists():  # The base environment has condabin.
            records = list_directory(Path(active, "conda-meta"))
            names = {normalize_name(record.rsplit("-", 2)[0]) for record in records}
            if self.read_dependency_names() <= names.union(Virtualenv(Path(active)).packages):
                yield Path(active)


def find_conda_program() -> str | None:
    """Return the manager to run. The shell functions of conda and mamba export its path."""
    exported = (os.environ.get(name) for name in ("MAMBA_EXE", "CONDA_EXE"))
    on_path = (name for name in ("mamba", "micromamba", "conda") if shutil.which(name))
    return next(filter(None, exported), None) or next(on_path, None)


def detect_python_projects(
    checkout: Path, source: Path, marker_files: MarkerFiles
) -> list[PythonProject]:
    """Return the projects. A member or path dependency of a uv project belongs to that one."""
    projects: list[PythonProject] = []
    uv_directories: dict[str, list[str]] = {}
    for root, names in marker_files.items():
        candidates: list[PythonProject] = []
        if "uv.lock" in names:
            candidates.append(uv := Uv(checkout, source, root))
            uv_directories[root] = uv.list_package_directories()
        parents = list_enclosing_directories(root)
        if "poetry.lock" in names:
            candidates.append(Poetry(checkout, source, root))
        elif not candidates and any(root in uv_directories.get(p, ()) for p in parents):
            continue
        elif not names.issubset(_CONDA_FILE_NAMES):  # pip may be in use beside uv.lock.
            candidates.append(Pip(checkout, source, root))
        project = select_package_manager(candidates) if candidates else None
        for name in names.intersection(_CONDA_FILE_NAMES):
            conda = Conda(checkout, source, root, name)
            if _is_conda_preferred(conda, project):
                project = conda
        if project:
            projects.append(project)
    return projects


def _is_conda_preferred(conda: Conda, alternative: PythonProject | None) -> bool:
    """Many projects have an environment.yml only for their documentation, or for some users."""
    if not conda.read_dependency_names() or list_virtualenv_names(conda.source / conda.root):
        return False
    if any(conda.for_checkout(path).is_installed() for path in (conda.source, conda.checkout)):
        return True
    is_only_declaration = alternative is None or not alternative.declares_dependencies()
    return is_only_declaration and conda.root == "." and find_conda_program() is not None


def _select_options(
    candidates: Sequence[str],
    list_changes: Callable[[Sequence[str]], tuple[list[str], list[str]] | None],
) -> list[str]:
    """Return each candidate with which an exact sync would remove fewer packages and add no other.

    `list_changes` asks the manager for the names that it would install and those that it would
    remove. A package in another version is in both lists. None means that the options conflict.
    """
    selected: list[str] = []
    changes = list_changes(selected) if candidates else None
    for option in candidates:
        if not changes or not changes[1]:
            break
        if new_changes := list_changes([*selected, option]):
            (added, removed), (new_added, new_removed) = changes, new_changes
            has_missing_names = set(new_added) - set(new_removed) - set(added)
            if not has_missing_names and set(removed) - set(new_removed):
                selected.append(option)
                changes = new_changes
    return selected
