"""Finds the sessions, processes and hooks that use a worktree, and how long it has been idle."""

import os
import re
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from worktree_tools.cleanup.policy import RemovalOptions, UsageState
from worktree_tools.errors import WttError
from worktree_tools.fs import stat_if_exists
from worktree_tools.git.hooks import list_hook_programs
from worktree_tools.git.names import is_inside_directory
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process import inspection
from worktree_tools.process.caller import is_called_by_agent
from worktree_tools.process.inspection import ProcessInfo, iterate_ancestor_pids
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths
from worktree_tools.storage.sessions import Activity, Session, SessionStore, get_current_session_id

_SHELL_NAMES = frozenset({"bash", "csh", "dash", "fish", "ksh", "nu", "pwsh", "sh", "tcsh", "zsh"})
# Editors, terminal multiplexers and agents, which may hold unsaved work without having a terminal.
_INTERACTIVE_PROGRAM = re.compile(
    r"(g|m|n)?vim?|emacs|nano|hx|kak|micro|code(-insiders)?|codium|cursor|zed|subl\w*|idea|pycharm"
    r"|tmux|screen|zellij|claude|codex|gemini",
    re.IGNORECASE,
)
# The reflog is not among these, because `git gc` rewrites it in every worktree.
_GIT_ACTIVITY_FILES = ("HEAD", "index", "COMMIT_EDITMSG")


def group_sessions_by_worktree(snapshot: RepositorySnapshot) -> dict[Path, list[Session]]:
    sessions: dict[Path, list[Session]] = {}
    with suppress(WttError):  # `wtt doctor` reports an unusable database.
        for session in SessionStore(snapshot.database).list_live_sessions():
            if worktree := snapshot.find_containing_worktree(session.path):
                sessions.setdefault(worktree.path, []).append(session)
    return sessions


def find_busy_sessions(snapshot: RepositorySnapshot) -> dict[Path, Session]:
    """Return, by worktree, a session whose turn is running, other than the one that called us."""
    return {
        path: session
        for path, sessions in group_sessions_by_worktree(snapshot).items()
        for session in sessions
        if session.activity is not Activity.IDLE
        and not _is_caller(session, is_in_current_worktree=path == snapshot.work_tree)
    }


def _is_caller(session: Session, *, is_in_current_worktree: bool) -> bool:
    if caller_id := get_current_session_id():
        return caller_id in (session.id, session.conversation_id)
    # Some agents export no session id, and one process of theirs can serve several worktrees.
    is_ancestor = session.process is not None and session.process.pid in iterate_ancestor_pids()
    return is_ancestor and is_in_current_worktree and is_called_by_agent()


def find_worktree_users(
    snapshot: RepositorySnapshot, worktrees: Iterable[Worktree]
) -> dict[Worktree, list[str]]:
    """Describe the sessions and processes in each worktree. An empty list means it is unused."""
    return {
        worktree: usage.users + ([] if usage.can_see_processes else ["possibly a hidden process"])
        for worktree, usage in inspect_usage(snapshot, list(worktrees), RemovalOptions()).items()
    }


def select_idle_worktrees(
    snapshot: RepositorySnapshot, worktrees: Iterable[Worktree], max_idle_seconds: float
) -> list[Worktree]:
    """Select those without git activity, a restore or a session in the last `max_idle_seconds`."""
    sessions = SessionStore(snapshot.database).list_sessions()

    def get_last_activity_time(worktree: Worktree) -> float:
        paths = [worktree.git_directory / name for name in _GIT_ACTIVITY_FILES]
        paths.append(WorktreePaths(worktree.git_directory).restore_record)
        times = [status.st_mtime for status in map(stat_if_exists, paths) if status]
        times += [s.last_activity for s in sessions if s.path.is_relative_to(worktree.path)]
        return max(times, default=time.time())

    cutoff_time = time.time() - max_idle_seconds
    return [worktree for worktree in worktrees if get_last_activity_time(worktree) <= cutoff_time]


def inspect_usage(
    snapshot: RepositorySnapshot, worktrees: list[Worktree], options: RemovalOptions
) -> dict[Worktree, UsageState]:
    sessions = SessionStore(snapshot.database).list_live_sessions()
    processes = inspection.find_processes_in_directories(worktree.path for worktree in worktrees)
    hook_programs = list_hook_programs(snapshot.common_directory)
    can_see_processes = (
        inspection.can_see_other_processes() and not inspection.has_hidden_directory()
    )
    protected_pids = {session.process.pid for session in sessions if session.process}
    if options.stop_processes:
        protected_pids |= {os.getpid(), *inspection.iterate_ancestor_pids()}

    def build_state(worktree: Worktree) -> UsageState:
        inside = processes[worktree.path]
        stoppable = [
            p for p in inside if options.stop_processes and _is_stoppable(p, protected_pids)
        ]
        hooks = (
            h
            for h, path in hook_programs.items()
            if is_inside_directory(path.parent, worktree.path)
        )
        return UsageState(
            is_caller_inside=any(process.pid == os.getpid() for process in inside),
            users=[s.label for s in sessions if s.path.is_relative_to(worktree.path)]
            + [_format_process(process) for process in inside if process not in stoppable],
            stoppable_processes={process.pid: _format_process(process) for process in stoppable},
            can_see_processes=can_see_processes,
            dependent_hook=next(hooks, None),
            is_teardown_approved="worktree.teardown" not in snapshot.config.unapproved_keys,
        )

    return {worktree: build_state(worktree) for worktree in worktrees}


def _format_process(process: ProcessInfo) -> str:
    return f"{process.name} (process {process.pid})"


def _is_stoppable(root: ProcessInfo, protected_pids: set[int]) -> bool:
    descendants = map(inspection.describe_process, inspection.list_descendant_pids(root.pid))
    tree = (root, *filter(None, descendants))
    return not any(process.pid in protected_pids or _is_interactive(process) for process in tree)


def _is_interactive(process: ProcessInfo) -> bool:
    if _INTERACTIVE_PROGRAM.fullmatch(re.split(r"[:. ]", process.name)[0]):
        return True
    if not process.has_terminal:
        return False
    arguments = inspection.get_command_line(process.pid)[1:]
    if process.name in _SHELL_NAMES and all(argument.startswith("-") for argument in arguments):
        return True
    try:
        command = ["ps", "-o", "stat=", "-p", str(process.pid)]
        state = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        # A script's background jobs share the foreground process group with this command.
        is_foreground = "+" in state and os.getpgid(process.pid) != os.getpgrp()
    except OSError:
        return True
    return is_foreground or "T" in state or not state  # `T` is a suspended job.
