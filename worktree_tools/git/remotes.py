"""Query remote-tracking branches, fetch and push."""

import os
import re
from collections.abc import Iterable

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.git.config import read_config_values, set_config_value
from worktree_tools.git.refs import delete_ref, list_refs, resolve_commit, update_ref
from worktree_tools.git.runner import Git, GitError

_PULL_REQUEST_REFS = ("refs/pull/{}/head", "refs/merge-requests/{}/head")
# With these options a fetch updates only the refs that its refspecs name.
FETCH_ARGS = ("fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--refmap=")
# An entry of FETCH_HEAD. Its description names no branch if the remote's HEAD was fetched.
_ENTRY_PATTERN = r"(?m)^([0-9a-f]+)\t[^\t]*\t(?:branch '(\S+)' of )?(.*)$"
_MAX_PULL_REQUEST_COUNT = 20
_LOOKUP_TIMEOUT_SECONDS = 15


def list_remotes(git: Git) -> list[str]:
    return git.run("remote").lines


def find_remote_tracking_ref(refs: Iterable[str], name: str, preferred_remote: str) -> str | None:
    """Return the one of `refs` for `name`, which is a branch name with or without its remote."""
    refs = (ref for ref in refs if ref.startswith("refs/remotes/") and ref.count("/") > 2)
    matches = [ref for ref in refs if name in (ref.split("/", 3)[-1], ref.split("/", 2)[-1])]
    return min(matches, key=lambda ref: ref.split("/")[2] != preferred_remote, default=None)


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


def fetch_remote_tip(
    git: Git, remote: str, ref: str, temporary_ref_prefix: str, *, timeout: float | None = None
) -> str:
    """Return the commit of `ref` on `remote`. Its remote-tracking branch, if any, is updated."""
    temporary_ref = temporary_ref_prefix + os.urandom(6).hex()
    options = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
    git.run("fetch", *options, "--", remote, f"+{ref}:{temporary_ref}", timeout=timeout)
    commit = git.run("rev-parse", "--verify", f"{temporary_ref}^{{commit}}").text
    delete_ref(git, temporary_ref)
    return commit


def fetch_pull_request(git: Git, remote: str, number: int, temporary_ref_prefix: str) -> str:
    """Fetch the head of a GitHub or GitLab pull request and return its commit."""
    errors = []
    for template in _PULL_REQUEST_REFS:
        try:
            return fetch_remote_tip(git, remote, template.format(number), temporary_ref_prefix)
        except GitError as error:
            errors.append(error.stderr)
    raise WttError(
        ErrorCode.UNKNOWN_PULL_REQUEST,
        f"Cannot fetch pull request {number} from {remote}: {errors[0]}",
        "Check the number and the remote.",
    )


def fetch_candidate_heads(git: Git, remote: str, messages: Iterable[str]) -> list[str]:
    """Fetch the heads of the requests that `messages` mention, or else of the newest requests.

    No ref is created. Git runs without a terminal, so that it cannot prompt inside a hook.
    """

    def run_remote_command(*args: str) -> list[str]:
        env = {"GIT_TERMINAL_PROMPT": "0"}
        return git.run(*args, env=env, timeout=_LOOKUP_TIMEOUT_SECONDS, detached=True).lines

    patterns = [template.format("*") for template in _PULL_REQUEST_REFS]
    heads = {}
    for line in run_remote_command("ls-remote", "--", remote, *patterns):
        if match := re.fullmatch(r"(\w+)\t(refs/[\w-]+/(\d+)/head)", line):
            heads[int(match[3])] = (match[1], match[2])
    mentioned = {int(number) for text in messages for number in re.findall(r"[#!](\d{1,9})", text)}
    numbers = sorted(mentioned & heads.keys() or heads, reverse=True)[:_MAX_PULL_REQUEST_COUNT]
    if refs := [heads[number][1] for number in numbers]:
        run_remote_command(*FETCH_ARGS, "--no-recurse-submodules", "--", remote, *refs)
    return [heads[number][0] for number in numbers]


def get_push_destination(git: Git, branch: str) -> tuple[str, str]:
    """Return the remote and the ref of the upstream, or the same branch name on `origin`."""
    ref = f"refs/heads/{branch}"
    line = "".join(list_refs(git, "%(upstream:remotename) %(upstream:remoteref)", ref))
    remote, _, remote_ref = line.partition(" ")
    return ("origin", ref) if remote in ("", ".") else (remote, remote_ref)


def push_commit(git: Git, remote: str, commit: str, ref: str, *, timeout: float | None) -> str:
    """Push without force, and return the server's messages."""
    return git.run("push", "--quiet", "--", remote, f"{commit}:{ref}", timeout=timeout).stderr


def get_push_remote(git: Git, branch: str) -> str | None:
    """Return the remote that `git push` is configured to use for `branch`."""
    remote = "".join(list_refs(git, "%(push:remotename)", f"refs/heads/{branch}"))
    return None if remote in ("", ".") else remote


def list_remote_urls(git: Git, remote: str, *, for_push: bool) -> list[str]:
    """Return the URL that git uses, then those configured before any `insteadOf` rule."""
    args = ("remote", "get-url", "--push" if for_push else "--no-push", "--", remote)
    urls = git.run(*args, allowed_statuses=None).lines
    push_urls = read_config_values(git, f"remote.{remote}.pushurl") if for_push else []
    return urls + (push_urls or read_config_values(git, f"remote.{remote}.url"))


def track_pushed_branch(git: Git, remote: str, commit: str, branch: str) -> None:
    """Make the branch of the same name on `remote`, which is at `commit`, the upstream."""
    # A single-branch clone has no refspec that tracks the new branch. It gets a pattern, because
    # an exact refspec makes every fetch fail after the branch is deleted.
    ref, tracking_ref = f"refs/heads/{branch}", f"refs/remotes/{remote}/{branch}"
    if resolve_commit(git, tracking_ref) is None:
        update_ref(git, tracking_ref, commit)
        set_config_value(git, f"remote.{remote}.fetch", f"+{ref}*:{tracking_ref}*", append=True)
    set_config_value(git, f"branch.{branch}.remote", remote)
    set_config_value(git, f"branch.{branch}.merge", ref)


def list_fetched_branches(git: Git, remotes: Iterable[str]) -> dict[str, str]:
    """Return the commit of each branch, or "HEAD", that the last fetch took from `remotes`."""
    if not (content := read_bytes_if_exists(git.git_directory / "FETCH_HEAD")):
        return {}
    results = (git.run("remote", "get-url", "--", name, allowed_statuses=None) for name in remotes)
    urls = {_abbreviate_url(result.text) for result in results if result.status == 0}
    entries = re.findall(_ENTRY_PATTERN, os.fsdecode(content))
    return {branch or "HEAD": commit for commit, branch, url in entries if url in urls}


def _abbreviate_url(url: str) -> str:
    """Return `url` as git writes it to FETCH_HEAD: without credentials and without `.git`."""
    return re.sub(r"^(\w+://)?[^/]*@", r"\1", url).rstrip("/").removesuffix(".git")
