"""A Python outside the worktree imports the checked code, whichever checkout it has installed."""

import os
import sys

import pytest

from tests.support import Checkout

MODULE = "src/value/__init__.py"
# The forms in which build backends install a project as editable. {src} is its source directory.
EDITABLE_INSTALLS = {
    "path": {"app.pth": "{src}\n"},
    "finder": {
        "app.pth": "import app_finder\n",
        "app_finder.py": """if True:
            import importlib.util, os, sys
            class Finder:
                @classmethod
                def find_spec(cls, name, path=None, target=None):
                    if os.path.exists(file := "{src}/" + name + "/__init__.py"):
                        return importlib.util.spec_from_file_location(name, file)
            sys.meta_path.append(Finder)
        """,
    },
}


@pytest.fixture
def site_packages(unconfigured_project, home, monkeypatch):
    """That of a pyenv version whose shim provides `run-tests`, which the project never declares."""
    project, root = unconfigured_project, Checkout(home / ".pyenv")
    project.run(sys.executable, "-m", "venv", "--without-pip", root / "versions/app")
    script = f'#!/bin/sh\nexec "{root.path}/versions/app/bin/python" -B -c "$1"\n'
    root.write_files({"shims/run-tests": script})
    (root / "shims/run-tests").chmod(0o755)
    monkeypatch.setenv("PATH", f"{root / 'shims'}:{os.environ['PATH']}")
    project.write_files({MODULE: "OK = True\n"})
    project.configure_commands("run-tests 'import value; assert value.OK' 2>/dev/null")
    return Checkout(next(root.path.glob("versions/app/lib/python*/site-packages")))


def install_editable(site_packages, form, checkout):
    files = EDITABLE_INSTALLS[form]
    site_packages.write_files({name: files[name].format(src=checkout / "src") for name in files})


@pytest.mark.parametrize("form", EDITABLE_INSTALLS)
def test_tool_behind_shim_imports_merged_tree(unconfigured_project, site_packages, form):
    project = unconfigured_project
    install_editable(site_packages, form, project)
    project.create_branch("breaks", {MODULE: "OK = False\n"})
    project.create_branch("deletes", {MODULE: None})
    project.create_branch("adds", {MODULE: "from .new import OK", "src/value/new.py": "OK = 1"})
    reasons = [project.merge_for_reasons(name)[0] for name in ("breaks", "deletes", "adds")]
    assert reasons == ["checks-failed", "checks-failed", None]


def test_check_command_ignores_sibling_that_is_installed(unconfigured_project, site_packages):
    own, sibling = map(unconfigured_project.add_worktree, ("own", "sibling"))
    install_editable(site_packages, "path", sibling)
    own.write_files({MODULE: "OK = False\n"})
    assert own.run_json("check", status=1)["reason"] == "checks-failed"
    sibling.run_wtt("check")


def test_existing_sitecustomize_and_search_path_are_kept(
    unconfigured_project, site_packages, tmp_path
):
    site_packages.write_files({"sitecustomize.py": "OK = True\n"})
    Checkout(tmp_path).write_files({"library/value.py": "from sitecustomize import OK\n"})
    unconfigured_project.run_wtt("check", env={"PYTHONPATH": str(tmp_path / "library")})


@pytest.mark.parametrize("form", EDITABLE_INSTALLS)
def test_check_that_replaces_pythonpath_cannot_pass_on_another_checkout(
    unconfigured_project, site_packages, form, monkeypatch
):
    project, python = unconfigured_project, site_packages.path.parents[2] / "bin/python"
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    install_editable(site_packages, form, project)
    project.configure_commands(f"PYTHONPATH=tests {python} -c 'import value; assert value.OK'")
    project.create_branch("breaks", {MODULE: "OK = False\n"})
    result = project.run_wtt("merge", "breaks", status=1)
    assert f"imported {project / MODULE}" in result.stdout + result.stderr
    project.configure_commands(f"PYTHONPATH=tests:$PYTHONPATH {python} -c 'import value'")
    assert project.merge_for_reasons("breaks") == [None]
