"""Patches, lifecycle scripts and store layouts, with real Node package managers."""

import json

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
def test_branch_that_only_adds_patch_is_set_up_and_checked_patched(
    repo, install_project, use_release, manager
):
    if manager == "npm":
        use_release("npm@12")  # npm 11 has no `npm patch`.
    install_project(manager)
    repo.configure(f'[merge]\nchecks = ["{manager} run test"]')
    assert_gate_separates_branches(repo, {}, script=f"{manager} install; {PATCH_COMMANDS[manager]}")
    worktree = create_ready_worktree(repo, "broken", expect_install=True)
    assert worktree.run("node", "-p", "require('left')").stdout == "patched\n"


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
    worktree.run_shell(detect_project(worktree).build_update_command(()))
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
    ("release", "expected"), [("npm@11", "npm-shrinkwrap.json"), ("npm@12", "package-lock.json")]
)
def test_shrinkwrap_is_used_only_if_installed_npm_reads_it(repo, use_release, release, expected):
    use_release(release)
    repo.commit(dict.fromkeys(("package.json", "package-lock.json", "npm-shrinkwrap.json"), "{}"))
    assert detect_project(repo).lockfile == expected


def test_proposed_build_runs_after_install_that_main_checkout_lacks(repo, install_project):
    install_project("npm", scripts={"build": CHECK})
    repo.run_shell("npm pkg set main=dist/index.js; rm -r node_modules")
    assert repo.run_json("init")["setup"] == ["npm run build"]
    repo.commit()
    create_ready_worktree(repo, "task", expect_install=True)


def test_npm_update_fails_on_damaged_lockfile(repo, install_project):
    install_project("npm")
    repo.write_files({"package-lock.json": "{"})
    repo.run_shell(detect_project(repo).build_update_command(()), status=1)
    repo.run_shell(CHECK)


@pytest.mark.parametrize("manager", ["npm", "pnpm", "yarn", "bun"])
def test_lock_command_adds_declared_dependency(repo, install_project, manager):
    install_project(manager)
    repo.write_files({"package.json": json.dumps({"dependencies": DEPENDENCIES | {"extra": "1"}})})
    project = detect_project(repo)
    repo.run_shell(project.build_lock_command())
    assert "extra" in (repo / project.lockfile).read_text()


@pytest.mark.parametrize("manager", ["npm", "pnpm", "yarn", "bun"])
def test_new_worktree_runs_the_scripts_that_a_clone_runs(repo, install_project, manager):
    names = ["preinstall", "install", "postinstall", "preprepare", "prepare", "postprepare"]
    install_project(manager, scripts={name: f"echo {name} >>.env.log" for name in names})
    expected = (repo / ".env.log").read_text()
    worktree = create_ready_worktree(repo, "task", expect_install=True)
    assert (worktree / ".env.log").read_text() == expected


def test_scripts_that_a_variable_disables_do_not_run(repo, install_project, monkeypatch):
    monkeypatch.setenv("NPM_CONFIG_IGNORE_SCRIPTS", "true")
    install_project("npm", scripts={"postinstall": "false"})
    create_ready_worktree(repo, "task", expect_install=True)


@pytest.mark.parametrize("manager", ["npm", "bun"])
def test_update_keeps_added_package_and_removes_dropped_one(repo, install_project, manager):
    install_project(manager, scripts={"postinstall": "echo done"})
    repo.run(manager, "install", "--no-save", "extra")
    commit_on_branch(repo, "task", {}, f"{manager} remove @scope/tool")
    worktree = create_ready_worktree(repo, "task", expect_install=True)
    worktree.run_shell("node -e \"require('extra')\"; test ! -e node_modules/@scope/tool")


@pytest.mark.parametrize("manager", ["npm", "pnpm"])
def test_dependency_scripts_run_again_after_node_version_change(repo, install_project, manager):
    install_project(manager, {"pnpm-workspace.yaml": "allowBuilds: {built: true}\n"})
    package = {"dependencies": {"built": "1.0.0"}, "allowScripts": {"built": True}}
    repo.write_files({"package.json": json.dumps(package)})
    repo.run(manager, "install")
    repo.commit()
    (repo / "node_modules/built/output").unlink()
    commit_on_branch(repo, "task", {".nvmrc": "26\n"})
    worktree = create_ready_worktree(repo, "task", expect_install=True)
    assert (worktree / "node_modules/built/output").exists()
