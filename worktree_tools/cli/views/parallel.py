"""The JSON form of pushes and pull requests."""

from worktree_tools.cli.output import JsonObject
lazy from worktree_tools.parallel.forge import PullRequest
lazy from worktree_tools.parallel.push import PushResult


def serialize_pull_request(request: PullRequest | None) -> JsonObject | None:
    return request and {"number": request.number, "state": request.state, "url": request.url}


def serialize_push_result(result: PushResult) -> JsonObject:
    return {
        "branch": result.branch,
        "remote": result.remote,
        "commit": result.commit,
        "pushed": result.pushed,
        "reason": result.reason,
        "message": result.message,
        "pull_request": serialize_pull_request(result.pull_request),
    }
