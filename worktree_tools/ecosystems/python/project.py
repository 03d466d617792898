"""What pip, uv and Poetry share: comparing a virtual environment with the requirements."""

import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.ecosystems.parsing import READ_ERRORS, Table, call_or_default, parse_toml
from worktree_tools.ecosystems.python.build_backend import (
    has_build_step,
    serialize_install_settings,
)
from worktree_tools.ecosystems.python.checks import list_check_commands
from worktree_tools.ecosystems.python.requirements import (
    DependencyGroup,
)
from worktree_tools.ecosystems.python.virtualenv import (
    SEED_PACKAGES,
    LocalInstall,
    Virtualenv,
    list_site_packages,
    list_virtualenv_names,
    normalize_name,
)
from worktree_tools.ecosystems.python.virtualenv_project import VirtualenvProject


class InstallPlan(NamedTuple):
    virtualenv: Virtualenv  # The environment to install into, which may not exist.
    template: Virtualenv  # The one whose interpreter, groups and local packages it should have.
    groups: Sequence[DependencyGroup] = ()
    local_installs: Sequence[LocalInstall] = ()  # With their directories in this checkout.
    removed_names: Sequence[str] = ()
    reinstalled_names: Sequence[str] = ()

    def list_optional_arguments(self) -> list[str]:
        return [argument for g in self.groups if not g.is_default for argument in g.arguments]


class PythonProject(VirtualenvProject):
    @abstractmethod
    def build_install_command(self, plan: InstallPlan) -> str: ...

    def list_manifest_names(self) -> list[str]:
        return [self.lockfile_name, "pyproject.toml", "setup.cfg", "setup.py", ".python-version"]

    def read_pyproject(self) -> Table:
        return parse_toml(self.read_file("pyproject.toml"))

    def list_manifest_paths(self) -> list[str]:
        paths = [*super().list_manifest_paths(), *map(self.join_path, self.list_manifest_names())]
        directories: list[str] = call_or_default(
            lambda: list(self.iterate_path_dependencies()), list
        )
        for directory in (
            d for d in directories if not d.startswith(("/", "..")) and d != self.root
        ):
            paths += (f"{directory}/{name}" for name in ("pyproject.toml", "setup.cfg", "setup.py"))
        return paths

    def read_install_input(self, path: str) -> bytes:
        if os.path.basename(path) == "pyproject.toml":
            return serialize_install_settings(self.checkout / path)
        return super().read_install_input(path)

    def describe_toolchain(self, environment: Mapping[str, str]) -> str:
        plan = self.plan_clean_install()
        interpreter = (
            os.path.realpath(plan.template.path / "bin/python") if plan.template.exists else ""
        )
        selection = [
            *(plan.virtualenv.path.name, interpreter, plan.template.python_version),
            *plan.list_optional_arguments(),
            *(f"{install.name} {install.is_editable}" for install in plan.local_installs),
        ]
        return "\n".join([super().describe_toolchain(environment), *selection])

    def list_input_paths(self) -> list[str]:
        virtualenv = self.open_virtualenv()
        paths = [f"{virtualenv.path}/pyvenv.cfg", *list_site_packages(virtualenv.path)]
        with suppress(*READ_ERRORS):
            for install in virtualenv.iterate_local_installs(self.checkout):
                paths += install.iterate_import_paths()
                paths += (original for _, original in install.iterate_copies())
        return [*super().list_input_paths(), *(os.path.relpath(p, self.checkout) for p in paths)]

    def list_undeclared_packages(self) -> list[str]:
        virtualenv = self.open_virtualenv()
        with suppress(*READ_ERRORS):
            names = self.list_provided_names(
                self._plan_install(virtualenv, virtualenv, self.checkout)
            )
            declared = virtualenv.add_indirect_dependencies(names) | SEED_PACKAGES
            return sorted(virtualenv.packages.keys() - declared)
        return []

    def list_provided_names(self, plan: InstallPlan) -> set[str]:
        """Return the packages that `plan` requests, without those that only they require."""
        requirement_set = self.read_requirements(plan.template)
        defaults = (group for group in requirement_set.groups if group.is_default)
        requirements = requirement_set.list_requirements([*plan.groups, *defaults])
        return {r.name for r in requirements} | {install.name for install in plan.local_installs}

    def find_mismatch(self) -> str | None:
        virtualenv = self.open_virtualenv()
        requirements = self.read_requirements(virtualenv)
        if reason := self.find_interpreter_mismatch(virtualenv, requirements.python_specifier):
            return reason
        plan = self._plan_install(virtualenv, virtualenv, self.checkout)
        origin = self.lockfile or "the project"
        for requirement in requirements.list_requirements(plan.groups):
            name = requirement.name
            if name not in virtualenv.packages:
                return f"{origin} requires {name}, which is not installed"
            if not requirement.is_satisfied(virtualenv):
                actual = virtualenv.packages[name].version
                expected = requirement.commit or requirement.specifier.removeprefix("==")
                return f"{name} {actual} is installed, but {origin} requires {expected}"
        for name in plan.removed_names:
            return f"{name} is installed but is no longer in {origin}"
        for name in plan.reinstalled_names:
            return f"the installed copy of {name} differs from its source directory"
        if not virtualenv.exists and self.open_source_virtualenv().exists:
            return f"{self.list_install_directories()[0]} is not installed"
        return self._find_missing_script(virtualenv)

    def build_update_command(self) -> str:
        virtualenv = self.open_virtualenv()
        if not virtualenv.exists:
            return self.build_install_command(self.plan_clean_install())
        return self.build_install_command(
            self._plan_or_default(virtualenv, virtualenv, self.checkout)
        )

    def build_clean_install_command(self) -> str | None:
        plan = self.plan_clean_install()
        is_needed = plan.template.exists or self.declares_dependencies()
        return self.build_install_command(plan) if is_needed else None

    def build_lifecycle_command(self) -> str | None:
        virtualenv = self.open_virtualenv()
        plan = self._plan_or_default(virtualenv, virtualenv, self.checkout)
        names = [
            *plan.reinstalled_names,
            *(
                i.name
                for i in plan.local_installs
                if has_build_step(Path(i.directory)) or not i.has_same_modules()
            ),
        ]
        plan = plan._replace(reinstalled_names=sorted(set(names)))
        return self.build_install_command(plan) if names else None

    def plan_clean_install(self) -> InstallPlan:
        name = os.path.basename(self.list_install_directories()[0])
        virtualenv = Virtualenv(self.directory / name)
        virtualenv.exists = False
        return self._plan_or_default(virtualenv, self.open_source_virtualenv(), self.source)

    def propose_checks(self) -> list[str]:
        return [self.format_run_command(command) for command in self._list_check_commands()]

    def propose_setup_commands(self) -> list[str]:
        """Install the checks' tools that the project does not declare, since a clone lacks them."""
        plan = self.plan_clean_install()
        provided: set[str] = call_or_default(lambda: self.list_provided_names(plan), set)
        tools = {command.split()[0] for command in self._list_check_commands()} - {"python"}
        tools -= plan.template.add_indirect_dependencies(provided)
        python = f"./{plan.virtualenv.path.name}/bin/python"
        uses_uv = self.manager == "uv" or "uv" in plan.template.settings
        command = (
            ["uv", "pip", "install", "--python", python]
            if uses_uv
            else [python, "-m", "pip", "install"]
        )
        return [shlex.join([*command, *sorted(tools)])] if tools else []

    def format_run_command(self, command: str) -> str:
        """Return a shell command that runs the tool `command` in the project's environment."""
        if names := list_virtualenv_names(self.directory):
            return f"{shlex.quote(names[0])}/bin/{command}"
        if self.root != "." and self.is_installed():
            return f".venv/bin/{command}"
        # This also runs in the main checkout, and a worktree's own environment is first on PATH.
        return re.sub(
            r"^(python )?", lambda match: "python3 " if match[1] else "python3 -m ", command
        )

    def _list_check_commands(self) -> list[str]:
        manifests = "\n".join(map(self.read_file, self.list_manifest_names()))
        return list_check_commands(self.directory, manifests, self.open_virtualenv())

    def _plan_or_default(
        self, virtualenv: Virtualenv, template: Virtualenv, origin: Path
    ) -> InstallPlan:
        # The installer explains a damaged file better than we can.
        return call_or_default(
            lambda: self._plan_install(virtualenv, template, origin),
            lambda: InstallPlan(virtualenv, template),
        )

    def _plan_install(
        self, virtualenv: Virtualenv, template: Virtualenv, origin: Path
    ) -> InstallPlan:
        """Plan to make `virtualenv` like `template`, which belongs to the checkout `origin`."""
        requirements = self.read_requirements(template)
        if not template.exists:
            return InstallPlan(virtualenv, template, requirements.select_development_groups())
        locked_names = requirements.locked_names
        installs = [
            install._replace(directory=str(directory))
            for install in template.iterate_local_installs(origin)
            if (directory := self.checkout / os.path.relpath(install.directory, origin)).is_dir()
            # With a lockfile, an install covers only the locked packages and the project itself.
            and (
                locked_names is None or install.name in locked_names or directory == self.directory
            )
        ]
        plan = InstallPlan(virtualenv, template, requirements.select_groups(template), installs)
        if template is not virtualenv:
            return plan
        return plan._replace(
            removed_names=requirements.list_removed_names(virtualenv),
            reinstalled_names=[install.name for install in installs if install.is_outdated()],
        )

    def _find_missing_script(self, virtualenv: Virtualenv) -> str | None:
        """A script that a branch adds exists only after the project is installed again."""
        pyproject = self.read_pyproject()
        if get_project_name(pyproject) in virtualenv.packages:
            for name in pyproject.get_table("project", "scripts"):
                if not (virtualenv.path / "bin" / name).exists():
                    return f"the project's command `{name}` is not installed"
        return None


def get_project_name(pyproject: Table) -> str:
    name = pyproject.get_table("project").get_string("name")
    return normalize_name(name or pyproject.get_table("tool", "poetry").get_string("name"))
