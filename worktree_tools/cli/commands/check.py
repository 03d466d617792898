from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.merge.checking.checks import NO_CHECKS_MESSAGE
from worktree_tools.merge.checking.worktree_check import check_current_worktree
from worktree_tools.repository import read_repository_snapshot


@define_command("check", example="wtt check")
def run_checks() -> CommandOutput:
    """Run the checks in this worktree, on its current files."""
    snapshot = read_repository_snapshot()
    failure = check_current_worktree(snapshot, ConsoleReporter(always_show_output=True))
    commands = [check.command for check in snapshot.config.checks]
    data: dict[str, object] = {"passed": not failure, "checks": commands}
    if not failure:
        return CommandOutput(data, "The checks passed." if commands else NO_CHECKS_MESSAGE)
    name = snapshot.current_worktree.name
    # The output of a failed check has already been streamed.
    print_message(
        (failure._replace(detail="") if failure.log_path else failure).format_message(name)
    )
    data |= {"reason": failure.reason, "message": failure.format_message(name)}
    return CommandOutput(data, exit_status=1)
