import itertools
import random

import pytest

from tests.support import Checkout
from worktree_tools.git.graph import CommitGraph
from worktree_tools.git.runner import Git


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
@pytest.mark.parametrize("seed", range(3))
def test_commit_graph_agrees_with_git_on_random_histories_with_skewed_clocks(
    tmp_path, object_format, seed
):
    repo = Checkout.init(tmp_path / "app", f"--object-format={object_format}")
    generator = random.Random(seed)
    script = ""
    for mark in range(1, 60):
        parents = generator.sample(
            range(max(1, mark - 8), mark), min(mark - 1, generator.randint(1, 2))
        )
        script += f"commit refs/heads/b{mark}\nmark :{mark}\n"
        script += (
            f"committer T <t@t> {10**9 + mark * 60 + generator.randint(-90, 0)} +0000\ndata 0\n"
        )
        script += "".join(f"{w} :{p}\n" for w, p in zip(("from", "merge"), parents, strict=False))
    repo.run_git("fast-import", "--quiet", input=script)
    names = [f"b{mark}" for mark in generator.sample(range(20, 60), 5)] + ["main"] * (seed == 0)
    tips = repo.run_git("rev-parse", *names).split()
    graph = CommitGraph(Git(repo / ".git"), tips)
    for tip, other in itertools.permutations(tips, 2):
        expected = repo.run_git("rev-list", tip, f"^{other}").split()
        assert sorted(graph.list_exclusive_commits(tip, [other])) == sorted(expected)
        assert graph.count_exclusive_commits(tip, other) == len(expected)
        assert (
            (tip in graph.find_merge_commits(other)) == graph.contains(other, tip) == (not expected)
        )
        if not expected:
            first_parents = repo.run_git("rev-list", "--first-parent", other).split()
            containing_commits = [
                commit
                for commit in first_parents
                if not repo.run_git("rev-list", tip, f"^{commit}")
            ]
            assert graph.find_merge_commits(other)[tip] == containing_commits[-1]
        bases = repo.run_git("merge-base", "--all", tip, other, status=None).split()
        assert graph.find_merge_base(tip, other) in (bases or [None])
