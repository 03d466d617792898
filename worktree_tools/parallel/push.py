"""Push a branch whose merge with the remote's target passes the checks."""

import re
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, ParseError, WttError
from worktree_tools.git.graph import list_commit_messages
from worktree_tools.git.remotes import (
    fetch_remote,
    get_push_remote,
    get_remote_url,
    list_remotes,
    push_branch_commit,
)
from worktree_tools.git.runner import GitError
from worktree_tools.merge.check import check_branch
from worktree_tools.merge.refusals import build_refusal
from worktree_tools.merge.stack_bases import get_stack_base
from worktree_tools.parallel.forge import (
    Forge,
    PullRequest,
    PullRequestDraft,
    record_pull_request,
    refresh_pull_requests,
)
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.repository import RepositorySnapshot

_MAX_TITLE_LENGTH = 250
_MAX_BODY_LENGTH = 30_000


class PushReason(StrEnum):
    """The reasons of a refused merge also apply."""

    PUSH_FAILED = "push-failed"
    PULL_REQUEST_FAILED = "pull-request-failed"


class PushResult(NamedTuple):
    branch: str
    remote: str
    commit: str
    pushed: bool
    reason: StrEnum | None
    message: str
    pull_request: PullRequest | None = None


def fetch_updates(snapshot: RepositorySnapshot, progress: ProgressReporter) -> RepositorySnapshot:
    """Fetch the target's remote and the state of pull requests, and return a new snapshot."""
    if snapshot.remote not in list_remotes(snapshot.git):
        message = f"This repository has no remote named {snapshot.remote}."
        remedy = f"Add one with `git remote add {snapshot.remote} URL`."
        raise WttError(ErrorCode.NOT_APPLICABLE, message, remedy)
    timeout = snapshot.config.timeout_seconds
    fetch_remote(snapshot.source_git, snapshot.remote, snapshot.target, timeout=timeout)
    try:
        refresh_pull_requests(snapshot)
    except WttError as error:
        progress.report_message(f"The state of pull requests was not updated. {error.message}")
    return snapshot.reload()


def push_branch(
    snapshot: RepositorySnapshot,
    branch: str,
    *,
    open_pull_request: bool = False,
    progress: ProgressReporter = NULL_REPORTER,
) -> PushResult:
    """Fetch, check, and push the checked commit to the branch of the same name, never by force."""
    if branch == snapshot.target:
        message = f"{branch} is the target, and only other branches are pushed for review."
        raise WttError(ErrorCode.NOT_APPLICABLE, message, "Name another branch, or run `git push`.")
    forge = Forge(snapshot) if open_pull_request else None
    snapshot = fetch_updates(snapshot, progress)
    if not snapshot.target_tips:
        message = f"The target branch, {snapshot.target}, does not exist."
        raise WttError(ErrorCode.NO_TARGET, message, "Set `merge.target` in the config.")
    remote, commit = (
        get_push_remote(snapshot.git, branch) or snapshot.remote,
        snapshot.branches[branch].tip,
    )
    draft = _draft_pull_request(snapshot, branch, remote, forge) if forge else None
    has_upstream = snapshot.target_upstream in snapshot.branch_tips
    base_name = snapshot.target_upstream.split("/", 2)[2] if has_upstream else snapshot.target
    base_commit = snapshot.target_tips[-1]
    result = PushResult(branch, remote, commit, False, None, "")
    try:
        check_branch(snapshot, branch, base_commit, base_name=base_name, progress=progress)
    except WttError as error:
        reason = build_refusal(branch, error).reason
        return result._replace(reason=reason, message=f"Not pushed: {error}")
    worktree = snapshot.find_worktree_on_branch(branch)
    # The pre-push hook runs in the branch's worktree, but a relative URL does not work there.
    is_url_relative = (get_remote_url(snapshot.git, remote) or "").startswith(".")
    is_usable = worktree and not worktree.is_missing and not is_url_relative
    git = worktree.git if worktree and is_usable else snapshot.source_git
    try:
        output = push_branch_commit(
            git, remote, commit, branch, timeout=snapshot.config.timeout_seconds
        )
    except GitError as error:
        message = f"The checks passed, but the push of {branch} failed:\n{error.stderr}"
        return result._replace(reason=PushReason.PUSH_FAILED, message=message)
    result = result._replace(pushed=True, message=f"Pushed {branch} to {remote}.")
    if forge is None or draft is None:
        progress.report_message(output)
        return result
    try:
        request = _find_open_request(forge, branch, is_fork=remote != snapshot.remote)
        request = request or forge.create_pull_request(draft)
    except WttError as error:
        message = f"{result.message} No pull request was opened.\n{error}"
        return result._replace(reason=PushReason.PULL_REQUEST_FAILED, message=message)
    record_pull_request(snapshot, branch, request)
    return result._replace(message=f"{result.message}\n{request.url}", pull_request=request)


def _find_open_request(forge: Forge, branch: str, *, is_fork: bool) -> PullRequest | None:
    with suppress(ParseError):  # The forge itself refuses a second request for one branch.
        requests = forge.list_pull_requests(branch, from_fork=is_fork)
        return next((request for request in requests if request.state == "open"), None)
    return None


def _draft_pull_request(
    snapshot: RepositorySnapshot, branch: str, remote: str, forge: Forge
) -> PullRequestDraft:
    stack_base, base = get_stack_base(snapshot, branch), snapshot.target
    if stack_base and not stack_base.is_merged and remote == snapshot.remote:
        base = stack_base.branch
        if f"refs/remotes/{remote}/{base}" not in snapshot.branch_tips:
            message = f"{branch} is stacked on {base}, which {remote} does not have."
            remedy = f"Run `{format_wtt_command('push', '--pr', base)}` first."
            raise WttError(ErrorCode.UNKNOWN_BRANCH, message, remedy)
    start = (stack_base and stack_base.fork_point) or snapshot.latest_target_commit or ""
    if not (messages := list_commit_messages(snapshot.git, start, snapshot.branches[branch].tip)):
        message = f"{branch} has no commits of its own to open a pull request for."
        raise WttError(ErrorCode.NO_COMMITS, message, "Commit your changes first.")
    title, _, body = messages[0].partition("\n")
    if len(messages) > 1:
        body = "\n".join(f"- {message.partition('\n')[0]}" for message in messages)
    head = branch
    if forge.is_github and remote != snapshot.remote:
        url_parts = re.split("[:/]", (get_remote_url(snapshot.git, remote) or "").rstrip("/"))
        head = ":".join([*url_parts[-2:-1], branch])
    title = title[:_MAX_TITLE_LENGTH] or branch
    return PullRequestDraft(head, base, title, body.strip()[:_MAX_BODY_LENGTH])
