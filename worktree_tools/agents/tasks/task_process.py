"""Running a task's command in the foreground, as a live session that holds the lease."""

import os
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.agents.checkpointing import start_command
from worktree_tools.agents.notes import (
    attribute_task_changes,
    collect_notes,
)
from worktree_tools.agents.sessions import (
    SessionScope,
    acquire_lease,
    find_lease_holder,
    is_scope_missing,
)
from worktree_tools.errors import WttError
from worktree_tools.fs import acquire_lock
from worktree_tools.process.inspection import identify_process
from worktree_tools.process.spawning import run_in_foreground
from worktree_tools.progress import ProgressReporter
from worktree_tools.storage.sessions import Activity, Session, get_current_session_id

_POLL_INTERVAL_SECONDS = 0.1


class TaskCommand(NamedTuple):
    args: Sequence[str]
    cwd: Path
    env: Mapping[str, str]
    stdout_to_stderr: bool
    needs_checkpoint: bool  # False in a worktree that was just created.


def run_task_command(
    scope: SessionScope, session: Session, command: TaskCommand, progress: ProgressReporter
) -> int:
    """Run `command` as `session`, which is added or reopened. Return the shell's exit status."""
    store = scope.store
    previous_holder_id, write_start_time = None, None

    def record_child_process(pid: int) -> None:
        # The lease then lasts as long as the command runs, even if this process is killed.
        if process := identify_process(pid):
            with suppress(WttError):
                store.update_session(session, process=process)

    with ExitStack() as stack:
        with suppress(OSError):  # A sandbox may make the state directory read-only.
            stack.enter_context(acquire_lock(session.task_lock))
            stack.callback(session.task_lock.unlink, missing_ok=True)
        session = store.update_session(
            store.get_session(session.id) or store.add_session(session),
            is_task=True,
            process=identify_process(os.getpid()),
            activity=Activity.WORKING,
        )
        try:
            if not session.is_read_only:
                previous_holder_id = _wait_for_lease(scope, session.id, progress)
            if not session.is_read_only and command.needs_checkpoint and scope.git_directory:
                warning = start_command(scope.git, f"wtt run: {session.title}", session.id)
                if warning:
                    progress.report_message(warning)
            if store.load_baseline(session.id) is None:
                collect_notes(session, scope)
            write_start_time = None if session.is_read_only else time.time()
            return _run_program(command, record_child_process, progress)
        finally:
            with suppress(WttError):  # A database failure must not replace the exit status.
                try:
                    _attribute_task_changes(scope, session.id, command, write_start_time)
                finally:
                    _end_task_session(scope, session, previous_holder_id)


def _run_program(
    command: TaskCommand, on_start: Callable[[int], None], progress: ProgressReporter
) -> int:
    args, cwd, env, stdout_to_stderr, _ = command
    try:
        return run_in_foreground(
            args, cwd, env, stdout_to_stderr=stdout_to_stderr, on_start=on_start
        )
    except (FileNotFoundError, PermissionError) as error:
        progress.report_message(f"Cannot run {args[0]} in {cwd}: {error.strerror}.")
        return 127 if isinstance(error, FileNotFoundError) else 126


def _wait_for_lease(scope: SessionScope, session_id: str, progress: ProgressReporter) -> str | None:
    """Acquire the lease. If the session that started this task held it, return that one's id."""
    caller_id = get_current_session_id()
    reported_id = None
    while True:
        previous_holder = find_lease_holder(scope)
        if not (holder := acquire_lease(scope, session_id, preempted_id=caller_id)):
            return caller_id if previous_holder and previous_holder.id == caller_id else None
        if holder.id != reported_id:
            message = f"Waiting for {holder.label}, which is writing in {scope.directory}."
            progress.report_message(message)
            reported_id = holder.id
        time.sleep(_POLL_INTERVAL_SECONDS)


def _attribute_task_changes(
    scope: SessionScope, session_id: str, command: TaskCommand, start_time: float | None
) -> None:
    session = scope.store.get_session(session_id)
    # If an agent joined the session, its hooks have attributed the changes more precisely.
    if (
        start_time
        and session
        and not (session.agent or is_scope_missing(scope.store, scope.directory))
    ):
        attribute_task_changes(scope, session_id, shlex.join(command.args), command.cwd, start_time)


def _end_task_session(
    scope: SessionScope, session: Session, previous_holder_id: str | None
) -> None:
    if previous_holder_id:
        acquire_lease(scope, previous_holder_id, preempted_id=session.id)
    scope.store.release_leases(session.id)
    scope.store.update_session(
        scope.store.get_session(session.id) or session,
        is_task=False,
        process=None,
        activity=Activity.IDLE,
        last_activity=time.time(),
    )
