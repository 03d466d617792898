import time

import pytest

from tests.support import Checkout
from worktree_tools.git.index import list_index_entries
from worktree_tools.git.runner import Git, GitError, GitTimeoutError
from worktree_tools.repository import find_repository


@pytest.mark.parametrize("mode", ["LITERAL", "GLOB", "NOGLOB", "ICASE"])
def test_inherited_pathspec_mode_does_not_change_results(repo, monkeypatch, mode):
    repo.commit({"a/b.txt": "", "a/C.TXT": ""})
    monkeypatch.setenv(f"GIT_{mode}_PATHSPECS", "1")
    entries = list_index_entries(Git.for_work_tree(repo.path), "*.txt")
    assert [entry.path for entry in entries] == ["a/b.txt"]


def test_hooks_work_under_literal_pathspecs_option(repo, tmp_path):
    repo.write_files({"node_modules/dep/index.js": ""})
    repo.configure('[worktree]\ncopy = ["node_modules"]\n[merge]\nchecks = ["test ! -e BAD"]\n')
    repo.run_wtt("install")
    repo.run_git("--literal-pathspecs", "worktree", "add", "-q", tmp_path / "task")
    assert (tmp_path / "task/node_modules/dep/index.js").exists()
    Checkout(tmp_path / "task").commit({"good": ""})
    repo.run_git("--literal-pathspecs", "merge", "-q", "task")
    assert (repo / "good").exists()


def test_main_loop_works_with_explicit_bare_repository_setting(any_git, repo):
    repo.run_git("config", "--global", "safe.bareRepository", "explicit")
    repo.configure('[merge]\nchecks = ["true"]\n')
    repo.run_wtt("install")
    worktree = repo.create_worktree("task")
    worktree.commit({"file": ""})
    repo.run_wtt("merge", "task")
    assert (repo / "file").exists()
    assert not worktree.path.exists()
    repo.run_wtt("restore", "task")
    assert (worktree / "file").exists()
    assert find_repository(repo / ".git").common_directory == repo / ".git"


def test_explicit_bare_repository_setting_still_refuses_embedded_repository(repo):
    repo.run_git("init", "-q", "--bare", "embedded")
    repo.run_git("config", "--global", "safe.bareRepository", "explicit")
    error = Checkout(repo / "embedded").run_json("list", status=1)["error"]
    assert error["code"] == "no-repository"


def test_work_tree_without_gitfile_does_not_use_enclosing_repository(repo):
    (repo / "inner").mkdir()
    with pytest.raises(GitError):
        Git.for_work_tree(repo / "inner").run("status")


def test_timeout_terminates_git_whose_child_holds_the_pipes(repo):
    start_time = time.monotonic()
    with pytest.raises(GitTimeoutError):
        Git(repo / ".git").run("-c", "alias.hang=!sleep 20", "hang", timeout=0.2)
    assert time.monotonic() - start_time < 15


def test_temporary_index_leaves_real_index_unchanged(repo):
    repo.write_files({"new": ""})
    with Git.for_work_tree(repo.path).temporary_index(copy_from=repo / ".git/index") as git:
        git.run("add", "new")
        assert git.run("ls-files").lines == [".gitignore", "README", "new"]
    assert repo.run_git("status", "--porcelain") == "?? new"
