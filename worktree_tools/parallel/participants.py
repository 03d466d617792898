"""The worktrees and branches that conflict detection compares, with the paths that they change."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from worktree_tools.cleanup.fork_points import ForkPoint, get_fork_points
from worktree_tools.errors import WttError
from worktree_tools.filetree.signature import pack_stable_signature
from worktree_tools.git.patches import DiffSpec, read_changed_files
from worktree_tools.git.refs import is_null_id
from worktree_tools.git.status import PendingStatuses, StatusEntry, read_status
from worktree_tools.git.worktrees import Worktree, get_effective_branch, get_operation_in_progress
from worktree_tools.hashing import hash_values
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.provision.changes import build_user_file_filter

_MIGRATION_DIRECTORY = r"(.*?/)??(migrations?|migrate|alembic/versions|drizzle)(?=/)"


class ChangeSet:
    """Changed paths with their codes. An untracked directory counts as one added path."""

    def __init__(self, changes: Iterable[tuple[str, str]]) -> None:
        self.paths: set[str] = set()
        self.directories: set[str] = set()
        self.migration_directories: set[str] = set()  # Those to which it adds a file.
        self._directories_with_additions: set[str] = set()
        self._directories_with_deletions: set[str] = set()
        for path, code in changes:
            self.paths.add(path.removesuffix("/"))
            parents = list_parent_paths(path.removesuffix("/"))
            self.directories.update(parents)
            if "A" in code or "?" in code:
                self._directories_with_additions.update(parents)
                if match := re.match(_MIGRATION_DIRECTORY, path, re.IGNORECASE):
                    self.migration_directories.add(match[0])
            if "D" in code:
                self._directories_with_deletions.update(parents)

    def may_interact_with(self, other: ChangeSet) -> bool:
        """Return False if the sets cannot conflict when both are relative to the merge base."""
        return not self.migration_directories.isdisjoint(other.migration_directories) or any(
            not first.paths.isdisjoint(second.paths)
            or not first.paths.isdisjoint(second.directories)
            # One may have renamed a directory to which the other adds a file.
            or not first._directories_with_additions.isdisjoint(second._directories_with_deletions)
            for first, second in ((self, other), (other, self))
        )


class Participant:
    """A worktree with its uncommitted changes, or without `worktree` only a branch."""

    def __init__(
        self, name: str, commit: str, fork_point: ForkPoint, worktree: Worktree | None = None
    ) -> None:
        self.name, self.commit, self.fork_point, self.worktree = name, commit, fork_point, worktree
        # These are set before any cached property is read.
        self.changes: Mapping[str, str] = {}  # A, D or M for each path of its own commits.
        self.status: Sequence[StatusEntry] = ()
        self.is_independent = False  # It forks from the target, and shares no own commit.
        self.base_commit: str | None = None  # The tip of the branch that it is stacked on.

    @property
    def is_scannable(self) -> bool:
        """During a merge or a rebase the files hold other branches' changes, and are ignored."""
        worktree = self.worktree
        if worktree is None or worktree.is_missing:
            return False
        return get_operation_in_progress(worktree.git_directory) is None

    @cached_property
    def change_set(self) -> ChangeSet:
        uncommitted_changes = ((path, code) for code, path in self.status)
        return ChangeSet([*self.changes.items(), *uncommitted_changes])

    @cached_property
    def uncommitted_files(self) -> list[StatusEntry]:
        """The status with each untracked file, but without provisioned files and repositories."""
        if not self.worktree or all(code != "??" for code, _ in self.status):
            return list(self.status)
        has_directories = any(path.endswith("/") for _, path in self.status)
        status = read_status(self.worktree.git, untracked="all") if has_directories else self.status
        is_user_file = build_user_file_filter(self.worktree)
        return [
            entry
            for entry in status
            if entry.code != "??" or (not entry.path.endswith("/") and is_user_file(entry.path))
        ]

    @cached_property
    def changed_files(self) -> set[str]:
        return {*self.changes, *(entry.path for entry in self.uncommitted_files)}

    @cached_property
    def migration_directories(self) -> set[str]:
        files = ((path, code) for code, path in self.uncommitted_files)
        return ChangeSet([*self.changes.items(), *files]).migration_directories

    def has_changed_path(self, path: str) -> bool:
        """Return whether its own changes include the file or the directory `path`."""
        return path in self.changed_files or path in self.change_set.directories

    @cached_property
    def fingerprint(self) -> str:
        root, files = self.worktree and self.worktree.path, self.uncommitted_files
        signatures = [read_stat_signature(f"{root}/{entry.path}") for entry in files]
        fork_point = self.fork_point._replace(own_commits=(), behind_count=0)
        return hash_values(self.commit, fork_point, self.base_commit, files, signatures)


def has_shared_fork_point(first: Participant, second: Participant) -> bool:
    """Return whether the fork point of both is certain to be their only merge base."""
    is_equal = first.fork_point.commit == second.fork_point.commit
    return is_equal and first.is_independent and second.is_independent


def list_participants(snapshot: RepositorySnapshot) -> list[Participant]:
    """Return the worktrees, then the target and the stack bases that have no worktree.

    A worktree whose history is unrelated to the target's is omitted.
    """
    if not (target_commit := snapshot.latest_target_commit):
        return []
    worktrees, tips = {}, {}
    for worktree in snapshot.user_worktrees:
        branch = snapshot.branches.get(get_effective_branch(worktree) or "")
        if tip := branch.tip if branch and not worktree.branch else worktree.head:
            name = branch.name if branch else worktree.name
            worktrees[name], tips[name] = worktree, tip
    fork_points = get_fork_points(snapshot, tips)
    participants = [
        Participant(name, tips[name], fork_points[name], worktree)
        for name, worktree in worktrees.items()
        if fork_points[name].commit
    ]
    participants.append(Participant(snapshot.target, target_commit, ForkPoint(target_commit)))
    base_names = set(filter(None, (fork_point.base_branch for fork_point in fork_points.values())))
    for name in sorted(base_names - worktrees.keys()):
        tip = snapshot.branches[name].tip
        participants.append(Participant(name, tip, ForkPoint(tip, excluded_commit=tip)))
    specs = {p: DiffSpec(p.commit, p.fork_point.commit) for p in participants}
    files = read_changed_files(snapshot.git, (s for s in specs.values() if s.commit != s.base))
    branch_counts = Counter(commit for p in participants for commit in p.fork_point.own_commits)
    for participant, spec in specs.items():
        fork_point = participant.fork_point
        participant.changes = {
            path: "A" if is_null_id(old_id) else "D" if is_null_id(new_id) else "M"
            for path, (old_id, new_id) in files.get(spec, {}).items()
        }
        is_shared = any(branch_counts[commit] > 1 for commit in fork_point.own_commits)
        participant.is_independent = not (is_shared or fork_point.excluded_commit)
        if fork_point.base_branch:
            participant.base_commit = snapshot.branches[fork_point.base_branch].tip
    return participants


def load_statuses(
    participants: Iterable[Participant],
    known_statuses: Mapping[Worktree, Sequence[StatusEntry]] = frozendict(),
) -> None:
    """Set `status` on each participant, and run `git status` where it is not known."""
    scanned = {p.worktree: p for p in participants if p.worktree and p.is_scannable}
    statuses = PendingStatuses(tree for tree in scanned if tree not in known_statuses).wait()
    for worktree, participant in scanned.items():
        status = known_statuses[worktree] if worktree in known_statuses else statuses[worktree]
        if not isinstance(status, WttError):  # One damaged worktree must not hide other conflicts.
            participant.status = status


def read_stat_signature(path: str) -> bytes | None:
    """Return a value that changes when `path` is written, created or deleted."""
    read_time_ns = time.time_ns()
    try:
        return pack_stable_signature(os.lstat(path), read_time_ns)
    except OSError:
        return None
