"""The output of commands that print a worktree's path."""

from worktree_tools.cli.output import CommandOutput
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.worktrees import Worktree


def build_location_output(worktree: Worktree) -> CommandOutput:
    if worktree.is_missing:
        message = f"The worktree at {worktree.path} is missing."
        remedy = "Mount its disk or, if you moved it, run `git worktree repair` inside it."
        raise WttError(ErrorCode.DIRECTORY_MISSING, message, remedy)
    return CommandOutput({"path": worktree.path, "branch": worktree.branch}, str(worktree.path))
