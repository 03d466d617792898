"""Scratch repositories, driven through real git and the real `wtt`."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

PROJECT_ROOT = Path(__file__).parents[2]
BIN_DIRECTORY = Path(sys.executable).parent


def run_program(*args, cwd, status=0, env=None, input=None, **options):
    """Run a program. Fails the test on another exit status, unless `status` is None."""
    result = subprocess.run(
        [os.fspath(arg) for arg in args],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        input=input or "",
        capture_output=True,
        text=True,
        errors="surrogateescape",
        **options,
    )
    if status is not None:
        assert result.returncode == status, f"{args}\n{result.stdout}\n{result.stderr}"
    return result


def run_on_terminal(*args, cwd, status=0, env=None, input=""):
    """Run a program with all standard streams on a new terminal, and return what it displays."""
    controller, terminal = os.openpty()
    os.write(controller, input.encode())
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    output = b""
    with subprocess.Popen(args, cwd=cwd, env={**os.environ, **(env or {})}, **streams) as process:
        os.close(terminal)
        # One read may return only part of the output. Linux reports its end with EIO.
        with suppress(OSError):
            while chunk := os.read(controller, 4096):
                output += chunk
    os.close(controller)
    assert process.returncode == status, output
    return output.decode()


def require_program(program):
    """Skip without a program. In CI nothing may skip."""
    return shutil.which(program) or skip_or_fail(f"needs {program} on PATH")


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("WTT_TEST_REQUIRE_ALL") else pytest.skip)(reason)


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(0.02)
    return value


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Checkout:
    """A directory in which commands run. `checkout / "name"` is a path inside it."""

    def __init__(self, path):
        self.path = Path(path)

    def __truediv__(self, name):
        return self.path / name

    def __fspath__(self):
        return str(self.path)

    @classmethod
    def init(cls, path, *options):
        """A repository on `main` with one commit."""
        run_program("git", "init", "-q", "-b", "main", *options, path, cwd="/")
        checkout = cls(path)
        checkout.commit({"README": "hello\n", ".gitignore": "node_modules/\n.env*\n.venv/\n"})
        return checkout

    def run(self, *args, **options):
        return run_program(*args, cwd=self.path, **options)

    def run_shell(self, script, **options):
        return self.run("sh", "-ec", textwrap.dedent(script), **options)

    def run_git(self, *args, **options):
        return self.run("git", *args, **options).stdout.strip()

    def run_wtt(self, *args, **options):
        result = self.run(BIN_DIRECTORY / "wtt", *args, **options)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def run_json(self, *args, **options):
        return json.loads(self.run_wtt(*args, "--json", **options).stdout)

    def wait_for_background_processes(self):
        """Wait until the worker and `session leave`, which run in this `.git`, have exited.

        After `wtt setup --wait`, a worker may still be starting, or creating its lock files.
        """
        git_directory = os.path.realpath(self / ".git")
        wait_until(
            lambda: all(p.info["cwd"] != git_directory for p in psutil.process_iter(["cwd"]))
        )

    def write_files(self, files):
        for name, text in files.items():
            (self / name).parent.mkdir(parents=True, exist_ok=True)
            (self / name).write_text(text)

    def commit(self, files=None, message="change"):
        self.write_files(files or {})
        self.run_git("add", "-A")
        self.run_git("commit", "-q", "--allow-empty", "-m", message)
        return self.run_git("rev-parse", "HEAD")

    def configure(self, toml):
        """Commit the project's config file and approve it."""
        self.commit({".worktree-tools.toml": textwrap.dedent(toml)}, "configure")
        self.run_wtt("trust")

    def add_worktree(self, branch, *options):
        """A worktree on a new branch, made with plain git."""
        path = self.path.parent / f"{self.path.name}-worktrees" / branch.replace("/", "-")
        self.run_git("worktree", "add", "-q", "-b", branch, path, *options)
        return Checkout(path)

    def create_worktree(self, name, *options):
        """A worktree made with `wtt new`."""
        return Checkout(self.run_json("new", name, *options)["path"])
