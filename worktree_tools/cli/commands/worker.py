from worktree_tools import maintenance
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.repository import read_repository_snapshot


@define_command("worker", example="wtt worker", hidden=True)
def run_worker() -> CommandOutput:
    """Do the pending background work. Other commands start this."""
    maintenance.run_worker(read_repository_snapshot())
    return CommandOutput({})
