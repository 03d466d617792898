import os
from contextlib import nullcontext
from functools import cache

import pytest

from tests.cleanup.scenarios import block_worker
from tests.ecosystems.registry import serve_registry
from tests.support import Checkout, require_program, run_program


@pytest.fixture(scope="package")
def registry():
    with serve_registry() as url:
        yield url


@pytest.fixture(scope="package")
def install_release(tmp_path_factory):
    """A function that installs an npm package, such as pnpm@10, and returns its bin directory."""

    @cache
    def install(package):
        prefix = tmp_path_factory.mktemp("release")
        run_program(require_program("npm"), "install", "--prefix", prefix, package, cwd=prefix)
        return prefix / "node_modules/.bin"

    return install


@pytest.fixture
def use_release(install_release, monkeypatch):
    """A function that puts an earlier release of a package manager first on PATH."""
    return lambda package: monkeypatch.setenv("PATH", str(install_release(package)), os.pathsep)


@pytest.fixture(autouse=True)
def unset_uv_python(home, monkeypatch):
    """With this set, `uv pip` would install into the environment that runs the tests."""
    monkeypatch.delenv("UV_PYTHON", raising=False)


@pytest.fixture
def repo(tmp_path):
    """A repository whose path contains a space, as the paths of its worktrees then do."""
    return Checkout.init(tmp_path / "my app")


@pytest.fixture(autouse=True)
def block_background_work(request, home):
    """Run background work only in `wtt setup --wait`, so that no test races with it."""
    has_repo = "repo" in request.fixturenames
    with block_worker(request.getfixturevalue("repo")) if has_repo else nullcontext():
        yield
