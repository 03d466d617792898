"""The `wtt` command group, which imports only the command that runs."""

from collections.abc import Callable
from contextlib import suppress

import click
lazy from click.shell_completion import CompletionItem

from worktree_tools.cli.output import print_error
from worktree_tools.errors import ErrorCode, WttError
lazy from worktree_tools.cli.commands.agent import handle_agent_hook
lazy from worktree_tools.cli.commands.apply import apply_changes
lazy from worktree_tools.cli.commands.cd import change_directory
lazy from worktree_tools.cli.commands.check import run_checks
lazy from worktree_tools.cli.commands.clean import clean_worktrees
lazy from worktree_tools.cli.commands.conflicts import show_conflicts
lazy from worktree_tools.cli.commands.diff import show_diff
lazy from worktree_tools.cli.commands.doctor import run_doctor
lazy from worktree_tools.cli.commands.env import print_environment
lazy from worktree_tools.cli.commands.exec import execute_in_worktrees
lazy from worktree_tools.cli.commands.hook import handle_git_hook
lazy from worktree_tools.cli.commands.init import initialize_config
lazy from worktree_tools.cli.commands.install import install_hooks
lazy from worktree_tools.cli.commands.list import list_worktrees
lazy from worktree_tools.cli.commands.log import show_log
lazy from worktree_tools.cli.commands.merge import merge_branches
lazy from worktree_tools.cli.commands.new import create_worktree
lazy from worktree_tools.cli.commands.notes import show_notes
lazy from worktree_tools.cli.commands.path import print_path
lazy from worktree_tools.cli.commands.push import push_branch
lazy from worktree_tools.cli.commands.remove import remove_worktrees
lazy from worktree_tools.cli.commands.restore import restore_worktree
lazy from worktree_tools.cli.commands.run import run_task
lazy from worktree_tools.cli.commands.session import session_group
lazy from worktree_tools.cli.commands.setup import set_up_worktree
lazy from worktree_tools.cli.commands.shell_init import print_shell_init
lazy from worktree_tools.cli.commands.sync import sync_worktrees
lazy from worktree_tools.cli.commands.trash import show_trash
lazy from worktree_tools.cli.commands.trust import trust_config
lazy from worktree_tools.cli.commands.undo import undo_changes
lazy from worktree_tools.cli.commands.uninstall import uninstall_hooks
lazy from worktree_tools.cli.commands.worker import run_worker
lazy from worktree_tools.cli.failures import explain_failure
lazy from worktree_tools.git_hooks.repair import repair_hooks
lazy from worktree_tools.process.spawning import format_wtt_command
lazy from worktree_tools.repository import find_repository

# For each name, a function that imports the command, and its summary (None hides it).
COMMANDS: dict[str, tuple[Callable[[], click.Command], str | None]] = {
    "init": (lambda: initialize_config, "Detect the project and write .worktree-tools.toml."),
    "install": (lambda: install_hooks, "Install the git hooks, and agents' hooks on request."),
    "uninstall": (lambda: uninstall_hooks, "Remove the git and agent hooks."),
    "trust": (lambda: trust_config, "Show the project's config and approve it."),
    "doctor": (lambda: run_doctor, "Diagnose the installation."),
    "shell-init": (lambda: print_shell_init, "Print the shell function and completion."),
    "new": (lambda: create_worktree, "Create a branch and a ready worktree."),
    "setup": (lambda: set_up_worktree, "Make an existing worktree ready."),
    "list": (lambda: list_worktrees, "Show every worktree and its state."),
    "path": (lambda: print_path, "Print a worktree's path."),
    "cd": (lambda: change_directory, "Change to a worktree."),
    "env": (lambda: print_environment, "Print a worktree's environment variables."),
    "exec": (lambda: execute_in_worktrees, "Run a command in one worktree or in all."),
    "diff": (lambda: show_diff, "Show all changes of a worktree."),
    "apply": (lambda: apply_changes, "Apply a worktree's changes to this checkout."),
    "conflicts": (lambda: show_conflicts, "Show where worktrees conflict with each other."),
    "sync": (lambda: sync_worktrees, "Bring worktrees up to date with their base."),
    "undo": (lambda: undo_changes, "Restore a worktree from a checkpoint."),
    "check": (lambda: run_checks, "Run the checks in this worktree."),
    "merge": (lambda: merge_branches, "Check branches and merge them into the target."),
    "push": (lambda: push_branch, "Check a branch, push it, and open a pull request."),
    "clean": (lambda: clean_worktrees, "Remove the merged worktrees and their branches."),
    "remove": (lambda: remove_worktrees, "Move worktrees to the trash."),
    "restore": (lambda: restore_worktree, "Restore a worktree from the trash."),
    "trash": (lambda: show_trash, "List or delete the removed worktrees."),
    "log": (lambda: show_log, "Show switches, merges, refusals and removals."),
    "run": (lambda: run_task, "Run an agent or any command as a task."),
    "notes": (lambda: show_notes, "Show what changed under a session."),
    "session": (lambda: session_group, "List and manage agent sessions."),
    "hook": (lambda: handle_git_hook, "Handle a git hook (called by the installed hooks)."),
    "agent": (lambda: handle_agent_hook, "Handle an agent's hook (called by the agent)."),
    "worker": (lambda: run_worker, None),
}
_COMMANDS_WITHOUT_HOOK_REPAIR = ("agent", "hook", "install", "shell-init", "uninstall", "worker")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return COMMANDS[cmd_name][0]() if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, text) for name, (_, text) in COMMANDS.items() if text])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        commands = [
            CompletionItem(name, help=summary)
            for name, (_, summary) in COMMANDS.items()
            if summary and name.startswith(incomplete)
        ]
        return commands + click.Command.shell_complete(self, ctx, incomplete)


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="\b\nExample:\n  wtt init && wtt install\n  git worktree add ../fix-export",
)
@click.version_option(package_name="worktree-tools")
@click.pass_context
def wtt(ctx: click.Context) -> None:
    """Ready worktrees, checked merges and safe cleanup, from plain git."""
    if ctx.invoked_subcommand not in _COMMANDS_WITHOUT_HOOK_REPAIR:
        with suppress(WttError):  # Outside a repository, which the command itself reports.
            repository = find_repository()
            repair_hooks(repository)
            if ctx.invoked_subcommand in ("check", "merge", "push", "run"):
                # An install script in the check worktree may replace the hooks.
                ctx.call_on_close(lambda: repair_hooks(repository))


def run_command_line(args: list[str]) -> int:
    """Run the command in `args`, report any failure, and return the exit status."""
    as_json = "--json" in (args[: args.index("--")] if "--" in args else args)
    try:
        return int(wtt.main(args, prog_name="wtt", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        if as_json:
            remedy = f"See `{format_wtt_command('--help')}`."
            print_error(WttError(ErrorCode.USAGE, error.format_message(), remedy), as_json)
        return 2
    except click.Abort:
        print_error(WttError(ErrorCode.INTERRUPTED, "Interrupted.", "Run it again."), as_json)
        return 130
    except Exception as error:
        print_error(explain_failure(error), as_json)
        return 1
