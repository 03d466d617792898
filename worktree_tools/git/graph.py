"""Walk the commit graph."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from worktree_tools.git.runner import Git, GitResult, encode_lines

type ParentMap = dict[str, list[str]]

_MAX_COMMIT_COUNT = 30
_MAX_PATHSPEC_COUNT = 100


class CommitSummary(NamedTuple):
    commit: str
    tree: str
    authorship: str  # The author's time and address, which an amend or a rebase preserves.


class CommitGraph:
    """The commits between some tips and a common ancestor of all of them.

    One query for each tip would walk the target's history once for each tip. Here each tip has a
    bit, and each commit has the mask of the tips that contain it.
    """

    def __init__(self, git: Git, tips: Iterable[str]) -> None:
        self._bits = {tip: 1 << index for index, tip in enumerate(dict.fromkeys(tips))}
        # Children come before their parents.
        self.parents, self._boundary_commit = _read_graph(git, list(self._bits))
        self._masks = dict(self._bits)
        self._commits_by_mask: dict[int, list[str]] = {}
        for commit, parents in self.parents.items():
            mask = self._masks[commit]
            self._commits_by_mask.setdefault(mask, []).append(commit)
            for parent in parents:
                self._masks[parent] = self._masks.get(parent, 0) | mask
        self.topological_index = {commit: -index for index, commit in enumerate(self.parents)}

    def __len__(self) -> int:
        return len(self.parents)

    def contains(self, tip: str, commit: str) -> bool:
        """Return whether `tip` contains `commit`, which is in the graph or is another tip."""
        return commit not in self.parents or bool(self._masks[commit] & self._bits[tip])

    def count_exclusive_commits(self, tip: str, other: str) -> int:
        return sum(map(len, self._select_exclusive_groups(tip, [other])))

    def list_exclusive_commits(self, tip: str, others: Iterable[str]) -> list[str]:
        """Return the commits of `tip` that at least one of `others` lacks, parents first."""
        commits = [*group for group in self._select_exclusive_groups(tip, others)]
        return sorted(commits, key=self.topological_index.__getitem__)

    def find_merge_base(self, first: str, second: str) -> str | None:
        both = self._bits[first] | self._bits[second]
        groups = self._commits_by_mask.items()
        shared_commits = (group[0] for mask, group in groups if mask & both == both)
        return next(shared_commits, self._boundary_commit)

    def list_first_parents(self, tip: str) -> list[str]:
        """Return the first-parent history of `tip`, newest first."""
        commits = []
        while tip in self.parents:
            commits.append(tip)
            tip = next(iter(self.parents[tip]), "")
        return [*commits, tip] if tip == self._boundary_commit else commits

    def list_descendant_chain(self, ancestor: str, tip: str) -> list[str]:
        """Return the first-parent history of `tip` that descends from `ancestor`, oldest first."""
        chain = [commit for commit in self.list_first_parents(tip)[::-1] if commit in self.parents]
        if ancestor in chain:
            return chain[chain.index(ancestor) + 1 :]
        descendants = {ancestor}
        for commit in self.list_exclusive_commits(tip, self._bits):
            if not descendants.isdisjoint(self.parents[commit]):
                descendants.add(commit)
        return [commit for commit in chain if commit in descendants]

    def find_merge_commits(self, target: str) -> dict[str, str]:
        """Map each tip in `target` to the oldest first-parent ancestor of `target` that has it."""
        contained_tips = dict(self._bits)
        for commit in reversed(self.parents):
            contained_tips[commit] = self._bits.get(commit, 0)
            for parent in self.parents[commit]:
                contained_tips[commit] |= contained_tips.get(parent, 0)
        oldest_by_mask = {
            contained_tips.get(commit, 0): commit for commit in self.list_first_parents(target)
        }
        return {
            tip: commit
            for mask, commit in oldest_by_mask.items()
            for tip, bit in self._bits.items()
            if mask & bit
        }

    def _select_exclusive_groups(self, tip: str, others: Iterable[str]) -> list[list[str]]:
        bit, other_bits = self._bits[tip], sum({self._bits[other] for other in others})
        groups = self._commits_by_mask.items()
        return [group for mask, group in groups if mask & bit and ~mask & other_bits]


def read_unpushed_commits(git: Git, tips: Iterable[str], *excluded: str) -> ParentMap:
    """Return the commits of `tips` that no remote-tracking branch and none of `excluded` has."""
    return parse_parents(
        git.run("rev-list", "--parents", *tips, "--not", "--remotes", *excluded, "--")
    )


def count_divergence(git: Git, first: str, second: str) -> tuple[int, int]:
    """Count the commits that only `first` has, and those that only `second` has."""
    counts = git.run(
        "rev-list", "--count", "--left-right", f"{first}...{second}", "--"
    ).text.split()
    return int(counts[0]), int(counts[1])


def are_commits_contained(git: Git, commits: Iterable[str], revisions: Iterable[str]) -> bool:
    """Return whether `revisions`, which need not exist, together contain all of `commits`."""
    args = ("rev-list", "--max-count=1", "--ignore-missing", *commits, "--not", *revisions, "--")
    return not git.run(*args).stdout


def collect_ancestors(parents: ParentMap, tip: str | None) -> set[str]:
    """Return the commits in `parents` that are reachable from `tip`."""
    ancestors, pending = set[str](), [tip]
    while pending:
        if (commit := pending.pop()) and commit in parents and commit not in ancestors:
            ancestors.add(commit)
            pending += parents[commit]
    return ancestors


def list_commits(git: Git, tips: Iterable[str], excluded: Iterable[str]) -> list[CommitSummary]:
    """Return the commits of `tips` that none of `excluded` has, children first."""
    args = ("rev-list", "--topo-order", "--no-commit-header", "--format=%H %T %at %ae")
    revisions = encode_lines([*tips, *(f"^{commit}" for commit in excluded)])
    lines = git.run(*args, "--ignore-missing", "--stdin", stdin=revisions).lines
    return [CommitSummary(*line.split(" ", 2)) for line in lines]


def list_commits_after(git: Git, start: str) -> set[str]:
    """Return the commits that HEAD has and `start` lacks, or none if `start` does not exist."""
    return set(git.run("rev-list", "HEAD", f"^{start}", "--", allowed_statuses=None).lines)


def read_commits_to_paths(
    git: Git, tip: str, excluded: str, paths: Sequence[str]
) -> dict[str, str]:
    """Return the messages of the newest commits in `excluded..tip` that change one of `paths`."""
    pathspecs = (f":(literal){path}" for path in paths[:_MAX_PATHSPEC_COUNT])
    options = ("-z", "--reverse", "--no-show-signature", "--format=%H %B")
    fields = git.run("log", *options, tip, f"^{excluded}", "--", *pathspecs).fields
    return dict(field.partition(" ")[::2] for field in fields[-_MAX_COMMIT_COUNT:])


def _read_graph(git: Git, tips: list[str]) -> tuple[ParentMap, str | None]:
    if len(tips) < 2:
        return {}, next(iter(tips), None)
    boundary = git.run("merge-base", "--octopus", *tips, allowed_statuses=(0, 1)).text or None
    revisions = [*tips, f"^{boundary}"] if boundary else tips
    result = git.run("rev-list", "--topo-order", "--parents", *revisions, "--")
    return parse_parents(result), boundary


def parse_parents(result: GitResult) -> ParentMap:
    return {commit: parents for commit, *parents in map(str.split, result.lines)}
