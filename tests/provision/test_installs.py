"""When setup runs a package manager or lifecycle scripts, and when it must not."""

import json
import os
import shutil

import pytest

from tests.provision.results import (
    commit_on_branch,
    get_finding_codes,
    is_ready,
    list_installs,
    read_version,
)
from tests.support import Checkout, require_program

LEFT_PACKAGE = '{"dependencies": {"left": "1.0.0"}}'


def test_custom_install_runs_on_a_new_copy_and_when_inputs_change(custom_app):
    custom_app.commit({"deps.txt": "2", "deps/added-by-hand": ""})
    worktree = custom_app.create_worktree("upgrade")
    assert (worktree / "deps/added-by-hand").exists()
    assert (worktree / "deps/version").read_text() == "2"
    assert worktree.run_json("setup")["ready"]
    assert list_installs(custom_app) == ["upgrade"]
    worktree.write_files({"deps.txt": "3"})
    assert not is_ready(custom_app, "upgrade")
    assert worktree.run_json("setup")["ready"]
    assert (worktree / "deps/version").read_text() == "3"


def test_failed_install_reports_its_output_and_is_retried(custom_app):
    commit_on_branch(custom_app, "fix", {"deps.txt": "broken"})
    result = custom_app.run_json("new", "fix")
    assert not result["ready"]
    assert "\n  broken\n" in result["findings"][0]["message"]
    worktree = Checkout(result["path"])
    worktree.commit({"deps.txt": "1"})
    assert not is_ready(custom_app, "fix")
    assert worktree.run_json("setup")["ready"]
    assert list_installs(custom_app) == ["fix", "fix"]


def test_unapproved_custom_install_does_not_run(custom_app):
    config = (custom_app / ".worktree-tools.toml").read_text()
    custom_app.commit({".worktree-tools.toml": config.replace("mkdir", "true; mkdir")})
    shutil.rmtree(custom_app / "deps")
    assert get_finding_codes(custom_app.run_json("new", "fix")) == {None: "untrusted"}
    assert list_installs(custom_app) == []


@pytest.mark.parametrize("root", [".", "test/fixture", "actions/deploy"])
def test_no_install_runs_where_git_tracks_dependencies(repo, root):
    package = json.loads(LEFT_PACKAGE) | {"scripts": {"postinstall": "touch ran"}}
    vendored_files = {f"{root}/node_modules/fake/package.json": '{"name": "fake"}'}
    repo.commit({".gitignore": "", f"{root}/package.json": json.dumps(package), **vendored_files})
    result = repo.run_wtt("new", "fix", "--json")
    assert "Installing" not in result.stderr
    assert "Running" not in result.stderr
    assert is_ready(repo, "fix")
    assert list(get_finding_codes(json.loads(result.stdout)).values()) == ["tracked"]


def test_partly_tracked_dependencies_that_work_in_the_source_are_not_ready(npm_app):
    npm_app.run_shell("touch node_modules/.keep; git add -f node_modules/.keep; git commit -m x")
    result = npm_app.run_json("new", "fix")
    assert get_finding_codes(result) == {"node_modules": "tracked", ".": "stale"}
    assert Checkout(result["path"]).run_git("status", "--porcelain") == ""


def test_no_install_runs_into_a_directory_that_is_not_ignored(repo):
    repo.commit({".gitignore": "", "package.json": LEFT_PACKAGE})
    result = repo.run_json("new", "fix")
    assert get_finding_codes(result) == {"node_modules": "not-ignored", ".": "stale"}


def test_missing_manager_is_named_in_the_finding(repo, tmp_path):
    repo.commit({"package.json": LEFT_PACKAGE})
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(require_program("git"))
    result = repo.run_json("new", "fix", env={"PATH": str(tmp_path / "bin")})
    assert not result["ready"]
    assert "exit 127" in result["findings"][0]["message"]
    assert "not found" in result["findings"][0]["message"]
    assert "add it to PATH" in result["findings"][0]["message"]


def test_declared_dependencies_without_lockfile_or_install_are_installed(npm_app):
    npm_app.run_shell("git rm package-lock.json; git commit -m x; rm -r node_modules")
    worktree = npm_app.create_worktree("fix")
    assert read_version(worktree) == "1.0.0"
    assert worktree.run_git("status", "--porcelain") == ""


def test_nested_locked_project_is_installed_if_new_and_otherwise_reported(npm_app):
    names = ("package.json", "package-lock.json")
    files = {name: (npm_app / name).read_text() for name in names}
    npm_app.commit({f"{root}/{n}": files[n] for root in ("docs", "examples/a") for n in names})
    commit_on_branch(npm_app, "fix", {f"apps/web/{name}": files[name] for name in names})
    result = npm_app.run_json("new", "fix")
    assert (result["ready"], get_finding_codes(result)) == (True, {"docs": "absent"})
    assert (Checkout(result["path"]) / "apps/web/node_modules/left").exists()


def test_lifecycle_scripts_generate_from_the_worktrees_own_commit(npm_app):
    package = json.loads((npm_app / "package.json").read_text())
    package["scripts"] = {"postinstall": "cat schema >>.env.generated; cp schema node_modules/x"}
    npm_app.commit({"package.json": json.dumps(package), "schema": "main"})
    commit_on_branch(npm_app, "fix", {"schema": "1"})
    worktree = npm_app.create_worktree("fix")
    worktree.run_wtt("setup")
    assert (worktree / ".env.generated").read_text() == "1"
    worktree.commit({"schema": "2"})
    worktree.run_wtt("setup")
    assert (worktree / "node_modules/x").read_text() == "2"


def test_package_added_by_hand_is_copied_and_is_not_stale(npm_app):
    npm_app.run("npm", "install", "--no-save", "extra")
    assert read_version(npm_app.create_worktree("fix"), "extra") == "1.0.0"
    assert is_ready(npm_app, "main")


def test_damaged_lockfile_is_named_and_left_unchanged(npm_app):
    commit_on_branch(npm_app, "fix", {"package-lock.json": "{"})
    result = npm_app.run_json("new", "fix")
    assert not result["ready"]
    assert "package-lock.json" in result["findings"][0]["message"]
    assert Checkout(result["path"]).run_git("status", "--porcelain") == ""


def test_copy_of_interrupted_install_is_replaced_by_an_install(npm_app):
    npm_app.run_shell("rm node_modules/.package-lock.json node_modules/left/index.js")
    assert read_version(npm_app.create_worktree("fix")) == "1.0.0"


def test_install_from_nothing_that_was_killed_is_started_again(npm_app, tmp_path):
    shutil.rmtree(npm_app / "node_modules")
    partial_install = """mkdir -p node_modules/left; cd node_modules/left
    echo '{"name": "left", "version": "1.0.0"}' >package.json; kill -9 $$"""
    npm_app.write_files({"../bin/npm": f"#!/bin/sh\n{partial_install}"})
    (tmp_path / "bin/npm").chmod(0o755)
    environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert not npm_app.run_json("new", "fix", env=environment)["ready"]
    assert read_version(npm_app.create_worktree("fix")) == "1.0.0"


def test_patch_that_fails_on_the_copy_is_applied_to_a_new_install(npm_app):
    script = "grep -q 1.0.0 node_modules/left/index.js && cp patches/* node_modules/left/index.js"
    package = json.loads((npm_app / "package.json").read_text())
    package["scripts"] = {"postinstall": f"{script} # patch-package"}
    npm_app.commit({"package.json": json.dumps(package), "patches/a.patch": "module.exports='new'"})
    npm_app.write_files({"node_modules/left/index.js": "module.exports = 'old'"})
    assert read_version(npm_app.create_worktree("fix")) == "new"


def test_install_method_has_pnpm_link_from_its_store(npm_app):
    require_program("pnpm")
    npm_app.run_shell("git rm package-lock.json; rm -r node_modules; pnpm install")
    npm_app.configure('[worktree]\nmethod = "install"')
    npm_app.write_files({"node_modules/added-by-hand": ""})
    result = npm_app.run_json("new", "fix")
    worktree = Checkout(result["path"])
    assert (result["ready"], result["placed"]) == (True, [])
    assert read_version(worktree) == "1.0.0"
    assert not (worktree / "node_modules/added-by-hand").exists()


def test_path_dependency_on_sibling_directory_resolves_or_is_reported(repo):
    manifest = '[package]\nname = "app"\n[dependencies]\nstore = { path = "../store/core" }\n'
    repo.write_files({"../store/core/Cargo.toml": "sibling"})
    repo.commit({"Cargo.toml": manifest})
    assert (repo.create_worktree("fix") / "../store/core/Cargo.toml").read_text() == "sibling"
    (repo / "../app-worktrees/store").unlink()
    (repo / "../app-worktrees/store").mkdir()
    result = repo.run_json("setup", "fix")
    assert get_finding_codes(result) == {"../store": "points-elsewhere"}


def test_update_that_was_killed_starts_from_nothing(npm_app, tmp_path):
    worktree = npm_app.create_worktree("fix")
    worktree.commit({".nvmrc": "26"})
    npm_app.write_files({"../bin/npm": "#!/bin/sh\nrm node_modules/left/index.js; kill -9 $$"})
    (tmp_path / "bin/npm").chmod(0o755)
    environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert not worktree.run_json("setup", env=environment)["ready"]
    assert worktree.run_json("setup")["ready"]
    assert read_version(worktree) == "1.0.0"


def test_update_without_network_keeps_the_packages_and_can_be_repeated(npm_app):
    worktree = npm_app.create_worktree("fix")
    worktree.run_shell("npm install --package-lock-only extra")
    result = worktree.run_json("setup", env={"npm_config_offline": "true"})
    assert "ENOTCACHED" in result["findings"][0]["message"]
    assert (result["ready"], read_version(worktree)) == (False, "1.0.0")
    assert worktree.run_json("setup")["ready"]
    assert read_version(worktree, "extra") == "1.0.0"


def test_merge_names_the_command_only_if_it_makes_the_main_checkout_stale(npm_app):
    npm_app.create_worktree("notes").commit({"notes": ""})
    upgrade = npm_app.create_worktree("upgrade")
    upgrade.run_shell("npm install extra; git commit -am upgrade")
    assert "stale" not in npm_app.run_json("merge", "notes")["results"][0]["message"]
    message = npm_app.run_json("merge", "upgrade")["results"][0]["message"]
    assert "are now stale. Run `npm install`." in message
