"""The worktrees and branches that conflict detection compares, with the paths that they change."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from worktree_tools.errors import WttError
from worktree_tools.git.pending_statuses import PendingStatuses
from worktree_tools.git.status import StatusEntry, read_status
from worktree_tools.git.worktrees import Worktree, get_effective_branch, get_operation_in_progress
from worktree_tools.hashing import hash_values
from worktree_tools.parallel.fingerprints import read_stat_signatures
from worktree_tools.parallel.history import BranchHistory, read_histories
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.provision.changes import build_user_file_filter


class ChangeSet:
    """Changed paths with their codes. An untracked directory counts as one added path."""

    def __init__(self, changes: Iterable[tuple[str, str]]) -> None:
        self.paths: set[str] = set()
        self.directories: set[str] = set()
        self._growing_directories: set[str] = set()
        self._shrinking_directories: set[str] = set()
        for path, code in changes:
            self.paths.add(path := path.removesuffix("/"))
            parents = list_parent_paths(path)
            self.directories.update(parents)
            if "A" in code or "?" in code:
                self._growing_directories.update(parents)
            if "D" in code:
                self._shrinking_directories.update(parents)

    def may_interact_with(self, other: ChangeSet) -> bool:
        """Return False if the sets cannot conflict when both are relative to the merge base."""
        return any(
            not first.paths.isdisjoint(second.paths)
            or not first.paths.isdisjoint(second.directories)
            # One may have renamed a directory to which the other adds a file.
            or not first._growing_directories.isdisjoint(second._shrinking_directories)
            for first, second in ((self, other), (other, self))
        )


class Participant:
    """A worktree with its uncommitted changes, or without `worktree` only a branch."""

    def __init__(
        self, name: str, commit: str, history: BranchHistory, worktree: Worktree | None = None
    ) -> None:
        self.name, self.commit, self.history, self.worktree = name, commit, history, worktree
        self.status: Sequence[StatusEntry] = ()  # Set before any cached property is read.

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
        return ChangeSet([*self.history.changes.items(), *uncommitted_changes])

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
        return {*self.history.changes, *(entry.path for entry in self.uncommitted_files)}

    def has_changed_path(self, path: str) -> bool:
        """Return whether its own changes include the file or the directory `path`."""
        return path in self.changed_files or path in self.change_set.directories

    @cached_property
    def fingerprint(self) -> str:
        paths = [entry.path for entry in self.uncommitted_files]
        signatures = read_stat_signatures(self.worktree.path, paths) if self.worktree else []
        history = (self.history.fork_point, *self.history.absorbed_commits)
        return hash_values(self.commit, history, self.uncommitted_files, signatures)


def has_shared_fork_point(first: Participant, second: Participant) -> bool:
    """Return whether the fork point of both is certain to be their only merge base."""
    ours, theirs = first.history, second.history
    return ours.is_independent and theirs.is_independent and ours.fork_point == theirs.fork_point


def list_participants(snapshot: RepositorySnapshot) -> list[Participant]:
    """Return the worktrees, then the target and the stack bases that have no worktree."""
    if not (target_commit := snapshot.latest_target_commit):
        return []
    worktrees, tips = {}, {}
    for worktree in snapshot.user_worktrees:
        branch = snapshot.branches.get(get_effective_branch(worktree) or "")
        if tip := branch.tip if branch and not worktree.branch else worktree.head:
            name = branch.name if branch else worktree.name
            worktrees[name], tips[name] = worktree, tip
    histories = read_histories(snapshot, tips, target_commit)
    participants = []
    for name, worktree in worktrees.items():
        if name == snapshot.target:  # Only its uncommitted changes are its own.
            history = histories[name]._replace(fork_point=tips[name])
            participants.append(Participant(name, tips[name], history, worktree))
        elif name in histories:
            participants.append(Participant(name, tips[name], histories[name], worktree))
    participants.append(Participant(snapshot.target, target_commit, histories[snapshot.target]))
    for name in sorted(histories.keys() - {*worktrees, snapshot.target}):
        participants.append(Participant(name, snapshot.branches[name].tip, histories[name]))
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
