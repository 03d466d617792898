import shutil
import sys

import click

from worktree_tools.cleanup.fork_points import get_worktree_fork_commit
from worktree_tools.cli.output import CommandOutput, define_command, is_json_requested
from worktree_tools.cli.parameters import complete_worktree_names
from worktree_tools.cli.table import is_color_enabled
from worktree_tools.cli.views.changes import serialize_file_changes
from worktree_tools.git.diff import diff_trees, format_diff_stat, format_patch
from worktree_tools.provision.changes import describe_changes, write_current_tree
from worktree_tools.repository import read_repository_snapshot


@define_command("diff", example="wtt diff fix-export --stat\nwtt diff > fix-export.patch")
@click.argument("name", required=False, shell_complete=complete_worktree_names)
@click.option("--stat", is_flag=True, help="Show the changed lines of each file, not the patch.")
def show_diff(name: str | None, stat: bool) -> CommandOutput:
    """Show all changes of a worktree since it forked from the target or its stack's base.

    These are its commits, uncommitted edits and untracked files, without the files that setup
    created. NAME is a branch or a path, and defaults to the current worktree.
    """
    snapshot = read_repository_snapshot()
    worktree = snapshot.resolve_worktree(name) if name else snapshot.current_worktree
    base = get_worktree_fork_commit(snapshot, worktree)
    is_terminal = sys.stdout.isatty() and not is_json_requested()
    color = is_terminal and is_color_enabled()
    with worktree.git.temporary_objects() as git:
        tree = write_current_tree(worktree, git.object_directory)
        files = serialize_file_changes(describe_changes(diff_trees(git, base, tree)))
        if stat:
            width = shutil.get_terminal_size().columns
            text = format_diff_stat(git, base, tree, width=width, color=color)
        else:
            text = format_patch(git, base, tree, for_display=is_terminal, color=color)
    if is_terminal and text and not stat:
        click.echo_via_pager(text)
        return CommandOutput(None)
    data = {"base": base, "files": files, "stat" if stat else "patch": text and f"{text}\n"}
    return CommandOutput(data, text)
