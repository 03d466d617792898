"""File signatures, and the edits and branch switches that are recorded around each tool call."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from worktree_tools.agents.sessions import SessionScope
from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.storage.sessions import (
    CLOCK_TICK_SECONDS,
    UNKNOWN_AUTHOR_ID,
    Edit,
    Evidence,
    Interval,
    RecordedHead,
)
lazy from worktree_tools.git.refs import HeadState, read_head


def is_environment_file(relative_path: str) -> bool:
    name = os.path.basename(relative_path)
    return name.startswith(".env") or name.endswith(".env")


def read_signature(directory: Path, relative_path: str) -> str:
    """Return a string that changes whenever the file is written, or "" if there is no file."""
    try:
        # `worktree.link` can make an environment file a symlink, whose target is what changes.
        status = os.stat(
            f"{directory}/{relative_path}", follow_symlinks=is_environment_file(relative_path)
        )
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def parse_ctime_ns(signature: str) -> int:
    return int(signature.split()[2]) if signature else 0


def parse_ctime(signature: str) -> float:
    return parse_ctime_ns(signature) / 1e9


def record_edit(scope: SessionScope, session_id: str, path: Path) -> None:
    relative_path = str(path.relative_to(scope.directory))
    signature = read_signature(scope.directory, relative_path)
    edit = Edit(relative_path, session_id, signature, time.time())
    scope.store.record_edit(scope.directory, edit)


def prepare_edit(scope: SessionScope, session_id: str, path: Path) -> bool:
    """Record the file's state before an edit, and return whether it needs a checkpoint first.

    It does if it may hold uncommitted content that the session's edit tool did not write.
    """
    store, relative_path = scope.store, str(path.relative_to(scope.directory))
    if not (scope.git_directory and (signature := read_signature(scope.directory, relative_path))):
        return False
    edits = [
        e for e in store.list_file_edits(scope.directory, relative_path) if e.signature == signature
    ]
    if any(
        e.session_id == UNKNOWN_AUTHOR_ID
        or (e.session_id, e.evidence) == (session_id, Evidence.TOOL)
        for e in edits
    ):
        return False
    baseline, change_time = store.load_baseline(session_id), parse_ctime(signature)
    if (
        baseline
        and baseline.directory == scope.directory
        and relative_path not in baseline.signatures
        and change_time < baseline.time - CLOCK_TICK_SECONDS
    ):
        return False
    # The edit would hide an earlier change by an unknown author. A time of 0 means there is none.
    is_during_command = is_during_intervals(
        change_time, store.list_write_intervals(session_id, scope.directory)
    )
    evidence = Evidence.TIME if is_during_command else Evidence.OPERAND
    edit = Edit(relative_path, UNKNOWN_AUTHOR_ID, signature, 0 if edits else change_time, evidence)
    store.record_edit(scope.directory, edit)
    return True


def is_during_intervals(change_time: float, intervals: Sequence[Interval]) -> bool:
    return any(start - CLOCK_TICK_SECONDS <= change_time <= end for start, end in intervals)


def read_branch_without_git(scope: SessionScope) -> str | None:
    """Return the branch in the HEAD file, or None if detached. With reftable it is ".invalid"."""
    content = os.fsdecode(read_bytes_if_exists(f"{scope.git_directory}/HEAD") or b"ref: ").strip()
    return content.removeprefix("ref: refs/heads/") if content.startswith("ref:") else None


def is_on_recorded_branch(scope: SessionScope, session_id: str, subagent_id: str) -> bool:
    """Return True if the HEAD file proves that the branch is the one last told to the session."""
    branch = read_branch_without_git(scope)
    is_text = branch is None or branch.isprintable()
    return is_text and scope.store.is_recorded_branch(
        session_id, subagent_id, scope.directory, branch
    )


def detect_branch_switch(
    scope: SessionScope, session_id: str, subagent_id: str = ""
) -> tuple[HeadState, HeadState] | None:
    """Record the current HEAD, and return the old and new HEAD of a switch."""
    if scope.git_directory is None or is_on_recorded_branch(scope, session_id, subagent_id):
        return None
    return record_head(scope, session_id, read_head(scope.git), subagent_id)


def record_head(
    scope: SessionScope,
    session_id: str,
    head: HeadState,
    subagent_id: str = "",
    *,
    peek: bool = False,
) -> tuple[HeadState, HeadState] | None:
    """Return the recorded HEAD and `head` if their branches differ. `peek` keeps the record."""
    with scope.store.database.begin_transaction():
        old_head = scope.store.load_head(session_id, subagent_id, scope.directory)
        if old_head != RecordedHead(*head) and not (peek and old_head):
            scope.store.save_head(session_id, subagent_id, scope.directory, RecordedHead(*head))
    return (HeadState(*old_head), head) if old_head and old_head.branch != head.branch else None
