"""Completion of arguments that name a trash entry."""

import click

from worktree_tools.errors import WttError
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.trash.entry import EntryPhase, load_entries


def complete_trash_names(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    try:
        entries = load_entries(read_repository_snapshot())
    except WttError:
        return []
    names = {e.branch or e.path.name for e in entries if e.phase is EntryPhase.TRASHED}
    return sorted(name for name in names if name.startswith(prefix))
