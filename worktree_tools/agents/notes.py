"""Notes: the differences between a session's baseline and the current state.

A baseline is a commit plus a signature for each file that differed from it, so a comparison costs
one `git status` whatever the size of the checkout.
"""

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.agents import changes, messages
from worktree_tools.agents.sessions import (
    SessionScope,
    find_session_scope,
    is_scope_missing,
    list_checkouts,
)
from worktree_tools.errors import WttError
from worktree_tools.fs import list_directory, read_bytes_if_exists
from worktree_tools.git.refs import read_head
from worktree_tools.git.status import start_status
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.relative_paths import is_env_file
from worktree_tools.storage.journal import EventKind, get_latest_event_id, iterate_events
from worktree_tools.storage.sessions import (
    CLOCK_TICK_SECONDS,
    Baseline,
    RecordedHead,
    Session,
    quote_text,
)
lazy from worktree_tools.agents.shell import parse_command_line
lazy from worktree_tools.git.diff import list_changed_paths
lazy from worktree_tools.parallel.conflicts import find_worktree_conflicts
lazy from worktree_tools.parallel.trial_merges import Conflict, ConflictKind
lazy from worktree_tools.storage.logs import log_failure

FEEDBACK_VARIABLE = "WTT_FEEDBACK"
_MAX_FEEDBACK_LENGTH = 4000


class NoteKind(StrEnum):
    BRANCH = "branch"
    FILES = "files"
    MERGE = "merge"
    DIRECTORY_MISSING = "folder-missing"
    CONFLICT = "conflict"
    TARGET = "target"
    FEEDBACK = "feedback"


class Note(NamedTuple):
    kind: NoteKind
    message: str
    details: Mapping[str, object]  # Further keys of the note's JSON object.


class _Origin(NamedTuple):
    author_id: str | None = None  # The session that provably made the change.
    during_id: str | None = None  # The session whose command was running.


def collect_notes(
    session: Session, hint: SessionScope | None = None, *, peek: bool = False
) -> list[Note]:
    """Return the notes about events and, unless `peek`, advance the baselines past them.

    The first call for a directory has no baseline, and returns no note about the directory.
    """
    scope = find_session_scope(session, hint)
    notes = _collect_scope_notes(session, scope or SessionScope(session.path, session.store), peek)
    for member in list_checkouts(scope):
        if member != scope:
            notes += _label_notes(member, _collect_scope_notes(session, member, peek))
    return notes


def collect_turn_notes(
    session: Session, hint: SessionScope | None, *, peek: bool = False
) -> list[Note]:
    """Like `collect_notes`, with one note about each new condition that persists."""
    scope = find_session_scope(session, hint)
    notes = collect_notes(session, scope, peek=peek)
    feedback_path = os.environ.get(FEEDBACK_VARIABLE, "") if session.is_task else ""
    for checkout in list_checkouts(scope):
        conflict_notes = _collect_conflict_notes(session, checkout, peek)
        notes += conflict_notes if checkout == scope else _label_notes(checkout, conflict_notes)
    if feedback_path and session.store.replace_delivered_keys(
        session.id, ("/",), {feedback_path}, peek=peek
    ):
        notes.insert(0, _build_feedback_note(feedback_path))
    return notes


def attribute_task_changes(
    scope: SessionScope, session_id: str, command_line: str, cwd: Path, start_time: float
) -> None:
    """Record what the hooks would have recorded about a task whose command has just exited."""
    for checkout in list_checkouts(scope):
        checkout.store.record_command_start(session_id, "", checkout.directory, start_time)
        checkout.store.end_commands(session_id, "")
    changes.record_command_outputs(
        scope, session_id, parse_command_line(command_line, cwd), start_time
    )


def _label_notes(member: SessionScope, notes: list[Note]) -> list[Note]:
    """Name the worktree of a task directory that `notes` are about."""
    prefix, details = f"In {quote_text(member.directory.name)}: ", {"worktree": member.directory}
    return [Note(note.kind, prefix + note.message, {**note.details, **details}) for note in notes]


def _collect_scope_notes(session: Session, scope: SessionScope, peek: bool) -> list[Note]:
    store = scope.store
    event_id = get_latest_event_id(store.database)
    stored_baseline = store.load_baseline(session.id)
    baseline, head, notes = None, None, []
    if stored_baseline:
        baseline = stored_baseline if stored_baseline.directory == scope.directory else None
        notes += _build_merge_notes(session, scope, stored_baseline.event_id, event_id)
    if is_scope_missing(store, scope.directory):
        if not (baseline and baseline.is_missing):
            message = messages.format_missing_directory(session, session.path)
            notes.append(Note(NoteKind.DIRECTORY_MISSING, message, {"path": session.path}))
        new_baseline = baseline or Baseline(session.path, time.time(), event_id)
        new_baseline = new_baseline._replace(event_id=event_id, is_missing=True)
    else:
        new_baseline, head = _read_baseline(scope, event_id)
        notes += _build_file_notes(scope, session, baseline, new_baseline) if baseline else []
    with store.database.begin_transaction():
        if store.load_baseline(session.id) != stored_baseline:
            return []  # A concurrent hook of this session has delivered them.
        if not (peek and stored_baseline):
            store.save_baseline(session.id, new_baseline)
        switch = changes.record_head(scope, session.id, head, peek=peek) if head else None
        if switch and baseline:
            old_name, new_name = (head.branch or head.commit for head in switch)
            message = messages.format_branch_switch(scope, *switch)
            notes.insert(0, Note(NoteKind.BRANCH, message, {"from": old_name, "to": new_name}))
    return notes


def register_session(scope: SessionScope, session: Session) -> Session:
    """Add `session` to the scope's store, with the current state as its baseline."""
    session = scope.store.add_session(session)
    collect_notes(session, scope)
    return session


def reset_baseline(scope: SessionScope, session_id: str) -> None:
    """Make the current state of `scope` the baseline, but keep undelivered merge notes."""
    store = scope.store
    old_baseline = store.load_baseline(session_id)
    event_id = old_baseline.event_id if old_baseline else get_latest_event_id(store.database)
    baseline, head = _read_baseline(scope, event_id)
    store.save_baseline(session_id, baseline)
    if head:
        changes.record_head(scope, session_id, head)


def _read_baseline(scope: SessionScope, event_id: int) -> tuple[Baseline, RecordedHead | None]:
    baseline = Baseline(scope.directory, time.time(), event_id)
    if scope.git_directory is None:
        return baseline, None
    pending_status = start_status(scope.git, untracked="all", ignored=True)
    head = RecordedHead(*read_head(scope.git))
    signatures, ignored = {}, []
    for entry in pending_status.wait():
        path = entry.path.rstrip("/")
        if entry.code != "!!" or is_env_file(entry.path):
            signatures[path] = changes.read_signature(scope.directory, path)
        else:
            ignored.append(path)
    return baseline._replace(commit=head.commit, signatures=signatures, ignored_paths=ignored), head


def _find_changed_paths(scope: SessionScope, old: Baseline, new: Baseline) -> set[str]:
    committed_paths = set()
    if scope.git_directory and old.commit != new.commit:
        committed_paths = set(list_changed_paths(scope.git, old.commit, new.commit))
    # After `git reset HEAD~`, a file differs from HEAD although it was not written. A format 1
    # baseline has no environment files.
    new_paths = new.signatures.keys() - old.signatures.keys()
    unwritten_paths = {path for path in new_paths if path in committed_paths or is_env_file(path)}
    changed_paths = set()
    for path in committed_paths | old.signatures.keys() | new_paths:
        signature = new.signatures.get(path) or changes.read_signature(scope.directory, path)
        is_old = 0 < changes.parse_ctime(signature) < old.time - CLOCK_TICK_SECONDS
        if signature != old.signatures.get(path) and not (is_old and path in unwritten_paths):
            changed_paths.add(path)
    return changed_paths


def _build_file_notes(
    scope: SessionScope, session: Session, old: Baseline, new: Baseline
) -> list[Note]:
    """Return one note for each origin of changes, except the session's own proven edits."""
    paths_by_origin = defaultdict(list)
    for path, origin in sorted(_find_change_origins(scope, session.id, old, new).items()):
        paths_by_origin[origin].append(path)
    notes = []
    for (author_id, during_id), paths in paths_by_origin.items():
        other_id = author_id or during_id
        other = scope.store.find_session(other_id) if other_id and other_id != session.id else None
        is_inferred = bool(during_id and (other or during_id == session.id))
        message = messages.format_changed_files(paths, other, is_inferred=is_inferred)
        details = {"paths": paths, "session": author_id, "during": during_id}
        notes.append(Note(NoteKind.FILES, message, details))
    return notes


def _find_change_origins(
    scope: SessionScope, session_id: str, old: Baseline, new: Baseline
) -> dict[str, _Origin]:
    directory = scope.directory
    origins = dict.fromkeys(_find_changed_paths(scope, old, new), _Origin())
    change_times = {}  # Of the changes by others, which the session's own later edit does not hide.
    for edit in scope.store.list_edits_since(directory, old.time):
        path = edit.relative_path
        signature = changes.read_signature(directory, path)
        if signature == old.signatures.get(path):
            continue
        if edit.session_id != session_id:  # Git does not list it if ignored, or outside a checkout.
            origins[path] = _Origin(author_id=edit.session_id or None)
            change_times[path] = edit.time
        elif edit.signature == signature and path not in change_times:
            origins.pop(path, None)
        # Git lists a submodule or a nested clone instead of the file inside it.
        while path := os.path.dirname(path):
            origins.pop(path, None)
    if intervals := scope.store.list_write_intervals(directory, old.time):
        # A merge during a command is not the command's work.
        for path in origins.keys() - _list_merged_paths(scope, old, new):
            if not origins[path].author_id:
                change_time = change_times.get(path) or changes.find_change_time(
                    directory, path, old.time
                )
                origins[path] = _Origin(
                    during_id=changes.find_running_session_id(change_time, intervals)
                )
    return origins


def _list_merged_paths(scope: SessionScope, old: Baseline, new: Baseline) -> list[str]:
    """Return the paths that commits changed, if a branch was merged into this checkout's branch."""
    kinds = (EventKind.MERGE, EventKind.UNCHECKED_MERGE)
    events = iterate_events(scope.store.database, after_id=old.event_id, kinds=kinds, last_count=1)
    if list(events) and read_head(scope.git).branch == scope.repository.read_snapshot().target:
        return list_changed_paths(scope.git, old.commit, new.commit)
    return []


def _build_merge_notes(
    session: Session, scope: SessionScope, after_id: int, last_id: int
) -> list[Note]:
    """Return the results of detached merges that `session`, or an unknown caller there, started."""
    kinds = (EventKind.MERGE, EventKind.REFUSAL)
    notes = []
    for event in iterate_events(scope.store.database, after_id=after_id, kinds=kinds):
        if event.id > last_id or not event.details.get("detached"):
            continue
        caller_id = event.details.get("session")
        is_caller = caller_id and caller_id in (session.id, session.conversation_id)
        is_caller_known = caller_id and scope.store.find_session(caller_id)
        if is_caller or (not is_caller_known and event.path == scope.directory):
            keys = ("branch", "merged", "reason", "commit")
            details = {key: event.details.get(key) for key in keys}
            notes.append(Note(NoteKind.MERGE, messages.format_merge_result(event.details), details))
    return notes


def _collect_conflict_notes(session: Session, scope: SessionScope, peek: bool) -> list[Note]:
    conflicts: Sequence[Conflict] = ()
    # A sole checkout on the default branch has nothing to conflict with.
    is_on_default_branch = changes.read_branch_without_git(scope) in ("main", "master")
    if not is_on_default_branch or list_directory(scope.common_directory / "worktrees"):
        try:
            snapshot = scope.repository.read_snapshot()
            conflicts = find_worktree_conflicts(snapshot, snapshot.current_worktree)
        except (WttError, OSError) as error:  # These notes are advice, so the others are still due.
            log_failure(scope.store.database.paths, "conflict detection", error)
            return []
    merge_conflicts = {
        f"conflict {c.branches[1]} {c.path}": c
        for c in conflicts
        if c.kind is ConflictKind.CONFLICT
    }
    target_changes = {f"target {c.target_blob} {c.path}": c for c in conflicts if c.is_with_target}
    keys = {*merge_conflicts, *target_changes}
    new_keys = scope.store.replace_delivered_keys(
        session.id, ("conflict ", "target "), keys, peek=peek
    )
    new_conflicts = [conflict for key, conflict in merge_conflicts.items() if key in new_keys]
    notes = [
        _build_conflict_note([c for c in new_conflicts if c.branches[1] == other])
        for other in dict.fromkeys(conflict.branches[1] for conflict in new_conflicts)
    ]
    new_changes = [conflict for key, conflict in target_changes.items() if key in new_keys]
    return [*notes, _build_target_note(new_changes)] if new_changes else notes


def _build_conflict_note(conflicts: Sequence[Conflict]) -> Note:
    other = conflicts[0].branches[1]
    message = (
        f"The changes in this worktree conflict with those of {quote_text(other)}, so merging both "
        f"would fail in: {messages.format_quoted_list([c.location for c in conflicts])}."
    )
    details = {"branch": other, "paths": [conflict.path for conflict in conflicts]}
    return Note(NoteKind.CONFLICT, message, details)


def _build_target_note(conflicts: Sequence[Conflict]) -> Note:
    target, paths = conflicts[0].branches[1], [conflict.path for conflict in conflicts]
    message = (
        f"{quote_text(target)} has new commits in files that this worktree has also changed: "
        f"{messages.format_quoted_list(paths)}. Once work is committed, "
        f"`{format_wtt_command('sync')}` brings them in."
    )
    return Note(NoteKind.TARGET, message, {"branch": target, "paths": paths})


def _build_feedback_note(path: str) -> Note:
    text = (read_bytes_if_exists(path) or b"").decode(errors="replace").strip()
    excerpt = text
    while len(quote_text(excerpt).encode()) > _MAX_FEEDBACK_LENGTH:  # Keep the start and the end.
        excerpt = f"{excerpt[: len(excerpt) // 4]}\n...\n{excerpt[-len(excerpt) // 2 :]}"
    message = (
        f"This task is running again, for the reason in {quote_text(path)}: {quote_text(excerpt)}"
    )
    return Note(NoteKind.FEEDBACK, message, {"path": path, "text": text})
