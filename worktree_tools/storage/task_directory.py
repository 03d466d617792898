"""A task directory, which contains one worktree of each of several repositories."""

import os
from contextlib import suppress
from pathlib import Path

from worktree_tools.storage.paths import AGENT_SETTINGS_PATHS

TASK_DIRECTORY_MARKER = ".wtt-task"


def is_task_directory(directory: Path) -> bool:
    return os.path.isfile(directory / TASK_DIRECTORY_MARKER)


def list_task_members(directory: Path) -> list[Path]:
    """Return the worktrees in `directory`, or nothing if it is not a task directory."""
    if not is_task_directory(directory):
        return []
    return sorted(path for path in directory.iterdir() if os.path.isfile(path / ".git"))


def remove_empty_task_directory(directory: Path) -> None:
    """Remove a task directory that has no member, unless it has a file that we did not create."""
    if not is_task_directory(directory) or list_task_members(directory):
        return
    with suppress(OSError):  # Another process may be removing it too.
        for relative_path in AGENT_SETTINGS_PATHS.values():
            with suppress(OSError):
                (directory / relative_path).unlink()
                os.removedirs((directory / relative_path).parent)  # The marker ends this.
        paths = [path for path in directory.iterdir() if path.name != TASK_DIRECTORY_MARKER]
        if all(map(Path.is_symlink, paths)):  # Setup links path dependencies that are no members.
            for path in (*paths, directory / TASK_DIRECTORY_MARKER):
                path.unlink()
            directory.rmdir()
