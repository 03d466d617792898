from worktree_tools.cli.console import print_message
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.installation import uninstall_all
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import read_repository_snapshot


@define_command("uninstall", example="wtt uninstall")
def uninstall_hooks() -> CommandOutput:
    """Remove the git and agent hooks, and restore the previous files.

    Spares and the check worktree are deleted. Your worktrees, the trash and the journal are kept.
    """
    result = uninstall_all(read_repository_snapshot())
    had_hooks = result.had_git_hooks
    print_message("Removed the git hooks." if had_hooks else "Our git hooks were not installed.")
    lines = [f"Removed our hooks from {path}." for path in result.agent_settings_paths]
    if result.has_pre_commit_ids:
        lines.append("The pre-commit config still lists our ids. Remove them too.")
    if result.has_trash:
        lines.append(f"The trash is kept: `{format_wtt_command('trash')}` lists it.")
    data = {"uninstalled": had_hooks, "agents": result.agent_settings_paths}
    return CommandOutput(data, "\n".join(lines))
