"""Determine what a stacked branch is based on now, which depends on whether its base is merged."""

from typing import NamedTuple

from worktree_tools.git.refs import find_merge_base, is_ancestor, resolve_commit
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.stacks import StackRecord, find_stack_fork_point, read_stack_records
lazy from worktree_tools.cleanup.target_comparison import TargetComparison


class StackBase(NamedTuple):
    branch: str
    fork_point: str | None  # The branch's own commits follow it. None if the target contains it.
    # For a base that was squashed or rebased into the target, a target commit that has its changes.
    merge_commit: str | None = None

    @property
    def is_merged(self) -> bool:
        return self.merge_commit is not None


def get_stack_base(snapshot: RepositorySnapshot, branch: str | None) -> StackBase | None:
    """Return the base of `branch`, or None if it is based on the target alone."""
    record = read_stack_records(snapshot).get(branch or "")
    return _resolve_record(snapshot, branch, record) if branch and record else None


def get_stack_bases(snapshot: RepositorySnapshot) -> dict[str, StackBase]:
    """Return `get_stack_base` of every branch that has a worktree and a base."""
    return {
        branch: base
        for branch, record in read_stack_records(snapshot).items()
        if snapshot.find_worktree_on_branch(branch)
        and (base := _resolve_record(snapshot, branch, record))
    }


def find_squash_commits(snapshot: RepositorySnapshot, tips: list[str]) -> dict[str, str]:
    """Map each merged tip to the target commit with its changes. No tip may be in the target."""
    statuses = TargetComparison(snapshot).get_merge_statuses({tip: [] for tip in tips})
    return {tip: s.merge_commit for tip, s in statuses.items() if s.merge_commit and s.is_merged}


def _resolve_record(
    snapshot: RepositorySnapshot, branch: str, record: StackRecord
) -> StackBase | None:
    git, tip, targets = snapshot.git, snapshot.branches[branch].tip, snapshot.target_tips
    if not targets:
        return None
    fork_point = find_stack_fork_point(snapshot, branch, record)
    base = snapshot.branches.get(record.base_branch)
    if record.merged_commits:
        # The merge no longer counts if the target has been reset since.
        merge_commit = fork_point and resolve_commit(git, record.merged_commits[-1])
        if merge_commit and find_merge_base(git, merge_commit, *targets) != merge_commit:
            return None
    elif base is None:  # Unless it was merged, its commits now belong to this branch.
        merge_commit = fork_point and find_squash_commits(snapshot, [fork_point]).get(fork_point)
    elif find_merge_base(git, base.tip, *targets) == base.tip:
        merge_commit = base.tip
    elif not (merge_commit := find_squash_commits(snapshot, [base.tip]).get(base.tip)):
        # A branch that shares nothing with its base and has moved past it has left the stack.
        target_commit = None if fork_point else find_merge_base(git, tip, *targets)
        has_left = target_commit and not is_ancestor(git, target_commit, base.tip)
        return None if has_left else StackBase(base.name, fork_point)
    if fork_point and merge_commit and not is_ancestor(git, merge_commit, tip):
        return StackBase(record.base_branch, fork_point, merge_commit)
    return None
