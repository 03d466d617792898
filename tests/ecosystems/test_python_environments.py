"""Interpreters, build steps and environments outside the project, with the real tools."""

import os
import sys

import pytest

from tests.ecosystems.helpers import (
    assert_gate_separates_branches,
    commit_on_branch,
    create_ready_worktree,
    detect_project,
    find_stale_reason,
    initialize_config,
    list_retained_paths,
)
from tests.ecosystems.test_python import CODE, build_pyproject
from tests.support import Checkout, require_program, run_program
from worktree_tools.ecosystems.environment import isolate_environment

MODULE = "src/app/__init__.py"


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """Poetry's scripts and conda do not support a path that contains a space."""
    monkeypatch.setenv("POETRY_KEYRING_ENABLED", "false")
    repo = Checkout.init(tmp_path / "app")
    repo.write_files({MODULE: CODE.format("original"), ".gitignore": "__pycache__/\n*.egg-info/\n"})
    return repo


def run_in_environment(worktree, command):
    return worktree.run_shell(f'eval "$(wtt env)"; {command}').stdout


@pytest.mark.parametrize("location", ["active", "virtualenvwrapper", "pyenv", "poetry", "redirect"])
def test_project_with_external_environment_gets_own_one(
    repo, registry, home, monkeypatch, location
):
    monkeypatch.setenv("UV_EXTRA_INDEX_URL", f"{registry}/simple")
    monkeypatch.setenv("PYENV_ROOT", str(home / ".pyenv"))
    repo.write_files(build_pyproject(registry, "poetry" if location == "poetry" else "hatchling"))
    if location == "poetry":
        repo.run_shell(f"{require_program('poetry')} install --with docs")
    else:
        directories = {
            "active": "envs",
            "redirect": "envs",
            "virtualenvwrapper": ".virtualenvs",
            "pyenv": ".pyenv/versions",
        }
        virtualenv = home / directories[location] / "work"
        repo.run_shell(f"uv venv -q {virtualenv}; uv pip install -qp {virtualenv} -e . docs")
        if location == "active":
            monkeypatch.setenv("VIRTUAL_ENV", str(virtualenv))
            monkeypatch.setenv("PATH", str(virtualenv / "bin"), os.pathsep)
        elif location == "redirect":
            repo.write_files({".venv": f"{virtualenv}\n", ".git/info/exclude": ".venv\n"})
        elif location == "pyenv":
            repo.write_files({".python-version": "work\n"})
        else:
            (virtualenv / ".project").write_text(f"{repo.path}\n")
    repo.configure('[merge]\nchecks = ["app"]')
    assert find_stale_reason(repo) is None

    worktree = create_ready_worktree(repo, "task", expect_install=True)
    worktree.write_files({MODULE: CODE.format("changed")})
    assert run_in_environment(worktree, "app; docs") == f"changed 1.0\n{worktree.path}/.venv\n"
    if location == "active":
        assert_gate_separates_branches(repo, {MODULE: "raise SystemExit(1)\n"})
        assert repo.run_shell("app").stdout == "original 1.0\n"
    worktree.commit({"src/app.egg-info/PKG-INFO": ""})
    worktree.run_shell("echo '# mine' >>.venv/bin/activate.fish")
    assert list_retained_paths(repo, worktree) == [".venv/bin/activate.fish"]


@pytest.mark.parametrize("setup_command", [None, ".venv/bin/left"])
def test_setup_command_runs_after_install(repo, registry, home, monkeypatch, setup_command):
    monkeypatch.setenv("UV_EXTRA_INDEX_URL", f"{registry}/simple")
    repo.commit({"requirements.txt": "left\n", "test_app.py": "def test_app(): import left\n"})
    virtualenv, packages = home / ".virtualenvs/work", "left" if setup_command else "left pytest"
    repo.run_shell(f"uv venv -q {virtualenv}; uv pip install -qp {virtualenv} {packages}")
    (virtualenv / ".project").write_text(f"{repo.path}\n")
    if setup_command:
        repo.configure(f'[worktree]\nsetup = ["{setup_command}"]')
    else:
        assert "install" in repo.run_json("init")["setup"][0]
        repo.commit()
    worktree = create_ready_worktree(repo, "task", expect_install=True)
    worktree.run_shell(".venv/bin/left" if setup_command else ".venv/bin/pytest")


def test_conda_project_gets_own_prefix(repo, registry, home, monkeypatch):
    require_program("micromamba")
    monkeypatch.setenv("MAMBA_ROOT_PREFIX", str(home / "mamba"))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{registry}/simple")
    environment_file = (
        "name: work\nchannels: [conda-forge]\ndependencies:\n  - python=3.14\n  - pip\n"
    )
    repo.write_files(build_pyproject(registry, "hatchling") | {"environment.yml": environment_file})
    prefix = home / "mamba/envs/work"
    repo.run_shell(f"micromamba create -qyf environment.yml; {prefix}/bin/pip install -qe .")
    repo.commit()
    monkeypatch.setenv("CONDA_PREFIX", str(prefix))
    monkeypatch.setenv("PATH", str(prefix / "bin"), os.pathsep)
    assert (detect_project(repo).manager, find_stale_reason(repo)) == ("conda", None)

    worktree = create_ready_worktree(repo, "task", expect_install=True)
    worktree.write_files({MODULE: CODE.format("changed")})
    output = run_in_environment(worktree, 'app; echo "$CONDA_PREFIX"')
    assert output == f"changed 1.0\n{worktree.path}/.conda\n"
    assert repo.run_shell("app").stdout == "original 1.0\n"

    worktree.commit({"environment.yml": f"{environment_file}  - six  # A comment, with a comma.\n"})
    assert worktree.run_json("setup")["ready"]
    run_in_environment(worktree, "python -c 'import six'")
    worktree.write_files({".conda/notes.txt": "mine"})
    worktree.commit()
    assert list_retained_paths(repo, worktree) == [".conda/notes.txt"]


def test_isolation_removes_outside_virtualenv_from_path(repo, tmp_path):
    repo.write_files({"api/.venv/pyvenv.cfg": ""})
    outside = tmp_path / "outside"
    environment = {"VIRTUAL_ENV": str(outside), "PATH": f"{outside}/bin:/usr/bin"}
    environment["UV_PROJECT_ENVIRONMENT"] = str(outside)
    assert isolate_environment(environment, repo.path, tmp_path / "cache") == {
        "VIRTUAL_ENV": f"{repo.path}/api/.venv",
        "PATH": f"{repo.path}/api/.venv/bin:/usr/bin",
    }


@pytest.mark.parametrize("install", ["uv sync -q", "uv venv -q; uv pip install -qe ."])
def test_python_version_of_branch_is_installed(repo, registry, monkeypatch, install):
    monkeypatch.setenv("UV_EXTRA_INDEX_URL", f"{registry}/simple")
    version = run_program("/usr/bin/python3", "-V", cwd="/").stdout.split()[1].rpartition(".")[0]
    assert not sys.version.startswith(version)
    repo.write_files(build_pyproject(registry, "hatchling"))
    repo.run_shell(install)
    repo.commit()
    commit_on_branch(repo, "task", {".python-version": f"{version}\n"})
    worktree = create_ready_worktree(repo, "task", expect_install=True)
    assert f"Python {version}." in worktree.run_shell(".venv/bin/python -V").stdout
    assert worktree.run_shell(".venv/bin/app").stdout == "original 1.0\n"


def test_first_uv_run_does_not_rebuild_project(repo, registry):
    repo.write_files(build_pyproject(registry, "uv"))
    repo.run_shell("uv sync -q")
    repo.commit()
    result = create_ready_worktree(repo, "task").run_shell("uv run app")
    assert (result.stdout, result.stderr) == ("original 1.0\n", "")


def test_extension_module_is_built_from_source_of_worktree(repo):
    require_program("gcc")
    source = (
        '#include <Python.h>\nstatic PyModuleDef m = {{PyModuleDef_HEAD_INIT, "native", "{}"}};\n'
        "PyMODINIT_FUNC PyInit_native(void) {{ return PyModule_Create(&m); }}\n"
    )
    script = (
        "from setuptools import Extension, setup\n"
        "extensions = [Extension('app.native', ['n.c'])]\n"
        "setup(name='app', package_dir={'': 'src'}, ext_modules=extensions)"
    )
    repo.commit(
        {
            "setup.py": script,
            "n.c": source.format("original"),
            ".gitignore": "*.so\nbuild/\n*.egg-info/\n",
        }
    )
    repo.run_shell("uv venv -q; uv pip install -qe .")
    commit_on_branch(repo, "task", {"n.c": source.format("changed")})
    worktree = create_ready_worktree(repo, "task", expect_install=True)
    command = ".venv/bin/python -Bc 'import app.native as n; print(n.__doc__)'"
    assert worktree.run_shell(command).stdout == "changed\n"
    assert repo.run_shell(command).stdout == "original\n"


def test_init_uses_virtualenv_that_pip_installed_beside_uv_lockfile(repo, registry):
    repo.commit({"uv.lock": "", "tests/test_app.py": "import unittest\n"})
    repo.run_shell(
        f"uv venv -q; {sys.executable} -m pip --python .venv install -qi {registry}/simple deep"
    )
    (repo / ".venv/pyvenv.cfg").write_text("version = 3.15.0\n")
    assert initialize_config(repo) == [".venv/bin/python -m unittest discover -s tests"]


@pytest.mark.parametrize("install", [None, "uv venv -q; uv pip install -q pytest"])
def test_proposed_pytest_check_runs_whether_declared_or_only_installed(repo, install):
    repo.write_files({"test_app.py": "def test_app(): pass\n", "requirements.txt": "iniconfig\n"})
    if install:
        repo.run_shell(install)
    else:
        repo.write_files({"requirements-dev.txt": "pytest\n"})
    repo.commit()
    assert initialize_config(repo) == [".venv/bin/pytest" if install else "python3 -m pytest"]
    assert_gate_separates_branches(repo, {"test_app.py": "def test_app(): assert False\n"})
