"""The project's working files as a git URL, and one pre-commit environment built from it."""

import functools
import os
import re
import shutil

from tests.support import PROJECT_ROOT, Checkout, require_program

_SHIPPED = (
    "pyproject.toml",
    "README.md",
    "install.py",
    ".pre-commit-hooks.yaml",
    "hooks",
    "worktree_tools",
)


@functools.cache
def get_source_repository(session_directory):
    """A repository that holds the project as it is on disk, made once a test session."""
    project = Checkout.init(session_directory / "snapshot")
    for name in _SHIPPED:
        if (PROJECT_ROOT / name).is_dir():
            shutil.copytree(
                PROJECT_ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(PROJECT_ROOT / name, project / name)
    project.commit()
    return project


def get_documented_config(tmp_path_factory, page="docs/pre-commit.md"):
    """Return the pre-commit config in `page`, with the URL and commit of the source repository."""
    project = get_source_repository(tmp_path_factory.getbasetemp())
    text = re.search(r"```yaml\n(.*?)```", (PROJECT_ROOT / page).read_text(), re.DOTALL)[1]
    text = re.sub(r"repo: .*", f"repo: {project.path.as_uri()}", text)
    return re.sub(r"rev: .*", f'rev: "{project.run_git("rev-parse", "HEAD")}"', text)


def use_pre_commit(repo, tmp_path_factory, monkeypatch, config=None):
    """Commit `config`, by default that of the four ids, install it, and remove `wtt` from PATH.

    `repo.run_wtt` still works, because it uses an absolute path. Return the path of pre-commit.
    """
    program = require_program("pre-commit")
    repo.commit({".pre-commit-config.yaml": config or get_documented_config(tmp_path_factory)})
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path_factory.getbasetemp() / "pre-commit"))
    directories = [path for path in os.get_exec_path() if not shutil.which("wtt", path=path)]
    monkeypatch.setenv("PATH", os.pathsep.join(directories))
    repo.run(program, "install", "--allow-missing-config", "--install-hooks")
    return program
