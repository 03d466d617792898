import time
from collections import defaultdict
from pathlib import Path

import click

from worktree_tools.agents import session_management as management
from worktree_tools.agents.sessions import SessionScope, find_lease_holder, is_scope_missing
from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.formatting import format_duration
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.storage.sessions import Activity, Session, quote_text
lazy from worktree_tools.agents.launch import format_fork_command
lazy from worktree_tools.agents.worktree_release import clean_up_after_agent_exit
lazy from worktree_tools.cli.views.removal import serialize_removal_report
lazy from worktree_tools.cli.views.setup import report_setup_result

_SESSION_ARGUMENT = click.argument("session")


@define_command("list", example="wtt session list --all")
@click.option("--all", "include_finished", is_flag=True, help="Include the finished sessions.")
def list_sessions(include_finished: bool) -> CommandOutput:
    """Show the sessions, newest first, grouped by directory.

    A session is finished if it has ended and its directory is gone, as after a merged task.
    """
    store = management.open_current_store()
    sessions_by_directory = defaultdict(list)
    hidden_count = 0
    for session in store.list_sessions():
        if include_finished or session.is_live() or not is_scope_missing(store, session.path):
            sessions_by_directory[session.path].append(session)
        else:
            hidden_count += 1
    data, lines = [], []
    for directory, sessions in sessions_by_directory.items():
        is_missing = is_scope_missing(store, directory)
        heading = str(directory) if str(directory).isprintable() else quote_text(directory)
        lines.append(f"{heading} (missing)" if is_missing else heading)
        holder = find_lease_holder(SessionScope(directory, store))
        for session in sessions:
            activity = session.activity if session.is_live() else None
            is_writing = holder is not None and holder.id == session.id
            state = {"live": bool(activity), "activity": activity, "writing": is_writing}
            data.append(_serialize_session(session) | state | {"missing": is_missing})
            lines.append(_format_session(session, activity, is_writing))
    if hidden_count:
        lines.append(f"{hidden_count} finished, shown with --all.")
    return CommandOutput({"sessions": data}, "\n".join(lines) or "No sessions.")


@define_command("fork", example="wtt session fork 3f2a --name try-cache --carry")
@_SESSION_ARGUMENT
@click.option("--name", help="The fork's title, which also names its branch.")
@click.option("--carry", is_flag=True, help="Copy the uncommitted work too.")
@click.option("--read-only", is_flag=True, help="Stay in the same directory, without writing.")
def fork_session(session: str, name: str | None, carry: bool, read_only: bool) -> CommandOutput:
    """Start a second session, in a new worktree or read-only.

    Prints the command that starts its agent.
    """
    if carry and read_only:
        raise click.UsageError("A --read-only fork shares the directory, so it needs no --carry.")
    parent, branch = management.resolve_session_name(session), None
    if read_only:
        fork = management.fork_read_only(parent, name)
    else:
        fork, setup = management.fork_into_worktree(
            parent, name, carry=carry, progress=ConsoleReporter()
        )
        report_setup_result(setup)
        branch = setup.branch
    command = format_fork_command(parent, fork)
    limit = "It is read-only for an agent that runs our hooks. " if read_only else ""
    print_message(f"Forked {parent.label} as {fork.id}. {limit}To start it:")
    return CommandOutput(_serialize_session(fork) | {"branch": branch, "command": command}, command)


@define_command("rename", example='wtt session rename 3f2a "Fix the export"')
@_SESSION_ARGUMENT
@click.argument("title")
def rename_session(session: str, title: str) -> CommandOutput:
    """Change a session's title."""
    renamed = management.rename_session(management.resolve_session_name(session), title)
    return CommandOutput(_serialize_session(renamed), f"Renamed {renamed.label}.")


@define_command("move", example="wtt session move 3f2a ../app-worktrees/fix-export")
@_SESSION_ARGUMENT
@click.argument("directory", default=".")
def move_session(session: str, directory: str) -> CommandOutput:
    """Assign a session to another directory: a path, or a worktree's branch."""
    moved = management.move_session(management.resolve_session_name(session), directory)
    return CommandOutput(_serialize_session(moved), f"Moved {moved.label} to {moved.path}")


@define_command("release", example="wtt session release")
@click.argument("session", required=False)
def release_leases(session: str | None) -> CommandOutput:
    """Release a session's write leases, or the lease on this directory."""
    directories = management.release_session_leases(session)
    text = "\n".join(f"Released {directory}" for directory in directories)
    return CommandOutput({"released": directories}, text or "No lease was held.")


@define_command("delete", example="wtt session delete 3f2a --remove-worktree")
@_SESSION_ARGUMENT
@click.option("--remove-worktree", is_flag=True, help="Also remove its worktree, if that is clean.")
def delete_session(session: str, remove_worktree: bool) -> CommandOutput:
    """Delete a session's records. Its branch is kept."""
    record, progress = management.resolve_session_name(session), ConsoleReporter()
    report = management.delete_session(record, with_worktree=remove_worktree, progress=progress)
    for skipped in report.skipped:
        print_message(f"{skipped.message} See `{format_wtt_command('remove', skipped.path)}`.")
    lines = [f"Deleted {record.label}.", *(removed.message for removed in report.removed)]
    return CommandOutput({"id": record.id, **serialize_removal_report(report)}, "\n".join(lines))


@define_command("leave", example="wtt session leave ../app-worktrees/fix-export", hidden=True)
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--remove", is_flag=True)
def leave_worktree(path: Path, remove: bool) -> CommandOutput:
    """Clean up a worktree after its agent exits. A session's last hook starts this."""
    report = clean_up_after_agent_exit(read_repository_snapshot(), path, remove_if_unmerged=remove)
    return CommandOutput(serialize_removal_report(report))


session_group = click.Group(
    "session",
    [list_sessions, fork_session, rename_session, move_session, release_leases, delete_session],
    help="List, fork, rename, move, release or delete agent sessions.\n\n"
    "SESSION is an id, an id prefix, or a title.",
    epilog="\b\nExample:\n  wtt session list\n  wtt session fork 3f2a --read-only",
)
session_group.add_command(leave_worktree)


def _serialize_session(session: Session) -> dict[str, object]:
    return {
        "id": session.id,
        "title": session.title,
        "path": session.path,
        "agent": session.agent,
        "active": session.last_activity,
        "parent": session.parent_id,
        "read_only": session.is_read_only,
    }


def _format_session(session: Session, activity: Activity | None, is_writing: bool) -> str:
    idle_seconds = time.time() - session.last_activity
    attributes = [
        session.agent,
        f"{format_duration(idle_seconds)} ago" if idle_seconds >= 60 else "now",
        activity or "not running",
        "writing" * is_writing,
        "read-only" * session.is_read_only,
        session.parent_id and f"forked from {session.parent_id}",
    ]
    title = session.title or "(no title)"
    return f"  {session.id}  {title}  [{', '.join(filter(None, attributes))}]"
