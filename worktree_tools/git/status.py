"""Run `git status`, overriding every setting that could hide a change."""

import os
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple
lazy from threading import Thread

from worktree_tools.errors import WttError, convert_exception
from worktree_tools.git.runner import Git, GitResult, PendingResult
lazy from worktree_tools.git.worktrees import Worktree

type Statuses = Mapping[Worktree, list[StatusEntry] | WttError]

_MAX_THREAD_COUNT = 16


class StatusEntry(NamedTuple):
    code: str  # Git's two-letter code: `??` is untracked and `!!` is ignored.
    path: str  # A directory ends with a slash.


def start_status(
    git: Git, *, untracked: str = "normal", ignored: bool = False
) -> PendingResult[list[StatusEntry]]:
    options = ["--no-renames", "--ignore-submodules=none", f"--untracked-files={untracked}"]
    options += ["--ignored=matching"] if ignored else []
    process = git.start("status", "--porcelain", "-z", *options, env={"LC_ALL": "C"})
    return PendingResult(process, _parse_status)


def read_status(git: Git, *, untracked: str = "normal", ignored: bool = False) -> list[StatusEntry]:
    return start_status(git, untracked=untracked, ignored=ignored).wait()


def _parse_status(result: GitResult) -> list[StatusEntry]:
    entries = [StatusEntry(field[:2], field[3:]) for field in result.fields]
    # Git only warns about an unreadable directory, although it may contain untracked files.
    unreadable = re.findall(r"(?m)^warning: could not open directory '(.*)':", result.stderr)
    return entries + [StatusEntry("??", directory) for directory in unreadable]


class PendingStatuses:
    """More processes than cores would only take the CPU from the caller, until that waits."""

    def __init__(self, worktrees: Iterable[Worktree]) -> None:
        self._worktrees = list(worktrees)
        self._queue = deque(self._worktrees)
        self._statuses: dict[Worktree, list[StatusEntry] | WttError] = {}
        count = min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT, len(self._queue) - 1)
        self._threads = [Thread(target=self._read_queued, daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def wait(self) -> Statuses:
        """Return each worktree's status, or the error that prevented it."""
        self._read_queued()
        for thread in self._threads:
            thread.join()
        return {worktree: self._statuses[worktree] for worktree in self._worktrees}

    def _read_queued(self) -> None:
        while True:
            try:
                worktree = self._queue.popleft()
            except IndexError:
                return
            try:
                self._statuses[worktree] = read_status(worktree.git)
            except (WttError, OSError) as error:
                self._statuses[worktree] = convert_exception(error)
