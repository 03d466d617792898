"""`merge.push`: merges are built on the tip of the target's upstream, and pushed there."""

import shlex
from contextlib import suppress
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.formatting import format_truncated_list
from worktree_tools.git.merge import create_commit, merge_commits
from worktree_tools.git.refs import find_merge_base
from worktree_tools.git.remotes import fetch_remote_tip, get_push_destination, push_commit
from worktree_tools.git.runner import GitError, GitTimeoutError
from worktree_tools.merge.candidates import is_signing_enabled
from worktree_tools.merge.queue_store import MergeRequest
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import FETCH_REF_PREFIX

_MAX_LOST_RACE_COUNT = 5


class PushOutcome(NamedTuple):
    is_pushed: bool
    message: str


class Upstream:
    """The upstream's tip as one leader knows it. It is fetched first, and after a failed push."""

    def __init__(self, progress: ProgressReporter) -> None:
        self._progress = progress
        self._is_fetched = False
        self._tip: str | None = None
        self._lost_race_count = 0
        self._bases: dict[tuple[str, str], str] = {}

    def merge_with_target(
        self, snapshot: RepositorySnapshot, target_commit: str, request: MergeRequest
    ) -> str:
        """Return a commit that contains both `target_commit` and the tip of the upstream."""
        if not self._is_fetched:
            self._fetch_tip(snapshot)
        if self._tip in (None, target_commit):
            return target_commit
        assert self._tip
        if (key := (target_commit, self._tip)) not in self._bases:
            self._bases[key] = _merge_upstream(snapshot, *key, request)
        return self._bases[key]

    def push_or_refetch(self, snapshot: RepositorySnapshot, commit: str) -> PushOutcome | None:
        """Push `commit`. Return None if the upstream has moved, so that it must be rebuilt."""
        git, target, expected_tip = snapshot.source_git, snapshot.target, self._tip
        remote, ref = get_push_destination(git, target)
        self._progress.report_message(f"Pushing {target} to {remote}")
        try:
            push_commit(git, remote, commit, ref, timeout=snapshot.config.timeout_seconds)
        except GitError as error:
            if (
                not isinstance(error, GitTimeoutError)
                and self._lost_race_count < _MAX_LOST_RACE_COUNT
            ):
                self._fetch_tip(snapshot)
            if self._tip != expected_tip:
                self._lost_race_count += 1
                self._progress.report_message("The upstream has moved; checking again")
                return None
            refspec = f"{target}:{ref.removeprefix('refs/heads/')}"
            message = (
                f"The push to {remote} failed, so the merge is only local.\n{error.stderr}\n"
                f"Fix the cause, then run: {shlex.join(['git', 'push', remote, refspec])}"
            )
            return PushOutcome(False, message)
        self._tip = commit
        return PushOutcome(True, f"Pushed to {remote}.")

    def _fetch_tip(self, snapshot: RepositorySnapshot) -> None:
        git, timeout = snapshot.source_git, snapshot.config.timeout_seconds
        remote, ref = get_push_destination(git, snapshot.target)
        self._progress.report_message(f"Fetching {snapshot.target} from {remote}")
        self._is_fetched = True
        # If the branch is absent the push creates it, and otherwise the push reports the error.
        with suppress(GitError):
            self._tip = fetch_remote_tip(git, remote, ref, FETCH_REF_PREFIX, timeout=timeout)


def _merge_upstream(
    snapshot: RepositorySnapshot, target_commit: str, upstream_commit: str, request: MergeRequest
) -> str:
    git, target = snapshot.source_git, snapshot.target
    merge_base = find_merge_base(git, target_commit, upstream_commit)
    if merge_base in (target_commit, upstream_commit):
        return upstream_commit if merge_base == target_commit else target_commit
    merge = merge_commits(git, target_commit, upstream_commit)
    if not merge.is_clean or merge_base is None:
        location = f" in {format_truncated_list(merge.conflicts)}" if merge.conflicts else ""
        message = f"{target} has unpushed commits that conflict with its upstream{location}."
        remedy = f"Run `git pull` on {target}, then merge again."
        raise WttError(ErrorCode.NOT_READY, message, remedy)
    return create_commit(
        git,
        merge.tree,
        [target_commit, upstream_commit],
        f"Merge remote-tracking branch '{snapshot.remote}/{target}'\n",
        identity=request.identity,
        sign=is_signing_enabled(snapshot, request),
    )
