"""Running a command as an agent's hooks do, and filling a disk."""

import os
from contextlib import contextmanager, suppress

from worktree_tools.git.runner import Git
from worktree_tools.snapshots.capture import create_checkpoint, finish_checkpoint


def run_command(checkout, command, *, session_id="session", is_finished=True):
    git = Git.for_work_tree(checkout.path)
    create_checkpoint(git, command, session_id)
    checkout.run_shell(command)
    if is_finished:
        finish_checkpoint(git, session_id)


@contextmanager
def fill_disk(directory, free_bytes):
    path = directory / "filler"
    with suppress(OSError), path.open("wb") as file:
        while True:
            file.write(bytes(1 << 16))
    os.truncate(path, path.stat().st_size - free_bytes)
    try:
        yield
    finally:
        path.unlink()
