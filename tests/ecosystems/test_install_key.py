import json
import os

import pytest

from tests.ecosystems.helpers import detect_project
from worktree_tools.ecosystems.build_tools import CustomProject
from worktree_tools.ecosystems.registry import detect_projects
from worktree_tools.ecosystems.toolchain import identify_program

PACKAGE = {
    "scripts": {"postinstall": "patch-package", "test": "true"},
    "workspaces": ["packages/*"],
    "patchedDependencies": {"left@1.0.0": "fixes/left.patch"},
}
NPM = {
    "package.json": json.dumps(PACKAGE),
    "package-lock.json": "{}\n",
    "packages/a/package.json": "{}",
    "fixes/left.patch": "+one\n",
    ".npmrc": "audit=false\n//localhost/:_authToken=one\n",
}
PYPROJECT = '[project]\nname = "app"\n[build-system]\nrequires = []\n'
PIP = {
    "requirements.txt": "-r config/base.in\n-c config/pins.in\n-e ./library\n",
    "config/base.in": "left\n",
    "config/pins.in": "left==1.0\n",
    "library/setup.cfg": "",
    "pyproject.toml": PYPROJECT,
}


def compute_key(checkout, source=None):
    paths = checkout.run_git("ls-files", ":!library").splitlines()
    (project,) = detect_projects(checkout.path, paths, source and source.path)
    return project.compute_input_digest()


@pytest.mark.parametrize(
    ("files", "changes"),
    [
        (NPM, {"package-lock.json": '{"packages": {}}'}),
        (NPM, {"packages/a/package.json": '{"dependencies": {"left": "1"}}'}),
        (NPM, {"fixes/left.patch": "+two\n"}),
        (NPM, {"patches/deep+1.0.0.patch": "+one\n"}),
        (NPM, {".npmrc": "install-strategy=linked\n"}),
        (NPM, {".nvmrc": "24\n"}),
        (NPM, {".tool-versions": "nodejs 24\n"}),
        (PIP, {"config/base.in": "left\nextra\n"}),
        (PIP, {"config/pins.in": "left==2.0\n"}),
        (PIP, {"library/setup.cfg": "[options]\ninstall_requires = extra\n"}),
        (
            PIP | {"requirements.txt": "./wheels/a.whl\n", "wheels/a.whl": "1"},
            {"wheels/a.whl": "2"},
        ),
        (PIP | {"pyproject.toml": 'file = ["a.in"]\n', "a.in": "left"}, {"a.in": "deep"}),
        (PIP, {".python-version": "3.11\n"}),
        (PIP, {"new_package/__init__.py": ""}),
    ],
    ids=lambda files: next(iter(files)),
)
def test_install_key_changes_with_each_input(repo, files, changes):
    repo.commit(files)
    key = compute_key(repo)
    repo.commit(changes)
    assert compute_key(repo) != key


@pytest.mark.parametrize(
    ("files", "changes"),
    [
        (NPM, {"package.json": json.dumps(PACKAGE | {"description": "new"}, indent=2)}),
        (NPM, {"package.json": json.dumps(PACKAGE).replace('"true"', '"vitest"')}),
        (NPM, {".npmrc": "audit=false\n//localhost/:_authToken=two\n"}),
        (NPM, {"package-lock.json": "\ufeff{}\r\n"}),
        (PIP, {"pyproject.toml": PYPROJECT + "[tool.ruff]\nfix = true\n"}),
    ],
    ids=lambda files: next(iter(files)),
)
def test_install_key_is_equal_in_worktree_after_unrelated_change(repo, files, changes):
    repo.commit(files)
    worktree = repo.add_worktree("task")
    worktree.commit(changes)
    assert compute_key(worktree, repo) == compute_key(repo)


def test_program_identity_changes_with_executable_and_with_version_behind_shim(tmp_path, home):
    shim = home / ".pyenv/shims/python3"
    shim.parent.mkdir(parents=True)
    shim.touch(0o755)
    environment = {"PATH": str(shim.parent), "HOME": str(home)}
    identities = set()
    for path, text in ((shim, "a"), (shim, "longer"), (home / ".pyenv/version", "3.14")):
        path.write_text(text)
        identities.add(identify_program("python3", environment, tmp_path / "app"))
    assert len(identities) == 3
    assert identify_program("absent", environment, tmp_path / "app") == ""


def test_custom_project_key_covers_globs_directories_and_command(repo):
    def compute_custom_key(command="make"):
        project = CustomProject(
            repo.path, repo.path, path="deps", inputs=["*.lock", "specs"], command=command
        )
        return project.compute_input_digest()

    keys = {compute_custom_key(), compute_custom_key("make all")}
    for name in ("a.lock", "specs/nested/b", "deps/output", "unrelated"):
        repo.write_files({name: "content"})
        keys.add(compute_custom_key())
    assert len(keys) == 4


@pytest.mark.parametrize(
    "files",
    [
        {"Cargo.toml": '[dependencies]\na = { path = "../shared/crates/a" }\n'},
        {"package.json": '{"dependencies": {"a": "link:../shared", "b": "file:./b"}}'},
        {"requirements.txt": "-e ../shared[test]\n./local\n"},
        {"uv.lock": "", "pyproject.toml": '[tool.uv.sources]\na = { path = "../shared/a" }\n'},
        {"poetry.lock": "", "pyproject.toml": 'a = { develop = true, path = "../shared" }\n'},
        {"composer.json": '{"repositories": {"a": {"type": "path", "url": "../shared/*"}}}'},
        {"Gemfile": 'gem "a", path: "../shared"\n'},
        {"web/go.mod": "module a\nreplace b => ../../shared\nreplace c => ../c\n"},
        {"settings.gradle": 'includeBuild("../shared")\n'},
    ],
    ids=lambda files: next(iter(files)),
)
def test_external_path_dependency_is_listed_by_outermost_directory(repo, files):
    repo.commit(files)
    assert detect_project(repo).list_external_path_dependencies() == ["../shared"]


def test_named_pipe_as_manager_config_is_not_opened(repo):
    repo.commit({"package.json": "{}"})
    key = compute_key(repo)
    os.mkfifo(repo / ".npmrc")
    assert compute_key(repo) == key
