"""The one definition of a branch's own commits: those after its fork point.

The fork point is the newest commit that the branch took from the target or from its base, in a
present or a former version, or whose changes the target has since received under another id.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from worktree_tools.config.settings import Workflow
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.graph import CommitGraph, collect_ancestors, list_commits
from worktree_tools.git.reflog import (
    is_commit_creation,
    list_local_commits,
    read_head_reflog,
    read_reflog,
)
from worktree_tools.git.refs import find_merge_base, resolve_commit
from worktree_tools.git.worktrees import Worktree, get_effective_branch
from worktree_tools.hashing import hash_values
from worktree_tools.process.spawning import quote_shell_word
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.stacks import (
    BranchRecord,
    StackRecord,
    load_branch_record,
    load_local_tip,
    read_stack_records,
    save_base_merge,
)
from worktree_tools.storage import records
from worktree_tools.storage.cache import FingerprintCache
lazy from worktree_tools.cleanup.merged import CommitRange, MergeDetector, MergedPrefix
lazy from worktree_tools.git.patches import DiffSpec, read_changed_files


class ForkPoint(NamedTuple):
    commit: str | None  # None if the branch has no commit in common with the target.
    own_commits: Sequence[str] = ()  # Oldest first.
    behind_count: int = 0  # The commits of the base, or of the target, that the branch lacks.
    base_branch: str | None = None  # The unmerged branch that it is stacked on.
    # The newest commit that is neither its own nor the target's. A merge needs it as a merge base.
    excluded_commit: str | None = None
    merge_commit: str | None = None  # The target's first commit with the changes up to `commit`.
    is_merged: bool = False  # The target has received all of its changes, and still has them.
    is_reverted: bool = False
    has_dropped_commits: bool = False  # It has commits that the target has removed or rewritten.
    disputed_commit: str | None = None  # An own commit that the target had, until it was reset.


_OPTIONAL_STRING = records.define_optional(records.STRING)
_CODEC = records.define_record(
    ForkPoint,
    commit=("commit", _OPTIONAL_STRING),
    own_commits=("own", records.define_sequence(records.STRING)),
    behind_count=("behind", records.INTEGER),
    base_branch=("base", _OPTIONAL_STRING),
    excluded_commit=("excluded", _OPTIONAL_STRING),
    merge_commit=("merge", _OPTIONAL_STRING),
    is_merged=("merged", records.BOOLEAN),
    is_reverted=("reverted", records.BOOLEAN),
    has_dropped_commits=("dropped", records.BOOLEAN),
    disputed_commit=("disputed", _OPTIONAL_STRING),
)


def get_fork_point(snapshot: RepositorySnapshot, name: str, tip: str) -> ForkPoint:
    return get_fork_points(snapshot, {name: tip})[name]


def get_fork_points(snapshot: RepositorySnapshot, tips: Mapping[str, str]) -> dict[str, ForkPoint]:
    """Return the fork point of each tip. A key is a branch, a worktree's name, or any label."""
    if not snapshot.target_tips:
        message = f"The target branch, {snapshot.target}, does not exist."
        raise WttError(ErrorCode.NO_TARGET, message, "Set `merge.target` in the config.")
    finder = _ForkPointFinder(snapshot)
    cache = FingerprintCache(snapshot.database, "fork-points", _CODEC)
    fingerprints = {name: finder.compute_fingerprint(name, tip) for name, tip in tips.items()}
    fork_points = cache.get_all(fingerprints)
    if uncached_tips := {name: tip for name, tip in tips.items() if name not in fork_points}:
        computed = finder.find_fork_points(uncached_tips)
        # Deepening a shallow clone changes the results for the same commit ids.
        if not (snapshot.common_directory / "shallow").exists():
            cache.put_all(fingerprints, computed)
        fork_points |= computed
    return fork_points


def get_worktree_fork_commit(snapshot: RepositorySnapshot, worktree: Worktree) -> str:
    """Return the commit from which the worktree's changes count."""
    name = get_effective_branch(worktree) or worktree.name
    if worktree.head and (commit := get_fork_point(snapshot, name, worktree.head).commit):
        return commit
    raise WttError(
        ErrorCode.NO_MERGE_BASE,
        f"{worktree.name} has no commit in common with {snapshot.target}.",
        "Check `merge.target`. In a shallow clone, run `git fetch --unshallow`.",
    )


def require_known_fork_point(
    snapshot: RepositorySnapshot, name: str, tip: str, fork_point: ForkPoint
) -> None:
    """Raise `WttError` if only the user can tell whether the first commits are the branch's own.

    Nothing is in doubt for a merge or a push if the branch has no other commits.
    """
    if fork_point.disputed_commit not in (None, tip):
        raise build_disputed_commit_error(snapshot, name, fork_point)


def build_disputed_commit_error(
    snapshot: RepositorySnapshot, name: str, fork_point: ForkPoint
) -> WttError:
    commit, target = f"{fork_point.disputed_commit:.12}", quote_shell_word(snapshot.target)
    return WttError(
        ErrorCode.CONFLICT,
        f"{name} started from {commit}, which {snapshot.target} no longer has. It is unchanged.",
        f"In its worktree, drop that commit with `git rebase --onto {target} {commit}`, "
        f"or keep it with `git rebase --force-rebase {target}`.",
    )


def record_merged_base(snapshot: RepositorySnapshot, base_branch: str) -> None:
    """Record in the branches stacked on `base_branch` that it is merged, while it still exists."""
    tips = {
        branch: snapshot.branches[branch].tip
        for branch, record in read_stack_records(snapshot).items()
        if record.base_branch == base_branch and not record.merged_commits
    }
    if tips and (base := snapshot.branches.get(base_branch)):
        for branch, commit in _ForkPointFinder(snapshot).find_base_commits(tips).items():
            save_base_merge(snapshot, branch, commit or base.tip)


class _ForkPointFinder:
    _graph: CommitGraph

    def __init__(self, snapshot: RepositorySnapshot) -> None:
        self._snapshot, self._git, self._targets = snapshot, snapshot.git, snapshot.target_tips
        self._stack_records = read_stack_records(snapshot)
        self._worktrees = {worktree.name: worktree for worktree in snapshot.worktrees}
        self._bases = {
            branch: snapshot.branches[record.base_branch]
            for branch, record in self._stack_records.items()
            if record.base_branch in snapshot.branches and not record.merged_commits
        }

    def compute_fingerprint(self, name: str, tip: str) -> str:
        stack = [(self._stack_records.get(n), self._load_record(n)) for n in self._list_stack(name)]
        base_tips = [self._snapshot.branches[base].tip for base in self._list_stack(name)[1:]]
        return hash_values(tip, self._targets, self._snapshot.config.workflow, stack, base_tips)

    def find_base_commits(self, tips: Mapping[str, str]) -> dict[str, str | None]:
        self._read_graph(tips)
        return {name: self._find_base_commit(name, tip) for name, tip in tips.items()}

    def find_fork_points(self, requested_tips: Mapping[str, str]) -> dict[str, ForkPoint]:
        tips = self._read_graph(requested_tips)
        starts = {name: self._find_start(name, tip) for name, tip in tips.items()}
        fork_points = self._detect_merges(tips, starts)
        return {name: self._add_base(name, tips[name], fork_points) for name in requested_tips}

    def _read_graph(self, tips: Mapping[str, str]) -> dict[str, str]:
        """Read the graph of `tips` and of their bases, and return the tips of both."""
        bases = {*self._list_stack(name)[1:] for name in tips}
        tips = {base: self._snapshot.branches[base].tip for base in bases} | dict(tips)
        self._graph = CommitGraph(self._git, [*tips.values(), *self._targets])
        return tips

    def _list_stack(self, name: str) -> list[str]:
        """Return `name`, its base, the base of that, and so on."""
        stack = [name]
        while (base := self._bases.get(stack[-1])) and base.name not in stack:
            stack.append(base.name)
        return stack

    def _load_record(self, name: str) -> BranchRecord:
        worktree = self._worktrees.get(name)
        return load_branch_record(worktree) if worktree else BranchRecord()

    def _list_commits(self, tip: str, excluded: str | None = None) -> list[str]:
        """Return the commits of `tip` that neither a target nor `excluded` has, oldest first."""
        graph = self._graph
        inherited = collect_ancestors(graph.parents, excluded)
        return [
            commit
            for commit in graph.list_exclusive_commits(tip, self._targets[:1])
            if commit not in inherited and not graph.contains(self._targets[-1], commit)
        ]

    def _find_start(self, name: str, tip: str) -> ForkPoint:
        """Return the fork point as it would be if the target had none of the branch's changes."""
        graph = self._graph
        merge_bases = list(filter(None, (graph.find_merge_base(tip, t) for t in self._targets)))
        if not merge_bases:
            return ForkPoint(None, self._list_commits(tip))
        merge_base = max(merge_bases, key=lambda c: graph.topological_index.get(c, -len(graph)))
        if base_commit := self._find_base_commit(name, tip):
            own_commits = self._list_commits(tip, base_commit)
            merge_commit = self._find_recorded_base_merge(name)
            if merge_commit and graph.contains(tip, merge_commit):
                return ForkPoint(merge_base, own_commits)
            return ForkPoint(
                base_commit, own_commits, excluded_commit=base_commit, merge_commit=merge_commit
            )
        dropped_commit, disputed_commit = self._find_dropped_commits(name, tip)
        # The branch may have merged the target again since the commit was dropped.
        older_commits = collect_ancestors(graph.parents, dropped_commit)
        is_latest = merge_base in older_commits or merge_base not in graph.parents
        return ForkPoint(
            dropped_commit if dropped_commit and is_latest else merge_base,
            self._list_commits(tip, dropped_commit),
            excluded_commit=dropped_commit,
            has_dropped_commits=bool(dropped_commit),
            disputed_commit=disputed_commit,
        )

    def _find_recorded_base_merge(self, name: str) -> str | None:
        """Return the target's commit with the base, unless the target has been reset since."""
        record = self._stack_records.get(name, StackRecord("", (), ()))
        commit = record.merged_commits and resolve_commit(self._git, record.merged_commits[-1])
        if commit and find_merge_base(self._git, commit, *self._targets) == commit:
            return commit
        return None

    def _find_base_commit(self, name: str, tip: str) -> str | None:
        """Return the newest commit of `tip` that belongs to its base and is not in the target."""
        if (record := self._stack_records.get(name)) is None:
            return None
        commits = self._list_commits(tip)
        if base := self._bases.get(name):
            upstream = self._snapshot.get_upstream_ref(base.name)
            former_tips = {*record.base_commits, *self._read_former_tips(f"refs/heads/{base.name}")}
            removed = [commit for commit in commits if not self._graph.contains(base.tip, commit)]
            # A removed commit that is in neither set may have been moved to this branch.
            candidates = self._select_former_commits(name, removed, former_tips)
            replaced = self._select_withdrawn(candidates, upstream)
            replaced |= self._select_rewritten(candidates, tip, [base.tip])
            inherited = replaced.union(set(commits) - set(removed))
            return next((commit for commit in reversed(commits) if commit in inherited), None)
        if record.merged_commits and record.merged_commits[0] in commits:
            return self._find_recorded_base_merge(name) and record.merged_commits[0]
        return None  # The commits of a deleted base are its own, as far as they are not merged.

    def _find_dropped_commits(self, name: str, tip: str) -> tuple[str | None, str | None]:
        """Return the newest commit that the target has dropped, and a later one in dispute."""
        commits, record = self._list_commits(tip), self._load_record(name)
        if not commits:
            return None, None
        former_tips = self._former_target_tips.union(record.start_commits)
        if not (candidates := self._select_former_commits(name, commits, former_tips)):
            return None, None
        # `git switch -c` followed by a reset of the target moves commits to the new branch.
        worktree = self._worktrees.get(name)
        entries = read_head_reflog(worktree.git) if worktree else []
        moved = {e.new_id for e in entries if is_commit_creation(e.new_id, e.message)}
        withdrawn = self._select_withdrawn(candidates, self._snapshot.target_upstream)
        withdrawn = withdrawn.union(record.published_commits) - moved
        if tip in withdrawn and tip not in record.start_commits:  # The branch may exist to save it.
            withdrawn = set()
        dropped = withdrawn | self._select_rewritten(candidates, tip, self._targets)
        dropped_commit = next((c for c in reversed(candidates) if c in dropped), None)
        is_disputed = candidates[-1] != dropped_commit and candidates[-1] not in moved
        return dropped_commit, candidates[-1] if is_disputed else None

    @cached_property
    def _former_target_tips(self) -> set[str]:
        refs = (self._snapshot.target_ref, self._snapshot.target_upstream)
        return {*self._read_former_tips(ref) for ref in refs}

    def _read_former_tips(self, ref: str) -> set[str]:
        return {*(e.new_id, e.old_id or e.new_id) for e in read_reflog(self._git, ref)}

    def _select_former_commits(
        self, name: str, commits: list[str], former_tips: set[str]
    ) -> list[str]:
        """Select those of `commits` that the branch took from one of `former_tips`."""
        parents, selected = {commit: self._graph.parents[commit] for commit in commits}, set[str]()
        if former_tips := former_tips & parents.keys():
            entries = read_reflog(self._git, f"refs/heads/{name}")
            created = {e.new_id for e in entries if is_commit_creation(e.new_id, e.message)}
            for former_tip in former_tips:
                # Otherwise the former tip took them from the branch, by a fast-forward.
                if created.isdisjoint(ancestors := collect_ancestors(parents, former_tip)):
                    selected |= ancestors
        return [commit for commit in commits if commit in selected]

    def _select_withdrawn(self, commits: list[str], upstream: str) -> set[str]:
        """Select the commits that a force-push has removed from `upstream`."""
        if not commits or upstream not in self._snapshot.branch_tips:
            return set()
        removed = list_commits(self._git, self._read_former_tips(upstream), [upstream])
        return {summary.commit for summary in removed}.intersection(commits)

    def _select_rewritten(self, commits: list[str], tip: str, new_tips: Iterable[str]) -> set[str]:
        """Select the commits whose tree, or whose authorship and a path, a new commit has."""
        if not commits:
            return set()
        new_commits = list_commits(self._git, new_tips, [tip])
        old_commits = list_commits(self._git, commits, self._targets)
        pairs = [
            (DiffSpec(old.commit), DiffSpec(new.commit))
            for old in old_commits
            for new in new_commits
            if old.authorship == new.authorship
        ]
        # Authorship alone is not enough, because a script makes several commits in one second.
        files = read_changed_files(self._git, (*pair for pair in pairs))
        rewritten = {old.commit for old, new in pairs if files[old].keys() & files[new].keys()}
        new_trees = {new.tree for new in new_commits}
        rewritten |= {old.commit for old in old_commits if old.tree in new_trees}
        for commit in commits:  # A rebase replaces a merge commit by the commits that it merged.
            parents = self._graph.parents[commit]
            if len(parents) > 1 and set(commits).intersection(parents) <= rewritten:
                rewritten.add(commit)
        return rewritten

    def _detect_merges(
        self, tips: Mapping[str, str], starts: Mapping[str, ForkPoint]
    ) -> dict[str, ForkPoint]:
        """Advance each of `starts` past the own commits whose changes the target has."""
        graph, ranges, ancestors = self._graph, {}, {}
        for name, tip in tips.items():
            if any(graph.contains(target, tip) for target in self._targets):
                worktree = self._worktrees.get(name)
                local_commits = worktree and list_local_commits(worktree, load_local_tip(worktree))
                ancestors[name] = local_commits or [tip]
            elif (start := starts[name]).commit and start.own_commits:
                commits = graph.list_descendant_chain(start.commit, tip) or [tip]
                ranges[name] = CommitRange(start.commit, commits, self._load_record(name).merges)
        prefixes: dict[str, list[MergedPrefix]] = {name: [] for name in tips}
        for target in self._targets:
            if not any(t != target and graph.contains(t, target) for t in self._targets):
                detector = MergeDetector(self._git, graph, target, tips)
                found = detector.find_merged_ancestors(ancestors)
                for name, prefix in (found | detector.find_merged_prefixes(ranges)).items():
                    prefixes[name].append(prefix)
        fork_points = dict(starts)
        for name in filter(prefixes.get, tips):
            prefix = max(prefixes[name], key=lambda prefix: prefix.commit_count)
            # If the target and its upstream have diverged, a revert in either counts.
            if any(prefix.is_reverted for prefix in prefixes[name]):
                fork_points[name] = starts[name]._replace(is_reverted=True)
            elif name in ancestors:
                fork_points[name] = ForkPoint(tips[name], merge_commit=prefix.merge_commit)
            else:
                commit = ranges[name].commits[prefix.commit_count - 1]
                fork_points[name] = starts[name]._replace(
                    commit=commit,
                    own_commits=self._list_commits(tips[name], commit),
                    excluded_commit=commit,
                    merge_commit=prefix.merge_commit,
                )
        return fork_points

    def _add_base(self, name: str, tip: str, fork_points: Mapping[str, ForkPoint]) -> ForkPoint:
        """Complete a fork point with what depends on whether the branch's base is merged."""
        graph, fork_point, base = self._graph, fork_points[name], self._bases.get(name)
        base_tip = self._snapshot.latest_target_commit or self._targets[0]
        merge_base = graph.find_merge_base(tip, base_tip)
        if base and self._list_commits(base.tip) and not _is_merged(fork_points[base.name]):
            # A branch that shares nothing with its base and has moved past it has left the stack.
            if fork_point.excluded_commit or not merge_base or graph.contains(base.tip, merge_base):
                fork_point, base_tip = fork_point._replace(base_branch=base.name), base.tip
        elif base and fork_point.excluded_commit and not fork_point.merge_commit:
            merge_commit = fork_points[base.name].merge_commit or base.tip
            if graph.contains(tip, merge_commit):
                fork_point = fork_point._replace(commit=merge_base, excluded_commit=None)
            elif not (fork_point.has_dropped_commits or fork_point.is_reverted):
                fork_point = fork_point._replace(merge_commit=merge_commit)
        # With pull requests, a commit that only the local target has is not in the target yet.
        is_remote = self._snapshot.config.workflow is Workflow.PULL_REQUEST
        if is_remote and not fork_point.excluded_commit and fork_point.commit != merge_base:
            fork_point = fork_point._replace(excluded_commit=fork_point.commit)
        if fork_point.disputed_commit not in fork_point.own_commits:  # It was merged again.
            fork_point = fork_point._replace(disputed_commit=None)
        behind_count = graph.count_exclusive_commits(base_tip, tip)
        return fork_point._replace(behind_count=behind_count, is_merged=_is_merged(fork_point))


def _is_merged(fork_point: ForkPoint) -> bool:
    return bool(fork_point.merge_commit and not (fork_point.own_commits or fork_point.is_reverted))
