"""The JSON form of the changed files in `wtt diff` and `wtt apply`."""

from collections.abc import Iterable

from worktree_tools.cli.output import JsonObject
from worktree_tools.provision.changes import FileChange


def serialize_file_changes(changes: Iterable[FileChange]) -> list[JsonObject]:
    return [{"path": change.path, "change": change.change_type} for change in changes]
