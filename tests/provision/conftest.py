import json

import pytest

from tests.ecosystems.registry import serve_registry
from tests.support import require_program


@pytest.fixture
def app(repo):
    """A repository with an ignored dependency directory and a `.env`."""
    repo.write_files({"node_modules/left-pad/index.js": "pad", ".env": "SECRET=1\n"})
    return repo


@pytest.fixture
def custom_app(repo, tmp_path):
    """A project whose install copies `deps.txt` into `deps/` and logs to `installs.log`."""
    install = f"echo $WTT_SLUG >>'{tmp_path}/installs.log'; ! grep broken deps.txt"
    install += " && mkdir -p deps && cp deps.txt deps/version"
    repo.commit({"deps.txt": "1", ".gitignore": "deps/\n.env\nout/\n"})
    repo.write_files({"deps/version": "1", "../installs.log": ""})
    repo.configure(
        f"""
        [[worktree.dependencies]]
        path = "deps"
        inputs = ["deps*.txt"]
        install = {json.dumps(install)}
        [merge]
        checks = ["cmp deps.txt deps/version && sh check.sh"]
        """
    )
    repo.commit({"check.sh": ""})
    return repo


@pytest.fixture(scope="package")
def registry():
    with serve_registry() as url:
        yield url


@pytest.fixture
def npm_app(repo, registry, home):
    """An npm project that has installed version 1 of the package `left`."""
    require_program("npm")
    (home / ".npmrc").write_text(
        f"registry={registry}\nnoproxy=127.0.0.1\naudit=false\nfund=false\nupdate-notifier=false\n"
    )
    repo.write_files({"package.json": '{"name": "app", "dependencies": {"left": "1.0.0"}}'})
    repo.run("npm", "install")
    repo.commit()
    return repo
