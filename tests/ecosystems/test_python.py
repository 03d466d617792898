import json
import shutil
import sys

import pytest

from tests.ecosystems.helpers import (
    commit_on_branch,
    create_ready_worktree,
    detect_project,
    find_reference,
    find_stale_reason,
    is_ready,
    list_files_referring_to,
    list_retained_paths,
    read_logs,
    read_tree,
)
from tests.ecosystems.registry import build_wheel
from tests.support import Checkout, require_program

CODE = "def main(): import left; print({!r}, left.version)\n"
BACKENDS = {
    "uv": ("uv_build", "uv_build"),
    "poetry": ("poetry-core", "poetry.core.masonry.api"),
    "setuptools": ("setuptools", "setuptools.build_meta"),
    "hatchling": ("hatchling", "hatchling.build"),
}
INSTALL = {"uv": "uv sync", "poetry": "poetry lock; poetry install"}


def build_pyproject(
    registry, backend, requirements=("left==1.0",), docs=("docs",), extra_settings=""
):
    requires, module = BACKENDS[backend]
    index = {
        "uv": f'[[tool.uv.index]]\nurl = "{registry}/simple"\ndefault = true\n',
        "poetry": (
            f'[[tool.poetry.source]]\nname = "local"\nurl = "{registry}/simple"\n'
            "[tool.poetry.group.docs]\noptional = true\n"
        ),
    }
    text = (
        '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\n'
        f'dependencies = {json.dumps(requirements)}\nscripts = {{ app = "app:main" }}\n'
        'optional-dependencies = { fancy = ["fancy"] }\n'
        f'[dependency-groups]\ndev = ["tool"]\ndocs = {json.dumps(docs)}\n'
        f'[build-system]\nrequires = ["{requires}"]\nbuild-backend = "{module}"\n'
    )
    return {"pyproject.toml": text + index.get(backend, "") + extra_settings}


@pytest.fixture
def repo(repo, monkeypatch):
    monkeypatch.setenv("POETRY_VIRTUALENVS_IN_PROJECT", "true")
    monkeypatch.setenv("POETRY_KEYRING_ENABLED", "false")
    ignored = ".venv/\n__pycache__/\n*.egg-info/\nbuild/\n"
    repo.write_files({"src/app/__init__.py": CODE.format("original"), ".gitignore": ignored})
    return repo


@pytest.fixture
def pip_repo(repo, registry, monkeypatch):
    """A project with requirements files and an environment called `env`."""
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{registry}/simple")
    repo.write_files({"requirements.txt": "left==1.0\n", "requirements/docs.txt": "docs\n"})
    repo.commit({"requirements-dev.txt": "-r requirements.txt\ntool>=1  # A comment.\n"})
    repo.run_shell("uv venv -q env; uv pip install -q -p env -r requirements-dev.txt")
    return repo


def run_app(checkout):
    return checkout.run(checkout / ".venv/bin/app").stdout.split()


def list_installed_names(checkout, venv=".venv"):
    infos = (checkout / venv).glob("lib/*/site-packages/*.dist-info")
    return {info.name.partition("-")[0] for info in infos} - {"pip", "setuptools"}


@pytest.mark.parametrize("manager", ["uv", "poetry"])
def test_new_worktree_runs_own_code_and_follows_own_lockfile(repo, registry, manager):
    require_program(manager)
    repo.write_files(build_pyproject(registry, manager))
    repo.run_shell(
        f"{INSTALL[manager]}; uv pip install -qp .venv --default-index {registry}/simple adhoc"
    )
    repo.commit()
    assert find_stale_reason(repo) is None
    original_tree = read_tree(repo)

    first = create_ready_worktree(repo, "one")
    first.write_files({"src/app/__init__.py": CODE.format("changed")})
    assert run_app(first) == ["changed", "1.0"]
    assert list_files_referring_to(first, repo) == []
    active = first.run_shell('. .venv/bin/activate; echo "$VIRTUAL_ENV"; tool').stdout
    assert active.splitlines() == [str(first / ".venv")] * 2

    first.write_files(build_pyproject(registry, manager, ["left==2.0", "extra"]))
    first.run_shell(f"{manager} lock")
    first.commit()
    assert not is_ready(first)
    assert first.run_json("setup")["ready"], read_logs(repo)
    # Poetry's own scripts do not work in a path with a space.
    assert first.run_shell(".venv/bin/python -c 'import app; app.main()'").stdout == "changed 2.0\n"
    assert list_installed_names(first) == {"app", "left", "deep", "tool", "extra", "adhoc"}
    assert first.run_git("status", "--porcelain") == ""

    # Poetry's record of the project's own files holds absolute paths.
    first.run_shell("uv pip uninstall -qp .venv app")
    assert read_tree(repo) == original_tree


@pytest.mark.parametrize("manager", ["uv", "poetry"])
def test_update_keeps_selected_groups_and_removes_unlocked_packages(repo, registry, manager):
    require_program(manager)
    repo.write_files(build_pyproject(registry, manager, ["left==1.0", "extra"]))
    choice = {"uv": "--group docs", "poetry": "--with docs"}
    repo.run_shell(f"{INSTALL[manager]} {choice[manager]}")
    repo.commit()
    first = create_ready_worktree(repo, "one")
    first.write_files(build_pyproject(registry, manager, docs=["docs", "adhoc"]))
    first.run_shell(f"{manager} lock")
    assert not is_ready(first)
    assert first.run_json("setup")["ready"], read_logs(repo)
    assert list_installed_names(first) - {"tool"} == {"app", "left", "deep", "docs", "adhoc"}


def test_uv_workspace_member_is_imported_from_worktree(repo, registry):
    members = '[tool.uv.workspace]\nmembers = ["libs/*"]\n[tool.uv.sources]\nlib.workspace = true\n'
    repo.write_files(build_pyproject(registry, "uv", ["left==1.0", "lib"], extra_settings=members))
    repo.run_shell("uv init -q --lib --no-pin-python libs/lib; uv sync -q")
    repo.commit()
    first = create_ready_worktree(repo, "one")
    assert find_stale_reason(first) is None
    result = first.run_shell("uv run --locked python -c 'import lib; print(lib.__file__)'").stdout
    assert result.startswith(f"{first.path}/libs/")


def test_uninstalled_project_gets_virtualenv_in_worktree(repo, registry):
    repo.write_files(build_pyproject(registry, "uv"))
    repo.run_shell("uv lock -q")
    repo.commit()
    assert run_app(create_ready_worktree(repo, "one", expect_install=True)) == ["original", "1.0"]
    assert not (repo / ".venv").exists()


@pytest.mark.parametrize(
    ("backend", "settings", "options"),
    [
        ("setuptools", '[tool.setuptools.package-dir]\napp = "code"\n', ""),
        ("setuptools", "", "-C editable_mode=strict"),
        ("hatchling", "[tool.hatch.build]\ndev-mode-exact = true\n", ""),
    ],
    ids=["finder", "link-tree", "import-hook"],
)
def test_editable_install_of_each_kind_imports_worktree_code(
    repo, registry, backend, settings, options
):
    code = "code/__init__.py" if "package-dir" in settings else "src/app/__init__.py"
    repo.write_files(build_pyproject(registry, backend, extra_settings=settings))
    repo.commit({code: CODE.format("original")})
    repo.run_shell(f"uv venv -q; uv pip install -qp .venv --no-deps {options} -e . editables")
    repo.run_shell(f"uv pip install -qp .venv --default-index {registry}/simple left==1.0")
    assert run_app(repo) == ["original", "1.0"]  # This also caches the finder's bytecode.
    first = create_ready_worktree(repo, "one")
    first.write_files({code: CODE.format("changed")})
    assert run_app(first) == ["changed", "1.0"]


def test_pip_in_copied_virtualenv_leaves_source_unchanged(tmp_path, registry, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"{registry}/simple")
    repo = Checkout.init(tmp_path / "short")
    repo.commit({"requirements.txt": "left==1.0\n"})
    repo.run(sys.executable, "-m", "venv", ".venv")
    repo.run_shell(".venv/bin/pip install -q -r requirements.txt")
    repo.configure(f'[worktree]\nroot = "../it\'s {"long " * 20}path"')
    original_tree = read_tree(repo)
    first = create_ready_worktree(repo, "one")
    first.run_shell(
        '. .venv/bin/activate; test "$VIRTUAL_ENV" = "$PWD/.venv"; pip install -q adhoc'
    )
    first.commit({"requirements.txt": "left==2.0\n"})
    assert not is_ready(first)
    assert first.run_json("setup")["ready"], read_logs(repo)
    assert list_installed_names(first) == {"left", "deep", "adhoc"}
    assert read_tree(repo) == original_tree


def test_additional_requirements_file_is_required_only_if_installed(pip_repo):
    first = create_ready_worktree(pip_repo, "one")
    first.write_files({"requirements/docs.txt": "docs\nfancy\n"})
    assert is_ready(first)
    first.write_files({"requirements-dev.txt": "-r requirements.txt\ntool\nextra\n"})
    assert not is_ready(first)
    assert first.run_json("setup")["ready"]
    assert list_installed_names(first, "env") == {"left", "deep", "tool", "extra"}


def test_virtualenv_of_copied_project_is_relocated(pip_repo, tmp_path):
    second = Checkout(shutil.copytree(pip_repo, tmp_path / "second", symlinks=True))
    first = create_ready_worktree(second, "one")
    assert first.run_shell("env/bin/tool").stdout.strip() == str(first / "env")
    assert list_files_referring_to(first, pip_repo) == list_files_referring_to(first, second) == []


def test_editable_install_of_sibling_worktree_is_relocated(repo, registry, tmp_path):
    repo.write_files(build_pyproject(registry, "uv"))
    repo.run_shell("uv sync -q")
    repo.commit()
    library = Checkout.init(tmp_path / "my app-library")
    (site,) = repo.path.glob(".venv/lib/*/site-packages")
    (site / "library.pth").write_text(f"{library.path}\n")
    repo.run("uv", "pip", "install", "-qp", ".venv", "-e", repo.add_worktree("sibling"))
    first = create_ready_worktree(repo, "one")
    first.write_files({"src/app/__init__.py": CODE.format("changed")})
    assert run_app(first) == ["changed", "1.0"]
    assert (first / site.relative_to(repo) / "library.pth").read_text() == f"{library.path}\n"


def test_manual_copy_is_detected_and_relocated_by_setup(pip_repo):
    first = pip_repo.add_worktree("one")
    shutil.copytree(pip_repo / "env", first / "env", symlinks=True)
    assert "uses the environment in" in find_reference(first, "env")
    assert first.run_json("setup")["ready"]
    assert list_files_referring_to(first, pip_repo) == []


def test_generated_version_file_is_copied(pip_repo):
    setting = '[tool.setuptools_scm]\nversion_file = "src/app/_version.py"\n'
    pip_repo.commit({"pyproject.toml": setting, ".gitignore": "_version.py\n"})
    pip_repo.write_files({"src/app/_version.py": "version = '1'\n"})
    assert (create_ready_worktree(pip_repo, "one") / "src/app/_version.py").exists()


@pytest.mark.parametrize("command", ["uv sync --no-editable", "uv venv; uv pip install -p .venv ."])
def test_non_editable_install_is_stale_after_edit(repo, registry, command):
    repo.write_files(build_pyproject(registry, "uv"))
    repo.run_shell(command)
    repo.commit()
    first = create_ready_worktree(repo, "one", expect_install=True)
    first.write_files({"src/app/__init__.py": CODE.format("changed")})
    assert not is_ready(first)
    assert first.run_json("setup")["ready"], read_logs(repo)
    assert run_app(first) == ["changed", "1.0"]
    assert run_app(repo) == ["original", "1.0"]


def test_trash_retains_manual_edit_but_not_packages_that_setup_installed(pip_repo):
    worktree = create_ready_worktree(pip_repo, "task")
    module = next(worktree.path.glob("env/lib/*/site-packages/tool.py"))
    module.write_text("# edited\n")
    worktree.commit({"requirements.txt": "left==2.0\nextra\n"})
    assert worktree.run_json("setup")["ready"]
    assert list_retained_paths(pip_repo, worktree) == [str(module.relative_to(worktree))]


@pytest.mark.parametrize(
    "arguments",
    ["../wheels/left-1.0-py3-none-any.whl", "--no-index --find-links ../wheels left", "left==2.0"],
    ids=["path", "find-links", "other-version"],
)
def test_trash_retains_manual_install_of_declared_package(pip_repo, arguments):
    worktree = create_ready_worktree(pip_repo, "task")
    worktree.commit({"requirements.txt": "left==1.0\nextra\n"})
    wheel = worktree / "../wheels/left-1.0-py3-none-any.whl"
    wheel.parent.mkdir()
    wheel.write_bytes(build_wheel("left", "1.0", ["deep"], "# a local build\n"))
    worktree.run_shell(f"uv pip install -qp env --no-deps --reinstall {arguments}")
    assert any(path.endswith("/left.py") for path in list_retained_paths(pip_repo, worktree))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_requirements_file_with_bom_and_crlf_is_selected(pip_repo, encoding):
    text = "Tool>=1 \\\r\n  # café\r\nnative; os_name == 'nt'\r\n"
    (pip_repo / "requirements-dev.txt").write_bytes(text.encode(encoding))
    assert detect_project(pip_repo).find_install_options(None) == ["file:requirements-dev.txt"]


def test_checks_keep_an_extra_that_a_merge_has_extended(repo, registry):
    (text,) = build_pyproject(registry, "uv").values()
    repo.write_files({"pyproject.toml": text})
    repo.run_shell("uv sync -q --extra fancy")
    repo.configure('[merge]\nchecks = [".venv/bin/fancy && test ! -e .venv/bin/docs"]')
    extended = {"pyproject.toml": text.replace('["fancy"]', '["fancy", "extra"]')}
    commit_on_branch(repo, "extend", extended, "uv lock -q")
    commit_on_branch(repo, "later", {"notes.txt": ""})
    assert (
        "Run `uv sync --extra=fancy`" in repo.run_json("merge", "extend")["results"][0]["message"]
    )
    repo.run_wtt("merge", "later")


def test_check_rebuilds_the_project_although_pyproject_is_unchanged(repo, registry):
    (text,) = build_pyproject(registry, "uv").values()
    text = text.replace('version = "1"', 'version = "1"\nreadme = "docs/index.md"')
    repo.write_files({"pyproject.toml": text, "docs/index.md": ""})
    repo.run_shell("uv sync -q")
    repo.configure('[merge]\nchecks = [".venv/bin/app"]')
    commit_on_branch(repo, "good", {"src/app/other.py": ""})
    commit_on_branch(repo, "renamed", {}, "git mv docs/index.md docs/home.md")
    repo.run_wtt("merge", "good")
    assert repo.run_json("merge", "renamed", status=1)["results"][0]["reason"] == "not-ready"
