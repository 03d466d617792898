"""The start and end of a session or a turn. The start functions return messages for the model."""

from collections.abc import Sequence

from worktree_tools.agents.notes import attribute_current_changes
from worktree_tools.agents.session_context import HookCaller, SessionContext, resolve_session
from worktree_tools.agents.sessions import SessionScope, find_session_scope
from worktree_tools.errors import WttError, convert_exception
from worktree_tools.storage.sessions import (
    Activity,
    Session,
    derive_title,
    list_session_replicas,
    quote_text,
)
lazy from worktree_tools.agents.notes import collect_notes, collect_turn_notes
lazy from worktree_tools.agents.sandbox import is_sandboxed_commit
lazy from worktree_tools.agents.worktree_release import (
    clean_up_after_session,
    remove_unchanged_worktrees,
)
lazy from worktree_tools.config.settings import Workflow
lazy from worktree_tools.lifecycle import run_post_setup_steps
lazy from worktree_tools.process.spawning import format_wtt_command
lazy from worktree_tools.provision.allocation import get_allocation
lazy from worktree_tools.provision.metadata import load_setup_record
lazy from worktree_tools.provision.readiness import find_readiness_problems
lazy from worktree_tools.provision.setup import set_up_worktree
lazy from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.storage.logs import log_failure
lazy from worktree_tools.storage.paths import WorktreePaths


def start_session(caller: HookCaller, *, is_mid_turn: bool) -> list[str]:
    activity = None if is_mid_turn else Activity.IDLE
    if not (context := resolve_session(caller, activity, may_relocate=True, is_session_start=True)):
        return []
    session = context.session
    scope = find_session_scope(session, context.caller_scope)
    messages = []
    if scope and scope.git_directory:
        snapshot = scope.repository.read_snapshot()
        messages += _prepare_worktree(snapshot, caller.agent) if scope.is_linked_worktree() else []
        run_post_setup_steps(snapshot, scope.directory)
    if session.is_read_only:
        messages.append("This session is read-only: edits and background commands are refused.")
    return messages + [note.message for note in collect_notes(session, scope)]


def start_turn(context: SessionContext, prompt: str) -> list[str]:
    session = context.session
    try:
        scope = find_session_scope(session, context.caller_scope)
        messages = []
        if scope and _needs_first_setup(session, scope):
            messages = _prepare_worktree(scope.repository.read_snapshot(), context.caller.agent)
        return messages + [note.message for note in collect_turn_notes(session, scope)]
    finally:
        session.store.update_session(session, title=session.title or derive_title(prompt))
        if not session.has_background_tasks:
            _release_session(session)  # No hook reports that the previous turn was interrupted.


def record_prompt(caller: HookCaller, activity: Activity | None) -> None:
    """Record that the agent waits for an approval or, if `activity` is IDLE, for a prompt."""
    if activity and (context := resolve_session(caller, None)):
        session = context.session
        if activity is Activity.WAITING or not session.has_background_tasks:
            session.store.update_session(session, activity=activity)


def end_turn(caller: HookCaller, background_task_types: Sequence[str]) -> None:
    # A subagent resumes the turn when it completes, but a server may run all day.
    is_working = not set(background_task_types) <= {"shell", "monitor"}
    if context := resolve_session(caller, Activity.WORKING if is_working else Activity.IDLE):
        session = context.session
        session.store.update_session(session, has_background_tasks=bool(background_task_types))
        if not background_task_types:
            _complete_turn(context, is_session_end=False)


def end_session(caller: HookCaller, *, is_agent_exit: bool) -> None:
    if not (context := resolve_session(caller, Activity.IDLE)):
        return
    session = context.session.store.update_session(context.session, has_background_tasks=False)
    _complete_turn(context, is_session_end=True)
    scope = find_session_scope(session, context.caller_scope)
    if not (scope and scope.git_directory):
        return
    start_commits = session.store.list_temporary_worktrees(session.id)
    start_commits.pop(session.path, None)  # Claude asks the user whether to keep this one.
    if start_commits:
        remove_unchanged_worktrees(scope.repository, start_commits)
    # A task cleans up when its command exits.
    if is_agent_exit and scope.is_linked_worktree() and not session.is_task:
        clean_up_after_session(scope.repository, scope.directory)


def _complete_turn(context: SessionContext, *, is_session_end: bool) -> None:
    session = context.session
    session.store.record_command_end(session.id)
    try:
        if scope := find_session_scope(session, context.caller_scope):
            intervals = scope.store.list_write_intervals(session.id, scope.directory)
            attribute_current_changes(scope, session.id, intervals)
    finally:
        _release_session(session, is_session_end=is_session_end)


def _release_session(session: Session, *, is_session_end: bool = False) -> None:
    for replica in list_session_replicas(session):
        replica.store.delete_commands(session.id)
        if not replica.is_task:  # A task holds its lease until its command exits.
            replica.store.release_leases(session.id)
            if is_session_end or replica is not session:
                replica.store.update_session(replica, process=None)


def _needs_first_setup(session: Session, scope: SessionScope) -> bool:
    # Only the first turn in a worktree, or a setup that cannot start would be reported every turn.
    baseline = session.store.load_baseline(session.id)
    if (baseline and baseline.directory == session.path) or not scope.is_linked_worktree():
        return False
    return load_setup_record(WorktreePaths(scope.git.git_directory)) is None


def _prepare_worktree(snapshot: RepositorySnapshot, agent_name: str) -> list[str]:
    """Set up the current worktree, which an app may have added with git hooks disabled."""
    try:
        worktree = snapshot.current_worktree
        if worktree == snapshot.source:
            return []
        if load_setup_record(WorktreePaths(worktree.git_directory)) is None:
            if agent_name == "claude" and is_sandboxed_commit(snapshot, worktree.head):
                command = format_wtt_command("setup")
                return [f"This worktree is not set up. `{command}` does that inside the sandbox."]
            set_up_worktree(snapshot, worktree, allow_untrusted=False)
        return _describe_current_worktree(snapshot)
    except (WttError, OSError) as error:
        log_failure(snapshot.paths, "setting up an agent's worktree", error)
        return [f"This worktree is not ready: {quote_text(str(convert_exception(error)))}"]


def _describe_current_worktree(snapshot: RepositorySnapshot) -> list[str]:
    worktree = snapshot.current_worktree
    findings = find_readiness_problems(snapshot, worktree)
    port = get_allocation(snapshot, worktree).port
    head = f"branch {quote_text(worktree.branch)}" if worktree.branch else "a detached HEAD"
    return [
        f"This directory, {quote_text(worktree.path)}, is a git worktree on {head}. "
        f"Ports {port} to {port + 9} are reserved for it.",
        *(f"It is not ready: {quote_text(finding.message)}" for finding in findings[:5]),
        *([] if findings else ["It is ready: its dependencies and local files are in place."]),
        _describe_delivery(snapshot),
    ]


def _describe_delivery(snapshot: RepositorySnapshot) -> str:
    checks = "runs the checks on the merged result, then " if snapshot.config.checks else ""
    target = quote_text(snapshot.target)
    if snapshot.config.workflow is Workflow.PULL_REQUEST:
        return (
            f"This project merges into {target} through pull requests, not locally. Once work is "
            f"committed, `{format_wtt_command('push', '--pr')}` {checks}pushes the branch and "
            "opens one."
        )
    return (
        f"Once work is committed, `{format_wtt_command('merge')}` {checks}merges it into {target}. "
        "With `--detach` it returns at once, and the result arrives as a note."
    )
