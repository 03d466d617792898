"""A regenerated lockfile keeps the versions that both sides chose, or the merge is refused."""

import pytest

from tests.merge.managers import Npm, write_dependencies


def write_open_ranges(checkout, manager, dependencies, dev_dependencies=None):
    """Write a manifest that allows every later version of `left`, and update the lockfile."""
    manifest = manager.format_manifest(dependencies, dev_dependencies)
    manifest = manifest.replace('"left": "', '"left": ">=').replace("left==", "left>=")
    checkout.write_files({manager.manifest: manifest})
    checkout.run_shell(manager.lock_command)


def has_upgrade(checkout, manager):
    return "left-2.0" in (checkout / manager.lockfile).read_text()


@pytest.fixture
def locked_project(unconfigured_project, manager):
    """`left` is locked at 1 although 2 is allowed, and any two lockfile changes conflict."""
    project = unconfigured_project
    write_dependencies(project, manager, {"left": 1})
    write_open_ranges(project, manager, {"left": 1})
    project.commit({".gitattributes": f"{manager.lockfile} merge=binary\n"})
    assert not has_upgrade(project, manager)
    return project


@pytest.mark.parametrize("is_upgrade_on_branch", [True, False])
def test_upgrade_in_lockfile_alone_is_kept(locked_project, manager, is_upgrade_on_branch):
    project, worktree = locked_project, locked_project.add_worktree("work")
    upgrading, adding = (worktree, project) if is_upgrade_on_branch else (project, worktree)
    upgrading.run_shell(f"{manager.upgrade_command} left; git commit -qam upgrade")
    write_open_ranges(adding, manager, {"left": 1}, {"extra": 1})
    adding.commit()
    assert "was regenerated" in project.merge_branches("work")[0]["message"]
    assert has_upgrade(project, manager)
    assert "extra" in (project / manager.lockfile).read_text()


@pytest.mark.parametrize("manager", [Npm], indirect=True)
def test_lockfile_changes_of_both_sides_are_refused_with_a_command(unconfigured_project, manager):
    project, dependencies = unconfigured_project, {"left": 1, "built": 1}
    write_dependencies(project, manager, dependencies)
    write_open_ranges(project, manager, dependencies)
    project.commit()
    worktree = project.add_worktree("work")

    def replace_in_lockfile(checkout, old, new):
        text = (checkout / manager.lockfile).read_text()
        checkout.commit({manager.lockfile: text.replace(old, new, 1)})

    worktree.run_shell(f"{manager.upgrade_command} left")
    replace_in_lockfile(worktree, '"name": "app"', '"name": "theirs"')
    replace_in_lockfile(project, '"name": "app"', '"name": "ours"')
    (result,) = project.merge_branches("work", status=1)
    assert result["reason"] == "conflict"
    assert "would lose a version" in result["message"]
    project.run_shell(result["message"].partition("To resolve it: ")[2].splitlines()[0])
    project.merge_branches("work")
    assert has_upgrade(project, manager)


@pytest.mark.parametrize("manager", [Npm], indirect=True)
def test_version_that_a_new_dependency_resolved_to_is_not_replaced(unconfigured_project, manager):
    project = unconfigured_project
    write_dependencies(project, manager, {}, {})
    project.commit({".gitattributes": f"{manager.lockfile} merge=binary\n"})
    worktree = project.add_worktree("work")
    write_open_ranges(worktree, manager, {"left": 1})
    worktree.commit()
    # The target adds the same range, but locks the earlier version.
    write_dependencies(project, manager, {"left": 1})
    write_open_ranges(project, manager, {"left": 1})
    project.commit()
    assert (has_upgrade(worktree, manager), has_upgrade(project, manager)) == (True, False)
    assert project.merge_for_reasons("work") == ["conflict"]
