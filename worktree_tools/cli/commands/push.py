import click

from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.cli.parameters import complete_branch_names
from worktree_tools.cli.views.parallel import serialize_push_result
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.parallel import push
from worktree_tools.repository import read_repository_snapshot


@define_command("push", example="wtt push\nwtt push fix-export --pr")
@click.argument("name", required=False, shell_complete=complete_branch_names)
@click.option(
    "--pr", "open_pull_request", is_flag=True, help="Open a pull request with gh or glab."
)
def push_branch(name: str | None, open_pull_request: bool) -> CommandOutput:
    """Fetch, check a branch merged with the remote's target, and push it with tracking.

    NAME is a branch or a worktree, and defaults to the current one. Nothing is pushed by force.
    """
    snapshot = read_repository_snapshot()
    if name is None or not (branch := snapshot.find_branch(name)):
        worktree = snapshot.current_worktree if name is None else snapshot.resolve_worktree(name)
        if not (branch := snapshot.find_branch(worktree.branch or "")):
            message = f"{worktree.path} is not on a branch that has commits."
            remedy = "Finish the rebase, or create a branch with `git switch -c NAME`."
            raise WttError(ErrorCode.UNKNOWN_BRANCH, message, remedy)
    result = push.push_branch(
        snapshot, branch.name, open_pull_request=open_pull_request, progress=ConsoleReporter()
    )
    if result.reason:
        print_message(result.message)
        return CommandOutput(serialize_push_result(result), exit_status=1)
    return CommandOutput(serialize_push_result(result), result.message)
