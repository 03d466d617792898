"""`wtt run`: a command with its own session, in its own worktree or under the lease."""

import os
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.agents.launch import (
    build_task_args,
    find_launch_warning,
    require_enforced_read_only,
)
from worktree_tools.agents.notes import FEEDBACK_VARIABLE
from worktree_tools.agents.sessions import SessionScope, find_scope, require_current_scope
from worktree_tools.agents.tasks import task_completion
from worktree_tools.agents.tasks.task_process import TaskCommand, run_task_command
from worktree_tools.cleanup.results import RemovalReport
from worktree_tools.config.settings import Workflow
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.lifecycle import create_and_set_up_worktree
from worktree_tools.merge.results import MergeResult
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.branch_selection import build_task_branch_name
from worktree_tools.provision.environment import build_command_environment
from worktree_tools.provision.setup import SetupResult
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME
from worktree_tools.storage.sessions import Session, derive_title, generate_session_id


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


class TaskResult(NamedTuple):
    session_id: str
    path: Path
    branch: str | None
    exit_status: int
    merge_results: Sequence[MergeResult] = ()  # Of the last attempt.
    removal_report: RemovalReport = RemovalReport()


def execute_task(
    options: TaskOptions, *, on_setup: Callable[[SetupResult], None], progress: ProgressReporter
) -> TaskResult:
    """Run the task, merge it if requested, and clean up. `on_setup` reports a new worktree."""
    scope = origin = require_current_scope()
    relative_cwd = os.path.relpath(Path.cwd(), origin.directory)
    snapshot = None
    if options.worktree_name is not None:
        snapshot = _read_worktree_snapshot(options.worktree_name)
        scope = find_scope(snapshot.current_worktree.path)
    elif not origin.store.is_user_store():
        snapshot = read_repository_snapshot(origin.directory)
    is_isolated = _needs_worktree(options, snapshot)
    if options.is_read_only:
        require_enforced_read_only(options.args, scope.directory)
    session_id = generate_session_id()
    if snapshot and is_isolated:
        name = options.name or f"task-{session_id}"
        if options.task_id:
            name = build_task_branch_name(options.task_id, options.name or "")
        setup = create_and_set_up_worktree(
            snapshot,
            name,
            always_new_branch=True,
            sparse_directories=options.sparse_directories,
            progress=progress,
        )
        on_setup(setup)
        scope, snapshot = find_scope(setup.path), read_repository_snapshot(setup.path)
    worktree = snapshot.current_worktree if snapshot and scope.git_directory else None
    # Other agents are told the title, so it omits the arguments, which may contain keys.
    title = derive_title(options.name or os.path.basename(options.args[0]))
    session = Session(
        scope.store, session_id, title, scope.directory, is_read_only=options.is_read_only
    )
    if warning := find_launch_warning(options.args, scope.directory):
        progress.report_message(warning)
    results: list[MergeResult] = []
    report = RemovalReport()
    try:
        command = _build_command(options, scope, session_id, relative_cwd, snapshot)
        command = command._replace(needs_checkpoint=not is_isolated)
        for retries_left in range(options.retry_count, -1, -1):
            exit_status = run_task_command(scope, session, command, progress)
            if exit_status or not (options.should_merge and snapshot and worktree):
                break
            results = task_completion.deliver_branch(snapshot.repository, worktree, progress)
            exit_status = int(any(result.reason or result.pushed is False for result in results))
            feedback_path = task_completion.write_feedback(scope, results) if retries_left else None
            if not feedback_path:
                break
            progress.report_message(f"Running the task again, with the reason in {feedback_path}")
            env = {**command.env, FEEDBACK_VARIABLE: str(feedback_path)}
            command = command._replace(env=env, needs_checkpoint=True)
    finally:
        if snapshot and worktree and (is_isolated or results):
            report = task_completion.clean_up_task_worktree(
                snapshot.repository, worktree, progress, is_owned=is_isolated
            )
    branch = worktree.branch if worktree else None
    return TaskResult(session_id, scope.directory, branch, exit_status, results, report)


def _read_worktree_snapshot(name: str) -> RepositorySnapshot:
    worktree = read_repository_snapshot().resolve_worktree(name)
    if worktree.is_missing:
        message = f"The directory of the worktree {name!r}, {worktree.path}, no longer exists."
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


def _build_command(
    options: TaskOptions,
    scope: SessionScope,
    session_id: str,
    relative_cwd: str,
    snapshot: RepositorySnapshot | None,
) -> TaskCommand:
    args = build_task_args(options.args, is_read_only=options.is_read_only)
    cwd = scope.directory / relative_cwd
    # Some agents read their hooks only from the directory that they start in.
    cwd = cwd if cwd.is_dir() and not options.is_read_only else scope.directory
    env = dict(os.environ)
    if snapshot and scope.git_directory:
        env = build_command_environment(snapshot, snapshot.current_worktree)
    env |= {"WTT_SESSION": session_id, "PWD": str(cwd)}
    env.pop(FEEDBACK_VARIABLE, None)  # It belongs to an enclosing task.
    return TaskCommand(args, cwd, env, options.stdout_to_stderr, needs_checkpoint=True)
