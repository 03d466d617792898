import pytest

from tests.ecosystems.registry import serve_registry
from tests.merge.managers import Npm, Uv, write_dependencies
from tests.merge.projects import Project


@pytest.fixture
def unconfigured_project(repo, home):
    project = Project(repo, home)
    yield project
    project.kill_callers()


@pytest.fixture
def project(unconfigured_project):
    return unconfigured_project.configure_check()


@pytest.fixture(scope="module")
def registry():
    with serve_registry() as url:
        yield url


@pytest.fixture(params=[Npm, Uv])
def manager(request, home, registry, monkeypatch):
    return request.param(registry, monkeypatch)


@pytest.fixture
def installed_project(unconfigured_project, manager):
    """A project with the package `left` installed, whose check is the script `test.sh`."""
    project = unconfigured_project
    write_dependencies(project, manager, {"left": 1})
    project.run_shell(manager.locked_install_command)
    project.write_files({"test.sh": "true\n", ".gitignore": "node_modules/\n.venv/\ndist/\n"})
    return project.configure_commands("sh -e test.sh")
