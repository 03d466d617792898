"""Push a branch whose merge with the remote's target passes the checks."""

from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from worktree_tools.cleanup.fork_points import ForkPoint, get_fork_point
from worktree_tools.config.settings import Workflow
from worktree_tools.errors import ErrorCode, ParseError, WttError
from worktree_tools.git.graph import read_unpushed_commits
from worktree_tools.git.merge import read_commit_range
from worktree_tools.git.refs import find_merge_base
from worktree_tools.git.remotes import (
    fetch_remote,
    get_push_remote,
    list_remote_urls,
    list_remotes,
    push_commit,
    track_pushed_branch,
)
from worktree_tools.git.runner import GitError
from worktree_tools.merge.check import check_branch
from worktree_tools.merge.refusals import build_refusal
from worktree_tools.merge.results import MergeReason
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
    remote = get_push_remote(snapshot.git, branch) or snapshot.remote
    forge = Forge(snapshot, remote) if open_pull_request else None
    snapshot = fetch_updates(snapshot, progress)
    commit = snapshot.branches[branch].tip
    fork_point = get_fork_point(snapshot, branch, commit)
    draft = _draft_pull_request(snapshot, branch, fork_point, forge) if forge else None
    has_upstream = snapshot.target_upstream in snapshot.branch_tips
    base_name = snapshot.target_upstream.split("/", 2)[2] if has_upstream else snapshot.target
    base_commit = snapshot.target_tips[-1]
    result = PushResult(branch, remote, commit, False, None, "")
    try:
        _require_published_start(snapshot, branch, progress)
        check_branch(snapshot, branch, base_commit, base_name=base_name, progress=progress)
    except WttError as error:
        reason = build_refusal(branch, error).reason
        return result._replace(reason=reason, message=f"Not pushed: {error}")
    worktree = snapshot.find_worktree_on_branch(branch)
    # The pre-push hook runs in the branch's worktree, but a relative URL does not work there.
    is_url_relative = "".join(list_remote_urls(snapshot.git, remote, for_push=True)).startswith(".")
    is_usable = worktree and not worktree.is_missing and not is_url_relative
    git = worktree.git if worktree and is_usable else snapshot.source_git
    try:
        timeout = snapshot.config.timeout_seconds
        output = push_commit(git, remote, commit, f"refs/heads/{branch}", timeout=timeout)
    except GitError as error:
        message = f"The checks passed, but the push of {branch} failed:\n{error.stderr}"
        return result._replace(reason=PushReason.PUSH_FAILED, message=message)
    result = result._replace(pushed=True, message=f"Pushed {branch} to {remote}.")
    try:
        track_pushed_branch(git, remote, commit, branch)
    except GitError as error:  # An agent's sandbox protects git's config.
        progress.report_message(f"The upstream of {branch} was not set: {error.stderr}")
    if forge is None or draft is None:
        progress.report_message(output)
        return result
    try:
        request = _find_open_request(forge, branch) or forge.create_pull_request(draft)
    except WttError as error:
        message = f"{result.message} No pull request was opened.\n{error}"
        return result._replace(reason=PushReason.PULL_REQUEST_FAILED, message=message)
    record_pull_request(snapshot, branch, request)
    return result._replace(message=f"{result.message}\n{request.url}", pull_request=request)


def _find_open_request(forge: Forge, branch: str) -> PullRequest | None:
    with suppress(ParseError):  # The forge itself refuses a second request for one branch.
        requests = forge.list_pull_requests(branch)
        return next((request for request in requests if request.state == "open"), None)
    return None


def _require_published_start(
    snapshot: RepositorySnapshot, branch: str, progress: ProgressReporter
) -> None:
    """Raise `WttError` if the push would publish a stray commit of the local target."""
    git, tip, targets = snapshot.git, snapshot.branches[branch].tip, snapshot.target_tips
    commit = find_merge_base(git, tip, targets[0]) if len(targets) == 2 else None
    if commit and read_unpushed_commits(git, [commit]):
        message = f"{branch} contains {commit:.12}, an unpushed commit of {snapshot.target}."
        if snapshot.config.workflow is Workflow.PULL_REQUEST:
            remedy = f"Run `{format_wtt_command('sync', branch)}` to leave it out."
            raise WttError(MergeReason.BASE_UNMERGED, message, remedy)
        progress.report_message(message)  # Where merges are local, tasks build on such commits.


def _draft_pull_request(
    snapshot: RepositorySnapshot, branch: str, fork_point: ForkPoint, forge: Forge
) -> PullRequestDraft:
    remote = snapshot.remote
    base = snapshot.target_upstream.removeprefix(f"refs/remotes/{remote}/")
    if fork_point.base_branch and not forge.is_fork:
        base = fork_point.base_branch
        if f"refs/remotes/{remote}/{base}" not in snapshot.branch_tips:
            message = f"{branch} is stacked on {base}, which {remote} does not have."
            remedy = f"Run `{format_wtt_command('push', '--pr', base)}` first."
            raise WttError(ErrorCode.UNKNOWN_BRANCH, message, remedy)
    start = fork_point.commit or snapshot.target_tips[-1]
    commits = read_commit_range(snapshot.git, start, snapshot.branches[branch].tip)
    if not (messages := [commit.message for commit in commits if len(commit.parents) < 2]):
        message = f"{branch} has no commits of its own to open a pull request for."
        raise WttError(ErrorCode.NO_COMMITS, message, "Commit your changes first.")
    title, _, body = messages[0].partition("\n")
    if len(messages) > 1:
        body = "\n".join(f"- {message.partition('\n')[0]}" for message in messages)
    title = title[:_MAX_TITLE_LENGTH] or branch
    return PullRequestDraft(branch, base, title, body.strip()[:_MAX_BODY_LENGTH])
