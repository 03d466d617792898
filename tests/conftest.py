import compileall
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import BIN_DIRECTORY, PROJECT_ROOT, Checkout, run_program, skip_or_fail

_REAL_HOME = Path.home()
_DROPPED_PREFIXES = (
    "GIT_",
    "GITHEAD_",
    "XDG_",
    "PRE_COMMIT",
    "CLAUDE",
    "CODEX",
    "GEMINI",
    "CURSOR",
    "WTT_",
)

# A shell's background job ignores these signals, and the tested programs would inherit that.
for signal_number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(signal_number) == signal.SIG_IGN:
        signal.signal(signal_number, signal.SIG_DFL)


def pytest_sessionstart():
    """Compile the package before any test, as an installer does.

    The hooks watch the package's directory, so its first `__pycache__` would make them refresh.
    """
    compileall.compile_dir(PROJECT_ROOT / "worktree_tools", quiet=2)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A scratch HOME and git config, with this virtualenv's `wtt` first on PATH."""
    for name in list(os.environ):
        is_kept = name.startswith(("WTT_TEST_", "GIT_SSL_"))
        if (name.startswith(_DROPPED_PREFIXES) and not is_kept) or name in (
            "VIRTUAL_ENV",
            "SKIP",
            "CI",
        ):
            monkeypatch.delenv(name)
    home = tmp_path / "home"
    home.mkdir()
    (home / ".gitconfig").write_text(
        "[user]\nname = Test\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n"
        "[gc]\nauto = 0\n[maintenance]\nauto = false\n"
    )
    settings = {
        "HOME": home,
        "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
        "GIT_CONFIG_NOSYSTEM": 1,
        "GIT_CEILING_DIRECTORIES": tmp_path.parent,
        "GIT_EDITOR": "true",
        "RUSTUP_HOME": os.environ.get("RUSTUP_HOME", _REAL_HOME / ".rustup"),
        "UV_PYTHON": "{}.{}".format(*sys.version_info),
        "WTT_DEBUG": 1,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    return home


@pytest.fixture
def repo(tmp_path):
    return Checkout.init(tmp_path / "app")


@pytest.fixture
def origin(repo, tmp_path):
    """A bare remote that `repo` tracks."""
    path = tmp_path / "origin.git"
    run_program("git", "clone", "-q", "--bare", repo, path, cwd=tmp_path)
    repo.run_git("remote", "add", "origin", path)
    repo.run_shell("git fetch -q; git branch -qu origin/main; git remote set-head origin main")
    return Checkout(path)


@pytest.fixture
def new_git(home, monkeypatch):
    """Put a current git first on PATH. List this before `repo`."""
    directory = os.environ.get("WTT_TEST_NEW_GIT")
    if not directory:
        skip_or_fail("needs git 2.54 or newer: set WTT_TEST_NEW_GIT to the directory that holds it")
    monkeypatch.setenv(
        "PATH", f"{BIN_DIRECTORY}{os.pathsep}{directory}{os.pathsep}{os.environ['PATH']}"
    )


@pytest.fixture(params=["system-git", "new-git"])
def any_git(request, home):
    """Run the test with the system's git and with a current one. List this before `repo`."""
    if request.param == "new-git":
        request.getfixturevalue("new_git")


def create_directory_on(file_system):
    variable = f"WTT_TEST_{file_system.upper()}"
    if not os.environ.get(variable):
        skip_or_fail(f"needs {file_system}: set {variable} to a writable directory on it")
    directory = tempfile.mkdtemp(dir=os.environ[variable])
    yield Path(directory)
    shutil.rmtree(directory, ignore_errors=True)


@pytest.fixture
def xfs():
    """An empty directory on XFS, which supports reflinks."""
    yield from create_directory_on("XFS")


@pytest.fixture
def btrfs():
    """An empty directory on Btrfs, which supports reflinks and snapshots."""
    yield from create_directory_on("Btrfs")


@pytest.fixture
def small_disk(tmp_path):
    """A function that sets the size of a tmpfs mounted at the worktree root of `repo`."""
    root = tmp_path / "app-worktrees"
    root.mkdir()
    if run_program("mount", "-t", "tmpfs", "tmpfs", root, cwd="/", status=None).returncode:
        skip_or_fail("needs root, to mount a small disk")
    yield lambda size: run_program("mount", "-o", f"remount,size={size}", root, cwd="/")
    run_program("umount", "-l", root, cwd="/")
