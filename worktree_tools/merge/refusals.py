"""The refusals that `wtt merge` and the gate for plain git share."""

from collections.abc import Sequence

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.formatting import format_truncated_list
from worktree_tools.merge.results import CheckFailure, MergeReason
from worktree_tools.process.spawning import format_wtt_command, quote_shell_word
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME


def get_target_commit(snapshot: RepositorySnapshot) -> str:
    """Return the tip of the target branch. Raise `WttError` if that branch does not exist."""
    if snapshot.target not in snapshot.branches:
        message = f"The target branch {snapshot.target!r} does not exist."
        remedy = f"Create it, or set `target` under [merge] in {PROJECT_CONFIG_NAME}."
        raise WttError(ErrorCode.UNKNOWN_BRANCH, message, remedy)
    return snapshot.branches[snapshot.target].tip


def build_check_failure_error(
    snapshot: RepositorySnapshot, branch: str, failure: CheckFailure, base_name: str | None = None
) -> WttError:
    """Describe the `failure` of `branch` merged with `base_name`, by default the target."""
    merge_command = format_merge_target_command(snapshot, branch, base_name)
    message = failure.format_message(f"{base_name or snapshot.target} + {branch}")
    remedy = f"To reproduce: {merge_command} && {format_wtt_command('check')}"
    return WttError(failure.reason, message, remedy)


def build_unmerged_base_error(branch: str, base_branch: str) -> WttError:
    message = f"{branch} is stacked on {base_branch}, which is not merged."
    remedy = f"To merge both: {format_wtt_command('merge', base_branch, branch)}"
    return WttError(MergeReason.BASE_UNMERGED, message, remedy)


def build_overwrite_error(
    snapshot: RepositorySnapshot, branch: str, paths: Sequence[str]
) -> WttError:
    message = (
        f"{branch} would overwrite untracked or ignored files in the checkout of "
        f"{snapshot.target}: {format_truncated_list(paths)}."
    )
    remedy = "Move those files, or untrack them on the branch with `git rm --cached`."
    return WttError(ErrorCode.TARGET_DIRTY, message, remedy)


def format_merge_target_command(
    snapshot: RepositorySnapshot,
    branch: str,
    base_name: str | None = None,
    *,
    is_rebase: bool = False,
) -> str:
    """Return a shell line that merges the target, or `base_name`, into a worktree of `branch`."""
    if worktree := snapshot.find_worktree_on_branch(branch):
        directory = quote_shell_word(worktree.path)
    else:
        arguments = [branch] if branch in snapshot.branches else ["merge-trial", "--from", branch]
        directory = f'"$({format_wtt_command("new", *arguments)})"'
    subcommand = "rebase" if is_rebase else "merge"
    return f"cd {directory} && git {subcommand} {quote_shell_word(base_name or snapshot.target)}"
