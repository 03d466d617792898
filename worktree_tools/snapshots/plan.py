"""Deciding which command an undo reverses, and which state results. This changes no worktree."""

import os
import re
import stat
from collections import defaultdict
from typing import NamedTuple

from worktree_tools.git.diff import list_changed_paths
from worktree_tools.git.index_state import StagedEntry, merge_contents, read_filtered_blob
from worktree_tools.git.refs import is_ancestor, resolve_commit
from worktree_tools.git.runner import Git
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.snapshots.capture import capture_files
from worktree_tools.snapshots.store import Checkpoint, CheckpointStore, FileVersion, WorkState
from worktree_tools.storage.sessions import get_current_session_id


class PathState(NamedTuple):
    """How one path differs from HEAD."""

    staged_entries: tuple[StagedEntry, ...] = ()
    is_intent_to_add: bool = False
    file: FileVersion | None = None
    is_deleted: bool = False
    submodule_commit: str | None = None


class UndoPlan(NamedTuple):
    checkpoint: Checkpoint
    target: WorkState
    kept_branches: list[str]  # They have later commits, so they do not move.
    kept_paths: list[str]  # Created by the command and changed later.


class _Interval(NamedTuple):
    """The branch tips before and after one command."""

    command: str
    session_id: str | None
    start_tips: dict[str, str]
    end_tips: dict[str, str] | None  # None if the command has lasted until now.


def plan_undo(
    git: Git,
    store: CheckpointStore,
    present: WorkState,
    checkpoint_id: int | None,
    is_recreated: bool,
) -> UndoPlan | None:
    """Plan to restore `checkpoint_id`, or else to reverse the latest command that had an effect.

    With `is_recreated`, the latest command is the removal of the worktree, which had one.
    """
    intervals: list[_Interval] = []
    next_state, caller_id = None, get_current_session_id()
    for checkpoint in store.iterate_checkpoints():
        if checkpoint.restoring_id and checkpoint_id in (None, checkpoint.restoring_id):
            target = checkpoint.end_state
            if target and present.head.commit in (checkpoint.state.head.commit, target.head.commit):
                return UndoPlan(checkpoint, target, [], [])
        if checkpoint.is_backup:
            if checkpoint.id == checkpoint_id:
                files = {**present.files, **_load_state(store, checkpoint).files}
                return UndoPlan(checkpoint, present._replace(files=files), [], [])
            continue
        end_state, next_state = checkpoint.end_state or next_state, checkpoint.state
        tips = checkpoint.state.get_all_tips(), end_state.get_all_tips() if end_state else None
        intervals.insert(0, _Interval(checkpoint.command, checkpoint.session_id, *tips))
        checkpoint = checkpoint._replace(restoring_id=None)
        if checkpoint.id == checkpoint_id:
            own_intervals = [i for i in intervals if i.session_id in (None, checkpoint.session_id)]
            planner = _Planner(git, store, checkpoint, present, present)
            return planner.build_plan(own_intervals, is_explicit=True)
        # An agent's plain undo must not take another session's commit off the branch.
        is_foreign = caller_id and checkpoint.session_id not in (None, caller_id)
        has_moved_head = checkpoint.state.head != (end_state or present).head
        if checkpoint_id is None and (is_recreated or not (is_foreign and has_moved_head)):
            planner = _Planner(git, store, checkpoint, end_state or present, present)
            if is_recreated or planner.has_effect():
                plan = planner.build_plan(intervals[:1], is_explicit=False)
                if is_recreated or planner.is_outstanding(plan):
                    return plan
    return None


def map_path_states(state: WorkState) -> defaultdict[str, PathState]:
    staged = defaultdict[str, list[StagedEntry]](list)
    for entry in state.staged_entries:
        staged[entry.path].append(entry)
    intended, deleted = set(state.intent_to_add_paths), set(state.deleted_paths)
    states = defaultdict[str, PathState](PathState)
    for path in {*staged, *intended, *deleted, *state.files, *state.submodule_commits}:
        file, commit = state.files.get(path), state.submodule_commits.get(path)
        states[path] = PathState(
            tuple(staged[path]), path in intended, file, path in deleted, commit
        )
    return states


def diff_states(first: WorkState, second: WorkState) -> set[str]:
    """Return the paths that differ from HEAD in different ways."""
    old, new = map_path_states(first), map_path_states(second)
    return {path for path in {*old, *new} if old[path] != new[path]}


def is_listed(path: str, listed_paths: set[str]) -> bool:
    """Return whether `listed_paths` has `path`, or a parent directory followed by a slash."""
    return not listed_paths.isdisjoint([path, *(f"{p}/" for p in list_parent_paths(path))])


def _load_state(store: CheckpointStore, checkpoint: Checkpoint) -> WorkState:
    """Add the files that an undo moved away, which may have been written after its checkpoint."""
    directory, state = store.get_replaced_directory(checkpoint.id), checkpoint.state
    paths = (str(path.relative_to(directory)) for path in directory.rglob("*"))
    return state._replace(files={**state.files, **capture_files(directory, store, paths)})


class _Planner:
    """Applies the difference from `after` to the checkpoint's state to `present`."""

    def __init__(
        self,
        git: Git,
        store: CheckpointStore,
        checkpoint: Checkpoint,
        after: WorkState,
        present: WorkState,
    ) -> None:
        self._git, self._store, self._checkpoint = git, store, checkpoint
        self._before = before = _load_state(store, checkpoint)
        self._after, self._present = after, present
        omitted_paths = set(after.omitted_paths)
        # An ignored file that the command created stays, and one over a limit has not vanished.
        self._paths = {
            path
            for path in diff_states(before, after) - (set(after.ignored_paths) - set(before.files))
            if path in after.files or not (is_listed(path, omitted_paths) and self._exists(path))
        }
        unsaved_paths = {*before.omitted_paths, *before.dependency_paths}
        vanished_paths = unsaved_paths - omitted_paths - set(after.dependency_paths)
        self._has_lost_paths = not all(map(self._exists, vanished_paths))

    def has_effect(self) -> bool:
        before, after = self._before, self._after
        has_moved = before.head != after.head or before.operation_files != after.operation_files
        return bool(self._paths) or has_moved or self._has_lost_paths

    def is_outstanding(self, plan: UndoPlan) -> bool:
        """Return False if the user has already reversed the command by other means."""
        target, present = plan.target, self._present
        return bool(
            (target.head, target.operation_files) != (present.head, present.operation_files)
            or diff_states(target, present)
            or plan.kept_branches
            or plan.kept_paths
            or self._has_lost_paths
        )

    def build_plan(self, intervals: list[_Interval], *, is_explicit: bool) -> UndoPlan:
        git, before, present = self._git, self._before, self._present
        target, kept_branches = present._replace(branch_tips={}), []
        if before.head != self._after.head or before.branch_tips:
            tips = before.get_all_tips()
            for branch, old_tip in tips.items():
                tip = resolve_commit(git, f"refs/heads/{branch}") or old_tip
                if tip == old_tip or (is_explicit and is_ancestor(git, tip, old_tip)):
                    continue
                if _has_later_commits(git, branch, tip, intervals):
                    tips[branch] = tip
                    kept_branches.append(branch)
            head = before.head
            if head.branch:  # Before the first commit there is no tip to return to.
                ref = f"refs/heads/{head.branch}"
                head = head._replace(commit=tips.pop(head.branch, None) or resolve_commit(git, ref))
            elif not present.head.branch and present.head != self._after.head:
                head = present.head  # No branch would have the later commits.
                kept_branches.append("HEAD")
            target = target._replace(head=head, branch_tips=tips)
        if target.head == before.head:
            self._paths.update(list_changed_paths(git, before.head.commit, self._after.head.commit))
            if before.operation_files != self._after.operation_files:
                target = target._replace(operation_files=before.operation_files)
        elif self._after.head == present.head:  # The command's end is unknown, or includes a merge.
            self._after = self._after._replace(head=before.head)
        states, kept_paths = self._reverse_paths()
        target = target._replace(
            staged_entries=[*state.staged_entries for state in states.values()],
            intent_to_add_paths=[path for path, state in states.items() if state.is_intent_to_add],
            files={path: state.file for path, state in states.items() if state.file},
            deleted_paths=[path for path, state in states.items() if state.is_deleted],
            omitted_paths=sorted({*before.omitted_paths, *self._after.omitted_paths}),
            dependency_paths=before.dependency_paths,
            private_directories=before.private_directories,
            submodule_commits={
                p: s.submodule_commit for p, s in states.items() if s.submodule_commit
            },
        )
        return UndoPlan(self._checkpoint, target, kept_branches, kept_paths)

    def _reverse_paths(self) -> tuple[dict[str, PathState], list[str]]:
        """Return the target state of each path, and the paths that keep a later change."""
        work_states = self._before, self._after, self._present
        before, after, states = map(map_path_states, work_states)
        commits = [state.head.commit for state in work_states]
        committed_paths, kept_paths = set(list_changed_paths(self._git, *commits[1:])), []
        for path in self._paths:
            present, states[path] = states[path], before[path]
            if path not in committed_paths and present == after[path]:
                continue
            if path in committed_paths:
                states[path] = states[path]._replace(staged_entries=present.staged_entries)
            versions = zip((before[path], after[path], present), commits, strict=True)
            old, base, new = (self._read_content(path, *version) for version in versions)
            if new is None or new == base:
                continue
            if old is None and not before[path].file:
                states[path] = present
                kept_paths.append(path)
            elif old is not None and base is not None and not self._is_symlink(path):
                merged = new if old == base else merge_contents(self._git, new, base, old)
                if merged is not None:
                    mode = os.lstat(self._git.directory / path).st_mode
                    file = FileVersion(mode, self._store.write_content(merged))
                    states[path] = states[path]._replace(file=file, is_deleted=False)
        return states, kept_paths

    def _read_content(self, path: str, state: PathState, commit: str | None) -> bytes | None:
        if state.file:
            return self._store.read_content(state.file.digest)
        names = [entry.object_id for entry in state.staged_entries] or [f"{commit}:{path}"]
        return None if state.is_deleted else read_filtered_blob(self._git, names[0], path)

    def _exists(self, path: str) -> bool:
        return os.path.lexists(self._git.directory / path)

    def _is_symlink(self, path: str) -> bool:
        file = self._before.files.get(path)
        is_file = (self._git.directory / path).is_file(follow_symlinks=False)
        return not is_file or bool(file and stat.S_ISLNK(file.mode))


def _has_later_commits(git: Git, branch: str, present_tip: str, intervals: list[_Interval]) -> bool:
    """Return whether anything but the commands of `intervals` has since moved `branch`."""
    old_tip = tip = intervals[0].start_tips[branch]
    for interval in intervals:
        if interval.start_tips.get(branch, tip) != tip:
            return True
        tip = present_tip if interval.end_tips is None else interval.end_tips.get(branch, tip)
    # A merge may also land while a command runs, or after one whose end was not reported.
    is_merge_command = any(re.search("merge|pull|sync", i.command) for i in intervals)
    pattern = "wtt merge|push" if is_merge_command else "wtt merge|push|merge |pull"
    args = ("log", "--walk-reflogs", "--no-show-signature", "--format=%H %gs")
    for line in git.run(*args, f"refs/heads/{branch}", "--").lines:
        commit, _, message = line.partition(" ")
        if commit == old_tip:
            break
        if re.match(pattern, message):
            return True
    return tip != present_tip
