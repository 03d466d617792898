import time

import click

from worktree_tools.cli.output import CommandOutput, JsonObject, define_command
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.formatting import escape_control_characters, format_truncated_list
from worktree_tools.git.refs import HeadState
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.snapshots.restore import UndoResult, restore_checkpoint
from worktree_tools.snapshots.store import Checkpoint, CheckpointStore


@define_command("undo", example="wtt undo\nwtt undo --list fix-export\nwtt undo --to 12 fix-export")
@click.argument("name", required=False, shell_complete=complete_worktree_names)
@click.option("--list", "list_only", is_flag=True, help="Show the checkpoints, newest first.")
@click.option("--to", "checkpoint_id", type=int, metavar="ID", help="Restore this checkpoint.")
def undo_changes(name: str | None, list_only: bool, checkpoint_id: int | None) -> CommandOutput:
    """Restore HEAD, the index and the files from a checkpoint.

    A checkpoint is recorded before each command of an agent that may write, and before sync, apply
    and undo itself. The default is the latest one that differs from the present state.
    """
    if list_only and checkpoint_id is not None:
        raise click.UsageError("Give either --list or --to.")
    snapshot = read_repository_snapshot()
    worktree = snapshot.resolve_worktree(name) if name else snapshot.current_worktree
    if list_only:
        checkpoints = CheckpointStore(worktree.git).list_checkpoints()
        text = "\n".join(map(_format_checkpoint, checkpoints)) or "There are no checkpoints."
        return CommandOutput({"checkpoints": list(map(_serialize_checkpoint, checkpoints))}, text)
    result = restore_checkpoint(snapshot, worktree, checkpoint_id)
    data = {
        "path": worktree.path,
        "restored": _serialize_checkpoint(result.restored),
        "previous": _serialize_checkpoint(result.previous),
        "unrestored": result.unrestored_paths,
    }
    return CommandOutput(data, _format_result(result, worktree if name else None))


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
    if restored.state.head != previous.state.head:
        heads = _format_head(previous.state.head), _format_head(restored.state.head)
        lines.append("HEAD moved from {} to {}.".format(*heads))
    if result.unrestored_paths:
        paths = format_truncated_list(result.unrestored_paths)
        lines.append(f"Left unchanged, because a checkpoint cannot hold them: {paths}")
    path_args = [named_worktree.path] if named_worktree else []
    command = format_wtt_command("undo", "--to", str(previous.id), *path_args)
    lines.append(f"To reverse this: {command}")
    return "\n".join(lines)
