"""Open and query pull requests with `gh` or `glab`, and record their state in git's config."""

import os
import re
from enum import StrEnum
from typing import NamedTuple
lazy import shutil
lazy import subprocess

from worktree_tools.errors import ErrorCode, ParseError, WttError
from worktree_tools.git.config import read_branch_variables, set_config_value
from worktree_tools.process.spawning import get_child_environment
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.records import INTEGER, STRING, parse_json, require_type
lazy from worktree_tools.git.remotes import get_remote_url

_CONFIG_VARIABLE = "wttpullrequest"
_TIMEOUT_SECONDS = 60
_URL_PATTERN = r"https?://\S+/(?:pull|merge_requests)/(\d+)"


class ForgeErrorCode(StrEnum):
    FORGE_FAILED = "forge-failed"


class PullRequest(NamedTuple):
    number: int
    state: str  # "open", "merged" or "closed".
    url: str


class PullRequestDraft(NamedTuple):
    head: str  # On GitHub, `owner:branch` for a branch in a fork.
    base: str
    title: str
    body: str


class Forge:
    """The command-line client for the target's remote."""

    def __init__(self, snapshot: RepositorySnapshot) -> None:
        self._snapshot = snapshot
        url = (get_remote_url(snapshot.git, snapshot.remote) or "").lower()
        host = re.sub(r"^(\w+://)?([^/@]*@)?([^/:]*).*", r"\3", url)
        is_gitlab = "gitlab" in host or (snapshot.source_directory / ".gitlab-ci.yml").exists()
        programs = ["gh"] if "github" in host else ["glab"] if is_gitlab else ["gh", "glab"]
        if not (program := next(filter(shutil.which, programs), None)):
            raise WttError(
                ErrorCode.PROGRAM_MISSING,
                f"Pull requests need {' or '.join(programs)}, which is not on PATH.",
                "Install it and log in, or push without `--pr`.",
            )
        self.is_github, self._program = program == "gh", program

    def list_pull_requests(
        self, branch: str, *, from_fork: bool | None = None
    ) -> list[PullRequest]:
        """Return the requests from branches named `branch`, in any state."""
        if self.is_github:
            fields = "--json=number,state,url,isCrossRepository"
            output = self._run("pr", "list", f"--head={branch}", "--state=all", fields)
        else:
            output = self._run("mr", "list", f"--source-branch={branch}", "--all", "--output=json")
        number_key, url_key = ("number", "url") if self.is_github else ("iid", "web_url")
        pull_requests = []
        for item in require_type(parse_json(output), list):
            values = require_type(item, dict)
            is_from_fork = values.get("isCrossRepository") or (
                values.get("source_project_id") != values.get("target_project_id")
            )
            if from_fork in (None, bool(is_from_fork)):
                state = STRING.decode(values.get("state")).lower().replace("opened", "open")
                number, url = (
                    INTEGER.decode(values.get(number_key)),
                    STRING.decode(values.get(url_key)),
                )
                pull_requests.append(PullRequest(number, state, url))
        return pull_requests

    def create_pull_request(self, draft: PullRequestDraft) -> PullRequest:
        if self.is_github:
            args = ["pr", "create", f"--head={draft.head}", f"--base={draft.base}"]
            args.append(f"--body={draft.body}")
        else:
            args = [
                "mr",
                "create",
                f"--source-branch={draft.head}",
                f"--target-branch={draft.base}",
            ]
            # glab opens an editor for the description "-", and prompts for an empty one.
            description = draft.title if draft.body in ("", "-") else draft.body
            args += [f"--description={description}", "--yes"]
        output = self._run(*args, f"--title={draft.title}")
        if not (matches := list(re.finditer(_URL_PATTERN, output))):
            raise ParseError(f"{self._program} printed no URL: {output!r:.200}", "Check the forge.")
        return PullRequest(int(matches[-1][1]), "open", matches[-1][0])

    def _run(self, *args: str) -> str:
        try:
            result = subprocess.run(
                [self._program, *args],
                cwd=self._snapshot.source_directory,
                env=get_child_environment() | {"NO_COLOR": "1", "CLICOLOR_FORCE": "0"},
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
    set_config_value(snapshot.git, f"branch.{branch}.{_CONFIG_VARIABLE}", value)


def refresh_pull_requests(snapshot: RepositorySnapshot) -> None:
    """Ask the forge for the state of each recorded request that is not merged."""
    for branch, recorded in read_pull_requests(snapshot).items():
        if recorded.state != "merged":
            for request in Forge(snapshot).list_pull_requests(branch):
                if request.number == recorded.number and request != recorded:
                    record_pull_request(snapshot, branch, request)
