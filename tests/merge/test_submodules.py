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
