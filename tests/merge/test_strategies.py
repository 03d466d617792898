"""`--strategy`, `--message`, `--keep`, the commit-msg hook and stacks."""

import pytest


def list_subjects(project, start):
    return project.run_git("log", "--reverse", "--format=%s", f"{start}..main").splitlines()


def test_rebase_keeps_authors_and_messages_in_linear_history(project):
    worktree = project.create_worktree("work")
    worktree.write_files({"a": ""})
    worktree.run_shell("git add a; git commit -qm 'Add a' --author 'Author <a@example.invalid>'")
    worktree.commit({"b": ""}, "Add b")
    project.create_branch("right")
    start = project.commit({"left": ""})
    reasons = project.merge_for_reasons("--strategy", "rebase", "work", "right")
    assert reasons == [None, "checks-failed"]
    log = project.run_git("log", "--reverse", "--format=%an: %s", f"{start}..main")
    assert log.splitlines() == ["Author: Add a", "Test: Add b"]
    assert not worktree.path.exists()


def test_rebase_of_up_to_date_branch_keeps_its_commits(unconfigured_project):
    project = unconfigured_project.configure_check('strategy = "rebase"')
    tip = project.create_branch("good")
    assert project.merge_branches("good")[0]["commit"] == tip == project.get_tip()


def test_rebase_conflict_suggests_git_rebase(project):
    project.create_branch("work", {"README": "theirs"})
    project.commit({"README": "ours"})
    (result,) = project.merge_branches("--strategy", "rebase", "work", status=1)
    assert result["reason"] == "conflict"
    assert "git rebase main" in result["message"]


@pytest.mark.parametrize("has_change_in_merge", [False, True])
def test_rebase_drops_merge_commit_only_if_it_has_no_own_change(project, has_change_in_merge):
    worktree = project.add_worktree("work")
    worktree.commit({"a": ""}, "Add a")
    start = project.commit({"b": ""})
    worktree.run_git("merge", "--no-commit", "main")
    worktree.commit({"adaptation": ""} if has_change_in_merge else {})
    reasons = project.merge_for_reasons("--strategy", "rebase", "work")
    expected = (["conflict"], []) if has_change_in_merge else ([None], ["Add a"])
    assert (reasons, list_subjects(project, start)) == expected


def test_message_is_committed_literally(project):
    project.create_branch("good")
    project.merge_branches("--strategy", "squash", "-m", "# é $(id)", "-m", "Body", "good")
    assert project.run_git("log", "-1", "--format=%B") == "# é $(id)\n\nBody"
    assert not project.run_git("rev-list", "--merges", "main")


@pytest.mark.parametrize(
    "args", [("-m", " ", "a"), ("-m", "Text", "a", "b"), ("-m", "Text", "--strategy=rebase", "a")]
)
def test_message_that_cannot_apply_is_an_error(project, args):
    project.create_branch("a")
    project.create_branch("b")
    state = project.read_state()
    assert project.run_json("merge", *args, status=None)["error"]["code"] == "usage"
    assert project.read_state() == state


def test_commit_msg_hook_rejects_and_edits_messages(project):
    hook = '#!/bin/sh\ngrep -q ^feat: "$1" || { echo no type; exit 1; }\necho "Id: 1" >> "$1"\n'
    project.create_branch("good")
    project.write_files({".git/hooks/commit-msg": hook})
    (project / ".git/hooks/commit-msg").chmod(0o755)
    (result,) = project.merge_branches("good", status=1)
    assert "no type" in result["message"]
    assert not project.list_check_runs()
    project.merge_branches("-m", "feat: good", "good")
    assert project.run_git("log", "-1", "--format=%B") == "feat: good\nId: 1"


def test_kept_worktree_survives_later_merges_until_clean(project):
    worktree = project.create_worktree("work")
    worktree.commit({"work": ""})
    project.merge_branches("--keep", "work")
    project.create_branch("good")
    project.merge_branches("good")
    assert worktree.path.exists()
    project.run_wtt("clean")
    assert not worktree.path.exists()


def test_refusal_neither_sets_nor_clears_keep(project):
    kept, refused = project.create_worktree("kept"), project.create_worktree("refused")
    kept.commit({"kept": ""})
    refused.commit({"left": ""})
    project.commit({"right": ""})
    project.merge_branches("--keep", "kept")
    assert project.merge_for_reasons("kept") == ["nothing-to-merge"]
    assert project.merge_for_reasons("--keep", "refused") == ["checks-failed"]
    project.run_shell("git rm -q right; git commit -qm fix; git merge -q --no-edit refused")
    project.create_branch("good")
    project.merge_branches("good")
    assert (kept.path.exists(), refused.path.exists()) == (True, False)


@pytest.mark.parametrize("strategy", ["merge", "squash", "rebase"])
def test_only_later_commits_are_merged_after_a_squash_with_keep(project, strategy):
    worktree = project.create_worktree("work")
    worktree.commit({"debug": "", "shared": "1\n"})
    project.merge_branches("--keep", "--strategy", "squash", "work")
    assert project.merge_for_reasons("--strategy", strategy, "work") == ["nothing-to-merge"]
    (worktree / "debug").unlink()
    worktree.commit({"shared": "2\n"})
    project.merge_branches("--strategy", strategy, "work")
    assert (project / "shared").read_text() == "2\n"
    assert "debug" not in project.list_files()


def test_commit_that_target_has_rewritten_is_not_merged_again(project):
    project.commit({"feature": "", "secret": ""})
    project.create_worktree("work").commit({"work": ""})
    project.run_shell("git rm -q secret; git commit -q --amend --no-edit")
    assert project.merge_for_reasons("work") == ["conflict"]
    project.merge_branches("--strategy", "squash", "work")
    assert {"work", "secret"} & project.list_files() == {"work"}


def create_stack(project, parent_files):
    parent = project.create_worktree("parent")
    parent.commit({"shared": "1\n"}, "First")
    parent.commit({"shared": "2\n", **parent_files}, "Second")
    project.create_worktree("child", "--base", "parent").commit({"shared": "3\n"}, "Child")
    return project.commit({"unrelated": ""})


@pytest.mark.parametrize(
    ("strategy", "expected_subjects"),
    [("squash", ["First", "Child"]), ("rebase", ["First", "Second", "Child"])],
)
def test_stacked_branch_lands_after_its_base_in_any_order(project, strategy, expected_subjects):
    start = create_stack(project, {})
    assert project.merge_for_reasons("child") == ["base-unmerged"]
    results = project.merge_branches("--strategy", strategy, "child", "parent")
    assert [result["branch"] for result in results] == ["child", "parent"]
    assert list_subjects(project, start) == expected_subjects


def test_stacked_branch_merges_after_squash_of_its_base(project):
    create_stack(project, {})
    project.merge_branches("--strategy", "squash", "parent")
    project.merge_branches("child")
    assert (project / "shared").read_text() == "3\n"


def test_stacked_branch_is_refused_with_its_base(project):
    create_stack(project, {"bad": ""})
    assert project.merge_for_reasons("parent", "child") == ["checks-failed", "base-unmerged"]
