"""The checks see the dependencies that the merged tree declares, and no others."""

import pytest

from tests.merge.managers import Npm, write_dependencies


def test_undeclared_package_is_named_and_available_only_in_copy_mode(installed_project, manager):
    project = installed_project
    project.run_shell(manager.manual_install_command)
    project.create_branch("work", {"test.sh": manager.format_import("extra")})
    (result,) = project.merge_branches("work", status=1)
    assert result["reason"] == "checks-failed"
    assert "does not declare: extra." in result["message"]
    project.configure_commands("sh -e test.sh", merge_toml='dependencies = "copy"')
    assert project.merge_branches("work")[0]["merged"]


@pytest.mark.parametrize("manager", [Npm], indirect=True)
def test_root_inside_main_checkout_does_not_expose_its_packages(installed_project, manager):
    project = installed_project
    project.run_shell(manager.manual_install_command)
    project.create_branch("work", {"test.sh": manager.format_import("extra")})
    local_config = project / ".git/worktree-tools/config.toml"
    local_config.write_text('worktree.root = ".worktrees"\nmerge.dependencies = "copy"')
    assert project.merge_for_reasons("--dry-run", "work") == [None]
    assert (project / ".worktrees/_merge-check").exists()
    local_config.write_text('worktree.root = ".worktrees"')
    assert project.merge_for_reasons("work") == ["checks-failed"]
    assert not (project / ".worktrees/_merge-check").exists()


def test_manifest_that_lockfile_does_not_match_is_not_ready(installed_project, manager):
    installed_project.create_branch(
        "work", {manager.manifest: manager.format_manifest({"left": 2})}
    )
    (result,) = installed_project.merge_branches("work", status=1)
    assert (result["reason"], result["target_failing"]) == ("not-ready", False)
    assert manager.lockfile in result["message"]


@pytest.mark.parametrize("strategy", ["merge", "rebase"])
def test_conflict_only_in_lockfile_is_regenerated(installed_project, manager, strategy):
    project = installed_project
    worktree = project.add_worktree("work")
    write_dependencies(worktree, manager, {"left": 1}, {"extra": 1})
    imports = [manager.format_import("extra"), manager.format_import("left", 2)]
    worktree.commit({"test.sh": "\n".join(imports)})
    write_dependencies(project, manager, {"left": 2})
    project.commit({".gitattributes": f"{manager.lockfile} merge=binary\n"})
    (result,) = project.merge_branches("--strategy", strategy, "work")
    assert f"A conflict in {manager.lockfile} was regenerated" in result["message"]
    assert "extra" in (project / manager.lockfile).read_text()


def test_conflict_in_manifest_and_lockfile_is_refused(installed_project, manager):
    project = installed_project
    project.create_branch("work", {manager.manifest: "theirs", manager.lockfile: "theirs"})
    project.commit({manager.manifest: "ours", manager.lockfile: "ours"})
    assert project.merge_for_reasons("work") == ["conflict"]
    assert not project.check_worktree.exists()


@pytest.mark.parametrize("manager", [Npm], indirect=True)
def test_postinstall_runs_for_each_tree_and_its_output_is_not_kept(installed_project, manager):
    project = installed_project
    project.run("npm", "pkg", "set", "scripts.postinstall=sh generate.sh")
    project.run_shell(f"{manager.lock_command} --ignore-scripts")
    project.commit({"generate.sh": ""})
    uses_client = {"test.sh": "test -e node_modules/.client"}
    project.create_branch("generates", uses_client | {"generate.sh": "touch node_modules/.client"})
    project.create_branch("forgets", uses_client)
    assert project.merge_for_reasons("--dry-run", "generates") == [None]
    assert project.merge_for_reasons("forgets") == ["checks-failed"]
    assert project.merge_for_reasons("generates") == [None]
