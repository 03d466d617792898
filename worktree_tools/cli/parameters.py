"""The parameters that several commands share, and their completion."""

import os

import click
lazy from click.shell_completion import CompletionItem

from worktree_tools.errors import WttError
lazy from worktree_tools.git.sparse import list_tree_directories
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


def complete_directories(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    parent = os.path.dirname(prefix)
    try:
        snapshot = read_repository_snapshot()
        paths = list_tree_directories(snapshot.git, snapshot.target_ref, f"{parent or '.'}/")
    except WttError:
        return []
    return [path for path in paths if path.startswith(prefix)]


sparse_option = click.option(
    "--sparse",
    "sparse_directories",
    multiple=True,
    metavar="DIR...",
    shell_complete=complete_directories,
    help="Check out only these directories and the top-level files.",
)


repository_option = click.option(
    "--repo",
    "repository_paths",
    multiple=True,
    metavar="PATH",
    shell_complete=lambda ctx, param, prefix: [CompletionItem(prefix, type="dir")],
    help="Act on this repository, in a task directory with the others. May be repeated.",
)


class SparseCommand(click.Command):
    """Reads `--sparse a b` as `--sparse a --sparse b`, because click has no variadic options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        option_count = args.index("--") if "--" in args else len(args)
        expanded_args: list[str] = []
        for arg in args[:option_count]:
            if expanded_args[-2:-1] == ["--sparse"] and not arg.startswith("-"):
                expanded_args.append("--sparse")
            expanded_args.append(arg)
        return super().parse_args(ctx, expanded_args + args[option_count:])
