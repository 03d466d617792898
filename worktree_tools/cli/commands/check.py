import click

from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.merge.check import NO_CHECKS_MESSAGE, check_head_commit, check_working_files
from worktree_tools.repository import read_repository_snapshot


@define_command("check", example="wtt check\nwtt check --fresh")
@click.option(
    "--fresh", is_flag=True, help="Check the last commit as a merge does, after a fresh setup."
)
def run_checks(fresh: bool) -> CommandOutput:
    """Run the checks in this worktree, on its current files."""
    snapshot = read_repository_snapshot()
    check = check_head_commit if fresh else check_working_files
    failure = check(snapshot, ConsoleReporter(always_show_output=not fresh))
    commands = [check.command for check in snapshot.config.checks]
    data: dict[str, object] = {"passed": not failure, "checks": commands}
    if not failure:
        return CommandOutput(data, "The checks passed." if commands else NO_CHECKS_MESSAGE)
    name = snapshot.current_worktree.name
    is_streamed = failure.log_path and not fresh
    print_message((failure._replace(detail="") if is_streamed else failure).format_message(name))
    data |= {"reason": failure.reason, "message": failure.format_message(name)}
    return CommandOutput(data, exit_status=1)
