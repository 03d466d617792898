"""Read reflogs and classify their entries. The stash is a reflog too."""

import os
import re
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from worktree_tools.git.gitfile import get_common_directory
from worktree_tools.git.refs import is_null_id, list_refs, parse_branch_ref, read_head_branch
from worktree_tools.git.runner import Git
from worktree_tools.git.worktrees import Worktree


class ReflogAction(Enum):
    COMMIT = auto()  # Also a cherry-pick, a revert or an applied patch.
    MERGE_COMMIT = auto()
    REBASE_START = auto()
    REBASE_PICK = auto()
    REBASE_FINISH = auto()
    REWRITE = auto()  # By `git history` or `git replay`.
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
        ReflogAction.COMMIT: (r"commit( \(\w+\))?:|(cherry-pick|revert|am):(?! fast-forward$)"),
        ReflogAction.MERGE_COMMIT: r"(merge|pull)[^:]*: Merge made by |[^:]* \(merge\):",
        ReflogAction.REBASE_START: r"[^:]* \(start\):",
        ReflogAction.REBASE_PICK: (
            r"[^:]* \((pick|reword|edit|squash|fixup|continue)\):(?! fast-forward$)"
        ),
        ReflogAction.REBASE_FINISH: r"[^:]* \(finish\):",
        ReflogAction.REWRITE: r"(reword|fixup|split|drop): updating |replay --",
        ReflogAction.SWITCH: r"checkout: moving from (\S+) to ",
        ReflogAction.RENAME: r"Branch: renamed refs/heads/(\S+) to refs/heads/(\S+)",
        ReflogAction.RESET: r"(reset|branch):",
    }
)
_COMMIT_CREATING_ACTIONS = (
    ReflogAction.COMMIT,
    ReflogAction.MERGE_COMMIT,
    ReflogAction.REBASE_PICK,
    ReflogAction.REWRITE,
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
    return read_reflog(git, "HEAD")


def read_reflog(git: Git, ref: str) -> list[ReflogEntry]:
    """Return the entries of `ref`, newest first. A branch needs the common directory's `git`."""
    if (git.git_directory / "reftable").exists():
        lines = git.run(*_WALK_REFLOGS, "--format=%H %gs", ref, "--", allowed_statuses=None).lines
        rows = [line.split(" ", 1) for line in lines]
        old_ids = [*(row[0] for row in rows[1:]), None]
        return [ReflogEntry(old_id, *row) for old_id, row in zip(old_ids, rows, strict=False)]
    # Reading the file saves one process for each worktree.
    path = git.git_directory / "logs" / ref
    content = os.fsdecode(path.read_bytes() if os.path.isfile(path) else b"")
    return [
        ReflogEntry(words[0], words[1], line.partition("\t")[2])
        for line in reversed(content.split("\n"))
        if len(words := line.split(" ", 2)) == 3
    ]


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


def list_local_commits(worktree: Worktree, recorded_tip: str | None) -> list[str]:
    """Return the known commits that were made on the worktree's branch, oldest first.

    The reflog is followed backwards from HEAD. `recorded_tip` is known to be local work.
    """
    reflog, branch, tip = (
        read_head_reflog(Git(worktree.git_directory)),
        worktree.branch,
        worktree.head,
    )
    if branch and reflog and reflog[0].new_id != tip:  # Another worktree may have rewritten it.
        entries = read_reflog(
            Git(get_common_directory(worktree.git_directory)), f"refs/heads/{branch}"
        )
        reflog[:0] = takewhile(lambda e: classify_entry(e.message) is ReflogAction.REWRITE, entries)
    commits: list[str] = []
    has_local_work = tip == recorded_tip
    expected_id, current_branch = tip, branch
    has_jumped = is_before_rebase = False
    for index, (old_id, new_id, message) in enumerate(reflog):
        if (action := classify_entry(message)) is ReflogAction.REWRITE:
            # Dropping the last commit returns to an earlier one, as a reset does.
            is_return = any(new_id == entry.new_id for entry in reflog[index + 1 :])
            action = ReflogAction.RESET if is_return else ReflogAction.REBASE_PICK
        is_other_branch = branch and current_branch and current_branch != branch
        if action is ReflogAction.RENAME and (rename := parse_rename(message)):
            old_name, new_name = rename
            branch, current_branch = (
                old_name if name == new_name else name for name in (branch, current_branch)
            )
        elif action is ReflogAction.SWITCH:
            current_branch = parse_switch_source(message)
            has_jumped |= old_id != new_id
        elif new_id != expected_id or old_id == new_id or is_other_branch:
            continue
        elif action is ReflogAction.RESET:
            has_jumped = True
        # Before a jump, the start of a rebase only passed through the target's commit.
        elif not (has_jumped and action is ReflogAction.REBASE_START):
            if action in (ReflogAction.COMMIT, ReflogAction.REBASE_PICK) and not is_before_rebase:
                commits.append(new_id)
            is_before_rebase |= bool(commits) and action is ReflogAction.REBASE_START
            has_local_work |= action is ReflogAction.COMMIT
            has_local_work |= recorded_tip is not None and old_id == recorded_tip
            expected_id, has_jumped = old_id, False
    return (commits[::-1] or [tip]) if has_local_work and tip else []


class StashEntry(NamedTuple):
    commit: str
    base_commit: str  # HEAD when the entry was created.
    branch: str | None  # None if HEAD was detached.


def list_stash_entries(git: Git) -> list[StashEntry]:
    """Return the entries in the order of `stash@{N}`."""
    entries = []
    for line in git.run(*_WALK_REFLOGS, "--format=%H %P%x00%s", "refs/stash", "--").lines:
        # The subject names the branch. The reflog's message does not for an autostash.
        object_ids, _, subject = line.partition("\0")
        commit, base_commit, *_ = object_ids.split(" ")
        match = re.match(r"(?:WIP on|On) (\S+):", subject)
        entries.append(StashEntry(commit, base_commit, match and match[1]))
    return entries
