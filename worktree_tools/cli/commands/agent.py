import click

from worktree_tools.cli.agent_hook import handle_standard_input
from worktree_tools.cli.output import CommandOutput, define_command


@define_command("agent", example="wtt install --agent claude  # its hooks run: wtt agent claude")
@click.argument("name")
def handle_agent_hook(name: str) -> CommandOutput:
    """Handle a coding agent's hook. The installed hooks call this.

    NAME is the agent, as for `wtt install --agent`. The payload is read from stdin. A failure is
    logged for `wtt doctor`, and never blocks the agent.
    """
    output, exit_status = handle_standard_input(name)
    return CommandOutput({"output": output}, output, exit_status)
