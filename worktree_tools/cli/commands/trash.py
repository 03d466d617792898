import os
import sys
import time

import click

from worktree_tools.cli.console import print_message
from worktree_tools.cli.output import CommandOutput, JsonObject, define_command
from worktree_tools.cli.table import Column, TableRow, format_tab_separated, format_table
from worktree_tools.cli.trash_completion import complete_trash_names
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.formatting import (
    escape_control_characters,
    format_duration,
    format_size,
    format_truncated_list,
)
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.trash.entry import (
    TrashEntry,
    add_unreachable_commits,
    find_entry,
    list_unreadable_records,
    measure_entry_size,
)
from worktree_tools.trash.retention import list_restorable_entries
lazy from worktree_tools.trash.transaction import delete_entries

_COLUMNS = (
    Column("NAME", min_width=12),
    Column("AGE", justify="right"),
    Column("SIZE", justify="right"),
    Column("ID"),
    Column("HOLDS", min_width=20),
)


@define_command("trash", example="wtt trash\nwtt trash --delete fix-export\nwtt trash --empty")
@click.option("--empty", is_flag=True, help="Delete every entry. This cannot be undone.")
@click.option(
    "--delete",
    "names",
    metavar="NAME",
    multiple=True,
    shell_complete=complete_trash_names,
    help="Delete the newest entry with this branch, path or id. This cannot be undone.",
)
@click.option("-y", "--yes", is_flag=True, help="On a terminal, delete without asking.")
def show_trash(empty: bool, names: tuple[str, ...], yes: bool) -> CommandOutput:
    """List the removed worktrees that can be restored.

    An entry with content that exists nowhere else stays until you delete it. The others expire
    after 30 days.
    """
    snapshot = read_repository_snapshot()
    for path in list_unreadable_records(snapshot):
        print_message(f"Left alone: {path} is damaged, or was written by a newer worktree-tools.")
    deleted = []
    if empty or names:
        entries = list_restorable_entries(snapshot)
        named_entries = [find_entry(snapshot, entries, name) for name in names]
        selected = entries if empty else named_entries
        if sys.stdin.isatty() and not yes:
            _confirm_deletion([add_unreachable_commits(snapshot, entry) for entry in selected])
        deleted = delete_entries(snapshot, (entry.id for entry in selected))
    entries = [
        add_unreachable_commits(snapshot, e)._replace(size_bytes=measure_entry_size(e))
        for e in list_restorable_entries(snapshot)
    ]
    lines = list(map(_format_deleted_entry, deleted))
    if entries:
        lines += [
            _format_entries(entries),
            f"To restore one: {format_wtt_command('restore', 'NAME')}",
        ]
    data = {
        "entries": list(map(_serialize_entry, entries)),
        "emptied": list(map(_serialize_entry, deleted)),
    }
    return CommandOutput(data, "\n".join(lines) or "The trash is empty.")


def _confirm_deletion(entries: list[TrashEntry]) -> None:
    lines = [
        f"  {escape_control_characters(entry.name)}: {_format_contents(entry)}"
        for entry in entries
        if entry.unique_items or _list_unverified_directories(entry)
    ]
    if lines:
        print_message("\n".join(["This content may exist nowhere else:", *lines]))
        if not click.confirm("Delete it permanently?", err=True):
            remedy = f"`{format_wtt_command('trash', '--delete', 'NAME')}` deletes one entry."
            raise WttError(ErrorCode.INTERRUPTED, "Nothing was deleted.", remedy)


def _serialize_entry(entry: TrashEntry) -> JsonObject:
    return {
        "id": entry.id,
        "path": entry.path,
        "branch": entry.branch,
        "time": entry.removal_time,
        "size": entry.size_bytes,
        "holds": entry.unique_items,
        "expires": entry.expiry_time,
        "files": entry.files_directory,
    }


def _format_deleted_entry(entry: TrashEntry) -> str:
    if os.path.isdir(entry.storage_directory.parent):
        return f"Deleted {entry.name} permanently."
    return f"Deleted only the record of {entry.name}: {entry.files_directory} does not exist."


def _format_entries(entries: list[TrashEntry]) -> str:
    rows = [
        (
            entry.name,
            format_duration(time.time() - entry.removal_time),
            format_size(entry.size_bytes or 0),
            entry.id,
            _format_contents(entry),
        )
        for entry in entries
    ]
    if sys.stdout.isatty():
        return format_table(_COLUMNS, list(map(TableRow, rows)))
    return format_tab_separated([[column.heading for column in _COLUMNS], *rows])


def _list_unverified_directories(entry: TrashEntry) -> list[str]:
    return [path for path in entry.pending_directories if not is_cache_path(path)]


def _format_contents(entry: TrashEntry) -> str:
    if not os.path.isdir(entry.files_directory):
        return f"unavailable: cannot access {entry.files_directory}"
    if not entry.unique_items and (directories := _list_unverified_directories(entry)):
        return f"not yet verified: {format_truncated_list(directories)}"
    if entry.expiry_time:
        return f"nothing; expires in {format_duration(entry.expiry_time - time.time())}"
    # A pipe has no width to truncate to, and paths inside a dependency directory are long.
    return format_truncated_list([_shorten_path(item) for item in entry.unique_items])


def _shorten_path(path: str) -> str:
    return path if len(path) <= 40 else f"{path[:18]}…{path[-21:]}"
