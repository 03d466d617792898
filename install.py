"""Install `wtt` from this clone, and set up the git repository in the working directory.

This script uses only the standard library, and syntax that an outdated Python can parse.
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

MINIMUM_PYTHON_VERSION = (3, 15)
PROJECT_DIRECTORY = Path(__file__).resolve().parent


def install_program() -> Path:
    """Install or upgrade the package in `~/.wtt`, and return the path of the link to `wtt`."""
    environment = Path.home() / ".wtt"
    for interpreter_link in environment.glob("bin/python*"):  # It may name an earlier Python.
        interpreter_link.unlink()
    venv.create(environment, symlinks=True, with_pip=True)
    pip = [environment / "bin/python", "-m", "pip", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--quiet", "--upgrade", PROJECT_DIRECTORY], check=True)
    link = Path.home() / ".local/bin/wtt"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(environment / "bin/wtt")
    return link


def is_in_user_repository() -> bool:
    command = ["git", "rev-parse", "--absolute-git-dir"]
    git_directory = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return git_directory not in ("", str(PROJECT_DIRECTORY / ".git"))


def main() -> None:
    if sys.version_info < MINIMUM_PYTHON_VERSION:
        sys.exit(f"worktree-tools needs Python 3.15, but this is {sys.version.split()[0]}.")
    if not shutil.which("git"):
        sys.exit("worktree-tools needs git 2.38 or newer, but git is not on PATH.")
    try:
        program = install_program()
        print(f"Installed {program}", flush=True)
        if str(program.parent) not in os.get_exec_path():
            print(f"Add {program.parent} to PATH to run it as `wtt`.", flush=True)
        if is_in_user_repository():
            subprocess.run([program, "init"], check=True)
            subprocess.run([program, "install"], check=True)
        else:
            print("To set up a repository, run `wtt init && wtt install` in it.")
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)  # The command has printed its own error.


if __name__ == "__main__":
    main()
