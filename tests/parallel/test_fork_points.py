"""Every command agrees on a branch's own commits after its history has been disturbed."""

import pytest

from tests.parallel.scenarios import commit_line, get_row, list_conflicts, list_subjects, run_sync


def list_changed_files(checkout):
    return [item["path"] for item in checkout.run_json("diff")["files"]]


@pytest.mark.parametrize(
    "script",
    [
        "git reset -q --hard HEAD~; git push -qf",
        "git reset -q --hard HEAD~; git commit -q --allow-empty -m x; git push -qf",
        "git rm -q secret; git commit -q --amend -m clean",
        "git reset -q --hard HEAD~; git push -qf; git reflog expire --expire=now main origin/main",
    ],
    ids=["reset", "replaced", "amended-locally", "reflogs-expired"],
)
def test_commit_that_target_dropped_is_not_own(repo, origin, script):
    repo.commit({"secret": "key\n", "public": "text\n"})
    if "push" in script:
        repo.run_git("push", "-q")
    worktree = repo.create_worktree("task")
    worktree.commit({"own": ""}, "own")
    repo.run_shell(script)
    assert (list_changed_files(worktree), get_row(repo, "task")["ahead"]) == (["own"], 1)
    assert repo.run_json("push", "task", status=1)["reason"] == "conflict"
    assert run_sync(worktree) == {"task": "rebase"}
    assert list_subjects(repo, "main..task") == ["own"]
    assert not (worktree / "secret").exists()


@pytest.mark.parametrize("is_kept", [True, False])
def test_commit_that_local_target_lost_is_neither_dropped_nor_merged_unasked(repo, is_kept):
    commit = repo.commit({"disputed": ""}, "disputed")
    worktree = repo.create_worktree("task")
    worktree.commit({"own": ""}, "own")
    repo.run_git("reset", "-q", "--hard", "HEAD~")
    repo.commit({"later": ""})
    result = worktree.run_json("sync", status=1)["results"][0]
    assert (result["reason"], commit[:12] in result["message"]) == ("conflict", True)
    assert repo.run_json("merge", "task", status=1)["results"][0]["reason"] == "conflict"
    worktree.run_shell(result["message"].split("`")[3 if is_kept else 1])
    repo.run_wtt("merge", "task")
    assert (repo / "disputed").exists() == is_kept


def test_commit_moved_from_target_by_switch_and_reset_is_own(repo, origin):
    repo.commit({"moved": ""})
    repo.run_shell("git switch -qc task; git branch -f main origin/main")
    repo.commit({"own": ""})
    assert list_changed_files(repo) == ["moved", "own"]
    assert repo.run_json("push")["pushed"]


def test_commits_are_own_again_after_their_fast_forward_is_force_pushed_away(repo, origin):
    worktree = repo.create_worktree("task")
    worktree.commit({"own": ""}, "own")
    repo.run_shell("wtt merge --keep --strategy rebase task; git push -q")
    repo.run_shell("git reset -q --hard HEAD~; git commit -q --allow-empty -m x; git push -qf")
    assert run_sync(worktree) == {"task": "rebase"}
    assert list_subjects(repo, "main..task") == ["own"]


@pytest.mark.parametrize(
    "script",
    [
        "wtt merge --keep --strategy squash task",
        "WTT_SKIP=1; export WTT_SKIP; git merge -q --squash task; git commit -qm squash",
        "git cherry-pick ..task",
    ],
    ids=["keep", "plain-squash", "cherry-pick"],
)
def test_only_commits_after_a_merged_prefix_are_own(repo, script):
    worktree = repo.create_worktree("task")
    commit_line(worktree, 2, "feature")
    worktree.commit({"debug": "print\n"})
    repo.commit({"other": ""})
    repo.run_shell(script)
    (worktree / "debug").unlink()
    worktree.commit(message="Remove debug")
    row = get_row(repo, "task")
    assert (row["ahead"], row["landed"], row["kept"]) == (1, False, "unmerged")
    assert (list_changed_files(worktree), list_conflicts(repo)) == (["debug"], set())
    repo.run_wtt("merge", "task")
    assert not (repo / "debug").exists()
    assert not worktree.path.exists()


@pytest.mark.parametrize("is_recorded", [True, False])
def test_stacked_branch_that_takes_back_a_line_of_its_squashed_base_is_kept(repo, is_recorded):
    parent = repo.create_worktree("parent")
    commit_line(parent, 2, "debug")
    commit_line(parent, 15, "feature")
    if is_recorded:
        child = repo.create_worktree("child", "--base", "parent")
    else:
        child = repo.add_worktree("child", "parent")
    commit_line(child, 2, "2")
    repo.run_wtt("merge", "--strategy", "squash", "parent")
    assert [item["reason"] for item in repo.run_json("clean")["kept"]] == ["unmerged"]
    repo.run_wtt("merge", "child")
    assert (repo / "f").read_text().split()[1:15:13] == ["2", "feature"]


@pytest.mark.parametrize(
    ("command", "is_inside"),
    [
        ("git history reword HEAD~", True),
        ("git history drop HEAD~", True),
        ("git replay --onto main main..task", False),
    ],
)
def test_branch_rewritten_by_history_or_replay_is_cleaned_once_merged(
    new_git, repo, command, is_inside
):
    worktree = repo.create_worktree("task")
    worktree.commit({"first": "1"})
    worktree.commit({"second": "2"})
    repo.commit()
    (worktree if is_inside else repo).run_shell(command, env={"GIT_EDITOR": "sed -i 1s/^/x/"})
    repo.run_shell("git merge -q --squash task; git commit -qm squash", env={"WTT_SKIP": "1"})
    assert [item["branch"] for item in repo.run_json("clean")["removed"]] == ["task"]


def test_pull_request_workflow_leaves_out_unpushed_commit_of_local_target(repo, origin):
    repo.configure('[policy]\nworkflow = "pull-request"\n')
    repo.run_git("push", "-q")
    repo.commit({"stray": ""})
    assert not (repo.create_worktree("new") / "stray").exists()
    worktree = repo.add_worktree("task")
    worktree.commit({"own": ""}, "own")
    assert worktree.run_json("push", status=1)["reason"] == "base-unmerged"
    assert run_sync(worktree) == {"task": "rebase"}
    worktree.run_wtt("push")
    assert list_subjects(origin, "main..task") == ["own"]


def test_sync_does_not_merge_dropped_commit_back_into_pushed_branch(repo, origin):
    repo.commit({"secret": ""})
    repo.run_git("push", "-q")
    worktree = repo.add_worktree("task")
    worktree.commit({"own": ""}, "own")
    repo.run_shell("git push -q origin task; git reset -q --hard HEAD~; git push -qf")
    result = worktree.run_json("sync", status=1)["results"][0]
    assert result["reason"] == "conflict"
    worktree.run_shell(result["message"].partition("To resolve that: ")[2])
    assert list_subjects(repo, "main..task") == ["own"]


def test_merge_commit_that_a_rebase_of_the_target_flattened_is_not_own(repo):
    upstream = repo.add_worktree("upstream")
    upstream.commit({"upstream": "1"})
    repo.add_worktree("first").commit({"first": "2"})
    repo.run_git("merge", "-q", "--no-ff", "first", env={"GIT_AUTHOR_DATE": "@86400 +0000"})
    worktree = repo.create_worktree("task")
    worktree.commit({"own": "3"}, "own")
    repo.run_git("rebase", "-q", "upstream")
    assert run_sync(worktree) == {"task": "rebase"}
    assert list_subjects(repo, "main..task") == ["own"]
