"""File signatures, and the edits and branch switches that are recorded around each tool call."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from worktree_tools.agents.sessions import SessionScope, find_scope, resolve_path
from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.relative_paths import is_env_file
from worktree_tools.storage.sessions import (
    CLOCK_TICK_SECONDS,
    UNKNOWN_AUTHOR_ID,
    Edit,
    Interval,
    RecordedHead,
    Session,
)
lazy from worktree_tools.agents import programs
lazy from worktree_tools.agents.checkpointing import finish_command
lazy from worktree_tools.git.refs import read_head
lazy from worktree_tools.git.worktrees import map_linked_git_directories

_MAX_OUTPUT_COUNT = 1000  # Further files are reported as changed during the command.

type BranchSwitch = tuple[RecordedHead, RecordedHead]


def read_signature(directory: Path, relative_path: str) -> str:
    """Return a string that changes whenever the file is written, or "" if there is no file."""
    try:
        # `worktree.link` can make an environment file a symlink, whose target is what changes.
        status = os.stat(f"{directory}/{relative_path}", follow_symlinks=is_env_file(relative_path))
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def parse_ctime(signature: str) -> float:
    return int(signature.split()[2]) / 1e9 if signature else 0


def find_change_time(directory: Path, relative_path: str, earliest_time: float) -> float:
    """Return the file's ctime or, for a deleted or moved file, that of an ancestor directory."""
    while True:
        change_time = parse_ctime(read_signature(directory, relative_path))
        if change_time >= earliest_time - CLOCK_TICK_SECONDS or not relative_path:
            return change_time
        relative_path = os.path.dirname(relative_path)


def find_running_session_id(change_time: float, intervals: Iterable[Interval]) -> str | None:
    """Return the id of the session whose command was running at `change_time`."""
    matches = (
        i for i in intervals if i.start_time - CLOCK_TICK_SECONDS <= change_time <= i.end_time
    )
    return next((interval.session_id for interval in matches), None)


def record_edit(scope: SessionScope, session_id: str, path: Path, edit_time: float) -> None:
    name = str(path.relative_to(scope.directory))
    edit = Edit(name, session_id, read_signature(scope.directory, name), edit_time)
    scope.store.record_edit(scope.directory, edit)


def record_unsaved_content(scope: SessionScope, session_id: str, path: Path) -> bool:
    """Before an edit of `path`, return whether it needs a checkpoint, and record its state if so.

    It does if it may hold uncommitted content that the session's edit tool did not write.
    """
    store, relative_path = scope.store, path.relative_to(scope.directory)
    signature = read_signature(scope.directory, str(relative_path))
    if not (scope.git_directory and signature):
        return False
    baseline, change_time = store.load_baseline(session_id), parse_ctime(signature)
    edits = store.list_file_edits(scope.directory, str(relative_path))
    edit_times = {edit.session_id: edit.time for edit in edits if edit.signature == signature}
    if own_time := edit_times.get(session_id):  # A command may have moved a user's file here.
        intervals = store.list_write_intervals(scope.directory, own_time)
        if not find_running_session_id(own_time, intervals):
            return False
    elif baseline and baseline.directory == scope.directory:
        unsaved_paths = {*baseline.signatures, *baseline.ignored_paths}
        is_committed = unsaved_paths.isdisjoint(map(str, (relative_path, *relative_path.parents)))
        if is_committed and change_time < baseline.time - CLOCK_TICK_SECONDS:
            return False
    if not edit_times:  # The edit would hide this change from the session's next notes.
        record_edit(scope, UNKNOWN_AUTHOR_ID, path, change_time)
    return True


def end_commands(
    session: Session, call_id: str | None = None, *, is_running: bool = False
) -> dict[Path | None, float]:
    """End the call `call_id`, or all calls, in every store. Return start times by directory.

    The checkpoints of a command that `is_running` in the background stay open.
    """
    start_times: dict[Path | None, float] = {}
    for store in session.list_stores():
        start_times |= store.end_commands(session.id, call_id)
    for directory in filter(None, start_times):
        if not is_running and os.path.lexists(directory / ".git"):
            finish_command(find_scope(directory).git, session.id)
    return start_times


def record_command_outputs(
    scope: SessionScope,
    session_id: str,
    commands: Sequence[programs.SimpleCommand],
    start_time: float,
) -> None:
    """Credit the session with the changed files that `commands` name as their output."""
    targets = [target for command in commands for target in programs.list_targets(command)]
    # While an arbitrary program runs, a user may save one of those files too.
    if any(access < programs.Access.WRITES for _, access in targets):
        return
    with scope.store.database.begin_transaction():
        for path, _ in targets[:_MAX_OUTPUT_COUNT]:
            if path.is_relative_to(scope.directory) and not path.is_dir():
                relative_path = str(path.relative_to(scope.directory))
                change_time = find_change_time(scope.directory, relative_path, start_time)
                if change_time >= start_time - CLOCK_TICK_SECONDS:
                    record_edit(scope, session_id, path, change_time)


def record_created_worktrees(scope: SessionScope, session_id: str, start_time: float) -> None:
    """Record the session as the creator of each new worktree that has no creator yet."""
    for path, git_directory in map_linked_git_directories(scope.common_directory).items():
        # Git writes `commondir` once, when it adds the worktree.
        is_new = (git_directory / "commondir").stat().st_ctime >= start_time - CLOCK_TICK_SECONDS
        if is_new and scope.store.get_worktree_creator(resolve_path(path)) is None:
            scope.store.record_worktree_creator(resolve_path(path), session_id)


def may_create_worktree(command: programs.SimpleCommand) -> bool:
    git = programs.parse_git_invocation(command)
    is_git_add = git is not None and [git.subcommand, *git.args[:1]] == ["worktree", "add"]
    return is_git_add or "".join(programs.parse_wtt_args(command)[:1]) in ("new", "restore", "run")


def may_switch_to(command: programs.SimpleCommand, branch: str | None) -> bool:
    """Return whether `command` can leave HEAD on `branch`, or detached if that is None."""
    if not (git := programs.parse_git_invocation(command)):
        is_pull_request_checkout = command.program in ("gh", "glab") and "checkout" in command.words
        return is_pull_request_checkout or command.program in ("gt", "jj")
    if git.subcommand in ("rebase", "bisect", "pull"):  # These detach HEAD, and later restore it.
        return branch is None or git.subcommand != "pull"
    if branch is None:
        return git.subcommand in ("switch", "checkout") and "--" not in git.args[:-1]
    pattern = rf"(.*[/=]|-[bBcC])?{re.escape(branch)}|-|@\{{-\d+\}}|.*\x00.*"
    may_switch = git.subcommand in ("switch", "checkout", "symbolic-ref", "stash", "branch")
    return may_switch and any(re.fullmatch(pattern, arg) for arg in git.args)


def read_branch_without_git(scope: SessionScope) -> str | None:
    """Return the branch in the HEAD file, or None if detached. With reftable it is ".invalid"."""
    content = os.fsdecode(read_bytes_if_exists(f"{scope.git_directory}/HEAD") or b"ref: ").strip()
    return content.removeprefix("ref: refs/heads/") if content.startswith("ref:") else None


def read_new_head(scope: SessionScope, session_id: str, subagent_id: str) -> RecordedHead | None:
    """Return HEAD, unless the HEAD file proves that the session has been told about its branch."""
    if not scope.git_directory:
        return None
    old_head = scope.store.load_head(session_id, subagent_id, scope.directory)
    is_known = old_head and old_head.branch == read_branch_without_git(scope)
    return None if is_known else RecordedHead(*read_head(scope.git))


def record_head(
    scope: SessionScope,
    session_id: str,
    head: RecordedHead,
    subagent_id: str = "",
    *,
    peek: bool = False,
) -> BranchSwitch | None:
    """Return the recorded HEAD and `head` if their branches differ. `peek` keeps the record."""
    with scope.store.database.begin_transaction():
        old_head = scope.store.load_head(session_id, subagent_id, scope.directory)
        if old_head != head and not (peek and old_head):
            scope.store.save_head(session_id, subagent_id, scope.directory, head)
    return (old_head, head) if old_head and old_head.branch != head.branch else None
