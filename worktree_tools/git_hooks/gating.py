"""Passing the events that can move the target to the gate, or recording that it was skipped."""

from worktree_tools.git.merge import get_environment_merge_heads
from worktree_tools.git.refs import is_ancestor, resolve_commit
from worktree_tools.git_hooks.events import HookEvent, HookEventType
from worktree_tools.git_hooks.repair import repair_hooks
from worktree_tools.merge.gate import (
    BranchUpdate,
    Gate,
    describe_merge,
    describe_merge_commit,
    describe_push,
    describe_ref_update,
    describe_transaction,
    format_heads,
    has_merge_checks,
    is_update_gated,
)
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.journal import EventKind, record_event
lazy from worktree_tools.merge.plain_git import GitCommand, find_calling_git_command

# With any other option, the result of a rebase can differ from that of a merge.
_PREDICTABLE_REBASE_OPTIONS = {
    *("-q", "--quiet", "-v", "--verbose", "-n", "--stat", "--no-stat", "--onto", "--apply"),
    *("-m", "--merge", "-f", "--force-rebase", "--no-ff", "--autostash", "--no-autostash"),
}


def run_gate(snapshot: RepositorySnapshot, event: HookEvent, progress: ProgressReporter) -> None:
    """Raise `WttError` if `event` would move the target to a tree that fails the checks."""
    update = _describe_update(snapshot, event)
    if not (update and is_update_gated(snapshot, update, progress) and has_merge_checks(snapshot)):
        return
    is_commit = event.type is HookEventType.MERGE_COMMITTING  # It needs no calling process.
    command = None if is_commit else find_calling_git_command()
    gate = Gate(snapshot, update, command, event.holds_ref_lock, progress)
    try:
        if is_commit:
            gate.check_merge_commit()
        elif event.type in (HookEventType.MERGE_STARTING, HookEventType.REBASE_STARTING):
            gate.check_pending_merge()
        else:
            gate.check_ref_update(event.new_commit)
    finally:
        repair_hooks(snapshot.repository)  # An install script may have replaced the hooks.


def record_merge(snapshot: RepositorySnapshot, event: HookEvent, *, is_unchecked: bool) -> None:
    """Record `event` in the journal if it takes another branch into the target."""
    # `git merge` reports both its commit and its completion.
    if event.type is HookEventType.MERGE_COMMITTING and get_environment_merge_heads():
        return
    update = _describe_update(snapshot, event)
    if not (update and is_update_gated(snapshot, update, NULL_REPORTER)):
        return
    if is_unchecked and not has_merge_checks(snapshot):
        return
    name = format_heads(snapshot, update.heads)
    kind = EventKind.UNCHECKED_MERGE if is_unchecked else EventKind.MERGE
    message = f"Merged {name} into {update.branch}{' without checks' if is_unchecked else ''}."
    path = snapshot.work_tree or snapshot.source_directory
    record_event(snapshot.database, kind, path, {"branch": name, "message": message})


def _describe_update(snapshot: RepositorySnapshot, event: HookEvent) -> BranchUpdate | None:
    match event.type:
        case HookEventType.MERGE_STARTING:
            return describe_merge(snapshot, event.old_commit)
        case HookEventType.MERGED:
            return describe_merge(snapshot, resolve_commit(snapshot.current_git, "ORIG_HEAD"))
        case HookEventType.MERGE_COMMITTING:
            return describe_merge_commit(snapshot)
        case HookEventType.REBASE_STARTING:
            onto = _find_predictable_rebase_base(snapshot, find_calling_git_command(), event)
            return describe_ref_update(snapshot, event.ref, onto) if onto else None
        case HookEventType.PUSH_RECEIVED:
            return describe_push(snapshot, event.ref, event.new_commit)
        case HookEventType.REF_UPDATING if event.ref == "HEAD":  # Only under pre-commit's SKIP.
            command = find_calling_git_command()
            if command and command.subcommand in ("merge", "commit"):
                update = describe_merge(snapshot, None) or describe_merge_commit(snapshot)
                # `git merge --abort` writes the same commit again.
                return update if update and update.base_commit != event.new_commit else None
        case HookEventType.REF_UPDATING:
            command = find_calling_git_command()
            return describe_transaction(snapshot, command, event.ref, event.new_commit)
    return None


def _find_predictable_rebase_base(
    snapshot: RepositorySnapshot, command: GitCommand | None, event: HookEvent
) -> str | None:
    """Return the commit to rebase onto, if the result will have the tree of a merge with it."""
    if not command or {arg for arg in command.args if arg[:1] == "-"} - _PREDICTABLE_REBASE_OPTIONS:
        return None
    # Before version 2.47, git does not restore the autostash after a refusal by pre-rebase.
    if any(snapshot.git_directory.glob("rebase-*/autostash")):
        return None
    git, args = snapshot.current_git, command.args
    upstream = resolve_commit(git, event.upstream)
    onto = resolve_commit(git, args[args.index("--onto") + 1]) if "--onto" in args else upstream
    return onto if upstream and onto and is_ancestor(git, upstream, onto) else None
