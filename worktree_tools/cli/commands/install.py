import click

from worktree_tools.agents.adapters.registry import AGENT_NAMES
from worktree_tools.agents.settings import list_installation_advice
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.views.approval import format_approval, serialize_approval
from worktree_tools.installation import install_all
from worktree_tools.repository import read_repository_snapshot


@define_command("install", example="wtt install --agent claude")
@click.option(
    "--agent",
    "agent_names",
    multiple=True,
    type=click.Choice(AGENT_NAMES),
    help="Also add our hooks to this coding agent's settings. May be repeated.",
)
def install_hooks(agent_names: tuple[str, ...]) -> CommandOutput:
    """Install the git hooks, and verify that git runs them.

    This also approves the project's config. Existing hooks keep running. It is safe to repeat.
    """
    snapshot = read_repository_snapshot()
    result = install_all(snapshot, agent_names)
    layer, branch = result.approved_layer, result.hook_installation.gated_branch
    lines = [format_approval(layer)] if layer and result.had_unapproved_keys else []
    gate = f"a merge into {branch} is checked" if branch else "no checks are configured for merges"
    lines.append("Installed the git hooks, and verified that git runs them.")
    lines.append(f"New worktrees are set up, merged ones are cleaned up, and {gate}.")
    for name, path in result.agent_settings_paths.items():
        lines.append(f"Added the hooks for {name} to {path}.")
        lines += list_installation_advice(snapshot, name)
    data = {
        "hooks": result.hook_installation.hooks,
        "approved": serialize_approval(layer),
        "agents": result.agent_settings_paths,
    }
    return CommandOutput(data, "\n".join(lines))
