"""`wtt run`: a command with its own session, in its own worktree or under the lease."""

import os
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.agents.checkpointing import finish_command, start_command
from worktree_tools.agents.launch import (
    build_task_args,
    find_launch_warning,
    require_enforced_read_only,
)
from worktree_tools.agents.multi_repository import (
    create_task_directory,
    find_members,
    read_repositories,
)
from worktree_tools.agents.notes import (
    FEEDBACK_VARIABLE,
    attribute_task_changes,
    collect_notes,
)
from worktree_tools.agents.sessions import (
    SessionScope,
    acquire_lease,
    find_lease_holder,
    find_scope,
    is_scope_missing,
    list_checkouts,
    require_current_scope,
)
from worktree_tools.agents.worktree_release import (
    Member,
    clean_up_members,
    is_refused,
    merge_members,
    write_feedback,
)
from worktree_tools.cleanup.policy import RemovalReport
from worktree_tools.config.settings import Workflow
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import acquire_lock
from worktree_tools.git.worktrees import Worktree
from worktree_tools.lifecycle import create_and_set_up_worktree
from worktree_tools.merge.results import MergeResult
from worktree_tools.process.inspection import identify_process
from worktree_tools.process.spawning import format_wtt_command, run_in_foreground
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.branch_selection import build_task_branch_name
from worktree_tools.provision.create import WorktreeRequest
from worktree_tools.provision.environment import build_command_environment
from worktree_tools.provision.setup import SetupResult
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME
from worktree_tools.storage.sessions import (
    Activity,
    Session,
    derive_title,
    generate_session_id,
    get_current_session_id,
)
from worktree_tools.storage.task_directory import is_task_directory

_POLL_INTERVAL_SECONDS = 0.1


class Isolation(StrEnum):
    WORKTREE = "worktree"
    INPLACE = "inplace"


class TaskOptions(NamedTuple):
    args: Sequence[str]
    name: str | None
    task_id: str | None
    isolation: Isolation | None  # If None, the workflow decides.
    worktree_name: str | None  # An existing worktree to run in.
    is_read_only: bool
    should_merge: bool
    retry_count: int
    stdout_to_stderr: bool
    sparse_directories: Sequence[str] = ()
    repository_paths: Sequence[str] = ()


class TaskResult(NamedTuple):
    session_id: str
    path: Path
    branch: str | None
    exit_status: int
    merge_results: Sequence[MergeResult] = ()  # Of the last attempt.
    removal_report: RemovalReport = RemovalReport()


class _TaskCommand(NamedTuple):
    args: Sequence[str]
    cwd: Path
    env: Mapping[str, str]
    stdout_to_stderr: bool
    needs_checkpoint: bool  # False in a worktree that was just created.


class _Workspace(NamedTuple):
    """Where a task runs."""

    scope: SessionScope
    snapshots: Sequence[RepositorySnapshot]  # Each is read in one of the task's worktrees.
    is_new: bool
    relative_cwd: str = "."


def execute_task(
    options: TaskOptions, *, on_setup: Callable[[SetupResult], None], progress: ProgressReporter
) -> TaskResult:
    """Run the task, merge it if requested, and clean up. `on_setup` reports a new worktree."""
    session_id = generate_session_id()
    name = options.name or f"task-{session_id}"
    if options.task_id:
        name = build_task_branch_name(options.task_id, options.name or "")
    prepare = _prepare_task_directory if options.repository_paths else _prepare_checkout
    workspace = prepare(options, name, on_setup, progress)
    scope = workspace.scope
    members = [Member(s.repository, s.current_worktree) for s in workspace.snapshots]
    # Other agents are told the title, so it omits the arguments, which may contain keys.
    title = derive_title(options.name or os.path.basename(options.args[0]))
    session = Session(
        scope.store, session_id, title, scope.directory, is_read_only=options.is_read_only
    )
    results: list[MergeResult] = []
    report = RemovalReport()
    try:
        if warning := find_launch_warning(options.args, scope.directory):
            progress.report_message(warning)
        command = _build_command(options, workspace, session_id)
        for retries_left in range(options.retry_count, -1, -1):
            exit_status = _run_as_session(scope, session, command, progress)
            if exit_status or not (options.should_merge and members):
                break
            results = merge_members(members, progress)
            exit_status = int(any(map(is_refused, results)))
            feedback_path = write_feedback(scope, results) if retries_left else None
            if not feedback_path:
                break
            progress.report_message(f"Running the task again, with the reason in {feedback_path}")
            env = {**command.env, FEEDBACK_VARIABLE: str(feedback_path)}
            command = command._replace(env=env, needs_checkpoint=True)
    finally:
        if workspace.is_new or results:
            report = clean_up_members(members, progress, is_owned=workspace.is_new)
    branch = members[0].initial_worktree.branch if members else None
    return TaskResult(session_id, scope.directory, branch, exit_status, results, report)


def _prepare_checkout(
    options: TaskOptions,
    name: str,
    on_setup: Callable[[SetupResult], None],
    progress: ProgressReporter,
) -> _Workspace:
    scope = require_current_scope()
    relative_cwd = os.path.relpath(Path.cwd(), scope.directory)
    snapshot = None
    if options.worktree_name is not None:
        snapshot = _read_worktree_snapshot(
            read_repository_snapshot().resolve_worktree(options.worktree_name)
        )
        scope = find_scope(snapshot.current_worktree.path)
    elif not scope.store.is_user_store():
        snapshot = read_repository_snapshot(scope.directory)
    is_isolated = _needs_worktree(options, snapshot)
    if options.is_read_only:
        require_enforced_read_only(options.args, scope.directory)
    if snapshot and is_isolated:
        setup = create_and_set_up_worktree(
            snapshot,
            name,
            always_new_branch=True,
            sparse_directories=options.sparse_directories,
            progress=progress,
        )
        on_setup(setup)
        scope, snapshot = find_scope(setup.path), read_repository_snapshot(setup.path)
    snapshots = [snapshot] if snapshot and scope.git_directory else []
    return _Workspace(scope, snapshots, is_isolated, relative_cwd)


def _prepare_task_directory(
    options: TaskOptions,
    name: str,
    on_setup: Callable[[SetupResult], None],
    progress: ProgressReporter,
) -> _Workspace:
    repositories = read_repositories(options.repository_paths)
    if options.worktree_name is None:
        request = WorktreeRequest(name, always_new_branch=True)
        task = create_task_directory(repositories, request, progress)
        for setup in task.members:
            on_setup(setup)
        snapshots = [read_repository_snapshot(setup.path) for setup in task.members]
        return _Workspace(find_scope(task.path), snapshots, is_new=True)
    worktrees = [worktree for _, worktree in find_members(repositories, options.worktree_name)]
    directory = worktrees[0].path.parent
    if not is_task_directory(directory) or any(w.path.parent != directory for w in worktrees):
        message = f"The worktrees for {options.worktree_name!r} are not in one task directory."
        remedy = "Omit `--repo` to run in one of them, or `--in` to create a task directory."
        raise WttError(ErrorCode.UNKNOWN_WORKTREE, message, remedy)
    if options.is_read_only:
        require_enforced_read_only(options.args, directory)
    snapshots = list(map(_read_worktree_snapshot, worktrees))
    return _Workspace(find_scope(directory), snapshots, is_new=False)


def _read_worktree_snapshot(worktree: Worktree) -> RepositorySnapshot:
    if worktree.is_missing:
        message = (
            f"The directory of the worktree {worktree.name!r}, {worktree.path}, no longer exists."
        )
        remedy = f"`{format_wtt_command('list')}` shows the worktrees."
        raise WttError(ErrorCode.DIRECTORY_MISSING, message, remedy)
    return read_repository_snapshot(worktree.path)


def _needs_worktree(options: TaskOptions, snapshot: RepositorySnapshot | None) -> bool:
    """Return whether the task gets a new worktree. Raise if policy refuses it in place."""
    if snapshot is None or not snapshot.branches:
        if options.should_merge:
            remedy = "Omit `--merge`, or make a first commit."
            raise WttError(ErrorCode.NOTHING_TO_MERGE, "There is no branch to merge into.", remedy)
        return False
    is_inplace_default = options.is_read_only or snapshot.config.workflow is Workflow.CURRENT_BRANCH
    default = Isolation.INPLACE if is_inplace_default else Isolation.WORKTREE
    if options.worktree_name is not None:
        if snapshot.current_worktree != snapshot.source:
            return False
    elif snapshot.work_tree is None or (options.isolation or default) is Isolation.WORKTREE:
        return True
    if not (is_inplace_default or snapshot.config.allow_inplace_write):
        remedy = (
            f"Give it a worktree with `{format_wtt_command('run', '--', *options.args)}`, add "
            f"`--read-only`, or set `policy.allow_inplace_write = true` in {PROJECT_CONFIG_NAME}."
        )
        message = f"A task may not write in place in {snapshot.work_tree}."
        raise WttError(ErrorCode.INPLACE_REFUSED, message, remedy)
    return False


def _build_command(options: TaskOptions, workspace: _Workspace, session_id: str) -> _TaskCommand:
    args = build_task_args(options.args, is_read_only=options.is_read_only)
    directory = workspace.scope.directory
    cwd = directory / workspace.relative_cwd
    # Some agents read their hooks only from the directory that they start in.
    cwd = cwd if cwd.is_dir() and not options.is_read_only else directory
    environments = [build_command_environment(s, s.current_worktree) for s in workspace.snapshots]
    env = environments[0] if workspace.scope.git_directory else _combine_environments(environments)
    env |= {"WTT_SESSION": session_id, "PWD": str(cwd)}
    env.pop(FEEDBACK_VARIABLE, None)  # It belongs to an enclosing task.
    return _TaskCommand(args, cwd, env, options.stdout_to_stderr, not workspace.is_new)


def _combine_environments(environments: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Return the caller's variables, each with the value that a member has changed it to.

    A variable for which the members need different values, such as a port, is left unset.
    """
    combined = {}
    for name, value in os.environ.items():
        changed_values = [env.get(name) for env in environments if env.get(name) != value]
        if name == "PATH" or len(set(changed_values)) < 2:
            combined[name] = next(iter(changed_values), value)
    return {name: value for name, value in combined.items() if value is not None}


def _run_as_session(
    scope: SessionScope, session: Session, command: _TaskCommand, progress: ProgressReporter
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
            if not session.is_read_only and command.needs_checkpoint:
                for checkout in list_checkouts(scope):
                    if error := start_command(
                        checkout.git, f"wtt run: {session.title}", session.id
                    ):
                        progress.report_message(error)
                    stack.callback(finish_command, checkout.git, session.id)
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
    command: _TaskCommand, on_start: Callable[[int], None], progress: ProgressReporter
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
    scope: SessionScope, session_id: str, command: _TaskCommand, start_time: float | None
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
    session.release_leases()
    scope.store.update_session(
        scope.store.get_session(session.id) or session,
        is_task=False,
        process=None,
        activity=Activity.IDLE,
        last_activity=time.time(),
    )
