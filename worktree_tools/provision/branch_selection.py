"""Choose the branch of a new worktree, and the commit at which it starts."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.names import fold_name
from worktree_tools.git.refs import is_valid_branch_name, resolve_commit
from worktree_tools.git.remotes import fetch_pull_request, find_remote_tracking_ref
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.provision.allocation import slugify
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import FETCH_REF_PREFIX


class BranchSelection(NamedTuple):
    name: str
    start_point: str | None  # None if the branch exists.
    is_tracking: bool = False  # Whether `start_point` is a ref that becomes the upstream.


def select_branch(
    snapshot: RepositorySnapshot, name: str, start_point: str | None
) -> BranchSelection:
    """Select the local branch `name`, else a remote branch of that name, else a new branch.

    `worktree.branch_prefix` is put before a name that no branch has.
    """
    _require_valid_name(snapshot, name)
    remote_ref = None
    for candidate in (name, snapshot.prefix_name(name)):
        if candidate not in snapshot.branches and start_point is None:
            remote_ref = find_remote_tracking_ref(snapshot.branch_tips, candidate, snapshot.remote)
        name = remote_ref.split("/", 3)[3] if remote_ref else candidate
        if remote_ref or name in snapshot.branches:
            break
    if branch := snapshot.branches.get(name):
        if start_point is not None and _resolve_start_point(snapshot, start_point) != branch.tip:
            message = f"The branch {name} already exists, so it cannot start at another commit."
            remedy = "Choose another name, or check the branch out as it is."
            raise WttError(ErrorCode.BRANCH_EXISTS, message, remedy)
        return BranchSelection(name, None)
    if colliding_name := snapshot.find_colliding_branch(name):
        message = (
            f"The name {name!r} differs from the branch {colliding_name!r} only in case or Unicode"
            " form, and some file systems store both in one file."
        )
        raise WttError(ErrorCode.BRANCH_EXISTS, message, "Use that branch, or choose another name.")
    if remote_ref:
        return BranchSelection(name, remote_ref, is_tracking=True)
    return BranchSelection(name, _resolve_start_point(snapshot, start_point))


def select_unused_branch(
    snapshot: RepositorySnapshot, title: str, start_point: str | None
) -> BranchSelection:
    """Derive a name from `title` that no local or remote branch has, by appending a number."""
    is_branch_name = re.fullmatch(r"\w[\w-]*([./]\w[\w-]*)*", title)
    base_name = snapshot.prefix_name(title if is_branch_name else slugify(title) or "task")
    used_names = set()
    for ref in map(fold_name, snapshot.branch_tips):
        _, namespace, name = ref.split("/", 2)
        if namespace == "remotes":
            used_names |= {name, name.partition("/")[2]}
        else:  # A branch `a/b` also occupies the name `a`.
            used_names.update(itertools.accumulate(name.split("/"), "{}/{}".format))
    name = next(n for n in iterate_numbered_names(base_name) if fold_name(n) not in used_names)
    _require_valid_name(snapshot, name)
    return BranchSelection(name, _resolve_start_point(snapshot, start_point))


def iterate_numbered_names(base_name: str) -> Iterator[str]:
    yield base_name
    yield from (f"{base_name}-{number}" for number in itertools.count(2))


def build_task_branch_name(task_id: str, title: str) -> str:
    return "-".join(filter(None, ["task", *re.findall(r"\w+", task_id), slugify(title)]))


def fetch_pull_request_head(snapshot: RepositorySnapshot, number: int) -> str:
    """Fetch a pull request from the target's remote, and return its head commit."""
    return fetch_pull_request(snapshot.source_git, snapshot.remote, number, FETCH_REF_PREFIX)


def _require_valid_name(snapshot: RepositorySnapshot, name: str) -> None:
    if not is_valid_branch_name(snapshot.git, name):
        suggestion = format_wtt_command("new", slugify(name) or "my-branch")
        message = f"{name!r} is not a valid branch name."
        raise WttError(ErrorCode.BAD_NAME, message, f"Choose another, such as `{suggestion}`.")


def _resolve_start_point(snapshot: RepositorySnapshot, revision: str | None) -> str:
    if revision is None:
        if commit := snapshot.latest_target_commit:
            return commit
        message = f"The target branch, {snapshot.target}, does not exist or has no commit yet."
        raise WttError(ErrorCode.NO_TARGET, message, "Commit to it first, or set `merge.target`.")
    if branch := snapshot.branches.get(revision):  # A branch has precedence over a tag.
        return branch.tip
    if commit := resolve_commit(snapshot.current_git, revision):
        return commit
    if branch := snapshot.find_branch(revision):
        return branch.tip
    message = f"There is no branch or commit {revision!r}."
    raise WttError(ErrorCode.UNKNOWN_BRANCH, message, "`git branch --all` lists the branches.")
