"""The start and end of a session or a turn. The start functions return messages for the model."""

import os
from contextlib import suppress

from worktree_tools.agents.adapters.base import Adapter, AgentEvent, JsonObject, Payload
from worktree_tools.agents.changes import end_commands
from worktree_tools.agents.sessions import (
    HookCaller,
    SessionContext,
    SessionScope,
    find_session_scope,
    list_checkouts,
    record_session_activity,
)
from worktree_tools.errors import WttError, convert_exception
from worktree_tools.storage.paths import WorktreePaths
from worktree_tools.storage.sessions import Activity, Session, derive_title, quote_text
lazy from worktree_tools.agents.messages import format_context
lazy from worktree_tools.agents.notes import collect_notes, collect_turn_notes
lazy from worktree_tools.agents.sandbox import is_sandboxed_commit
lazy from worktree_tools.agents.worktree_release import (
    clean_up_after_session,
    remove_unchanged_worktrees,
)
lazy from worktree_tools.config.settings import Workflow
lazy from worktree_tools.databases.isolation import list_exported_names
lazy from worktree_tools.lifecycle import run_post_setup_steps
lazy from worktree_tools.process.spawning import format_wtt_command
lazy from worktree_tools.provision.allocation import get_allocation
lazy from worktree_tools.provision.findings import FindingCode
lazy from worktree_tools.provision.metadata import load_setup_record
lazy from worktree_tools.provision.readiness import find_readiness_problems
lazy from worktree_tools.provision.setup import set_up_worktree
lazy from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.storage.logs import log_failure


def handle_turn_event(
    adapter: Adapter, event: AgentEvent, payload: Payload, caller: HookCaller
) -> JsonObject | None:
    if event is AgentEvent.PROMPT:
        _record_prompt(caller, adapter.get_prompt_activity(payload))
        return None
    if caller.subagent_id:  # Its turns are part of its parent's turn.
        return None
    is_start = event in (AgentEvent.SESSION_START, AgentEvent.TURN_START)
    task_types = adapter.list_background_task_types(payload) if event is AgentEvent.TURN_END else []
    # A subagent resumes the turn when it completes, but a server may run all day.
    is_working = event is AgentEvent.TURN_START or not set(task_types) <= {"shell", "monitor"}
    activity: Activity | None = Activity.WORKING if is_working else Activity.IDLE
    if event is AgentEvent.SESSION_START and payload.get_string("source") == "compact":
        activity = None  # The turn continues.
    if not (context := record_session_activity(caller, activity, may_relocate=is_start)):
        return None
    messages = []
    if event is AgentEvent.SESSION_START:
        messages = _start_session(context)
    elif event is AgentEvent.TURN_START:
        messages = _start_turn(context, adapter.get_prompt(payload))
    else:
        session = context.session
        session.store.update_session(session, has_background_tasks=bool(task_types))
        if not task_types:
            end_commands(session)
            _release_session(session)
        if event is AgentEvent.SESSION_END:
            # After `clear` and `resume` the agent stays in the worktree, with another session.
            is_agent_exit = payload.get_string("reason") not in ("clear", "resume")
            _end_session(context, is_agent_exit=is_agent_exit)
    if not messages:
        return None
    event_name = payload.require_string("hook_event_name")
    return adapter.build_context_response(event_name, format_context(messages))


def _start_session(context: SessionContext) -> list[str]:
    session, messages = context.session, []
    scope = find_session_scope(session, context.caller_scope)
    # The variables follow the shell's directory, and a task directory has none.
    has_exports = bool(scope and scope.git_directory) and _add_exports_to_shell(context.caller)
    for checkout in list_checkouts(scope):
        snapshot = checkout.repository.read_snapshot()
        if checkout.is_linked_worktree():
            messages += _prepare_worktree(snapshot, context.caller, has_exports=has_exports)
        run_post_setup_steps(snapshot, checkout.directory)
    if session.is_read_only:
        messages.append("This session is read-only: edits and background commands are refused.")
    return messages + [note.message for note in collect_notes(session, scope)]


def _start_turn(context: SessionContext, prompt: str) -> list[str]:
    session, messages = context.session, []
    try:
        scope = find_session_scope(session, context.caller_scope)
        for checkout in list_checkouts(scope):
            if _needs_first_setup(session, checkout):
                messages += _prepare_worktree(checkout.repository.read_snapshot(), context.caller)
        return messages + [note.message for note in collect_turn_notes(session, scope)]
    finally:
        session.store.update_session(session, title=session.title or derive_title(prompt))
        if not session.has_background_tasks:
            _release_session(session)  # Not every agent reports an interrupted turn.


def _record_prompt(caller: HookCaller, activity: Activity | None) -> None:
    """Record that the agent waits for an approval or, if `activity` is IDLE, for a prompt."""
    if activity and (context := record_session_activity(caller, None)):
        session = context.session
        if activity is Activity.WAITING or not session.has_background_tasks:
            session.store.update_session(session, activity=activity)


def _end_session(context: SessionContext, *, is_agent_exit: bool) -> None:
    session = context.session
    if not session.is_task:
        session.store.update_session(session, process=None)
    for scope in list_checkouts(find_session_scope(session, context.caller_scope)):
        start_commits = scope.store.list_temporary_worktrees(session.id)
        start_commits.pop(session.path, None)  # Claude asks the user whether to keep this one.
        if start_commits:
            remove_unchanged_worktrees(scope.repository, start_commits)
        # A task cleans up when its command exits.
        if is_agent_exit and scope.is_linked_worktree() and not session.is_task:
            clean_up_after_session(scope.repository, scope.directory)


def _release_session(session: Session) -> None:
    for store in session.list_stores():
        store.prune_commands(session.id)
        if not session.is_task:  # A task holds its leases until its command exits.
            store.release_leases(session.id)


def _needs_first_setup(session: Session, scope: SessionScope) -> bool:
    # Only the first turn in a worktree, or a setup that cannot start would be reported every turn.
    baseline = scope.store.load_baseline(session.id)
    if (baseline and baseline.directory == scope.directory) or not scope.is_linked_worktree():
        return False
    return load_setup_record(WorktreePaths(scope.git.git_directory)) is None


def _add_exports_to_shell(caller: HookCaller) -> bool:
    """Make Claude Code export the worktree's variables. Return False for any other agent."""
    if caller.agent != "claude" or not (path := os.environ.get("CLAUDE_ENV_FILE")):
        return False
    # The file gets no values, since they contain passwords.
    line = os.fsencode(f'\neval "$({format_wtt_command("env", "--exports")} 2>/dev/null)"\n')
    with suppress(OSError), open(path, "a+b") as file:
        file.seek(0)
        file.write(b"" if line in file.read() else line)
        return True
    return False


def _prepare_worktree(
    snapshot: RepositorySnapshot, caller: HookCaller, *, has_exports: bool = False
) -> list[str]:
    """Set up the current worktree, which an app may have added with git hooks disabled."""
    try:
        worktree = snapshot.current_worktree
        if worktree == snapshot.source:
            return []
        record = load_setup_record(WorktreePaths(worktree.git_directory))
        # `wtt clean --artifacts` records the freed dependencies as stale.
        if record is None or any(failure.code is FindingCode.STALE for failure in record.failures):
            if caller.agent == "claude" and is_sandboxed_commit(snapshot, worktree.head):
                command = format_wtt_command("setup")
                return [f"This worktree is not set up. `{command}` does that inside the sandbox."]
            set_up_worktree(snapshot, worktree, allow_untrusted=False)
        messages = _describe_current_worktree(snapshot)
        has_exports = has_exports or os.environ.get("WTT_PATH") == str(worktree.path)
        if not has_exports and (names := list_exported_names(worktree)):
            messages.append(
                f"Commands there use the main checkout's {', '.join(names)} unless they start "
                f'with `eval "$({format_wtt_command("env")})" &&`.'
            )
        return messages
    except (WttError, OSError) as error:
        log_failure(snapshot.paths, "setting up an agent's worktree", error)
        return [f"This worktree is not ready: {quote_text(str(convert_exception(error)))}"]


def _describe_current_worktree(snapshot: RepositorySnapshot) -> list[str]:
    worktree = snapshot.current_worktree
    findings = find_readiness_problems(snapshot, worktree)
    port = get_allocation(snapshot, worktree).port
    head = f"branch {quote_text(worktree.branch)}" if worktree.branch else "a detached HEAD"
    return [
        f"{quote_text(worktree.path)} is a git worktree on {head}. "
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
