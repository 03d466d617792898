import pytest

from tests.parallel.scenarios import commit_line, get_row, list_conflicts, list_subjects, run_sync


@pytest.fixture
def parent(repo):
    repo.configure('[merge]\nstrategy = "squash"\n')
    parent = repo.create_worktree("parent")
    commit_line(parent, 2, "parent 1")
    commit_line(parent, 2, "parent 2")
    return parent


@pytest.fixture
def child(repo, parent):
    """Changes the line that its parent changed, so that a wrong base causes a conflict."""
    child = repo.create_worktree("child", "--base", "parent")
    child.write_files({"child": ""})
    commit_line(child, 2, "child")
    return child


def test_list_diff_and_conflicts_compare_child_with_its_base(repo, parent, child):
    parent.commit({"review": ""})
    row = get_row(repo, "child")
    assert (row["base"], row["ahead"], row["behind"], row["conflicts"]) == ("parent", 1, 1, False)
    assert "-parent 2\n+child\n" in child.run_wtt("diff").stdout
    assert list_conflicts(repo) == set()
    commit_line(parent, 2, "parent 3")
    assert list_conflicts(repo) == {("child", "parent", "f", "conflict")}
    assert get_row(repo, "child")["conflicts"]


def test_sync_all_restacks_three_levels(repo, child):
    commit_line(repo.create_worktree("a-grandchild", "--base", "child"), 2, "grandchild")
    assert list_conflicts(repo) == set()
    commit_line(repo, 15, "main")
    assert set(run_sync(repo, "--all").values()) == {"rebase"}
    expected_subjects = ["parent 1", "parent 2", "child", "grandchild"]
    assert list_subjects(repo, "main..a-grandchild") == expected_subjects
    assert repo.run_git("rev-parse", "a-grandchild~2") == repo.run_git("rev-parse", "parent")


@pytest.mark.parametrize(
    "script",
    [
        "wtt merge parent",
        "wtt merge --keep parent",
        "git -C ../app-worktrees/parent commit -q --allow-empty -m x; "
        "(cd ../app-worktrees/parent; touch review; git add review; git commit -qm review); "
        "wtt merge parent",
        "git merge -q --squash parent; git commit -qm squash; "
        "git worktree remove ../app-worktrees/parent; git branch -D parent",
    ],
    ids=["cleaned", "kept", "extended", "deleted-by-hand"],
)
def test_sync_after_parent_is_squashed_moves_only_own_commits(repo, child, script):
    refusal = repo.run_json("merge", "child", status=1)["results"][0]
    assert refusal["reason"] == "base-unmerged"
    repo.run_shell(script)
    row = get_row(repo, "child")
    assert (row["base"], row["ahead"], row["conflicts"]) == ("main", 1, False)
    assert list_conflicts(repo) == set()
    assert run_sync(repo, "child") == {"child": "rebase"}
    assert list_subjects(repo, "main..child") == ["child"]
    child.run_wtt("undo")
    assert run_sync(repo, "child") == {"child": "rebase"}
    repo.run_wtt("merge", "child")
    assert (repo / "f").read_text().splitlines()[1] == "child"


def test_sync_merges_squashed_parent_into_pushed_child_without_conflict(repo, origin, child):
    child.run_git("push", "-q", "origin", "child")
    repo.run_wtt("merge", "parent")
    assert run_sync(child) == {"child": "merge"}
    commit_line(repo, 15, "later")
    assert run_sync(child) == {"child": "merge"}
    assert child.run_git("diff", "--numstat", "main", "--", "f") == "1\t1\tf"


def test_sync_follows_amended_and_renamed_parent(repo, parent, child):
    parent.run_shell("touch amended; git add -A; git commit -q --amend -m amended; git branch -m p")
    assert list_conflicts(repo) == set()
    assert run_sync(child) == {"child": "rebase"}
    assert list_subjects(repo, "main..child") == ["parent 1", "amended", "child"]


def test_sync_keeps_commit_that_was_moved_from_parent_to_child(repo, parent, monkeypatch):
    monkeypatch.setenv("GIT_AUTHOR_DATE", "@86400 +0000")  # As for commits within one second.
    parent.commit({"moved": ""}, "moved")
    child = repo.create_worktree("child", "--base", "parent")
    parent.run_git("reset", "-q", "--hard", "HEAD~")
    parent.commit({"later": ""})
    run_sync(child)
    assert list_subjects(repo, "parent..child") == ["moved"]


def test_sync_keeps_commits_of_parent_that_was_deleted_unmerged(repo, parent, child):
    repo.run_shell(f"git worktree remove {parent.path}; git branch -D parent")
    repo.commit({"later": ""})
    run_sync(child)
    assert list_subjects(repo, "main..child") == ["parent 1", "parent 2", "child"]


def test_stack_works_with_dots_capitals_and_invalid_utf_8_in_names(repo):
    parent = repo.create_worktree("Feat/é.v1{0}")
    child = repo.create_worktree("x\udcff.y", "--base", "Feat/é.v1{0}")
    child.commit({"child": ""})
    parent.commit({"parent": ""})
    run_sync(child)
    assert (child / "parent").exists()


@pytest.mark.parametrize("is_base_merged", [False, True])
def test_stack_recorded_by_earlier_release_keeps_its_own_commits(repo, is_base_merged):
    """Only git's config has the record. The base was amended, and no reflog shows that."""
    parent = repo.add_worktree("parent")
    base_commit = commit_line(parent, 2, "parent")
    commit_line(repo.add_worktree("child", "parent"), 15, "child")
    parent.run_shell("sed -i 2s/$/-amended/ f; git commit -qa --amend --no-edit")
    repo.run_git("reflog", "expire", "--expire=now", "parent")
    values = {"wttbasecommit": base_commit, "wttbase": "parent"}
    if is_base_merged:
        repo.run_shell("git merge -q --squash parent; git commit -qm squash")
        repo.run_shell(f"git worktree remove {parent.path}; git branch -qD parent")
        values["wttbasemerged"] = f"{base_commit} {repo.run_git('rev-parse', 'main')}"
    for name, value in values.items():
        repo.run_git("config", f"branch.child.{name}", value)
    row = get_row(repo, "child")
    expected_base = "main" if is_base_merged else "parent"
    assert (row["base"], row["ahead"], row["conflicts"]) == (expected_base, 1, False)
    assert run_sync(repo, "child") == {"child": "rebase"}
    assert list_subjects(repo, f"{expected_base}..child") == ["child"]


@pytest.mark.parametrize("strategy", ["squash", "rebase"])
@pytest.mark.parametrize("has_failing_branch", [False, True])
def test_merge_of_plain_stack_in_one_command_applies_removal(repo, strategy, has_failing_branch):
    """A failing branch splits the batch, so that the base is merged while the child waits."""
    repo.configure('[merge]\nchecks = ["test ! -e bad"]\n')
    repo.add_worktree("base").commit({"feature": "one", "debug": "trace"})
    child = repo.add_worktree("child", "base")
    child.run_git("rm", "-q", "debug")
    child.commit({"more": "two"})
    repo.add_worktree("failing").commit({"bad": ""})
    repo.commit({"later": ""})
    names = ["base", "failing", "child"] if has_failing_branch else ["base", "child"]
    repo.run_wtt("merge", "--strategy", strategy, *names, status=int(has_failing_branch))
    assert (repo / "more").exists()
    assert not (repo / "debug").exists()


def test_merge_of_plain_stack_with_rebased_base_applies_removal(repo):
    base = repo.add_worktree("base")
    base.commit({"feature": "one", "debug": "trace"})
    child = repo.add_worktree("child", "base")
    child.run_git("rm", "-q", "debug")
    child.commit({"more": "two"})
    repo.commit({"later": ""})
    base.run_git("rebase", "-q", "main")
    repo.run_wtt("merge", "base", "child")
    assert (repo / "more").exists()
    assert not (repo / "debug").exists()
