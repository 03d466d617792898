import random

import pytest

from tests.ecosystems.helpers import list_projects
from worktree_tools.ecosystems.relocation.directories import (
    build_disposable_filter,
    is_dependency_path,
)
from worktree_tools.ecosystems.relocation.rewriter import PathRewriter, quote_nothing


def test_detection_finds_projects_at_any_depth_and_skips_workspace_members(repo):
    repo.commit(
        {
            "web/package.json": '{"workspaces": ["apps/**", "!apps/old"]}',
            "web/package-lock.json": "{}",
            "web/apps/shop/ui/package.json": "{}",
            "web/apps/old/package.json": "{}",
            "services/api/pyproject.toml": "",
            "services/api/uv.lock": "",
            "services/jobs/dev-requirements.txt": "",
            "Cargo.toml": "[workspace]\n",
            "crates/core/Cargo.toml": "",
        }
    )
    assert {
        (project.manager, project.root, project.lockfile) for project in list_projects(repo)
    } == {
        ("npm", "web", "web/package-lock.json"),
        ("npm", "web/apps/old", None),
        ("uv", "services/api", "services/api/uv.lock"),
        ("pip", "services/jobs", None),
        ("cargo", ".", None),
    }


@pytest.mark.parametrize("text", ["<<<<<<< HEAD\n", "[1]"])
@pytest.mark.parametrize(
    "names",
    [
        ("package.json", "package-lock.json"),
        ("package.json", "pnpm-lock.yaml"),
        ("package.json", "yarn.lock"),
        ("package.json", "bun.lock"),
        ("pyproject.toml", "uv.lock"),
        ("pyproject.toml", "poetry.lock"),
    ],
)
def test_project_with_damaged_files_has_commands_and_raises_nothing(repo, names, text):
    repo.commit(dict.fromkeys(names, text))
    (project,) = list_projects(repo)
    assert project.build_update_command(())
    assert project.compute_input_digest()
    assert not project.has_build_scripts()
    assert names[1] in project.list_input_paths()


def test_disposable_filter_accepts_caches_and_rejects_code(repo):
    repo.write_files({"env/pyvenv.cfg": "", "node_modules/.package-lock.json": "{}"})
    modules, venv = repo / "node_modules", repo / "env"
    assert is_dependency_path(venv)
    assert not is_dependency_path(repo.path)
    assert build_disposable_filter(modules)(".cache/babel/x.json")
    assert build_disposable_filter(venv)("lib/a/__pycache__/a.pyc")
    assert not build_disposable_filter(modules)("left/index.js")
    assert not build_disposable_filter(venv)("lib/a/a.py")


def test_rewrite_text_replaces_whole_paths_and_is_idempotent(tmp_path):
    generator = random.Random(1)
    for _ in range(200):
        source = tmp_path / "".join(generator.choices("ab .+é(", k=4))
        worktree = generator.choice([source / "trees/one", tmp_path / f"{source.name}-trees/one"])
        others = f"{source}-old/src\n{source} 2/src\n/mirror{source}/src\n{worktree}/src\n"
        rewriter = PathRewriter(worktree, source)
        moved = rewriter.rewrite_text(f"{source}/src\n{others}{source}", quote_nothing)
        assert moved == f"{worktree}/src\n{others}{worktree}"
        assert rewriter.rewrite_text(moved, quote_nothing) == moved


@pytest.mark.parametrize(
    "text",
    [
        "packages:\n  - apps/*\n  - '!apps/old'\ncatalog:\n  - other\n",
        '\ufeffpackages:\r\n- "apps/*"  # A comment.\r\n\r\n- "!apps/old"\r\n',
        "packages: [apps/*, '!apps/old']\n",
        "packages:\n  [\n    'apps/{shop,blog}',\n  ]\n",
    ],
)
def test_pnpm_members_come_from_the_workspace_file(repo, text):
    directories = (".", "apps/shop", "apps/old", "other")
    repo.write_files({f"{directory}/package.json": "{}" for directory in directories})
    repo.commit({"pnpm-lock.yaml": "", "pnpm-workspace.yaml": text})
    assert list_projects(repo)[0].members == [".", "apps/shop"]
