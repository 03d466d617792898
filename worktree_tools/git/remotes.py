"""Query remote-tracking branches, fetch and push."""

import re
from collections.abc import Iterable

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.config import read_config_value, read_config_values, set_config_value
from worktree_tools.git.refs import delete_ref, list_refs, resolve_commit, update_ref
from worktree_tools.git.runner import Git

_PULL_REQUEST_REFS = ("refs/pull/{}/head", "refs/merge-requests/{}/head")
# Users commonly fetch pull requests to these names, which are not branches of the remote.
_PULL_REQUEST_TRACKING_PATTERN = r"(pr|pull|mr|merge-requests)/\d+(/\w+)?"
# With these options a fetch updates only the refs that its refspecs name.
FETCH_ARGS = ("fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--refmap=")


def list_remotes(git: Git) -> list[str]:
    return git.run("remote").lines


def find_remote_tracking_ref(refs: Iterable[str], name: str, preferred_remote: str) -> str | None:
    """Return the one of `refs` for `name`, which is a branch name with or without its remote."""
    refs = (ref for ref in refs if ref.startswith("refs/remotes/") and ref.count("/") > 2)
    matches = [ref for ref in refs if name in (ref.split("/", 3)[-1], ref.split("/", 2)[-1])]
    return min(matches, key=lambda ref: ref.split("/")[2] != preferred_remote, default=None)


def is_commit_on_remote_branch(git: Git, commit: str, remote: str) -> bool:
    """Return whether a branch of `remote` contains `commit`. Pull request refs do not count."""
    prefix = f"refs/remotes/{remote}/"
    non_branch_prefixes = tuple(
        refspec.partition(":")[2].partition("*")[0]
        for refspec in read_config_values(git, f"remote.{remote}.fetch")
        if ":" in refspec and re.match(r"\+?refs/", refspec) and "refs/heads/" not in refspec
    )
    return any(
        not ref.startswith(non_branch_prefixes)
        and not re.fullmatch(_PULL_REQUEST_TRACKING_PATTERN, ref.removeprefix(prefix))
        for ref in list_refs(git, "%(refname)", "--contains", commit, prefix)
    )


def fetch_remote(git: Git, remote: str, target: str, *, timeout: float | None = None) -> None:
    """Update and prune the remote-tracking branches of `remote`, and no other ref."""
    # A mirror's refspec names local branches, which `--prune` would delete.
    refspecs = [
        refspec
        for refspec in read_config_values(git, f"remote.{remote}.fetch")
        if ":refs/remotes/" in refspec or refspec.startswith("^")
    ] or [f"+refs/heads/{target}:refs/remotes/{remote}/{target}"]
    options = ("--prune", "--no-recurse-submodules")
    git.run(*FETCH_ARGS, *options, "--", remote, *refspecs, timeout=timeout)


def fetch_pull_request(git: Git, remote: str, number: int, temporary_ref: str) -> str:
    """Fetch the head of a GitHub or GitLab pull request and return its commit."""
    errors = []
    for template in _PULL_REQUEST_REFS:
        refspec = f"+{template.format(number)}:{temporary_ref}"
        result = git.run(*FETCH_ARGS, "--", remote, refspec, allowed_statuses=None)
        if result.status == 0 and (commit := resolve_commit(git, temporary_ref)):
            delete_ref(git, temporary_ref)
            return commit
        errors.append(result.stderr)
    raise WttError(
        ErrorCode.UNKNOWN_PULL_REQUEST,
        f"Cannot fetch pull request {number} from {remote}: {errors[0]}",
        "Check the number and the remote.",
    )


def get_push_destination(git: Git, branch: str) -> tuple[str, str]:
    """Return the remote and the ref of the upstream, or the same branch name on `origin`."""
    ref = f"refs/heads/{branch}"
    line = "".join(list_refs(git, "%(upstream:remotename) %(upstream:remoteref)", ref))
    remote, _, remote_ref = line.partition(" ")
    return ("origin", ref) if remote in ("", ".") else (remote, remote_ref)


def push_commit(git: Git, remote: str, commit: str, ref: str, *, timeout: float | None) -> None:
    git.run("push", "--quiet", "--", remote, f"{commit}:{ref}", timeout=timeout)


def get_push_remote(git: Git, branch: str) -> str | None:
    """Return the remote that `git push` is configured to use for `branch`."""
    remote = "".join(list_refs(git, "%(push:remotename)", f"refs/heads/{branch}"))
    return None if remote in ("", ".") else remote


def get_remote_url(git: Git, remote: str) -> str | None:
    return read_config_value(git, f"remote.{remote}.url")


def push_branch_commit(git: Git, remote: str, commit: str, branch: str, *, timeout: float) -> str:
    """Push `commit` as `branch` without force, track it, and return the server's messages."""
    ref = f"refs/heads/{branch}"
    result = git.run("push", "--quiet", "--", remote, f"{commit}:{ref}", timeout=timeout)
    # A single-branch clone has no refspec that tracks the new branch. It gets a pattern, because
    # an exact refspec makes every fetch fail after the branch is deleted.
    tracking_ref = f"refs/remotes/{remote}/{branch}"
    if resolve_commit(git, tracking_ref) is None:
        set_config_value(git, f"remote.{remote}.fetch", f"+{ref}*:{tracking_ref}*", append=True)
        update_ref(git, tracking_ref, commit)
    set_config_value(git, f"branch.{branch}.remote", remote)
    set_config_value(git, f"branch.{branch}.merge", ref)
    return result.stderr
