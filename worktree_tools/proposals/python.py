"""Proposals for a Python project: its linter, its tests in each member, and its migrations."""

import posixpath
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from worktree_tools.ecosystems.parsing import Table, call_or_default, parse_toml, read_text
from worktree_tools.ecosystems.python.environments import (
    iterate_dedicated_environments,
    list_virtualenv_names,
)
from worktree_tools.proposals.base import Directory, Proposal

_MANIFEST = (
    r"pyproject\.toml|setup\.(py|cfg)|environment\.ya?ml|[^/]*requirements[^/]*(/[^/]+)?\.txt"
)
_TEST_FILE = r"(.*/)?(test_[^/]*|[^/]*_test|tests)\.py"


class _PythonProject:
    """One environment, which the members of a uv workspace share."""

    def __init__(self, root: Directory, manager: str) -> None:
        self.root, self.manager = root, manager
        self.virtualenv_names = list_virtualenv_names(root.path)
        prefixes = [root.path / name for name in self.virtualenv_names]
        prefixes += iterate_dedicated_environments(root.path)
        self.prefix: Path | None = next((p for p in prefixes if (p / "bin").is_dir()), None)
        self.used_tools: set[str] = set()
        self.members = root.list_members("pyproject.toml", call_or_default(self._read_globs, list))

    def is_declared(self, package: str, directory: Directory) -> bool:
        """Return whether a manifest names `package` or one of its plugins, such as pytest-cov."""
        text = _read_manifests(directory) + _read_manifests(self.root)
        return re.search(rf"""(?mi)(^|["' ]){package}(?![\w.])""", text) is not None

    def is_available(self, tool: str, directory: Directory) -> bool:
        if self.prefix and (self.prefix / "bin" / tool).exists():
            return True
        # `uv run` installs a declared tool that the environment lacks.
        return (self.manager == "uv" or not self.prefix) and self.is_declared(tool, directory)

    def format_command(self, directory: Directory, command: str) -> str:
        """Return a line that runs `command` in `directory`, with the project's environment."""
        tool = command.split()[0]
        self.used_tools.add(tool)
        uses_default_name = self.virtualenv_names[:1] in ([], [".venv"])
        if self.manager == "uv" and uses_default_name:
            options: list[str] = call_or_default(lambda: _select_uv_options(directory, tool), list)
            return f"{shlex.join(['uv', 'run', '--locked', *options])} {command}"
        if self.manager == "poetry" and uses_default_name:
            return f"poetry run {command}"
        # The environment of a project at the top of a worktree is first on PATH.
        if self.manager == "conda" and self.root.name == ".":
            return command
        if (
            self.virtualenv_names
            or self.manager == "conda"
            or (self.prefix and self.root.name != ".")
        ):
            prefix = posixpath.relpath(
                f"/{self.root.name}/{self._prefix_name}", f"/{directory.name}"
            )
            return f"{shlex.quote(prefix)}/bin/{command}"
        arguments = command.removeprefix("python ")
        return f"python3 {arguments}" if tool == "python" else f"python3 -m {command}"

    def propose_tool_install(self) -> Iterator[Proposal]:
        """Install the used tools that the project does not declare, since a clone lacks them."""
        directories = (self.root, *self.members)
        tools = sorted(
            tool
            for tool in self.used_tools & {"ruff", "pytest"}
            if not any(self.is_declared(tool, directory) for directory in directories)
        )
        if tools and self.prefix:
            python = f"./{self._prefix_name}/bin/python"
            command = [python, "-m", "pip", "install"]
            if self.manager == "uv" or "\nuv = " in read_text(self.prefix / "pyvenv.cfg"):
                command = ["uv", "pip", "install", "--python", python]
            yield self.root.propose_setup(shlex.join([*command, *tools]))

    @property
    def _prefix_name(self) -> str:
        return ".conda" if self.manager == "conda" else [*self.virtualenv_names, ".venv"][0]

    def _read_globs(self) -> list[str]:
        workspace = _read_pyproject(self.root).get_table("tool", "uv", "workspace")
        exclusions = [f"!{glob}" for glob in workspace.get_strings("exclude")]
        return workspace.get_strings("members") + exclusions


def propose_python_commands(root: Directory, manager: str) -> Iterator[Proposal]:
    project = _PythonProject(root, manager)
    member_prefixes = tuple(f"{m.path.relative_to(root.path)}/" for m in project.members)
    own_paths = [path for path in root.tracked_paths if not path.startswith(member_prefixes)]
    proposals: list[Proposal] = []
    for directory in (root._replace(tracked_paths=own_paths), *project.members):
        is_configured = "[tool.ruff" in _read_manifests(directory)
        is_configured |= bool(directory.find_files(r"\.?ruff\.toml"))
        if is_configured and project.is_available("ruff", directory):
            # The project's settings may enable fixes.
            command = project.format_command(directory, "ruff check --no-fix")
            proposals.append(directory.propose_check(command))
        proposals += _propose_tests(project, directory)
        proposals += _propose_migrations(project, directory)
    yield from project.propose_tool_install()
    yield from proposals


def _propose_tests(project: _PythonProject, directory: Directory) -> Iterator[Proposal]:
    test_files, site = directory.find_files(_TEST_FILE), _find_django_site(directory)
    has_tests = test_files or "[tool.pytest" in directory.read_file("pyproject.toml")
    if site and not project.is_declared("pytest[-_]django", directory):
        yield site.propose_check(project.format_command(site, "python manage.py test --noinput"))
    elif has_tests and project.is_available("pytest", directory):
        arguments = []
        if project.members and directory.name == project.root.name:
            if not test_files:
                return
            # The members' tests run in their own directories.
            arguments = [f"--ignore={m.path.relative_to(directory.path)}" for m in project.members]
        command = project.format_command(directory, shlex.join(["pytest", *arguments]))
        yield directory.propose_check(_find_pytest_variables(directory) + command)
    else:
        for path in directory.find_files(r"(tests?|testing)/test[^/]*\.py"):
            if "unittest" in directory.read_file(path):
                command = f"python -m unittest discover -s {posixpath.dirname(path)}"
                yield directory.propose_check(project.format_command(directory, command))
                return


def _find_pytest_variables(directory: Directory) -> str:
    """Return the assignments, such as `ENV=test `, with which the project's script runs pytest."""
    for path in directory.find_files(r"Makefile|[jJ]ustfile|(scripts/)?(run[-_])?tests?\.sh"):
        pattern = r"(?m)^\s*@?((?:(?!PYTHONPATH)[A-Z_]+=[\w.-]+ )+)[\w -]*\bpytest\b"
        if match := re.search(pattern, directory.read_file(path)):
            return match[1]
    return ""


def _propose_migrations(project: _PythonProject, directory: Directory) -> Iterator[Proposal]:
    if site := _find_django_site(directory):
        command = project.format_command(site, "python manage.py migrate --noinput")
        yield site.propose_migration(command, "**/migrations/**")
    for config_path in directory.find_files(r"([^/]+/)?alembic\.ini")[:1]:
        base = directory.open_subdirectory(posixpath.dirname(config_path) or ".")
        # `alembic init` writes this template beside the directory of revisions.
        for template in base.find_files(r"(.*/)?script\.py\.mako")[:1]:
            pattern = posixpath.join(posixpath.dirname(template), "versions/**")
            yield base.propose_migration(
                project.format_command(base, "alembic upgrade head"), pattern
            )


def _find_django_site(directory: Directory) -> Directory | None:
    for path in directory.find_files(r"((?!(examples?|tests?)/)[^/]+/)?manage\.py"):
        if "django" in directory.read_file(path).lower():
            return directory.open_subdirectory(posixpath.dirname(path) or ".")
    return None


def _select_uv_options(directory: Directory, tool: str) -> list[str]:
    """Return the options of `uv run` that select `tool`, if only an optional group has it."""
    pyproject = _read_pyproject(directory)
    tables = {
        "--group": pyproject.get_table("dependency-groups"),
        "--extra": pyproject.get_table("project", "optional-dependencies"),
    }
    selections = [
        [option, name]
        for option, table in tables.items()
        for name in table
        if any(re.match(rf"{tool}\b", str(requirement)) for requirement in table.get_list(name))
    ]
    return selections[0] if selections and ["--group", "dev"] not in selections else []


def _read_pyproject(directory: Directory) -> Table:
    return parse_toml(directory.read_file("pyproject.toml"))


def _read_manifests(directory: Directory) -> str:
    """Return the text of the manifests in `directory`, without their comment lines."""
    text = "".join(f"{directory.read_file(path)}\n" for path in directory.find_files(_MANIFEST))
    return re.sub(r"(?m)^\s*#.*", "", text)
