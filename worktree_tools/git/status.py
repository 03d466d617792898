"""Run `git status`, overriding every setting that could hide a change."""

import re
from typing import NamedTuple

from worktree_tools.git.runner import Git, GitResult, PendingResult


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
