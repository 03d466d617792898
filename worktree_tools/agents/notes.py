"""Notes: the differences between a session's baseline and the current state."""

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.agents import messages
from worktree_tools.agents.change_tracking import (
    is_during_intervals,
    is_environment_file,
    parse_ctime,
    read_branch_without_git,
    read_signature,
    record_head,
)
from worktree_tools.agents.messages import format_quoted_list
from worktree_tools.agents.sessions import SessionScope, find_session_scope
from worktree_tools.errors import WttError
from worktree_tools.fs import list_directory, read_bytes_if_exists
from worktree_tools.git.refs import HeadState, read_head
from worktree_tools.git.status import start_status
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.storage.journal import EventKind, get_latest_event_id, iterate_events
from worktree_tools.storage.sessions import (
    CLOCK_TICK_SECONDS,
    UNKNOWN_AUTHOR_ID,
    Baseline,
    Edit,
    Evidence,
    Interval,
    Session,
    quote_text,
)
lazy from worktree_tools.agents.shell.parser import SimpleCommand, list_simple_commands
lazy from worktree_tools.agents.shell.write_targets import list_write_targets
lazy from worktree_tools.git.diff import list_changed_paths
lazy from worktree_tools.parallel.conflicts import find_worktree_conflicts
lazy from worktree_tools.parallel.results import Conflict, ConflictKind
lazy from worktree_tools.storage.logs import log_failure


class DirectoryState(NamedTuple):
    time: float
    head: HeadState
    signatures: dict[str, str]  # Of the files that differ from HEAD, and ignored environment files.


def read_directory_state(scope: SessionScope) -> DirectoryState:
    start_time = time.time()
    if scope.git_directory is None:
        return DirectoryState(start_time, HeadState(None, None), {})
    pending_status = start_status(scope.git, untracked="all", ignored=True)
    head = read_head(scope.git)
    paths = (
        entry.path.rstrip("/")
        for entry in pending_status.wait()
        if entry.code != "!!" or is_environment_file(entry.path)
    )
    signatures = {path: read_signature(scope.directory, path) for path in paths}
    return DirectoryState(start_time, head, signatures)


def build_baseline(scope: SessionScope, state: DirectoryState, event_id: int) -> Baseline:
    return Baseline(scope.directory, state.time, event_id, state.head.commit, state.signatures)


def find_changed_files(
    scope: SessionScope, baseline: Baseline, state: DirectoryState
) -> dict[str, str]:
    """Return the current signature of each file that has changed since `baseline`."""
    committed_paths = set()
    if scope.git_directory and baseline.commit != state.head.commit:
        committed_paths = set(list_changed_paths(scope.git, baseline.commit, state.head.commit))
    # After `git reset HEAD~`, a file differs from HEAD although it was not written.
    newly_listed_paths = committed_paths & state.signatures.keys() - baseline.signatures.keys()
    # A format 1 baseline has no environment files.
    newly_listed_paths |= set(
        filter(is_environment_file, state.signatures.keys() - baseline.signatures.keys())
    )
    changed_files = {}
    for path in committed_paths | baseline.signatures.keys() | state.signatures.keys():
        signature = state.signatures.get(path) or read_signature(scope.directory, path)
        is_old = 0 < parse_ctime(signature) < baseline.time - CLOCK_TICK_SECONDS
        if signature != baseline.signatures.get(path) and not (
            is_old and path in newly_listed_paths
        ):
            changed_files[path] = signature
    return changed_files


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
    """Return the session's notes and, unless `peek`, advance its baseline past them.

    The first call for a directory has no baseline, and returns no note about the directory.
    """
    store = session.store
    event_id = get_latest_event_id(store.database)
    stored_baseline = store.load_baseline(session.id)
    baseline = None
    notes = []
    if stored_baseline:
        baseline = stored_baseline if stored_baseline.directory == session.path else None
        notes += _build_merge_notes(session, stored_baseline.event_id, event_id)
    if scope := find_session_scope(session, hint):
        state = read_directory_state(scope)
        notes += _build_file_notes(scope, session, baseline, state) if baseline else []
        new_baseline = build_baseline(scope, state, event_id)
    else:
        if not (baseline and baseline.is_missing):
            message = messages.format_missing_directory(session, session.path)
            notes.append(Note(NoteKind.DIRECTORY_MISSING, message, {"path": session.path}))
        new_baseline = baseline or Baseline(session.path, time.time(), event_id)
        new_baseline = new_baseline._replace(event_id=event_id, is_missing=True)
    with store.database.begin_transaction():
        if store.load_baseline(session.id) != stored_baseline:
            return []  # A concurrent hook of this session has delivered them.
        if not (peek and stored_baseline):
            store.save_baseline(session.id, new_baseline)
        if scope and scope.git_directory:
            switch = record_head(scope, session.id, state.head, peek=peek)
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
    state = read_directory_state(scope)
    store.save_baseline(session_id, build_baseline(scope, state, event_id))
    record_head(scope, session_id, state.head)


def _build_file_notes(
    scope: SessionScope, session: Session, baseline: Baseline, state: DirectoryState
) -> list[Note]:
    """Return one note for each origin of changes, except the session's own proven edits."""
    changed_files = find_changed_files(scope, baseline, state)
    intervals = scope.store.list_write_intervals(session.id, scope.directory)
    attribute_changes(scope, session.id, intervals, baseline, changed_files)
    origins = _find_change_origins(scope, session.id, baseline, changed_files)
    if any(origin.during_id for origin in origins.values()):
        # A merge that lands during a command is not the command's work.
        origins |= dict.fromkeys(origins.keys() & _list_merged_paths(scope, baseline), _Origin())
    paths_by_origin = defaultdict(list)
    for path in sorted(origins):
        paths_by_origin[origins[path]].append(path)
    notes = []
    for (author_id, during_id), paths in paths_by_origin.items():
        other_id = author_id or during_id
        other = scope.store.get_session(other_id) if other_id and other_id != session.id else None
        if during_id and (other or during_id == session.id):
            message = messages.format_concurrent_changes(paths, other)
        else:
            message = messages.format_changed_files(paths, other)
        details = {"paths": paths, "session": author_id, "during": during_id}
        notes.append(Note(NoteKind.FILES, message, details))
    return notes


def _find_change_origins(
    scope: SessionScope, session_id: str, baseline: Baseline, changed_files: Mapping[str, str]
) -> dict[str, _Origin]:
    origins = dict.fromkeys(changed_files, _Origin())
    foreign_paths = set()  # The session's own later edit does not hide a change to one of these.
    for edit in scope.store.list_edits_since(scope.directory, baseline.time):
        path = edit.relative_path
        signature = read_signature(scope.directory, path)
        # Edit tools add the files that git does not list: ignored, or outside a repository.
        is_listed = path in changed_files or edit.evidence is Evidence.TOOL
        if not is_listed or signature == baseline.signatures.get(path):
            continue
        if edit.session_id == UNKNOWN_AUTHOR_ID:
            origins[path] = _Origin(
                during_id=session_id if edit.evidence is Evidence.TIME else None
            )
            foreign_paths.add(path)
        elif edit.evidence is Evidence.TIME:
            if edit.signature == signature and path not in foreign_paths:
                origins[path] = _Origin(during_id=edit.session_id)
        elif edit.session_id != session_id:
            origins[path] = _Origin(author_id=edit.session_id)
            foreign_paths.add(path)
        elif edit.signature == signature and path not in foreign_paths:
            origins.pop(path, None)
        # Git lists a submodule or a nested clone instead of the file inside it.
        while edit.evidence is Evidence.TOOL and (path := os.path.dirname(path)):
            origins.pop(path, None)
    return origins


def _list_merged_paths(scope: SessionScope, baseline: Baseline) -> list[str]:
    """Return the paths that commits changed, if a branch was merged into this checkout's branch."""
    kinds = (EventKind.MERGE, EventKind.UNCHECKED_MERGE)
    if not list(
        iterate_events(scope.store.database, after_id=baseline.event_id, kinds=kinds, last_count=1)
    ):
        return []
    head = read_head(scope.git)
    is_target = head.branch == scope.repository.read_snapshot().target
    return list_changed_paths(scope.git, baseline.commit, head.commit) if is_target else []


def _build_merge_notes(session: Session, after_id: int, last_id: int) -> list[Note]:
    """Return the results of detached merges that `session`, or an unknown caller there, started."""
    kinds = (EventKind.MERGE, EventKind.REFUSAL)
    notes = []
    for event in iterate_events(session.store.database, after_id=after_id, kinds=kinds):
        if event.id > last_id or not event.details.get("detached"):
            continue
        caller_id = event.details.get("session")
        is_caller = caller_id and caller_id in (session.id, session.conversation_id)
        is_caller_known = caller_id and session.store.get_session(caller_id)
        if is_caller or (not is_caller_known and event.path == session.path):
            keys = ("branch", "merged", "reason", "commit")
            details = {key: event.details.get(key) for key in keys}
            notes.append(Note(NoteKind.MERGE, messages.format_merge_result(event.details), details))
    return notes


def attribute_operands(
    scope: SessionScope, session_id: str, commands: Sequence[SimpleCommand], start_time: float
) -> None:
    """Credit the session with the changed files that `commands` name as their output."""
    targets = [(c.program, target) for c in commands for target in list_write_targets(c)]
    # While an arbitrary program runs, a user may save one of those files too.
    if any(not target.is_operand and program != "git" for program, target in targets):
        return
    for _, (path, is_operand) in targets:
        if is_operand and path.is_relative_to(scope.directory) and not path.is_dir():
            relative_path = str(path.relative_to(scope.directory))
            change_time = _find_change_time(scope.directory, relative_path, start_time)
            if change_time >= start_time - CLOCK_TICK_SECONDS:
                signature = read_signature(scope.directory, relative_path)
                edit = Edit(relative_path, session_id, signature, change_time, Evidence.OPERAND)
                scope.store.record_edit(scope.directory, edit)


def attribute_changes(
    scope: SessionScope,
    session_id: str,
    intervals: Sequence[Interval],
    baseline: Baseline,
    changed_files: Mapping[str, str],
) -> None:
    """Record which `changed_files` without a known author changed during `intervals`."""
    if not intervals:
        return
    edits = scope.store.list_edits_since(scope.directory, baseline.time)
    explained_changes = {(edit.relative_path, edit.signature) for edit in edits}
    new_edits = []
    for path, signature in changed_files.items() - explained_changes:
        change_time = _find_change_time(scope.directory, path, baseline.time)
        if is_during_intervals(change_time, intervals):
            new_edits.append(Edit(path, session_id, signature, change_time, Evidence.TIME))
    with scope.store.database.begin_transaction():
        for edit in new_edits:
            scope.store.record_edit(scope.directory, edit)


def attribute_current_changes(
    scope: SessionScope, session_id: str, intervals: Sequence[Interval]
) -> None:
    """Attribute changes now, before later writes to a directory hide the time of a deletion."""
    baseline = scope.store.load_baseline(session_id)
    if intervals and baseline and baseline.directory == scope.directory:
        changed_files = find_changed_files(scope, baseline, read_directory_state(scope))
        attribute_changes(scope, session_id, intervals, baseline, changed_files)


def _find_change_time(directory: Path, relative_path: str, earliest_time: float) -> float:
    """Return the file's ctime or, for a deleted or moved file, that of an ancestor directory."""
    while True:
        change_time = parse_ctime(read_signature(directory, relative_path))
        if change_time >= earliest_time - CLOCK_TICK_SECONDS or not relative_path:
            return change_time
        relative_path = os.path.dirname(relative_path)


FEEDBACK_VARIABLE = "WTT_FEEDBACK"
_MAX_FEEDBACK_LENGTH = 4000


def collect_turn_notes(
    session: Session, hint: SessionScope | None, *, peek: bool = False
) -> list[Note]:
    """Return the session's notes and, unless `peek`, mark them as delivered."""
    store, scope = session.store, find_session_scope(session, hint)
    notes = collect_notes(session, scope, peek=peek)
    conflicts: Sequence[Conflict] = ()
    keys = set()
    try:
        conflicts = _find_conflicts(scope)
    except (WttError, OSError) as error:  # These notes are advice, so the others are still due.
        log_failure(store.database.paths, "conflict detection", error)
        keys = store.load_delivered_keys(session.id)
    merge_conflicts = {
        f"conflict {c.branches[1]} {c.path}": c
        for c in conflicts
        if c.kind is ConflictKind.CONFLICT
    }
    target_changes = {f"target {c.target_blob} {c.path}": c for c in conflicts if c.is_with_target}
    feedback_path = os.environ.get(FEEDBACK_VARIABLE) if session.is_task else None
    keys |= {*merge_conflicts, *target_changes, *filter(None, [feedback_path])}
    with store.database.begin_transaction():
        delivered_keys = store.load_delivered_keys(session.id)
        if keys != delivered_keys and not peek:
            store.save_delivered_keys(session.id, keys)
    if feedback_path and feedback_path not in delivered_keys:
        notes.insert(0, _build_feedback_note(feedback_path))
    new_conflicts = [c for key, c in merge_conflicts.items() if key not in delivered_keys]
    for other in dict.fromkeys(conflict.branches[1] for conflict in new_conflicts):
        notes.append(_build_conflict_note([c for c in new_conflicts if c.branches[1] == other]))
    if new_changes := [c for key, c in target_changes.items() if key not in delivered_keys]:
        notes.append(_build_target_note(new_changes))
    return notes


def _find_conflicts(scope: SessionScope | None) -> Sequence[Conflict]:
    if not (scope and scope.git_directory):
        return ()
    # A sole checkout on the default branch has nothing to conflict with.
    is_on_default_branch = read_branch_without_git(scope) in ("main", "master")
    if is_on_default_branch and not list_directory(scope.common_directory / "worktrees"):
        return ()
    snapshot = scope.repository.read_snapshot()
    return find_worktree_conflicts(snapshot, snapshot.current_worktree)


def _build_conflict_note(conflicts: Sequence[Conflict]) -> Note:
    other = conflicts[0].branches[1]
    message = (
        f"The changes in this worktree conflict with those of {quote_text(other)}, so merging both "
        f"would fail in: {format_quoted_list([conflict.location for conflict in conflicts])}."
    )
    details = {"branch": other, "paths": [conflict.path for conflict in conflicts]}
    return Note(NoteKind.CONFLICT, message, details)


def _build_target_note(conflicts: Sequence[Conflict]) -> Note:
    target, paths = conflicts[0].branches[1], [conflict.path for conflict in conflicts]
    message = (
        f"{quote_text(target)} has new commits in files that this worktree has also changed: "
        f"{format_quoted_list(paths)}. Once work is committed, `{format_wtt_command('sync')}` "
        "brings them in."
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


def attribute_task_changes(
    scope: SessionScope, session_id: str, command_line: str, cwd: Path, start_time: float
) -> None:
    """Attribute the changes since `start_time` to a task whose command has just exited."""
    interval = Interval(start_time, time.time())
    attribute_operands(scope, session_id, list_simple_commands(command_line, cwd), start_time)
    attribute_current_changes(scope, session_id, [interval])
