import json
import os
import shutil

import pytest

from tests.ecosystems.helpers import (
    commit_on_branch,
    create_ready_worktree,
    find_reference,
    find_stale_reason,
    is_ready,
    list_files_referring_to,
    list_projects,
    list_retained_paths,
    read_logs,
    read_tree,
)
from tests.support import Checkout, require_program, skip_or_fail

MANAGERS = ["npm", "pnpm", "yarn", "berry", "berry-pnp", "bun", "bun-hoisted"]
DRY_RUN_MANAGERS = ["npm", "pnpm", "yarn"]
PRINT_EXPORTS = "console.log(require('a'), require('left'), require('@scope/tool'))"


class Workspace:
    """Two packages, of which `b` uses `a`, with dev, optional, peer and platform dependencies."""

    def __init__(self, repo, manager, registry, home, monkeypatch):
        self.repo, self.manager = repo, manager
        self.program = "yarn" if "berry" in manager else manager.partition("-")[0]
        if "berry" in manager:
            berry = os.environ.get("WTT_TEST_YARN_BERRY") or skip_or_fail("set WTT_TEST_YARN_BERRY")
            (home / "bin").mkdir()
            (home / "bin/yarn").symlink_to(berry)
            monkeypatch.setenv("PATH", f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}")
            linker = "pnp" if manager == "berry-pnp" else "node-modules"
            settings = (
                f"nodeLinker: {linker}\nnpmRegistryServer: {registry}\nenableTelemetry: false\n"
                "unsafeHttpWhitelist: [127.0.0.1]\n"
            )
            repo.write_files({".yarnrc.yml": settings, "yarn.lock": ""})
        require_program(self.program)
        if manager == "pnpm":
            repo.write_files({"pnpm-workspace.yaml": "packages: [packages/*]\n"})
        if manager == "bun-hoisted":
            repo.write_files({"bunfig.toml": '[install]\nlinker = "hoisted"\n'})
        root = {
            "name": "root",
            "private": True,
            "workspaces": ["packages/*"],
            "optionalDependencies": {"native": "1.0.0"},
        }
        a = {"name": "a", "version": "1.0.0", "dependencies": {"deep": "2.0.0"}}
        repo.write_files(
            {
                ".gitignore": "node_modules/\n.pnp.*\n.yarn/\n",
                ".npmrc": f"registry={registry}\naudit=false\nupdate-notifier=false\n",
                ".yarnrc": f'registry "{registry}"\ndisable-self-update-check true\n',
                "package.json": json.dumps(root, indent=2) + "\n",
                "packages/a/package.json": json.dumps(a, indent=2) + "\n",
                "packages/a/index.js": "module.exports = 'original';\n",
            }
        )
        self.set_dependencies(repo, left="1.0.0")

    def set_dependencies(self, checkout, **versions):
        workspace_range = "*" if self.manager in ("npm", "yarn") else "workspace:*"
        b = {
            "name": "b",
            "version": "1.0.0",
            "dependencies": {"a": workspace_range, **dict(sorted(versions.items()))},
            "devDependencies": {"@scope/tool": "1.0.0"},
        }
        checkout.write_files({"packages/b/package.json": json.dumps(b, indent=2) + "\n"})
        checkout.run(self.program, "install")
        checkout.commit()

    def load_exports(self, checkout):
        node = ["yarn", "node"] if self.manager == "berry-pnp" else ["node"]
        return Checkout(checkout / "packages/b").run(*node, "-e", PRINT_EXPORTS).stdout.split()


@pytest.fixture
def create_workspace(repo, registry, home, monkeypatch):
    return lambda manager: Workspace(repo, manager, registry, home, monkeypatch)


@pytest.mark.parametrize("manager", MANAGERS)
def test_new_worktree_runs_own_code_and_follows_own_lockfile(repo, create_workspace, manager):
    workspace = create_workspace(manager)
    assert find_stale_reason(repo) is None
    original_tree = read_tree(repo)

    first = create_ready_worktree(repo, "one")
    first.write_files({"packages/a/index.js": "module.exports = 'changed';\n"})
    assert workspace.load_exports(first) == ["changed", "1.0.0", "1.0.0"]
    assert list_files_referring_to(first, repo) == []

    workspace.set_dependencies(first, left="2.0.0", extra="1.0.0")
    assert is_ready(first) == (manager in DRY_RUN_MANAGERS)
    assert read_tree(repo) == original_tree
    assert workspace.load_exports(repo) == ["original", "1.0.0", "1.0.0"]

    repo.run_git("worktree", "remove", "--force", first)
    second = create_ready_worktree(repo, "two", "--from", "one", expect_install=True)
    assert workspace.load_exports(second) == ["changed", "2.0.0", "1.0.0"]

    second.run_git("reset", "-q", "--hard", "main")
    assert not is_ready(second)
    assert second.run_json("setup")["ready"], read_logs(repo)
    assert workspace.load_exports(second) == ["original", "1.0.0", "1.0.0"]
    assert second.run_git("status", "--porcelain") == ""
    assert read_tree(repo) == original_tree


@pytest.mark.parametrize("manager", ["pnpm", "berry-pnp"])
def test_worktree_at_another_depth_resolves_packages(repo, create_workspace, manager):
    workspace = create_workspace(manager)
    repo.configure('[worktree]\nroot = ".trees/a $dollar"')
    inner = create_ready_worktree(repo, "inner")
    assert workspace.load_exports(inner) == ["original", "1.0.0", "1.0.0"]
    Checkout(inner / "packages/b").run(workspace.program, "exec", "tool")


def test_pnpm_shims_of_moved_project_are_relocated(repo, create_workspace, use_release):
    use_release("pnpm@10")  # pnpm 12 writes relative paths.
    create_workspace("pnpm")
    old = repo.path
    moved = Checkout(old.rename(old.with_name("moved")))
    assert any(
        "/.pnpm/" in path for path in list_files_referring_to(moved, old)
    )  # Nested shims have it too.
    first = create_ready_worktree(moved, "one")
    assert list_files_referring_to(first, old) == list_files_referring_to(first, moved) == []


@pytest.mark.parametrize("manager", ["yarn", "berry", "bun"])
def test_output_of_own_script_does_not_reach_later_checks(repo, create_workspace, manager):
    create_workspace(manager)
    package = json.loads((repo / "package.json").read_text())
    script = "node -e \"fs.existsSync('schema') && fs.writeFileSync('node_modules/.client', '')\""
    package["scripts"] = {"postinstall": script}
    repo.commit({"package.json": json.dumps(package, indent=2) + "\n"})
    repo.configure('[merge]\nchecks = ["test ! -e BAD && test -e node_modules/.client"]')
    for branch, names in (("refused", ["schema", "BAD"]), ("later", ["a"]), ("good", ["schema"])):
        commit_on_branch(repo, branch, dict.fromkeys(names, ""))
        repo.run_wtt("merge", branch, status=0 if branch == "good" else 1)


def test_manual_copy_is_detected_and_relocated_by_setup(repo, create_workspace, use_release):
    use_release("pnpm@10")
    create_workspace("pnpm")
    first = repo.add_worktree("one")
    for directory in list_projects(repo)[0].list_installed_paths():
        shutil.copytree(repo / directory, first / directory, symlinks=True)
    assert "loads packages from" in find_reference(first, "packages/b/node_modules")
    assert first.run_json("setup")["ready"]
    assert list_files_referring_to(first, repo) == []


def test_detection_with_two_lockfiles_selects_installed_manager(repo, create_workspace):
    create_workspace("npm")
    repo.commit({"yarn.lock": '# yarn lockfile v1\n\nleft@0.1.0:\n  version "0.1.0"\n'})
    assert list_projects(create_ready_worktree(repo, "one"))[0].manager == "npm"


def test_project_without_lockfile_follows_package_json(repo, registry):
    require_program("npm")
    repo.write_files({".npmrc": f"registry={registry}\naudit=false\npackage-lock=false\n"})
    repo.commit({"package.json": '{"dependencies": {"left": "^1.0.0"}}'})
    repo.run_shell("npm install")
    first = create_ready_worktree(repo, "one")
    first.commit({"package.json": '{"dependencies": {"left": "^2.0.0"}}'})
    assert not is_ready(first)
    assert first.run_json("setup")["ready"]
    assert first.run("node", "-p", "require('left')").stdout == "2.0.0\n"


@pytest.mark.parametrize("manager", ["npm", "pnpm", "yarn", "bun", "bun-hoisted"])
def test_file_dependency_is_reinstalled_after_edit(repo, create_workspace, manager):
    workspace = create_workspace(manager)
    repo.write_files({"local/package.json": '{"name": "local", "version": "1.0.0"}'})
    repo.write_files({"local/index.js": "module.exports = 'original';\n"})
    workspace.set_dependencies(repo, left="1.0.0", local="file:../../local")
    assert is_ready(repo)
    first = create_ready_worktree(repo, "one", expect_install=manager != "npm")
    first.write_files({"local/index.js": "module.exports = 'changed';\n"})
    assert first.run_json("setup")["ready"], read_logs(repo)
    assert first.run_shell("cd packages/b; node -p \"require('local')\"").stdout == "changed\n"
    assert repo.run_shell("cd packages/b; node -p \"require('local')\"").stdout == "original\n"


def test_pnp_cache_inside_project_is_copied(repo, create_workspace, monkeypatch):
    monkeypatch.setenv("YARN_ENABLE_GLOBAL_CACHE", "false")
    workspace = create_workspace("berry-pnp")
    first = create_ready_worktree(repo, "one")
    shutil.rmtree(repo / ".yarn")
    assert workspace.load_exports(first) == ["original", "1.0.0", "1.0.0"]


@pytest.mark.parametrize("manager", MANAGERS)
def test_trash_retains_manual_edit_but_nothing_that_setup_installed(
    repo, create_workspace, manager
):
    workspace = create_workspace(manager)
    upgrade = repo.add_worktree("upgrade")
    workspace.set_dependencies(upgrade, left="1.0.0", extra="1.0.0")
    worktree = create_ready_worktree(repo, "task")
    worktree.run_git("merge", "upgrade")
    expected = set() if manager == "berry-pnp" else {"node_modules/mine.js"}
    worktree.write_files(dict.fromkeys(expected, "// mine\n"))
    assert worktree.run_json("setup")["ready"], read_logs(repo)
    assert set(list_retained_paths(repo, worktree)) == expected


def test_trash_retains_pnp_map_only_if_edited(repo, create_workspace):
    create_workspace("berry-pnp")
    assert list_retained_paths(repo, create_ready_worktree(repo, "unedited")) == []
    worktree = create_ready_worktree(repo, "edited")
    worktree.run_shell("echo '// edited' >>.pnp.cjs")
    assert list_retained_paths(repo, worktree) == [".pnp.cjs"]


@pytest.mark.parametrize("manager", DRY_RUN_MANAGERS)
def test_source_is_stale_while_its_manager_has_work_to_do(repo, create_workspace, manager):
    workspace = create_workspace(manager)
    workspace.set_dependencies(repo, left="2.0.0")
    repo.run_git("checkout", "-q", "HEAD~")
    assert f"Run `{manager} install`" in find_stale_reason(repo)
    worktree = create_ready_worktree(repo, "task", "--from", "HEAD", expect_install=True)
    assert workspace.load_exports(worktree) == ["original", "1.0.0", "1.0.0"]
    repo.run(manager, "install")
    assert find_stale_reason(repo) is None


@pytest.mark.parametrize("manager", MANAGERS)
def test_second_worktree_starts_no_manager(repo, create_workspace, manager, tmp_path):
    workspace = create_workspace(manager)
    create_ready_worktree(repo, "one")
    repo.commit({"notes.txt": ""})
    if (repo / "node_modules").exists():
        repo.write_files({"node_modules/.cache/entry": "", "node_modules/.tool-state": ""})
    repo.write_files({f"../bin/{workspace.program}": "#!/bin/sh\nexit 1\n"})
    (tmp_path / "bin" / workspace.program).chmod(0o755)
    environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    assert repo.run_json("new", "two", env=environment)["ready"]
