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
from worktree_tools.ecosystems.node.semver import satisfies_range

MANAGERS = ["npm", "pnpm", "yarn", "berry", "berry-pnp", "bun", "bun-hoisted"]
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
    assert is_ready(first)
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


@pytest.mark.parametrize("manager", ["npm", "pnpm", "yarn", "berry", "bun-hoisted"])
def test_staleness_detects_removed_package_and_ignores_line_endings(
    repo, create_workspace, manager
):
    workspace = create_workspace(manager)
    lock = repo / list_projects(repo)[0].lockfile
    original = lock.read_bytes()
    lock.write_bytes(b"\xef\xbb\xbf" + original.replace(b"\n", b"\r\n"))
    assert find_stale_reason(repo) is None

    lock.write_bytes(original)
    workspace.set_dependencies(repo, left="1.0.0", extra="1.0.0")
    repo.run_git("checkout", "-q", "HEAD~")
    assert find_stale_reason(repo)
    repo.run_git("checkout", "-q", "main")
    assert find_stale_reason(repo) is None

    repo.run_shell("rm -rf node_modules/extra packages/b/node_modules/extra")
    assert "extra" in find_stale_reason(repo)
    repo.run_shell(list_projects(repo)[0].build_update_command())
    assert find_stale_reason(repo) is None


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


def test_npm_without_install_record_compares_package_versions(repo, create_workspace):
    create_workspace("npm")
    (repo / "node_modules/.package-lock.json").unlink()
    assert find_stale_reason(repo) is None
    repo.write_files({"node_modules/left/package.json": '{"version": "0.9.0"}'})
    assert find_stale_reason(repo) == "left 0.9.0 is installed, but package-lock.json has 1.0.0"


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


@pytest.mark.parametrize(
    ("version_range", "allowed", "rejected"),
    [
        ("^1.2.3", "1.9.0", "2.0.0"),
        ("^0.2.3", "0.2.9", "0.3.0"),
        ("^0.0.3", "0.0.3", "0.0.4"),
        ("~1.2", "1.2.9", "1.3.0"),
        ("1.x", "1.5.0", "2.0.0"),
        (">= 1.2 <2 || 4", "4.1.0", "2.0.0"),
        ("1.0.0 - 1.4", "1.4.9", "1.5.0"),
        ("npm:@scope/other@1.0.0", "1.0.0", "1.0.1"),
    ],
)
def test_satisfies_range_accepts_only_versions_in_range(version_range, allowed, rejected):
    assert satisfies_range(allowed, version_range)
    assert not satisfies_range(rejected, version_range)
    assert all(satisfies_range(rejected, wildcard) for wildcard in ("*", "", "latest", "file:../x"))


@pytest.mark.parametrize("manager", ["npm", "pnpm", "yarn", "bun", "bun-hoisted"])
def test_file_dependency_is_reinstalled_after_edit(repo, create_workspace, manager):
    workspace = create_workspace(manager)
    repo.write_files({"local/package.json": '{"name": "local", "version": "1.0.0"}'})
    repo.write_files({"local/index.js": "module.exports = 'original';\n"})
    workspace.set_dependencies(repo, left="1.0.0", local="file:../../local")
    original_tree = read_tree(repo)
    first = create_ready_worktree(repo, "one")
    first.write_files({"local/index.js": "module.exports = 'changed';\n"})
    assert first.run_json("setup")["ready"], read_logs(repo)
    assert first.run_shell("cd packages/b; node -p \"require('local')\"").stdout == "changed\n"
    assert read_tree(repo) == original_tree


def test_pnp_cache_inside_project_is_copied(repo, create_workspace, monkeypatch):
    monkeypatch.setenv("YARN_ENABLE_GLOBAL_CACHE", "false")
    workspace = create_workspace("berry-pnp")
    first = create_ready_worktree(repo, "one")
    shutil.rmtree(repo / ".yarn")
    assert workspace.load_exports(first) == ["original", "1.0.0", "1.0.0"]
    assert find_stale_reason(repo) == "the packages are not in Yarn's cache"


@pytest.mark.parametrize("manager", MANAGERS)
def test_trash_retains_manual_edit_but_no_cached_package(repo, create_workspace, manager):
    workspace = create_workspace(manager)
    worktree = create_ready_worktree(repo, "task")
    tools = [path.resolve() for path in worktree.path.glob("**/node_modules/@scope/tool")]
    expected = {str(tool.relative_to(worktree) / "patch.js") for tool in tools[:1]}
    worktree.write_files(dict.fromkeys(expected, "// edited\n"))
    workspace.set_dependencies(worktree, left="1.0.0", extra="1.0.0")
    if manager == "yarn":  # Yarn 1 itself deletes unknown files.
        worktree.write_files(dict.fromkeys(expected, "// edited\n"))
    retained = set(list_retained_paths(repo, worktree))
    if manager == "berry-pnp":
        expected = {".pnp.cjs"}  # Nothing distinguishes a regenerated map from an edited one.
    assert retained == expected


def test_trash_retains_pnp_map_only_if_edited(repo, create_workspace):
    create_workspace("berry-pnp")
    assert list_retained_paths(repo, create_ready_worktree(repo, "unedited")) == []
    worktree = create_ready_worktree(repo, "edited")
    worktree.run_shell("echo '// edited' >>.pnp.cjs")
    assert list_retained_paths(repo, worktree) == [".pnp.cjs"]


def test_reference_install_proves_regenerated_pnp_map(repo, create_workspace):
    workspace = create_workspace("berry-pnp")
    repo.configure("[merge]\nchecks = ['true']\n[cleanup]\nauto = false")
    worktree = create_ready_worktree(repo, "task")
    workspace.set_dependencies(worktree, left="2.0.0")
    repo.run_wtt("merge", "task")
    assert list_retained_paths(repo, worktree) == []
