"""Completion of arguments that name a worktree or a branch."""

import click

from worktree_tools.errors import WttError
lazy from worktree_tools.repository import read_repository_snapshot


def complete_worktree_names(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    try:
        worktrees = read_repository_snapshot().user_worktrees
    except WttError:
        return []
    names = (worktree.branch or worktree.path.name for worktree in worktrees)
    return [name for name in names if name.startswith(prefix)]


def complete_branch_names(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    try:
        return [name for name in read_repository_snapshot().branches if name.startswith(prefix)]
    except WttError:
        return []
