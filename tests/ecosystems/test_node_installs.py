"""Patches, lifecycle scripts and store layouts, with real Node package managers."""

import json
import os

import pytest

from tests.ecosystems.helpers import (
    assert_gate_separates_branches,
    commit_on_branch,
    create_ready_worktree,
    detect_project,
    find_reference,
    find_stale_reason,
    list_files_referring_to,
)
from tests.support import Checkout, require_program
from worktree_tools.ecosystems.directories import find_reproducible_paths

DEPENDENCIES = {"left": "1.0.0", "@scope/tool": "1.0.0"}
CHECK = "node -e \"process.exit(require('left') === '1.0.0' ? 0 : 1)\""
BREAK_PACKAGE = "echo \"module.exports = 'patched';\" >>"
PATCH_COMMANDS = {
    manager: f"{manager} {start}; {BREAK_PACKAGE}{path}/index.js; {manager} {finish} {path}"
    for manager, start, finish, path in (
        ("npm", "patch add left --edit-dir ../edit", "patch commit", "../edit"),
        ("pnpm", "patch left --edit-dir ../edit", "patch-commit", "../edit"),
        ("bun", "patch left", "patch --commit", "node_modules/left"),
    )
}


@pytest.fixture
def install_project(repo, registry):
    def install(manager, files=None, scripts=None):
        require_program(manager)
        package = {"name": "app", "scripts": {"test": CHECK, **(scripts or {})}}
        settings = f"registry={registry}\naudit=false\nupdate-notifier=false\n"
        files = {".npmrc": "", ".yarnrc": f'registry "{registry}"\n', **(files or {})}
        repo.write_files({"package.json": json.dumps(package | {"dependencies": DEPENDENCIES})})
        repo.write_files(files | {".npmrc": settings + files[".npmrc"]})
        repo.run(manager, "install")
        repo.commit()

    return install


@pytest.mark.parametrize("manager", PATCH_COMMANDS)
def test_branch_that_only_adds_patch_is_set_up_and_checked_patched(repo, install_project, manager):
    install_project(manager)
    repo.configure(f'[merge]\nchecks = ["{manager} run test"]')
    assert_gate_separates_branches(repo, {}, script=f"{manager} install; {PATCH_COMMANDS[manager]}")
    worktree = create_ready_worktree(repo, "broken")  # It copies the merge's reference install.
    assert worktree.run("node", "-p", "require('left')").stdout == "patched\n"
    # The main checkout has the patch in its files, but has not installed it.
    repo.run_shell("git checkout -q broken -- .")
    assert find_stale_reason(repo)


@pytest.mark.parametrize(
    ("manager", "files"),
    [
        ("npm", {".npmrc": "install-strategy=linked\n"}),
        ("pnpm", {"pnpm-workspace.yaml": "enableGlobalVirtualStore: true\n"}),
        ("pnpm", {"pnpm-workspace.yaml": "nodeLinker: hoisted\n"}),
        ("bun", {"bunfig.toml": '[install]\nlinker = "isolated"\nglobalStore = true\n'}),
    ],
    ids=["npm-linked", "pnpm-global", "pnpm-hoisted", "bun-global"],
)
def test_store_layout_is_copied_without_install(repo, install_project, manager, files):
    install_project(manager, files)
    repo.configure('[worktree]\nroot = "../deeper/worktrees"')
    assert find_stale_reason(repo) is None
    worktree = create_ready_worktree(repo, "task")
    worktree.run_shell(f"{CHECK}; node_modules/.bin/tool")
    assert list_files_referring_to(worktree, repo) == []
    worktree.run_shell(detect_project(worktree).build_update_command())
    worktree.run_shell(f"{CHECK}; node_modules/.bin/tool")


@pytest.mark.parametrize("release", ["pnpm@11", None])
def test_first_pnpm_test_does_not_reinstall(repo, install_project, use_release, release):
    if release:
        use_release(release)
    files = {"pnpm-workspace.yaml": "packages: []\n", ".pnpmfile.cjs": "module.exports = {};\n"}
    install_project("pnpm", files)
    repo.run_shell(PATCH_COMMANDS["pnpm"].replace("patched", "1.0.0"))
    repo.commit()
    worktree = create_ready_worktree(repo, "task")
    worktree.run("pnpm", "--config.verify-deps-before-run=error", "test")


def test_single_quoted_pnpm_shim_is_detected_and_relocated(repo, install_project, use_release):
    use_release("pnpm@11")
    install_project("pnpm")
    assert "NODE_PATH='" in (repo / "node_modules/.bin/tool").read_text()
    worktree = Checkout(repo.path.with_name("it's a $path"))
    repo.run_git("worktree", "add", "-qb", "task", worktree)
    worktree.run("cp", "-a", repo / "node_modules", ".")
    assert "loads packages from" in find_reference(worktree, "node_modules")
    assert worktree.run_json("setup")["ready"]
    (worktree / "node_modules/@scope/tool/index.js").unlink()
    worktree.write_files(
        {"node_modules/@scope/tool/index.js": "console.log(process.env.NODE_PATH)"}
    )
    paths = worktree.run_shell("unset NODE_PATH; node_modules/.bin/tool").stdout.strip().split(":")
    assert all(path.startswith(f"{worktree.path}/") for path in paths), paths


@pytest.mark.parametrize(
    ("release", "expected"), [("npm@11", "npm-shrinkwrap.json"), (None, "package-lock.json")]
)
def test_shrinkwrap_is_used_only_if_installed_npm_reads_it(repo, use_release, release, expected):
    if release:
        use_release(release)
    repo.commit(dict.fromkeys(("package.json", "package-lock.json", "npm-shrinkwrap.json"), "{}"))
    assert detect_project(repo).lockfile == expected


@pytest.mark.parametrize("manager", ["npm", "npm@11", "pnpm", "yarn", "bun"])
def test_lifecycle_command_runs_each_own_script_once(repo, install_project, use_release, manager):
    if "@" in manager:
        use_release(manager)
    names = ["preinstall", "install", "postinstall", "prepare"]
    install_project(manager.partition("@")[0], scripts={n: f"echo {n} >>.env.log" for n in names})
    worktree = repo.add_worktree("task")
    project, log = detect_project(worktree, repo), worktree / ".env.log"
    with project.defer_own_scripts():
        worktree.run_shell(project.build_clean_install_command())
    assert not log.exists()
    assert worktree.run_git("status", "--porcelain") == ""
    worktree.run_shell(project.build_lifecycle_command())
    assert log.read_text().split() == names
    assert project.find_stale_reason() is None


@pytest.mark.parametrize("manager", ["npm", "pnpm"])
def test_dependency_scripts_run_in_clean_install_and_after_node_version_change(
    repo, install_project, manager
):
    install_project(manager, {"pnpm-workspace.yaml": "allowBuilds: {built: true}\n"})
    package = {"scripts": {"postinstall": "false"}, "dependencies": {"built": "1.0.0"}}
    repo.write_files({"package.json": json.dumps(package | {"allowScripts": {"built": True}})})
    project = detect_project(repo)
    repo.run_shell(f"rm -r node_modules; {project.build_lock_command()}")
    with project.defer_own_scripts():
        repo.run_shell(project.build_clean_install_command())
    assert (repo / "node_modules/built/output").exists()

    (repo / "node_modules/built/output").unlink()
    repo.commit({"package.json": (repo / "package.json").read_text().replace('"false"', '"true"')})
    commit_on_branch(repo, "task", {".nvmrc": "26\n"})
    worktree = create_ready_worktree(repo, "task", expect_install=True)
    assert (worktree / "node_modules/built/output").exists()


@pytest.mark.parametrize("manager", ["npm", "bun"])
def test_package_installed_without_saving_is_stale_unless_allowed(repo, install_project, manager):
    install_project(manager)
    repo.run(manager, "install", "--no-save", "extra")
    assert "extra is installed but" in find_stale_reason(repo)
    assert detect_project(repo).find_stale_reason(allow_undeclared=True) is None


@pytest.mark.parametrize("manager", ["npm", "pnpm", "yarn", "bun"])
def test_cache_proves_nothing_for_version_that_is_not_locked(repo, install_project, manager):
    install_project(manager)
    repo.run_shell(f"{manager} add left@2.0.0; git checkout -q .")
    modules = repo / "node_modules"
    path = os.path.relpath((modules / "left/index.js").resolve(), modules)
    assert "2.0.0" in (modules / path).read_text()
    assert find_reproducible_paths(modules, [path]) == set()


def test_proposed_build_runs_after_install_that_main_checkout_lacks(repo, install_project):
    install_project("npm", scripts={"build": CHECK})
    repo.run_shell("npm pkg set main=dist/index.js; rm -r node_modules")
    assert repo.run_json("init")["setup"] == ["npm run build"]
    repo.commit()
    create_ready_worktree(repo, "task", expect_install=True)


def test_npm_update_fails_on_damaged_lockfile(repo, install_project):
    install_project("npm")
    repo.write_files({"package-lock.json": "{"})
    repo.run_shell(detect_project(repo).build_update_command(), status=1)
    repo.run_shell(CHECK)


def test_lifecycle_command_orders_members_and_skips_hook_installers(repo):
    def build_manifest(name, script, **fields):
        return json.dumps({"name": name, "scripts": {"prepare": script}, **fields})

    repo.commit(
        {
            "package.json": build_manifest("root", "is-ci || husky", workspaces=["*"]),
            "a/package.json": build_manifest("a", "tsc", dependencies={"b": "*"}),
            "b/package.json": build_manifest("b", "husky && tsc"),
        }
    )
    expected = "(cd ./b && npm run prepare) && (cd ./a && npm run prepare)"
    assert detect_project(repo).build_lifecycle_command() == expected
    repo.commit({".npmrc": "ignore-scripts=true\n"})
    assert detect_project(repo).build_lifecycle_command() is None


@pytest.mark.parametrize("manager", ["npm", "pnpm", "yarn", "bun"])
def test_cache_proves_only_unedited_files_of_locked_packages(repo, install_project, manager):
    install_project(manager)
    modules = repo / "node_modules"
    left = os.path.relpath((modules / "left").resolve(), modules)
    with (modules / "left/index.js").open("a") as file:
        file.write("// edited\n")
    # The edit may have the same timestamp as the install.
    os.utime(file.name, (edit_time := os.stat(file.name).st_mtime + 1, edit_time))
    repo.write_files({"node_modules/manual/index.js": "", "node_modules/left/added.js": "added"})
    paths = [f"{left}/{name}" for name in ("index.js", "package.json", "added.js")]
    assert find_reproducible_paths(modules, [*paths, "manual/index.js"]) == {f"{left}/package.json"}
    assert detect_project(repo).list_undeclared_packages() == ["manual"]


def test_bun_cache_does_not_prove_backdated_edit_through_hard_link(repo, install_project):
    install_project("bun")
    repo.write_files({"node_modules/left/index.js": "edit"})
    os.utime(repo / "node_modules/left/index.js", (0, 0))
    paths = ["left/index.js", "left/package.json"]
    assert find_reproducible_paths(repo / "node_modules", paths) == {"left/package.json"}


@pytest.mark.parametrize(
    ("manager", "variable"),
    [
        ("yarn", "YARN_CACHE_FOLDER"),
        ("yarn", "XDG_CACHE_HOME"),
        ("bun", "XDG_CACHE_HOME"),
        ("bun", "BUN_INSTALL"),
    ],
)
def test_cache_in_configured_directory_proves_package(
    repo, install_project, tmp_path, monkeypatch, manager, variable
):
    monkeypatch.setenv(variable, str(tmp_path / "cache"))
    install_project(manager)
    paths = {"left/index.js", "@scope/tool/index.js"}
    assert find_reproducible_paths(repo / "node_modules", paths) == paths


@pytest.mark.parametrize("manager", ["npm", "pnpm", "yarn", "bun"])
def test_lock_command_adds_declared_dependency(repo, install_project, manager):
    install_project(manager)
    repo.write_files({"package.json": json.dumps({"dependencies": DEPENDENCIES | {"extra": "1"}})})
    project = detect_project(repo)
    repo.run_shell(project.build_lock_command())
    assert "extra" in (repo / project.lockfile).read_text()
