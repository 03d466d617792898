"""The recorded base of a stacked branch, and the commit where its own work starts.

The record is in the branch's section of git's config, so git renames and deletes it with the
branch. Values are only ever added, which keeps the record valid after a sync is undone.
"""

from collections.abc import Sequence
from typing import NamedTuple

from worktree_tools.git.config import read_branch_variables, set_config_value
from worktree_tools.git.runner import Git
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.git.graph import CommitSummary, list_commits
lazy from worktree_tools.git.patches import DiffSpec, read_changed_files
lazy from worktree_tools.git.reflog import (
    list_branch_reflog_commits,
    parse_rename,
    read_head_reflog,
)

_BRANCH_VARIABLE = "wttbase"
_COMMIT_VARIABLE = "wttbasecommit"
_MERGED_VARIABLE = "wttbasemerged"


class StackRecord(NamedTuple):
    base_branch: str
    base_commits: tuple[str, ...]  # The tips of the base that the branch has been built on.
    # Once the base is merged: its last commit in the branch, and the target's tip at that time.
    merged_commits: tuple[str, ...]


def read_stack_records(snapshot: RepositorySnapshot) -> dict[str, StackRecord]:
    return {
        branch: StackRecord(
            variables[_BRANCH_VARIABLE][-1]
            if _MERGED_VARIABLE in variables
            else _follow_renames(snapshot, variables[_BRANCH_VARIABLE][-1]),
            tuple(variables.get(_COMMIT_VARIABLE, ())),
            tuple(variables.get(_MERGED_VARIABLE, [""])[-1].split()),
        )
        for branch, variables in read_branch_variables(snapshot.git, _BRANCH_VARIABLE).items()
        if _BRANCH_VARIABLE in variables and branch in snapshot.branches
    }


def record_stack_base(snapshot: RepositorySnapshot, branch: str, base_name: str) -> None:
    """Record the base of a new branch, if `base_name` is a local branch other than the target."""
    base = snapshot.find_branch(base_name.removeprefix("refs/heads/"))
    if base and base.name not in (snapshot.target, branch):
        record_base_commit(snapshot, branch, base.tip)
        set_config_value(snapshot.git, f"branch.{branch}.{_BRANCH_VARIABLE}", base.name)


def record_base_commit(snapshot: RepositorySnapshot, branch: str, commit: str) -> None:
    set_config_value(snapshot.git, f"branch.{branch}.{_COMMIT_VARIABLE}", commit, append=True)


def record_base_merged(snapshot: RepositorySnapshot, base_branch: str) -> None:
    """Record in the branches stacked on `base_branch` that it is merged, while it still exists."""
    for branch, record in read_stack_records(snapshot).items():
        base = snapshot.branches.get(record.base_branch)
        if base and base.name == base_branch and not record.merged_commits:
            fork_point = find_stack_fork_point(snapshot, branch, record) or base.tip
            value = f"{fork_point} {snapshot.latest_target_commit}"
            set_config_value(snapshot.git, f"branch.{branch}.{_MERGED_VARIABLE}", value)


def find_stack_fork_point(
    snapshot: RepositorySnapshot, branch: str, record: StackRecord
) -> str | None:
    """Return the newest commit of `branch` that belongs to its base and is not in the target."""
    git, tip, targets = snapshot.git, snapshot.branches[branch].tip, snapshot.target_tips
    commits = list_commits(git, tip, targets)
    base = None if record.merged_commits else snapshot.branches.get(record.base_branch)
    former_tips = record.merged_commits[:1] or record.base_commits
    if base:
        former_tips += (base.tip, *list_branch_reflog_commits(git, base.name))
    own_commits = set(list_commits(git, tip, [*targets, *former_tips]))
    candidates = [summary for summary in commits if summary not in own_commits]
    if base and candidates:
        # A commit that the base no longer has is its own only if it has a rewritten version.
        # Otherwise it may have been moved to this branch, and must not be dropped.
        removed_commits = set(list_commits(git, tip, [*targets, base.tip]))
        added_commits = (
            list_commits(git, base.tip, [tip]) if candidates[0] in removed_commits else []
        )
        candidates = [
            summary
            for summary in candidates
            if summary not in removed_commits or _is_rewritten(git, summary, added_commits)
        ]
    return candidates[0].commit if candidates else None


def _is_rewritten(git: Git, old: CommitSummary, new_commits: Sequence[CommitSummary]) -> bool:
    """Return whether a new commit has the tree of `old`, or its authorship and one of its paths."""
    if any(new.tree == old.tree for new in new_commits):
        return True
    # Authorship alone is not enough, because a script makes several commits in one second.
    specs = [DiffSpec(new.commit) for new in new_commits if new.authorship == old.authorship]
    files = read_changed_files(git, [DiffSpec(old.commit), *specs]) if specs else {}
    return any(files[spec].keys() & files[DiffSpec(old.commit)].keys() for spec in specs)


def _follow_renames(snapshot: RepositorySnapshot, name: str) -> str:
    """Return the present name of a branch that was renamed while it was checked out."""
    if name not in snapshot.branches:
        for worktree in snapshot.worktrees:
            names = {worktree.branch}
            for entry in read_head_reflog(worktree.git):
                if (rename := parse_rename(entry.message)) and rename[1] in names:
                    names.add(rename[0])
            if worktree.branch and name in names:
                return worktree.branch
    return name
