"""What is recorded about a branch's history, because reflogs expire and bases are deleted.

A stack's base is in the branch's section of git's config, so git renames and deletes it with the
branch. The rest is in the worktree's git directory. Values are only ever added, which keeps a
record valid after a sync is undone.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.git.config import read_branch_variables, set_config_value
from worktree_tools.git.refs import HeadState
from worktree_tools.git.worktrees import Worktree
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
from worktree_tools.storage.paths import WorktreePaths
lazy from worktree_tools.git.reflog import parse_rename, read_head_reflog

_BRANCH_VARIABLE = "wttbase"
_COMMIT_VARIABLE = "wttbasecommit"
_MERGED_VARIABLE = "wttbasemerged"


class StackRecord(NamedTuple):
    base_branch: str
    base_commits: tuple[str, ...]  # The tips of the base that the branch has been built on.
    # Once the base is merged: its last commit in the branch, and the target's tip at that time.
    merged_commits: tuple[str, ...]


class BranchRecord(NamedTuple):
    start_commits: Sequence[str] = ()  # The tips of the target that the branch has been built on.
    published_commits: Sequence[str] = ()  # Those that were the tip of the target's upstream.
    merges: Mapping[str, str] = frozendict()  # For each merged tip, the target's resulting commit.


_COMMITS = records.define_sequence(records.STRING)
_OPTIONAL_STRING = records.define_optional(records.STRING)
_BRANCH_FORMAT = records.RecordFormat(
    records.define_record(
        BranchRecord,
        start_commits=("starts", _COMMITS),
        published_commits=("published", _COMMITS),
        merges=("merges", records.define_mapping(records.STRING)),
    ),
    version=1,
)
_LOCAL_TIP_FORMAT = records.RecordFormat(
    records.define_record(
        HeadState, branch=("branch", _OPTIONAL_STRING), commit=("commit", _OPTIONAL_STRING)
    ),
    version=2,
)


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


def save_base_merge(snapshot: RepositorySnapshot, branch: str, base_commit: str) -> None:
    """Record that the target has the base of `branch`, whose last commit there is `base_commit`."""
    value = f"{base_commit} {snapshot.latest_target_commit}"
    set_config_value(snapshot.git, f"branch.{branch}.{_MERGED_VARIABLE}", value)


def load_branch_record(worktree: Worktree) -> BranchRecord:
    return records.load_record(_BRANCH_FORMAT, _get_branch_record_path(worktree)) or BranchRecord()


def record_start_commit(
    snapshot: RepositorySnapshot, worktree: Worktree, commit: str | None
) -> None:
    """Record that the branch of `worktree` is built on `commit`, if that is a tip of the target."""
    record = load_branch_record(worktree)
    if commit and commit in snapshot.target_tips and commit not in record.start_commits:
        record = record._replace(start_commits=[*record.start_commits, commit])
        if commit == snapshot.branch_tips.get(snapshot.target_upstream):
            record = record._replace(published_commits=[*record.published_commits, commit])
        save_worktree_record(_BRANCH_FORMAT, _get_branch_record_path(worktree), record)


def record_merge(snapshot: RepositorySnapshot, branch: str, tip: str, merge_commit: str) -> None:
    """Record that the target received `tip` as `merge_commit`, by any strategy."""
    if worktree := snapshot.find_worktree_on_branch(branch):
        record = load_branch_record(worktree)
        record = record._replace(merges={**record.merges, tip: merge_commit})
        save_worktree_record(_BRANCH_FORMAT, _get_branch_record_path(worktree), record)


def load_local_tip(worktree: Worktree) -> str | None:
    path = WorktreePaths(worktree.git_directory).local_commits_record
    record = records.load_record(_LOCAL_TIP_FORMAT, path)
    return record.commit if record and record.branch == worktree.branch else None


def save_local_tip(worktree: Worktree) -> None:
    """Record that the worktree's HEAD is local work."""
    if load_local_tip(worktree) != worktree.head:
        path = WorktreePaths(worktree.git_directory).local_commits_record
        save_worktree_record(_LOCAL_TIP_FORMAT, path, HeadState(worktree.branch, worktree.head))


def save_worktree_record[T](record_format: records.RecordFormat[T], path: Path, record: T) -> None:
    """Save `record`, unless the git directory is read-only or the worktree has been removed."""
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        records.save_record(record_format, path, record)


def _get_branch_record_path(worktree: Worktree) -> Path:
    return WorktreePaths(worktree.git_directory).metadata_directory / "branch.json"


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
