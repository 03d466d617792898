"""Repository states and observations that the cleanup and trash tests share."""

import os
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import BIN_DIRECTORY, PROJECT_ROOT, require_program
from worktree_tools.cleanup.evaluation import summarize_worktrees
from worktree_tools.cleanup.selection import clean_worktrees
from worktree_tools.fs import acquire_lock
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.storage.paths import Lock


def read_snapshot(checkout):
    return read_repository_snapshot(Path(checkout))


def block_worker(repo):
    """Keep the background worker from starting, so that the test decides when to prune."""
    return acquire_lock(read_snapshot(repo).paths.get_lock(Lock.WORKER_STARTED))


@pytest.fixture
def no_worker(repo):
    with block_worker(repo):
        yield


@contextmanager
def run_process_in(directory):
    with subprocess.Popen(["cat"], cwd=directory, stdin=subprocess.PIPE) as process:
        yield process


def run_until_killed(repo, event_number, *args):
    """Run `wtt ARGS`, and return whether it was killed before write number `event_number`."""
    script = PROJECT_ROOT / "tests/trash/fault_injection.py"
    result = repo.run(sys.executable, script, str(event_number), *args, status=None)
    assert result.returncode in (0, 1, -signal.SIGKILL), result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result.returncode < 0


def get_unprivileged_wtt():
    """Return a command for `wtt` without root's capabilities to read and inspect anything."""
    if os.geteuid() != 0:
        return [BIN_DIRECTORY / "wtt"]
    setpriv = [require_program("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]
    return [*setpriv, BIN_DIRECTORY / "wtt"]


def create_merged_worktree(repo, name="fix", checkout=None):
    """Return a worktree with one commit, which main has merged."""
    worktree = checkout or repo.add_worktree(name)
    worktree.commit({f"{name.replace('/', '-')}.txt": f"{name}\n"})
    repo.run_git("merge", "-q", "--no-ff", "--no-edit", f"refs/heads/{name}", env={"WTT_SKIP": "1"})
    return worktree


def get_keep_reasons(repo):
    """Return each linked worktree's keep reason by branch, and assert that a dry run agrees."""
    rows = [row for row in summarize_worktrees(read_snapshot(repo)) if not row.worktree.is_main]
    report = clean_worktrees(read_snapshot(repo), dry_run=True)
    assert report.skipped == [row.skipped for row in rows if row.skipped]
    return {row.worktree.branch: row.skipped and row.skipped.reason for row in rows}


def list_branches(repo):
    return repo.run_git("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads").split()


def collect_garbage(repo):
    repo.run_shell("git reflog expire --expire=now --all; git gc -q --prune=now")


def read_files(root, skip=()):
    """Return the mode and content of every file but `.git`, outside the directories in `skip`."""
    files = {}
    for parent, directories, names in os.walk(root):
        directories[:] = [name for name in directories if name not in skip]
        for path in (Path(parent, name) for name in names if name != ".git"):
            content = os.readlink(path) if path.is_symlink() else path.read_bytes()
            files[str(path.relative_to(root))] = (stat.S_IMODE(path.lstat().st_mode), content)
    return files
