"""Detect which of a branch's commits reached the target by merge, squash or rebase.

Patches select the target's commits that may contain a change, and `git merge-tree`, with the
start of that change as the merge base, confirms them. All branches share each git process.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from worktree_tools.git.graph import CommitGraph
from worktree_tools.git.patches import (
    ChangedFiles,
    DiffSpec,
    Patch,
    compare_changes,
    read_changed_files,
    read_patches,
)
from worktree_tools.git.runner import Git

_MAX_PREFIX_COUNT = 50  # A squash is searched for this many of a branch's newest commits.
_MAX_CANDIDATE_COUNT = 5


class CommitRange(NamedTuple):
    start: str
    commits: Sequence[str]  # The first-parent history after `start`, oldest first.
    # The tips that `wtt merge` has merged, each with the resulting commit of the target.
    recorded_merges: Mapping[str, str]


class MergedPrefix(NamedTuple):
    commit_count: int  # The target received this many commits from the start of the range.
    merge_commit: str  # The target's commit that completed them.
    is_reverted: bool


class _Match(NamedTuple):
    change: DiffSpec
    target_commit: str


class MergeDetector:
    """Compares `tips`, by name, with `target`. `graph` must contain all of them."""

    def __init__(self, git: Git, graph: CommitGraph, target: str, tips: Mapping[str, str]) -> None:
        self._git, self._graph, self._target, self._tips = git, graph, target, tips
        first_parents = set(graph.list_first_parents(target))
        # A first-parent merge represents all that it merged. Other merges only merged the target.
        self._target_diffs = {
            commit: DiffSpec(commit, parents[0] if len(parents) > 1 else None)
            for commit in graph.list_exclusive_commits(target, tips.values())
            if len(parents := graph.parents[commit]) < 2 or commit in first_parents
        }
        self._files: dict[DiffSpec, ChangedFiles] = {}
        self._commits_by_path: dict[str, list[str]] = defaultdict(list)
        self._containing_commits: dict[DiffSpec, list[str]] = {}

    def find_merged_prefixes(self, ranges: Mapping[str, CommitRange]) -> dict[str, MergedPrefix]:
        """Return, for each name that has one, the longest prefix that the target received."""
        if not self._target_diffs:
            return {}
        matches = {name: self._match_record(commits) for name, commits in ranges.items()}
        pending = dict(ranges)
        while pending:
            changes = {name: self._list_changes(ranges[name], matches[name]) for name in pending}
            self._search_target({*changes[name] for name in pending})
            pending = {n: r for n, r in pending.items() if self._extend_matches(n, r, matches[n])}
        self._match_remainders(ranges, matches)
        self._exclude_missing_commits(ranges, matches)
        counts = {
            name: _count_matched(ranges[name], matches[name]) for name in ranges if matches[name]
        }
        reverted_names = self._find_reverted(
            {
                name: (matches[name], ranges[name].commits[:count])
                for name, count in counts.items()
                if matches[name][0].target_commit != self._target
            }
        )
        return {
            name: MergedPrefix(count, matches[name][-1].target_commit, name in reverted_names)
            for name, count in counts.items()
        }

    def find_merged_ancestors(
        self, own_commits: Mapping[str, Sequence[str]]
    ) -> dict[str, MergedPrefix]:
        """Describe each key of `own_commits` whose tip is an ancestor of the target."""
        commits_by_tip = self._graph.find_merge_commits(self._target) if own_commits else {}
        merge_commits = {n: c for n in own_commits if (c := commits_by_tip.get(self._tips[n]))}
        reverted_names = self._find_reverted(
            {
                name: ([_Match(self._target_diffs.get(c, DiffSpec(c)), c)], own_commits[name])
                for name, c in merge_commits.items()
                if c != self._target
            }
        )
        return {n: MergedPrefix(0, c, n in reverted_names) for n, c in merge_commits.items()}

    def _match_record(self, commit_range: CommitRange) -> list[_Match]:
        for commit in reversed(commit_range.commits):
            if (merge_commit := commit_range.recorded_merges.get(commit)) in self._target_diffs:
                return [_Match(DiffSpec(commit, commit_range.start), merge_commit)]
        return []

    def _list_changes(self, commit_range: CommitRange, matches: list[_Match]) -> list[DiffSpec]:
        """List what may follow `matches`: each prefix as one change, and each single commit."""
        commits = commit_range.commits[_count_matched(commit_range, matches) :]
        start = matches[-1].change.commit if matches else commit_range.start
        prefixes = [DiffSpec(commit, start) for commit in commits[-_MAX_PREFIX_COUNT:]]
        singles = map(DiffSpec, commits, [start, *commits], strict=False)
        return list(dict.fromkeys([*prefixes, *singles]))

    def _search_target(self, changes: set[DiffSpec]) -> None:
        """Find the target's commits that apply each of `changes`."""
        changes -= self._containing_commits.keys()
        self._load_files(changes)
        candidates = {change: self._list_commits_to_all_paths(change) for change in changes}
        patches = self._read_patches({c: commits for c, commits in candidates.items() if commits})
        pairs = []
        for change, commits in candidates.items():
            self._containing_commits[change] = []
            similar = [
                c for c in commits if patches[self._target_diffs[c]].includes(patches[change])
            ]
            pairs += [(change, commit) for commit in similar[:_MAX_CANDIDATE_COUNT]]
        is_contained = compare_changes(self._git, pairs, self._graph.parents)
        for change, commit in filter(is_contained.get, pairs):
            self._containing_commits[change].append(commit)

    def _extend_matches(self, name: str, commit_range: CommitRange, matches: list[_Match]) -> bool:
        """Append matches in the target's order. Return True if more changes must be searched."""
        order = self._graph.topological_index
        while changes := self._list_changes(commit_range, matches):
            options = [
                _Match(change, commit)
                for change in changes
                if change.base == changes[0].base
                for commit in self._containing_commits.get(change, ())
                if not self._graph.contains(self._tips[name], commit)
                and (not matches or order[commit] > order[matches[-1].target_commit])
            ]
            if not options:
                return any(change not in self._containing_commits for change in changes)
            # The largest change wins. A smaller one omits what a later commit of the branch
            # removes again, although the target has it.
            earliest = min(order[option.target_commit] for option in options)
            options = [option for option in options if order[option.target_commit] == earliest]
            if len(options) > 1:
                options.sort(key=lambda option: order[option.change.commit])
                patches = self._read_patches({option.change: [] for option in options})
                options.sort(key=lambda option: -patches[option.change].line_count)
            matches.append(options[0])
        return False

    def _match_remainders(
        self, ranges: Mapping[str, CommitRange], matches: Mapping[str, list[_Match]]
    ) -> None:
        """Match what is left of a range if merging it into the target would change nothing."""
        remainders = {}
        for name, commit_range in ranges.items():
            start = matches[name][-1].change.commit if matches[name] else commit_range.start
            if (change := DiffSpec(self._tips[name], start)).commit == start:
                continue
            commits = [self._list_later_commits(name, [path]) for path in self._files[change]]
            if commits and all(commits):
                remainders[name] = _Match(change, self._sort(c[-1] for c in commits)[-1])
            elif matches[name] and not commits:
                # Commits that cancel each other count if the target has none of them alone.
                steps = self._list_changes(commit_range, matches[name])
                if not any(map(self._containing_commits.get, steps)):
                    matches[name].append(_Match(change, matches[name][-1].target_commit))
        pairs = [(match.change, self._target) for match in remainders.values()]
        is_contained = compare_changes(self._git, pairs, {})
        for name, match in remainders.items():
            if is_contained.get((match.change, self._target)):
                matches[name].append(match)

    def _exclude_missing_commits(
        self, ranges: Mapping[str, CommitRange], matches: Mapping[str, list[_Match]]
    ) -> None:
        """Shorten each last match whose newest commits remove something that the target has.

        The sum of several commits omits a line that one adds and another removes, so it also
        matches a target that has only received the first, in a reworked form.
        """
        suffixes: dict[str, list[DiffSpec]] = {}
        for name in filter(matches.get, ranges):
            (end, start), commits = matches[name][-1].change, [ranges[name].start]
            commits += ranges[name].commits
            inner_commits = commits[commits.index(start or "") + 1 : commits.index(end)]
            if end not in ranges[name].recorded_merges:
                suffixes[name] = [DiffSpec(end, c) for c in inner_commits[-_MAX_PREFIX_COUNT:]]
        self._load_files(suffix for name in suffixes for suffix in suffixes[name])
        trials = [
            (name, suffix, commit)
            for name in suffixes
            for suffix in suffixes[name]
            if self._has_other_content(name, suffix)
            for commit in (matches[name][-1].target_commit, self._target)
        ]
        pairs = {(change, c) for n, s, c in trials for change in (s, matches[n][-1].change)}
        is_contained = compare_changes(self._git, pairs, {})
        for name, suffix, commit in trials:  # After the longest suffix, no key below exists.
            change, target_commit = matches[name][-1]
            if is_contained.get((change, commit)) and is_contained.get((suffix, commit)) is False:
                matches[name][-1] = _Match(DiffSpec(suffix.base or "", change.base), target_commit)

    def _has_other_content(self, name: str, change: DiffSpec) -> bool:
        """Return whether a commit of the target leaves a file of `change` with other content."""
        return any(
            self._files[self._target_diffs[commit]][path][1] != new_id
            for path, (_, new_id) in self._files[change].items()
            for commit in self._list_later_commits(name, [path])
        )

    def _find_reverted(self, merges: Mapping[str, tuple[list[_Match], Sequence[str]]]) -> set[str]:
        """`merges` has, by name, its matches and the own commits that they cover."""
        order, checks = self._graph.topological_index, {}
        for name, (matches, commits) in merges.items():
            # A squash is also reverted in part by a commit that reverses one of the own commits.
            own_matches = [_Match(DiffSpec(c), matches[-1].target_commit) for c in commits]
            checks[name] = [*matches, *own_matches]
        self._load_files(match.change for name in checks for match in checks[name])
        later_commits = {
            (name, match): [
                commit
                for commit in self._list_later_commits(name, self._files[match.change])
                if order[commit] > order.get(match.target_commit, order[commit] - 1)
                and all(commit != other.target_commit for other in merges[name][0])
            ]
            for name in checks
            for match in checks[name]
        }
        commits_by_change: dict[DiffSpec, list[str]] = defaultdict(list)
        for (_, match), commits in later_commits.items():
            if commits:
                commits_by_change[match.change] += commits
        patches = self._read_patches(commits_by_change)
        return {
            name
            for (name, match), commits in later_commits.items()
            if commits and self._is_reverted(match, commits, patches)
        }

    def _is_reverted(
        self, match: _Match, later_commits: list[str], patches: Mapping[DiffSpec, Patch]
    ) -> bool:
        files, patch = self._files[match.change], patches[match.change]
        applying_commits, reverting_commits = {match.change.commit, match.target_commit}, set[str]()
        current_ids, is_reverted = {path: new_id for path, (_, new_id) in files.items()}, False
        for commit in later_commits:  # In order, because a revert can itself be reverted.
            diff = self._target_diffs[commit]
            later_patch, later_files = patches[diff], self._files[diff]
            current_ids |= {path: later_files[path][1] for path in files.keys() & later_files}
            has_old_content = all(current_ids[path] == files[path][0] for path in files)
            if later_patch.reverted_commits & applying_commits or (
                (has_old_content or later_patch.reverses(patch))
                and not _is_moved(files, later_files)
            ):
                is_reverted = True
                reverting_commits.add(commit)
            elif (
                later_patch.reverted_commits & reverting_commits
                or later_patch.includes(patch)
                or all(current_ids[path] == files[path][1] for path in files)
            ):
                is_reverted = False
                applying_commits.add(commit)
        return is_reverted

    def _list_commits_to_all_paths(self, change: DiffSpec) -> list[str]:
        paths = self._files[change].keys()
        commits = min((self._commits_by_path[path] for path in paths), key=len, default=[])
        return [c for c in commits if paths <= self._files[self._target_diffs[c]].keys()]

    def _list_later_commits(self, name: str, paths: Iterable[str]) -> list[str]:
        """List the target's commits to `paths` that the branch `name` lacks, oldest first."""
        commits = {*self._commits_by_path[path] for path in paths}
        return self._sort(
            commit for commit in commits if not self._graph.contains(self._tips[name], commit)
        )

    def _sort(self, commits: Iterable[str]) -> list[str]:
        return sorted(commits, key=self._graph.topological_index.__getitem__)

    def _load_files(self, changes: Iterable[DiffSpec]) -> None:
        """Read the changed files of `changes` and, the first time, of the target's commits."""
        if not (changes := set(changes) - self._files.keys()):
            return
        target_diffs = [] if self._files else list(self._target_diffs.values())
        self._files |= read_changed_files(self._git, [*changes, *target_diffs])
        for diff in target_diffs:
            for path in self._files[diff]:
                self._commits_by_path[path].append(diff.commit)

    def _read_patches(self, commits: Mapping[DiffSpec, list[str]]) -> dict[DiffSpec, Patch]:
        """Read each change, and the target's commits for it as far as they share its paths."""
        diffs = (self._target_diffs[commit] for change in commits for commit in commits[change])
        paths = {*self._files[change] for change in commits}
        return read_patches(self._git, [*commits, *diffs], paths)


def find_merged_commit(git: Git, target: str, tip: str, fork_commit: str | None) -> str | None:
    """Return the last commit of `tip` after `fork_commit` up to which `target` has the changes."""
    graph = CommitGraph(git, [target, tip])
    start = fork_commit if fork_commit in graph.parents else graph.find_merge_base(tip, target)
    if not start or len(commits := graph.list_descendant_chain(start, tip)) < 2:
        return None
    detector = MergeDetector(git, graph, target, {tip: tip})
    prefix = detector.find_merged_prefixes({tip: CommitRange(start, commits, {})}).get(tip)
    return commits[prefix.commit_count - 1] if prefix and not prefix.is_reverted else None


def _count_matched(commit_range: CommitRange, matches: list[_Match]) -> int:
    return commit_range.commits.index(matches[-1].change.commit) + 1 if matches else 0


def _is_moved(files: ChangedFiles, later_files: ChangedFiles) -> bool:
    """Return whether a later commit gives the content of one of `files` to another path."""
    new_ids = {ids[1] for path, ids in later_files.items() if path not in files}
    old_ids = {later_files[path][0] for path in files.keys() & later_files}
    return any(object_id.strip("0") for object_id in old_ids & new_ids)
