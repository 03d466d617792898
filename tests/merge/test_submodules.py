import shutil

import pytest

from tests.support import Checkout


@pytest.fixture
def library(project, tmp_path):
    """The repository of the submodule `library`, which is one commit ahead of the pin."""
    library = Checkout.init(tmp_path / "library")
    project.run_git("config", "--global", "protocol.file.allow", "always")
    project.run_git("submodule", "add", "-q", library, "library")
    project.commit()
    library.commit({"new": ""})
    return library


def test_submodule_of_target_follows_landed_pin(project, library):
    worktree = project.add_worktree("pin")
    worktree.run_git("submodule", "update", "--init", "--remote")
    worktree.commit()
    project.create_branch("good")
    assert project.merge_for_reasons("pin") + project.merge_for_reasons("good") == [None, None]
    assert (project / "library/new").exists()


def test_submodule_added_by_branch_is_checked_and_populated(project, library):
    project.configure_commands("test -e second/new")
    worktree = project.add_worktree("add")
    worktree.run_git("submodule", "add", "-q", library, "second")
    worktree.commit()
    project.run_git("config", "--remove-section", "submodule.second")
    assert project.merge_for_reasons("add") == [None]
    assert (project / "second/new").exists()


def test_undeclared_gitlink_is_checked_as_empty_directory(project, library):
    project.run_git("update-index", "--add", "--cacheinfo", f"160000,{project.get_tip()},stray")
    (project / "stray").mkdir()
    project.configure_commands(
        "test ! -e stray/file && test ! -e library/file", "touch stray/file library/file"
    )
    for name in ("one", "two"):
        project.create_branch(name)
        assert project.merge_for_reasons(name) == [None]


class TestObjectsOfTheMainCheckout:
    @pytest.fixture(autouse=True)
    def add_nested_submodule(self, any_git, project, library, tmp_path):
        """`library` has the submodule `deep/inner`, and neither remote can be reached."""
        inner = Checkout.init(tmp_path / "inner")
        library.run_git("submodule", "add", "-q", inner, "deep/inner")
        library.commit()
        project.run_git("submodule", "update", "--init", "--remote", "--recursive")
        project.configure_commands("test -e library/deep/inner/README")
        for remote in (library, inner):
            remote.path.rename(f"{remote.path}-offline")

    def test_task_and_check_need_no_remote(self, project, library):
        worktree = project.create_worktree("task")
        assert (worktree / "library/deep/inner/README").exists()
        assert worktree.run_git("status", "--porcelain") == ""
        assert worktree.run_git("-C", "library", "remote", "get-url", "origin") == str(library.path)
        worktree.commit({"file": ""})
        assert project.merge_for_reasons("task") == [None]
        assert not worktree.path.exists()

    def test_source_needs_no_remote_named_origin(self, project, library):
        project.run_git("-C", "library", "remote", "rename", "origin", "upstream")
        worktree = project.create_worktree("task")
        assert worktree.run_git("-C", "library", "remote", "get-url", "origin") == str(library.path)

    def test_copy_has_remote_refs_only_and_outlives_its_source(self, project):
        project.run_git("-C", "library", "branch", "private")
        copy = Checkout(project.create_worktree("task") / "library")
        shutil.rmtree(project / ".git/modules")
        assert copy.run_git("for-each-ref", "refs/heads") == ""
        assert copy.run_git("rev-parse", "origin/main") == copy.run_git("rev-parse", "HEAD")
        assert (
            copy.run_git("symbolic-ref", "refs/remotes/origin/HEAD") == "refs/remotes/origin/main"
        )
        copy.run_git("fsck", "--connectivity-only")

    def test_sync_takes_a_new_pin_from_the_main_checkout(self, project):
        worktree = project.create_worktree("task")
        Checkout(project / "library").commit({"later": ""})
        project.commit()
        result = project.run_wtt("sync", "task")
        assert (worktree / "library/later").exists(), result.stdout

    def test_missing_pin_is_a_finding_until_the_remote_can_be_reached(self, project, library):
        offline_library = Checkout(f"{library.path}-offline")
        pin = offline_library.commit({"later": ""})
        project.run_git("update-index", "--cacheinfo", f"160000,{pin},library")
        project.run_git("commit", "-m", "pin")
        result = project.run_json("new", "task", status=None)
        assert (result["ready"], result["findings"][0]["code"]) == (False, "setup-failed")
        offline_library.path.rename(library.path)
        assert project.run_json("setup", "task")["ready"]
        assert (Checkout(result["path"]) / "library/later").exists()
