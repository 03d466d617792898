"""Open and query pull requests with `gh` or `glab`, and record their state in git's config."""

import os
import re
from contextlib import suppress
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple
lazy import shutil
lazy import subprocess

from worktree_tools.errors import ErrorCode, ParseError, WttError
from worktree_tools.git.config import read_branch_variables, set_config_value
from worktree_tools.git.runner import Git, GitError
from worktree_tools.process.spawning import get_child_environment
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.records import INTEGER, STRING, parse_json, require_type
lazy from worktree_tools.git.remotes import get_push_remote, list_remote_urls

_CONFIG_VARIABLE = "wttpullrequest"
_TIMEOUT_SECONDS = 60
_MAX_REQUEST_COUNT = 100
_REMOTE_PATTERN = r"(?:([\w+]+)://)?(?:[^/]*@)?([^/:]+)(?(1)(:\d+)?/|:/?)(.+/.+?)(?:\.git)?/*"
_URL_PATTERN = r"https?://\S+/(?:pull|merge_requests)/(\d+)"


class ForgeErrorCode(StrEnum):
    FORGE_FAILED = "forge-failed"


class PullRequest(NamedTuple):
    number: int
    state: str  # "open", "merged" or "closed".
    url: str


class PullRequestDraft(NamedTuple):
    branch: str
    base: str
    title: str
    body: str


class HostedRepository(NamedTuple):
    scheme: str
    host: str
    path: str  # `OWNER/NAME`. On GitLab the owner can have several components.

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.host}/{self.path}"

    @property
    def owner(self) -> str:
        return self.path.rpartition("/")[0]


class Forge:
    """The command-line client for the target's remote, and for branches pushed to `push_remote`.

    A client that is not given the repository chooses one of the remotes by its name.
    """

    def __init__(self, snapshot: RepositorySnapshot, push_remote: str) -> None:
        self._snapshot = snapshot
        self._base = find_hosted_repository(snapshot.git, snapshot.remote, for_push=False)
        self._head = find_hosted_repository(snapshot.git, push_remote, for_push=True)
        self.is_fork = push_remote != snapshot.remote
        if self._base and self._head:
            self.is_fork = self._base.path.lower() != self._head.path.lower()
        host = self._base.host if self._base else ""
        is_gitlab = "gitlab" in host or (snapshot.source_directory / ".gitlab-ci.yml").exists()
        programs = ["gh"] if "github" in host else ["glab"] if is_gitlab else ["gh", "glab"]
        if not (program := next(filter(shutil.which, programs), None)):
            raise WttError(
                ErrorCode.PROGRAM_MISSING,
                f"Pull requests need {' or '.join(programs)}, which is not on PATH.",
                "Install it and log in, or push without `--pr`.",
            )
        self._is_github, self._program = program == "gh", program
        self._repository_options = [f"--repo={self._base.url}"] if self._base else []

    def list_pull_requests(self, branch: str) -> list[PullRequest]:
        """Return the requests, in any state, whose head is `branch` in our head repository."""
        if self._is_github:
            fields = "number,state,url,isCrossRepository,headRepository,headRepositoryOwner"
            args = ["pr", "list", f"--head={branch}", "--state=all", f"--json={fields}"]
            args.append(f"--limit={_MAX_REQUEST_COUNT}")
        else:
            args = ["mr", "list", f"--source-branch={branch}", "--all", "--output=json"]
            args.append(f"--per-page={_MAX_REQUEST_COUNT}")
        items = require_type(parse_json(self._run(*args, *self._repository_options)), list)
        number_key, url_key = ("number", "url") if self._is_github else ("iid", "web_url")
        return [
            PullRequest(
                INTEGER.decode(item.get(number_key)),
                STRING.decode(item.get("state")).lower().replace("opened", "open"),
                STRING.decode(item.get(url_key)),
            )
            for item in items
            if self._has_our_head(require_type(item, dict))
        ]

    def create_pull_request(self, draft: PullRequestDraft) -> PullRequest:
        if self._is_github:
            head = f"{self._head.owner}:{draft.branch}" if self._head else draft.branch
            args = ["pr", "create", f"--head={head}", f"--base={draft.base}"]
            args.append(f"--body={draft.body}")
        else:
            args = ["mr", "create", f"--source-branch={draft.branch}"]
            args += [f"--head={self._head.url}"] if self._head else []
            # glab opens an editor for the description "-", and prompts for an empty one.
            description = draft.title if draft.body in ("", "-") else draft.body
            args += [f"--target-branch={draft.base}", f"--description={description}", "--yes"]
        output = self._run(*args, *self._repository_options, f"--title={draft.title}")
        if not (matches := list(re.finditer(_URL_PATTERN, output))):
            raise ParseError(f"{self._program} printed no URL: {output!r:.200}", "Check the forge.")
        return PullRequest(int(matches[-1][1]), "open", matches[-1][0])

    def _has_our_head(self, request: dict[str, Any]) -> bool:
        source_id = request.get("source_project_id")
        is_fork = request.get("isCrossRepository") or source_id != request.get("target_project_id")
        if not (is_fork and self.is_fork and self._head):
            return not (is_fork or self.is_fork)
        if not self._is_github:
            return source_id == self._head_project_id
        owner, _, name = self._head.path.lower().rpartition("/")
        request_owner = (request.get("headRepositoryOwner") or {}).get("login", "")
        request_name = (request.get("headRepository") or {}).get("name", name)
        return (request_owner.lower(), request_name.lower()) == (owner, name)

    @cached_property
    def _head_project_id(self) -> int:
        assert self._head
        output = self._run("repo", "view", self._head.url, "--output=json")
        return INTEGER.decode(require_type(parse_json(output), dict).get("id"))

    def _run(self, *args: str) -> str:
        env = get_child_environment() | {"NO_COLOR": "1", "CLICOLOR_FORCE": "0"}
        # glab adds a remote to the user's config for a repository that none fetches from.
        for name, repository in (("wtt-base", self._base), ("wtt-head", self._head)):
            if repository:
                index = int(env.get("GIT_CONFIG_COUNT") or 0)
                env["GIT_CONFIG_COUNT"] = str(index + 1)
                env[f"GIT_CONFIG_KEY_{index}"] = f"remote.{name}.url"
                env[f"GIT_CONFIG_VALUE_{index}"] = repository.url
        try:
            result = subprocess.run(
                [self._program, *args],
                cwd=self._snapshot.source_directory,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            cause = f"It timed out after {_TIMEOUT_SECONDS} s."
        else:
            if result.returncode == 0:
                return os.fsdecode(result.stdout)
            cause = os.fsdecode(result.stderr).strip()
        message = f"`{self._program} {args[0]} {args[1]}` failed: {cause}"
        remedy = f"Check `{self._program} auth status`, then run the command again."
        raise WttError(ForgeErrorCode.FORGE_FAILED, message, remedy)


def read_pull_requests(snapshot: RepositorySnapshot) -> dict[str, PullRequest]:
    """Return each branch's pull request as the forge last reported it."""
    return {
        branch: PullRequest(int(match[1]), match[2], match[3])
        for branch, variables in read_branch_variables(snapshot.git, _CONFIG_VARIABLE).items()
        for value in variables.get(_CONFIG_VARIABLE, ())
        if (match := re.fullmatch(r"(\d+) (\w+) (\S+)", value))
    }


def record_pull_request(snapshot: RepositorySnapshot, branch: str, request: PullRequest) -> None:
    value = f"{request.number} {request.state} {request.url}"
    with suppress(GitError):  # An agent's sandbox protects git's config.
        set_config_value(snapshot.git, f"branch.{branch}.{_CONFIG_VARIABLE}", value)


def refresh_pull_requests(snapshot: RepositorySnapshot) -> None:
    """Ask the forge for the state of each recorded request that is not merged."""
    for branch, recorded in read_pull_requests(snapshot).items():
        if recorded.state != "merged":
            forge = Forge(snapshot, get_push_remote(snapshot.git, branch) or snapshot.remote)
            for request in forge.list_pull_requests(branch):
                if request.number == recorded.number and request != recorded:
                    record_pull_request(snapshot, branch, request)


def find_hosted_repository(git: Git, remote: str, *, for_push: bool) -> HostedRepository | None:
    """Return None if the remote is a local path. The result has no credentials."""
    for url in list_remote_urls(git, remote, for_push=for_push):
        if not url.startswith("file:") and (match := re.fullmatch(_REMOTE_PATTERN, url)):
            scheme, host, port, path = match.groups("")
            if scheme in ("http", "https"):
                return HostedRepository(scheme, host.lower() + port, path)
            return HostedRepository("https", _resolve_ssh_alias(host).lower(), path)
    return None


def _resolve_ssh_alias(host: str) -> str:
    with suppress(OSError):  # `-G` prints the configuration without connecting.
        result = subprocess.run(["ssh", "-G", "--", host], capture_output=True, check=False)
        if match := re.search(r"(?m)^hostname (\S*[a-zA-Z])$", os.fsdecode(result.stdout)):
            host = match[1]
    return re.sub(r"^(alt)?ssh\.(?=git(hub|lab)\.com$)", "", host)
