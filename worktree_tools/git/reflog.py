"""Read reflogs and classify their entries."""

import os
import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.git.refs import is_null_id, list_refs, parse_branch_ref, read_head_branch
from worktree_tools.git.runner import Git
from worktree_tools.git.worktrees import Worktree


class ReflogAction(Enum):
    COMMIT = auto()  # Also a cherry-pick, a revert or an applied patch.
    MERGE_COMMIT = auto()
    REBASE_START = auto()
    REBASE_PICK = auto()
    REBASE_FINISH = auto()
    SWITCH = auto()
    RENAME = auto()
    RESET = auto()
    OTHER = auto()  # Includes every fast-forward.


class ReflogEntry(NamedTuple):
    old_id: str | None  # None if the log does not record it.
    new_id: str
    message: str


# The `re` module compiles these on first use, which most hook invocations never reach.
_PATTERNS = frozendict(
    {
        ReflogAction.COMMIT: r"commit( \(\w+\))?:|(cherry-pick|revert|am):(?! fast-forward$)",
        ReflogAction.MERGE_COMMIT: r"(merge|pull)[^:]*: Merge made by |[^:]* \(merge\):",
        ReflogAction.REBASE_START: r"[^:]* \(start\):",
        ReflogAction.REBASE_PICK: (
            r"[^:]* \((pick|reword|edit|squash|fixup|continue)\):(?! fast-forward$)"
        ),
        ReflogAction.REBASE_FINISH: r"[^:]* \(finish\):",
        ReflogAction.SWITCH: r"checkout: moving from (\S+) to ",
        ReflogAction.RENAME: r"Branch: renamed refs/heads/(\S+) to refs/heads/(\S+)",
        ReflogAction.RESET: r"(reset|branch):",
    }
)
_COMMIT_CREATING_ACTIONS = (
    ReflogAction.COMMIT,
    ReflogAction.MERGE_COMMIT,
    ReflogAction.REBASE_PICK,
)
_WALK_REFLOGS = ("log", "--walk-reflogs", "--no-show-signature", "--ignore-missing")


def classify_entry(message: str) -> ReflogAction:
    actions = (action for action, pattern in _PATTERNS.items() if re.match(pattern, message))
    return next(actions, ReflogAction.OTHER)


def parse_switch_source(message: str) -> str | None:
    """Return the branch that a SWITCH entry left, or None if HEAD was detached."""
    match = re.match(_PATTERNS[ReflogAction.SWITCH], message)
    return match[1] if match and not re.fullmatch("[0-9a-f]{40,64}", match[1]) else None


def parse_rename(message: str) -> tuple[str, str] | None:
    """Return the old and the new branch name of a RENAME entry."""
    match = re.match(_PATTERNS[ReflogAction.RENAME], message)
    return (match[1], match[2]) if match else None


def read_head_reflog(git: Git) -> list[ReflogEntry]:
    """Return the entries of HEAD's reflog, newest first."""
    if (git.git_directory / "reftable").exists():
        lines = git.run(*_WALK_REFLOGS, "--format=%H %gs", "HEAD", "--").lines
        rows = [line.split(" ", 1) for line in lines]
        old_ids = [*(row[0] for row in rows[1:]), None]
        return [ReflogEntry(old_id, *row) for old_id, row in zip(old_ids, rows, strict=False)]
    # Reading the file saves one process for each worktree.
    content = os.fsdecode(read_bytes_if_exists(git.git_directory / "logs" / "HEAD") or b"")
    return [
        ReflogEntry(words[0], words[1], line.partition("\t")[2])
        for line in reversed(content.split("\n"))
        if len(words := line.split(" ", 2)) == 3
    ]


def list_branch_reflog_commits(git: Git, branch: str) -> list[str]:
    return git.run("rev-list", "--walk-reflogs", f"refs/heads/{branch}", "--").lines


def is_commit_created_locally(git: Git, commit: str, worktrees: Iterable[Worktree]) -> bool:
    """Return whether a reflog shows that `commit` was created here, and not merely checked out."""
    heads = [
        "main-worktree/HEAD" if tree.is_main else f"worktrees/{tree.git_directory.name}/HEAD"
        for tree in worktrees
        if tree.head
    ]
    args = (*_WALK_REFLOGS, "--format=%H %gs", "--branches", *heads, "--")
    log = git.run(*args, allowed_statuses=None).text
    messages = re.findall(f"^{re.escape(commit)} (.*)", log, re.MULTILINE)
    return any(is_commit_creation(commit, message) for message in messages)


def is_commit_creation(commit: str, message: str) -> bool:
    """Return whether the entry with `message` created `commit`, the one that it moved to."""
    action = classify_entry(message)
    # A rebase that finishes at the commit that it was rebased onto has created nothing.
    is_rebased = action is ReflogAction.REBASE_FINISH and " onto " in message
    return action in _COMMIT_CREATING_ACTIONS or (is_rebased and not message.endswith(commit))


def read_last_switch(git: Git, old_commit: str) -> tuple[str | None, str | None]:
    """Return the branches before and after the checkout that moved HEAD from `old_commit`.

    None stands for a detached HEAD, or for a branch that cannot be determined.
    """
    # `@{-1}` would be ambiguous if a tag has the same name as the branch.
    log_process = git.start(*_WALK_REFLOGS, "-1", "--format=%gs", "HEAD", "--")
    new_branch = read_head_branch(git)
    message = log_process.wait(allowed_statuses=None).text
    if classify_entry(message) is ReflogAction.SWITCH:
        old_branch = parse_switch_source(message)
        return old_branch and parse_branch_ref(git, f"refs/heads/{old_branch}"), new_branch
    if is_null_id(old_commit):
        return None, new_branch
    # There is no such entry after `git switch --orphan`, or if reflogs are disabled.
    candidates = list_refs(git, "%(refname:lstrip=2)", f"--points-at={old_commit}", "refs/heads")
    if new_branch in candidates:
        return new_branch, new_branch
    return (candidates[0] if len(candidates) == 1 else None), new_branch
