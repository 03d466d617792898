import pytest

from worktree_tools.git.reflog import ReflogAction, classify_entry, read_head_reflog
from worktree_tools.git.runner import Git

DIVERGE = "git commit -q --allow-empty -m mine; "


@pytest.mark.parametrize(
    ("script", "expected_action"),
    [
        ("git commit -q --allow-empty -m fast-forward", ReflogAction.COMMIT),
        (f"{DIVERGE}git cherry-pick other", ReflogAction.COMMIT),
        ("git cherry-pick --ff other", ReflogAction.OTHER),
        ("git merge other", ReflogAction.OTHER),
        ("git branch 'x(pick)' other; git merge 'x(pick)'", ReflogAction.OTHER),
        ("git merge --no-ff other", ReflogAction.MERGE_COMMIT),
        (f"{DIVERGE}git rebase other", ReflogAction.REBASE_FINISH),
        ("git reset --hard other", ReflogAction.RESET),
        ("git switch other", ReflogAction.SWITCH),
        ("git branch -m renamed", ReflogAction.RENAME),
    ],
)
def test_classify_entry_identifies_real_operation(any_git, repo, script, expected_action):
    repo.run_git("switch", "-qc", "other")
    repo.commit({"file": "1\n"}, "fast-forward the cursor")
    repo.run_shell(f"git switch -q main; {script}")
    assert classify_entry(read_head_reflog(Git(repo / ".git"))[0].message) is expected_action
