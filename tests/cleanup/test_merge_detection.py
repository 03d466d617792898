"""Each history is a shell script run in main, with the worktree `fix` at $W."""

import random

import pytest

from tests.cleanup.scenarios import (
    get_keep_reasons,
    read_snapshot,
)
from tests.support import Checkout
from worktree_tools.cleanup.evaluation import summarize_worktrees

LINES = "".join(f"line {number}\n" for number in range(1, 41))
SHELL_FUNCTIONS = r"""
    replace_line() { sed "$2s/.*/$3/" "$1" > new && cat new > "$1" && rm new; }
    commit_all() { git add -A; git commit -q --allow-empty -m "${1:-main}"; }
    work() { (cd "$W"; replace_line "$@"; commit_all "work $*"); }
    edit() { replace_line "$@"; commit_all; }
    squash() { git merge -q --squash fix; commit_all squash; }
    merge() { git merge -q --no-ff --no-edit fix; }
    revert() { git revert --no-edit "$@"; }
    revert_unnamed() { git revert -n "$@"; commit_all "Take it out"; }
"""
TWO_COMMITS = "work a 5 one; work b 5 two; edit c 1 other;"
DELETION = '(cd "$W"; git rm -q a; commit_all);'
RENAME = '(cd "$W"; git mv a n; commit_all);'

MERGED = {
    "fast-forward": "work a 5 one; git merge -q fix",
    "merge": f"{TWO_COMMITS} merge",
    "squash": f"{TWO_COMMITS} squash",
    "rebase": f"{TWO_COMMITS} git cherry-pick main..fix",
    "squash, then the same lines change": f"{TWO_COMMITS} squash; edit a 5 later; edit b 5 later",
    "rebase, then the same lines change": f"{TWO_COMMITS} git cherry-pick ..fix; edit a 5 later",
    "squash into a changed file": f"{TWO_COMMITS} edit a 30 far; squash; edit a 5 later",
    "squash with other context": f"{TWO_COMMITS} edit a 7 near; squash; edit a 5 later",
    "rebase with other context": f"{TWO_COMMITS} edit a 7 near; git cherry-pick ..fix; "
    "edit b 5 later",
    "rebase with a gap": f"{TWO_COMMITS} git cherry-pick fix~; edit a 5 x; git cherry-pick fix",
    "squash with other work": f"{TWO_COMMITS} replace_line c 9 more; git add c; "
    "git cherry-pick -n ..fix; commit_all",
    "squash after taking the target in": f'{TWO_COMMITS} git -C "$W" merge --no-edit main; squash',
    "squash, then followed the target": f'{TWO_COMMITS} squash; git -C "$W" rebase main',
    "squash, then renamed": '(cd "$W"; echo n > n; commit_all); squash; git mv n m; commit_all',
    "squash of a deletion": f"{DELETION} edit c 1 x; squash",
    "squash of a deletion with an unrelated file": f"{DELETION} git rm -q a; echo n > n; "
    "commit_all",
    "squash of a rename with an unrelated file": f"{RENAME} git mv a n; echo m > m; commit_all",
    "squash of a binary": r'(cd "$W"; printf "\0a" > n; commit_all); squash; printf "\0b" > n; '
    r"commit_all",
    "squash, reverted and reapplied": f"{TWO_COMMITS} squash; revert HEAD; edit a 30 x; "
    "revert HEAD~",
    "merge, reverted and reapplied": f"{TWO_COMMITS} merge; revert -m1 HEAD; revert HEAD",
    "merge, then the same lines change": f"{TWO_COMMITS} merge; edit a 5 later",
    "merged through another branch": f"{TWO_COMMITS} git switch -qc next; squash; "
    "git switch -q main; "
    "edit a 30 x; git merge -q --no-edit next",
}
UNMERGED = {
    "a removal after a commit that the target split": '(cd "$W"; replace_line a 5 one; '
    "work a 20 debug); work a 20 'line 20'; edit a 20 debug; edit a 5 one",
    "a removal after a commit that the target reworked": '(cd "$W"; replace_line a 5 one; '
    "replace_line b 5 debug; work a 20 debug; replace_line b 5 'line 5'; work a 20 'line 20'); "
    "replace_line a 5 one; edit a 20 debug",
    "plain": TWO_COMMITS,
    "only the first commit": f"{TWO_COMMITS} git cherry-pick fix~",
    "only the last commit": f"{TWO_COMMITS} git cherry-pick fix",
    "a commit after the merge": f"{TWO_COMMITS} merge; work a 20 more",
    "a commit after the squash": f"{TWO_COMMITS} squash; work a 20 more",
    "other whitespace": "work a 5 '  one'; edit a 5 '    one'",
    "the same line elsewhere": "work a 5 one; edit a 25 one",
    "another mode": 'work a 5 one; (cd "$W"; chmod +x a; commit_all); edit a 5 one',
    "another binary": r'(cd "$W"; printf "\0a" > n; commit_all); printf "\0b" > n; commit_all',
    "deleted, but renamed in the target": f"{DELETION} git mv a n; commit_all",
    "deleted, but renamed and edited": f"{DELETION} git mv a n; edit n 5 other",
    "renamed, but to another name in the target": '(cd "$W"; git mv a n; replace_line n 5 x; '
    'commit_all); git mv a m; cp "$W/n" n; commit_all',
    "an empty commit": '(cd "$W"; commit_all empty); edit c 1 other',
    "work that undoes itself": "work a 5 one; work a 5 'line 5'; edit c 1 other",
    "a change hidden in a merge": f'{TWO_COMMITS} git cherry-pick ..fix; cd "$W"; '
    "git merge -n --no-commit main~2; replace_line c 30 evil; commit_all",
    "a driver that keeps ours": "git config merge.keep.driver true; "
    "echo '* merge=keep' > .git/info/attributes; work a 5 one; work a 20 two; edit a 5 one",
    "squash reverted": f"{TWO_COMMITS} squash; revert HEAD",
    "squash reverted in a changed file": f"{TWO_COMMITS} squash; edit a 7 x; revert_unnamed HEAD~",
    "squash undone along with other work": f"{TWO_COMMITS} squash; replace_line c 9 x; "
    "revert_unnamed HEAD",
    "changed, then reverted": f"{TWO_COMMITS} squash; edit a 5 x; edit b 30 y; "
    "revert -Xtheirs HEAD~2",
    "reverted twice over": f"{TWO_COMMITS} squash; edit a 30 x; revert HEAD~; revert HEAD; "
    "revert HEAD",
    "one rebased commit reverted": f"{TWO_COMMITS} git cherry-pick ..fix; revert HEAD~",
    "other context, one reverted": f"{TWO_COMMITS} edit a 7 x; git cherry-pick ..fix; revert HEAD~",
    "first of two reverted": "work a 5 x; work a 30 y; git cherry-pick -x ..fix; revert HEAD~",
    "merge reverted": f"{TWO_COMMITS} merge; revert -m1 HEAD",
    "merge reverted in a changed file": f"{TWO_COMMITS} merge; edit a 30 x; "
    "revert_unnamed -m1 HEAD~",
    "fast-forward reverted": "work a 5 one; work b 5 two; git merge -q fix; revert HEAD~",
}


def run_history(repo, script):
    repo.commit({"a": LINES, "b": LINES, "c": LINES})
    worktree = repo.add_worktree("fix")
    repo.run_shell(SHELL_FUNCTIONS + script, env={"W": str(worktree.path)})
    return worktree


@pytest.mark.parametrize("name", MERGED)
def test_merged_history_is_removable(repo, name):
    run_history(repo, MERGED[name])
    assert get_keep_reasons(repo) == {"fix": None}


@pytest.mark.parametrize("name", UNMERGED)
def test_unmerged_history_is_kept(repo, name):
    run_history(repo, UNMERGED[name])
    assert get_keep_reasons(repo) == {"fix": "unmerged"}


def test_deletion_of_file_that_target_renamed_is_reported_as_conflict(repo):
    run_history(repo, UNMERGED["deleted, but renamed in the target"])
    conflicts = repo.run_json("conflicts")["conflicts"]
    actual = [(c["branches"], c["path"]) for c in conflicts if c["kind"] == "conflict"]
    assert actual == [(["fix", "main"], "n")]


@pytest.mark.parametrize("option", ["--ref-format=reftable", "--object-format=sha256"])
def test_clean_and_restore_work_in_reftable_and_sha256_repositories(new_git, tmp_path, option):
    repo = Checkout.init(tmp_path / "app", option)
    run_history(repo, MERGED["squash with other context"])
    repo.add_worktree("new")
    repo.add_worktree("open").commit({"open": "x"})
    assert get_keep_reasons(repo) == {"fix": None, "new": "no-commits", "open": "unmerged"}
    assert [item["branch"] for item in repo.run_json("clean")["removed"]] == ["fix"]
    assert repo.run_json("restore")["branch"] == "fix"


def test_squash_in_target_upstream_counts_as_merged(repo, origin):
    run_history(repo, f"{TWO_COMMITS} squash; git push -q; git reset -q --hard HEAD~")
    assert get_keep_reasons(repo) == {"fix": None}
    repo.commit({"local": "diverged"})
    assert get_keep_reasons(repo) == {"fix": None}


def test_tip_contained_in_merged_remote_branch_counts_as_merged(repo, origin):
    script = """
        work a 5 one; work a 5 reviewed; git push -q origin fix; squash
        git -C "$W" reset -q --hard HEAD~
    """
    run_history(repo, script)
    assert get_keep_reasons(repo) == {"fix": None}


def test_corrupt_branch_is_unknown_and_does_not_affect_others(repo):
    run_history(repo, f"{TWO_COMMITS} squash")
    broken = repo.add_worktree("broken", "main~")
    broken.commit({"x": "x"})
    tree = broken.run_git("rev-parse", "HEAD^{tree}")
    (repo / f".git/objects/{tree[:2]}/{tree[2:]}").unlink()
    assert get_keep_reasons(repo) == {"fix": None, "broken": "unknown"}


def test_unrelated_history_is_unmerged(repo):
    run_history(repo, f"{TWO_COMMITS} squash")
    pages = repo.add_worktree("pages")
    pages.run_git("switch", "-q", "--orphan", "site")
    pages.commit({"index.html": "x"})
    assert get_keep_reasons(repo) == {"fix": None, "site": "unmerged"}


@pytest.mark.parametrize("seed", range(3))
def test_cached_merge_status_follows_target(repo, seed):
    """After each random step, the results equal a model of what was merged and reverted."""
    generator = random.Random(seed)
    names = [f"w{number}" for number in range(4)]
    for name in names:
        repo.add_worktree(name).commit({name: name})
    is_merged, last_commits = {}, {}
    for step in range(12):
        name = generator.choice(names)
        if generator.random() < 0.3:
            repo.commit({"other": str(step)})
        elif name in last_commits:
            repo.run_git("revert", "--no-edit", "-m1", last_commits[name])
            is_merged[name], last_commits[name] = (
                not is_merged[name],
                repo.run_git("rev-parse", "HEAD"),
            )
        else:
            repo.run_git("merge", "--no-commit", generator.choice(["--squash", "--no-ff"]), name)
            is_merged[name], last_commits[name] = True, repo.commit()
        rows = summarize_worktrees(read_snapshot(repo))[1:]
        assert {row.worktree.branch: row.is_merged for row in rows} == {
            name: is_merged.get(name, False) for name in names
        }
