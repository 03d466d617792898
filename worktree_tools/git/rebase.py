"""Rebase outside the user's worktree, and then move its branch without losing concurrent work."""

import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import time

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.checkout import roll_back_fast_forward
from worktree_tools.git.config import read_config_subsections
from worktree_tools.git.diff import TreeDiffEntry
from worktree_tools.git.gitfile import get_common_directory
from worktree_tools.git.hooks import DISABLED_HOOKS_ENV, build_disabled_hook_options
from worktree_tools.git.refs import HeadState, read_head, read_head_branch
from worktree_tools.git.runner import Git, GitError, build_config_options, encode_lines
from worktree_tools.git.worktrees import Worktree

_SETTINGS = (
    *("core.fsmonitor=false", "core.splitIndex=false"),
    *("core.sparseCheckout=true", "core.sparseCheckoutCone=false", "index.sparse=false"),
    *("commit.cleanup=verbatim", "rebase.rebaseMerges=false", "rerere.enabled=false"),
    *("maintenance.auto=false", "submodule.recurse=false"),
)
_OPTIONS = ("--merge", "--empty=drop", "--no-autosquash", "--no-autostash", "--no-update-refs")
_TIMESTAMP_TOLERANCE_SECONDS = 2


class ConcurrentChangeError(WttError):
    def __init__(self, cause: str) -> None:
        message = f"{cause} during the sync, so it is unchanged. Run the command again."
        super().__init__(ErrorCode.GIT_FAILED, message, "")


def rebase_commits(
    git: Git, scratch_directory: Path, tip: str, upstream: str, onto: str
) -> tuple[str, list[str]]:
    """Run `git rebase --onto` in a temporary checkout. Return the new tip, or the conflicts.

    In the user's worktree, `git rebase --abort` would discard a file that was saved meanwhile.
    `scratch_directory` must be in the git directory, so that `includeIf "gitdir:..."` applies.
    """
    checkout = _create_checkout(git, Path(tempfile.mkdtemp(dir=scratch_directory)), onto)
    options = [*build_config_options(*_SETTINGS), *build_disabled_hook_options(checkout)]
    run_git = partial(checkout.run, *options, env=DISABLED_HOOKS_ENV)
    if (checkout.git_directory / "reftable").exists():  # There, the file HEAD is only a marker.
        run_git("update-ref", "--no-deref", "HEAD", onto)
    # Git needs an index that matches HEAD. The sparse patterns apply to it from then on.
    run_git("read-tree", "-mu", "HEAD")
    args = ("rebase", "--quiet", *_OPTIONS, "--onto", onto, upstream, tip)
    if (result := run_git(*args, allowed_statuses=None)).status == 0:
        return checkout.run("rev-parse", "HEAD").text, []
    if not (entries := checkout.run("ls-files", "-z", "--unmerged").fields):
        raise GitError(args, result.stderr)
    return tip, sorted({entry.split("\t", 1)[1] for entry in entries})


def move_branch(
    worktree: Worktree, new_tip: str, changes: Sequence[TreeDiffEntry], reflog_message: str
) -> None:
    """Move the worktree's branch and files from its `head` to `new_tip`, or change nothing."""
    git, command = worktree.git, f"update HEAD {new_tip} {worktree.head}"
    # The prepared transaction has verified the old tip and holds the ref's lock, so no commit can
    # be made between the update of the files and that of the branch.
    transaction = git.start("update-ref", "-m", reflog_message, "--stdin", detached=True)
    with transaction.process as process:  # Closing its input aborts the transaction.
        assert process.stdin
        assert process.stdout
        with suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), encode_lines(["start", command, "prepare"]))
        if b"prepare: ok\n" in iter(process.stdout.readline, b""):
            if read_head_branch(git) != worktree.branch:
                raise ConcurrentChangeError("Its HEAD moved")
            _update_files(worktree, new_tip, changes)
            transaction.wait(b"commit\n")
            return
        stderr = transaction.wait(allowed_statuses=None).stderr
    if read_head(git) != HeadState(worktree.branch, worktree.head):
        raise ConcurrentChangeError("Its HEAD moved")
    raise GitError(transaction.args, stderr)


def _update_files(worktree: Worktree, new_tip: str, changes: Sequence[TreeDiffEntry]) -> None:
    git, old_tip, start_time = worktree.git, worktree.head or "", time()
    read_tree = ("read-tree", "-mu", "--no-recurse-submodules")
    with tempfile.TemporaryDirectory(dir=worktree.git_directory) as directory:
        # Git verifies all files before it replaces the first. A link keeps a save in between.
        links = {}
        for index, change in enumerate(changes):
            with suppress(OSError):
                link = Path(directory, str(index))
                os.link(worktree.path / change.path, link, follow_symlinks=False)
                links[change.path] = (link, link.lstat().st_mtime_ns)
        git.run("update-index", "-q", "--refresh", allowed_statuses=(0, 1))
        try:
            git.run(*read_tree, old_tip, new_tip, env={"LC_ALL": "C"}, detached=True)
        except GitError as error:
            if re.search("not uptodate|would be (overwritten|removed)|would lose", error.stderr):
                raise ConcurrentChangeError("A file was saved") from error
            if "index.lock': File exists" not in error.stderr:  # The disk may be full.
                start_time -= _TIMESTAMP_TOLERANCE_SECONDS
                roll_back_fast_forward(worktree, old_tip, new_tip, start_time=start_time)
            raise
        saved = {p: link for p, (link, mtime) in links.items() if link.lstat().st_mtime_ns != mtime}
        if saved:
            git.run(*read_tree, new_tip, old_tip, allowed_statuses=None, detached=True)
            for path, link in saved.items():
                (worktree.path / path).parent.mkdir(parents=True, exist_ok=True)
                link.replace(worktree.path / path)
            raise ConcurrentChangeError("A file was saved")


def _create_checkout(git: Git, directory: Path, commit: str) -> Git:
    """Return a worktree without an index, detached at `commit`, that git does not list."""
    common_directory = get_common_directory(git.git_directory)
    has_drivers = read_config_subsections(git, "merge", "driver")  # One may be a tracked script.
    for name in ("files", "info", *["reftable"] * (common_directory / "reftable").exists()):
        (directory / name).mkdir()
    (directory / "commondir").write_text(f"{os.path.relpath(common_directory, directory)}\n")
    (directory / "HEAD").write_text(f"{commit}\n")
    (directory / "info/sparse-checkout").write_text("*\n" if has_drivers else ".gitattributes\n")
    return Git(directory, directory / "files")
