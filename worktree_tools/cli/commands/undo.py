import itertools
import time
from pathlib import Path

import click

from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.cli.output import CommandOutput, JsonObject, define_command
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.cli.views.setup import report_setup_result
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.formatting import escape_control_characters, format_truncated_list
from worktree_tools.git.refs import HeadState
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot, select_by_name
from worktree_tools.snapshots.restore import (
    RemovedWorktree,
    UndoResult,
    list_removed_worktrees,
    recreate_worktree,
    restore_checkpoint,
)
from worktree_tools.snapshots.store import Checkpoint, open_store
from worktree_tools.trash.entry import TrashEntry, load_entries
lazy from worktree_tools.provision.commands import install_deleted_dependencies
lazy from worktree_tools.provision.commit_trust import is_trusted_worktree
lazy from worktree_tools.provision.context import SetupContext
lazy from worktree_tools.provision.setup import set_up_worktree, update_dependencies
lazy from worktree_tools.trash.restore import restore_from_trash

_MAX_LISTED_COUNT = 100


@define_command("undo", example="wtt undo\nwtt undo --list fix-export\nwtt undo --to 12 fix-export")
@click.argument("name", required=False, shell_complete=complete_worktree_names)
@click.option("--list", "list_only", is_flag=True, help="Show the checkpoints, newest first.")
@click.option("--to", "checkpoint_id", type=int, metavar="ID", help="Restore this checkpoint.")
def undo_changes(name: str | None, list_only: bool, checkpoint_id: int | None) -> CommandOutput:
    """Reverse the latest command that changed a worktree, or recreate a deleted worktree.

    A checkpoint is recorded before each command of an agent that may write, and before sync, apply
    and undo itself. Later changes stay. With --to, the whole checkpoint is restored.
    """
    if list_only and checkpoint_id is not None:
        raise click.UsageError("Give either --list or --to.")
    snapshot = read_repository_snapshot()
    removed = _find_removed_worktree(snapshot, name, not list_only and checkpoint_id is None)
    if list_only:
        store = removed.store if removed else open_store(_resolve_worktree(snapshot, name).git)
        checkpoints = itertools.islice(store.iterate_checkpoints(), _MAX_LISTED_COUNT)
        rows = [(_serialize_checkpoint(c), _format_checkpoint(c)) for c in checkpoints]
        text = "\n".join(line for _, line in rows) or "There are no checkpoints."
        return CommandOutput({"checkpoints": [data for data, _ in rows]}, text)
    if removed:
        result = recreate_worktree(snapshot, removed)
        print_message(f"Recreated {removed.path}.")
        snapshot, name = snapshot.reload(), str(removed.path)
    elif (
        name
        and not snapshot.find_worktree(name)
        and _select_matches(snapshot, name, load_entries(snapshot))
    ):
        restored = restore_from_trash(snapshot, name, progress=ConsoleReporter())
        if restored.setup:
            report_setup_result(restored.setup)
        if checkpoint_id is None:
            data: JsonObject = {"restored": None, "previous": None, "unrestored": []}
            message = f"Restored {restored.path} from the trash."
            return CommandOutput({"path": restored.path, **data}, message)
        snapshot, name = snapshot.reload(), str(restored.path)
    worktree = _resolve_worktree(snapshot, name)
    if not removed or checkpoint_id is not None:
        result = restore_checkpoint(snapshot, worktree, checkpoint_id)
    result = _restore_dependencies(snapshot.reload(), worktree.path, result, bool(removed))
    return CommandOutput(
        _serialize_result(result, worktree), _format_result(result, worktree if name else None)
    )


def _resolve_worktree(snapshot: RepositorySnapshot, name: str | None) -> Worktree:
    worktree = snapshot.resolve_worktree(name) if name else snapshot.current_worktree
    if worktree.is_missing:
        message = f"The worktree at {worktree.path} is missing, and it has no checkpoint."
        raise WttError(ErrorCode.DIRECTORY_MISSING, message, "Mount its disk, or move it back.")
    return worktree


def _find_removed_worktree(
    snapshot: RepositorySnapshot, name: str | None, is_plain_undo: bool
) -> RemovedWorktree | None:
    """Return the deleted worktree `name`, or else the one that the latest command deleted."""
    removed = list_removed_worktrees(snapshot)
    if name:
        if (worktree := snapshot.find_worktree(name)) and not worktree.is_missing:
            return None
        matches = _select_matches(snapshot, name, removed)
        trashed = _select_matches(snapshot, name, load_entries(snapshot))
        removal_time = max((entry.removal_time for entry in trashed), default=0)
        return next((match for match in matches if match.checkpoint.time > removal_time), None)
    if not (removed and is_plain_undo):
        return None
    latest = next(open_store(snapshot.current_worktree.git).iterate_checkpoints(), None)
    deleted_by_latest = (
        worktree
        for worktree in removed
        if latest
        and not worktree.checkpoint.end_state
        and (worktree.checkpoint.command, worktree.checkpoint.session_id)
        == (latest.command, latest.session_id)
    )
    return next(deleted_by_latest, None)


def _select_matches[T: (RemovedWorktree, TrashEntry)](
    snapshot: RepositorySnapshot, name: str, candidates: list[T]
) -> list[T]:
    return select_by_name(name, candidates) or select_by_name(
        snapshot.prefix_name(name), candidates
    )


def _restore_dependencies(
    snapshot: RepositorySnapshot, path: Path, result: UndoResult, is_recreated: bool
) -> UndoResult:
    """Run setup where it is due, and add the directories that are still absent to `result`."""
    worktree, progress = snapshot.resolve_worktree(str(path)), ConsoleReporter()

    def list_absent_directories() -> list[str]:
        return [d for d in result.restored.state.dependency_paths if not (path / d).exists()]

    absent_paths, setup = list_absent_directories(), None
    if worktree.is_main or worktree == snapshot.source:
        if absent_paths and is_trusted_worktree(snapshot, worktree):
            context = SetupContext(snapshot, worktree, progress)
            setup = install_deleted_dependencies(context, absent_paths)
    elif is_recreated or absent_paths:
        setup = set_up_worktree(snapshot, worktree, allow_untrusted=False, progress=progress)
    else:
        setup = update_dependencies(snapshot, worktree, progress=progress)
    if setup:
        report_setup_result(setup)
    unrestored_paths = [*result.unrestored_paths, *(f"{d}/" for d in list_absent_directories())]
    return result._replace(unrestored_paths=unrestored_paths)


def _serialize_result(result: UndoResult, worktree: Worktree) -> JsonObject:
    return {
        "path": worktree.path,
        "restored": _serialize_checkpoint(result.restored),
        "previous": _serialize_checkpoint(result.previous),
        "deleted": result.deleted_paths,
        "replaced": result.replaced_paths,
        "unrestored": result.unrestored_paths,
        "kept_branches": result.kept_branches,
    }


def _serialize_checkpoint(checkpoint: Checkpoint) -> JsonObject:
    return {
        "id": checkpoint.id,
        "time": checkpoint.time,
        "command": checkpoint.command,
        "branch": checkpoint.state.head.branch,
        "commit": checkpoint.state.head.commit,
        "omitted": checkpoint.state.omitted_paths,
    }


def _format_command(checkpoint: Checkpoint) -> str:
    command = escape_control_characters(" ".join(checkpoint.command.split()))
    return command if len(command) <= 70 else f"{command[:69]}…"


def _format_checkpoint(checkpoint: Checkpoint) -> str:
    timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(checkpoint.time))
    line = f"{checkpoint.id:>4}  {timestamp}  before {_format_command(checkpoint)}"
    omitted_paths = checkpoint.state.omitted_paths
    return f"{line}\n      omits {format_truncated_list(omitted_paths)}" if omitted_paths else line


def _format_head(head: HeadState) -> str:
    return f"{head.branch or 'detached'} at {(head.commit or 'no commit'):.10}"


def _format_result(result: UndoResult, named_worktree: Worktree | None) -> str:
    restored, previous = result.restored, result.previous
    lines = [f"Restored checkpoint {restored.id}, from before `{_format_command(restored)}`."]
    heads = previous.state.head, (previous.end_state or previous.state).head
    if heads[0] != heads[1]:
        lines.append("HEAD moved from {} to {}.".format(*map(_format_head, heads)))
    for branch in result.kept_branches:
        tip = restored.state.get_all_tips().get(branch, restored.state.head.commit)
        lines.append(f"{branch} was at {tip:.10}. It was not moved, because it has later commits.")
    for heading, paths in (
        ("Deleted:", result.deleted_paths),
        ("Replaced uncommitted content:", result.replaced_paths),
        ("Not restored:", result.unrestored_paths),
    ):
        if paths:
            lines += [heading, *(f"  {escape_control_characters(path)}" for path in paths)]
    path_args = [named_worktree.path] if named_worktree else []
    command = format_wtt_command("undo", "--to", str(previous.id), *path_args)
    lines.append(f"To reverse this: {command}")
    return "\n".join(lines)
