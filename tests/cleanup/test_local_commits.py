import pytest

from tests.cleanup.scenarios import (
    create_merged_worktree,
    get_keep_reasons,
    read_snapshot,
)
from tests.support import Checkout
from worktree_tools.cleanup.evaluation import summarize_worktrees
from worktree_tools.cleanup.selection import clean_worktrees
from worktree_tools.stacks import save_local_tip

SHELL_FUNCTIONS = """
    commit_all() { echo "$1" > "$1"; git add -A; git commit -qm "$1"; }
    advance() { (cd "$M"; commit_all "$1"); }
    merge_into_main() { git -C "$M" merge -q --no-ff --no-edit "$(git rev-parse HEAD)"; }
"""
WITH_LOCAL_COMMITS = {
    "a commit": "commit_all a; merge_into_main",
    "an amended commit": "commit_all a; git commit -q --amend -m b; merge_into_main",
    "a stash after the commit": "commit_all a; echo x > a; git stash -q; merge_into_main",
    "one of two commits dropped": "commit_all a; commit_all b; git reset -q --hard HEAD~; "
    "merge_into_main",
    "rebased": "commit_all a; advance m; git rebase -q main; merge_into_main",
    "rebased, then one dropped": "commit_all a; commit_all b; advance m; git rebase -q main; "
    "git reset -q --hard HEAD~; merge_into_main",
    "followed the target afterwards": "commit_all a; merge_into_main; advance m; git merge -q main",
    "away and back": "commit_all a; git switch -qc other; commit_all b; git switch -q fix; "
    "merge_into_main",
    "renamed": "commit_all a; git switch -q --detach; git switch -q fix; git branch -m better; "
    "merge_into_main",
    "detached": "git switch -q --detach; commit_all a; merge_into_main",
    "detached, then named": "git switch -q --detach; commit_all a; git switch -qc named; "
    "merge_into_main",
}
WITHOUT_LOCAL_COMMITS = {
    "new": "true",
    "cherry-picked by fast-forward": "advance m; git cherry-pick --ff main",
    "merged the target": "advance m; git merge -q main",
    "rebased on the target": "advance m; git rebase -q main",
    "reset to the target": "advance m; git reset -q --hard main",
    "dropped its work": "commit_all a; git reset -q --hard main",
    "rebased, then dropped its work": "commit_all a; advance m; git rebase -q main; "
    "git reset -q --hard main",
    "a next branch on its landed work": "commit_all a; merge_into_main; git switch -qc next",
    "a next branch on the target": "commit_all a; merge_into_main; git switch -qc next main",
    "the same name begun again": "commit_all a; merge_into_main; git switch -qC fix main",
}


@pytest.mark.parametrize("name", [*WITH_LOCAL_COMMITS, *WITHOUT_LOCAL_COMMITS])
def test_merged_worktree_is_removable_only_with_local_commits(any_git, repo, name):
    repo.add_worktree("fix").run_shell(
        SHELL_FUNCTIONS + (WITH_LOCAL_COMMITS | WITHOUT_LOCAL_COMMITS)[name],
        env={"M": str(repo.path)},
    )
    assert list(get_keep_reasons(repo).values()) == [
        None if name in WITH_LOCAL_COMMITS else "no-commits"
    ]


def test_new_worktree_has_no_local_commits_at_any_start_point(repo):
    old = repo.run_git("rev-parse", "HEAD")
    merged = create_merged_worktree(repo, "merged")
    repo.run_git("worktree", "remove", merged)
    repo.add_worktree("on-tip")
    repo.add_worktree("on-old", old)
    repo.add_worktree("on-merged", "merged")
    repo.run_git("worktree", "add", "-q", merged, "merged")
    assert set(get_keep_reasons(repo).values()) == {"no-commits"}
    assert not any(row.is_merged for row in summarize_worktrees(read_snapshot(repo)))


def test_recorded_local_work_survives_reflog_expiry(repo):
    worktree = create_merged_worktree(repo)
    save_local_tip(read_snapshot(worktree).current_worktree)
    repo.run_git("reflog", "expire", "--expire=now", "--all")
    assert get_keep_reasons(repo) == {"fix": None}
    worktree.run_git("merge", "-q", "main")
    assert get_keep_reasons(repo) == {"fix": None}


@pytest.mark.parametrize("is_recorded_before_merge", [True, False])
def test_tip_recorded_ahead_on_own_remote_branch_counts_as_local_work(
    repo, origin, tmp_path, is_recorded_before_merge
):
    repo.run_shell("git switch -qc theirs; echo x > x; git add x; git commit -qm x")
    repo.run_shell("git push -q origin theirs; git switch -q main; git branch -qD theirs")
    review = Checkout(tmp_path / "review")
    repo.run_git("worktree", "add", "-q", review, "theirs")
    repo.add_worktree("stacked", "origin/theirs")
    if is_recorded_before_merge:
        assert not clean_worktrees(read_snapshot(repo)).removed
    assert get_keep_reasons(repo) == {"theirs": "unmerged", "stacked": "no-commits"}
    repo.run_shell("git merge -q --squash origin/theirs; git commit -qm squash")
    expected = None if is_recorded_before_merge else "no-commits"
    assert get_keep_reasons(repo) == {"theirs": expected, "stacked": "no-commits"}
