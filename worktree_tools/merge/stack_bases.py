"""The base of a stacked branch, as the merge queue uses it."""

from typing import NamedTuple

from worktree_tools.cleanup.fork_points import get_fork_point
from worktree_tools.repository import RepositorySnapshot


class StackBase(NamedTuple):
    branch: str
    fork_point: str | None
    is_merged: bool


def get_stack_base(snapshot: RepositorySnapshot, branch: str | None) -> StackBase | None:
    if not branch or branch not in snapshot.branches:
        return None
    fork_point = get_fork_point(snapshot, branch, snapshot.branches[branch].tip)
    if not (fork_point.base_branch or fork_point.excluded_commit):
        return None
    base_branch = fork_point.base_branch
    return StackBase(base_branch or "", fork_point.excluded_commit, base_branch is None)
