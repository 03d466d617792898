"""A task directory, which contains one worktree of each of several repositories."""

import os
from pathlib import Path

TASK_DIRECTORY_MARKER = ".wtt-task"


def is_task_directory(directory: Path) -> bool:
    return os.path.isfile(directory / TASK_DIRECTORY_MARKER)


def list_task_members(directory: Path) -> list[Path]:
    """Return the worktrees in `directory`, or nothing if it is not a task directory."""
    if not is_task_directory(directory):
        return []
    return sorted(path for path in directory.iterdir() if os.path.isfile(path / ".git"))
