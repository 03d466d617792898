"""Repositories with real installed dependencies. A smoke test gets about 3,000 files."""

import json
import shutil
from pathlib import Path

from benchmarks.harness import BenchmarkContext
from worktree_tools.filetree.sync import sync_tree

_PYTHON_DEPENDENCIES = [
    "pytest==9.2.0",
    "ansible==15.1.0",
    "boto3==1.45.14",
    "django==6.1.4",
    "fastapi==0.171.0",
    "pandas==3.1.2",
    "plotly==7.3.0",
    "sympy==1.14.0",
    "twilio==9.14.1",
]
_SMOKE_TEST_PYTHON_DEPENDENCIES = ["pytest==9.2.0", "sympy==1.14.0"]
_NODE_DEPENDENCIES = {
    "antd": "5.21.4",
    "core-js": "3.38.1",
    "date-fns": "3.6.0",
    "eslint": "8.57.1",
    "jest": "29.7.0",
    "lodash": "4.17.21",
    "@mui/material": "5.16.7",
    "next": "14.2.15",
    "react": "18.3.1",
    "react-dom": "18.3.1",
    "rxjs": "7.8.1",
    "typescript": "5.6.3",
    "webpack": "5.95.0",
}
_SMOKE_TEST_NODE_DEPENDENCIES = {"lodash": "4.17.21", "rxjs": "7.8.1"}
_NODE_TEST = 'process.exit(require.resolve("lodash").startsWith(process.cwd()) ? 0 : 1);\n'
_PYTHON_TEST = """
import os

import app


def test_app_is_imported_from_this_checkout():
    assert app.__file__.startswith(os.getcwd() + os.sep)
"""
_NPMRC = "ignore-scripts=true\nlegacy-peer-deps=true\naudit=false\nfund=false\n"
_STORE_VARIABLES = {"uv": "UV_CACHE_DIR", "pnpm": "pnpm_config_store_dir"}


def create_large_npm_repository(context: BenchmarkContext, name: str) -> Path:
    """Create a repository with 895 tracked files and about 94,000 files in `node_modules`."""
    large_package = Path(__file__).with_name("large-node-app") / "package.json"
    package = context.select_size(large_package.read_text(), _format_package_json(context))
    return _copy_npm_project(context, name, "large-node-app", package)


def create_npm_repository(context: BenchmarkContext, name: str) -> Path:
    """Create an npm project with about 50,000 installed files, whose test is `npm test`."""
    context.environment["npm_config_cache"] = str(context.cache_directory / "npm-cache")
    return _copy_npm_project(context, name, "npm-project", _format_package_json(context))


def create_pnpm_repository(context: BenchmarkContext, name: str) -> Path:
    """Create a pnpm project with about 50,000 installed files, whose test is `pnpm test`."""
    files = {
        "package.json": _format_package_json(context),
        "pnpm-workspace.yaml": "allowBuilds:\n  core-js: false\n",
        "test.js": _NODE_TEST,
    }
    return _install_from_store(context, name, "pnpm", files, "pnpm install --prefer-offline")


def create_uv_repository(context: BenchmarkContext, name: str) -> Path:
    """Create an editable uv project with about 40,000 installed files and one pytest test."""
    dependencies = context.select_size(_PYTHON_DEPENDENCIES, _SMOKE_TEST_PYTHON_DEPENDENCIES)
    files = {
        "pyproject.toml": (
            '[project]\nname = "app"\nversion = "1"\nrequires-python = "==3.15.*"\n'
            f'dependencies = {json.dumps(dependencies)}\nscripts = {{ app = "app:main" }}\n'
            '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
            '[tool.pytest.ini_options]\ntestpaths = ["tests"]\n'
        ),
        "app/__init__.py": "def main():\n    print(__file__)\n",
        "tests/test_app.py": _PYTHON_TEST,
    }
    return _install_from_store(context, name, "uv", files, "uv sync")


def _format_package_json(context: BenchmarkContext) -> str:
    dependencies = context.select_size(_NODE_DEPENDENCIES, _SMOKE_TEST_NODE_DEPENDENCIES)
    scripts = {"test": "node test.js"}
    return json.dumps(
        {"name": "app", "private": True, "scripts": scripts, "dependencies": dependencies}
    )


def _get_cache_name(context: BenchmarkContext, name: str) -> str:
    return context.select_size(name, f"{name}-smoke")


def _write_files(directory: Path, files: dict[str, str]) -> None:
    for relative_path, text in files.items():
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_text(text)


def _copy_npm_project(context: BenchmarkContext, name: str, cache_name: str, package: str) -> Path:
    def install_project(directory: Path) -> None:
        _write_files(directory, {"package.json": package, ".npmrc": _NPMRC, "test.js": _NODE_TEST})
        context.run_command(directory, "npm install")

    project = context.get_cached_directory(_get_cache_name(context, cache_name), install_project)
    path = context.create_repository(name, tracked_file_count=context.select_size(895, 50))
    shutil.copytree(
        project, path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node_modules")
    )
    sync_tree(project / "node_modules", path / "node_modules")
    context.run_command(path, "git add -A; git commit -qm dependencies; sync")
    return path


def _install_from_store(
    context: BenchmarkContext, name: str, manager: str, files: dict[str, str], install_command: str
) -> Path:
    """The manager's store is placed on the measured file system, so that it can link from it."""
    store_variable = _STORE_VARIABLES[manager]

    def download_packages(directory: Path) -> None:
        _write_files(directory / "project", files)
        context.environment[store_variable] = str(directory / "store")
        context.run_command(directory / "project", f"{install_command}; rm -rf .venv node_modules")

    cache_name = _get_cache_name(context, f"{manager}-project")
    cached_directory = context.get_cached_directory(cache_name, download_packages)
    store = context.directory / f"{manager}-store"
    if context.directory.stat().st_dev == cached_directory.stat().st_dev:
        store = cached_directory / "store"
    elif not store.exists():
        sync_tree(cached_directory / "store", store)
    context.environment[store_variable] = str(store)
    path = context.create_repository(name)
    shutil.copytree(cached_directory / "project", path, dirs_exist_ok=True)
    with (path / ".gitignore").open("a") as ignore_file:
        ignore_file.write("__pycache__/\n")
    context.run_command(path, f"{install_command}; git add -A; git commit -qm dependencies; sync")
    return path
