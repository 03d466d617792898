"""Small npm and uv projects that install from the local registry."""

import json

from tests.support import require_program


class Npm:
    manifest, lockfile = "package.json", "package-lock.json"
    lock_command = "npm install --package-lock-only"
    upgrade_command = "npm update --package-lock-only"
    locked_install_command = "npm ci"
    manual_install_command = "npm install --no-save extra"
    package_directory, package_file = "node_modules", "node_modules/left/index.js"

    def __init__(self, registry, monkeypatch):
        require_program("npm")
        monkeypatch.setenv("npm_config_registry", registry)
        for name in ("audit", "fund", "update_notifier"):
            monkeypatch.setenv(f"npm_config_{name}", "false")

    def format_manifest(self, dependencies, dev_dependencies=None):
        def pin(versions):
            return {name: f"{major}.0.0" for name, major in (versions or {}).items()}

        sections = {"dependencies": pin(dependencies), "name": "app", "private": True}
        return json.dumps(sections | {"devDependencies": pin(dev_dependencies)}, indent=2)

    def format_import(self, name, major=1):
        return f"node -e 'process.exit(require(\"{name}\")[0] != {major} ? 1 : 0)'"


class Uv:
    manifest, lockfile = "pyproject.toml", "uv.lock"
    lock_command = "uv lock"
    upgrade_command = "uv lock --upgrade-package"
    locked_install_command = "uv sync --locked"
    manual_install_command = "uv pip install extra"
    package_directory, package_file = ".venv", ".venv/lib/python*/site-packages/left.py"

    def __init__(self, registry, monkeypatch):
        require_program("uv")
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{registry}/simple")
        # A manual edit must not reach uv's cache through a hard link.
        monkeypatch.setenv("UV_LINK_MODE", "copy")
        monkeypatch.delenv("UV_PYTHON")  # `uv pip` would install into that interpreter.

    def format_manifest(self, dependencies, dev_dependencies=None):
        def pin(versions):
            return json.dumps([f"{name}=={major}.0" for name, major in (versions or {}).items()])

        return (
            f'[project]\ndependencies = {pin(dependencies)}\nname = "app"\nversion = "1"\n'
            f'requires-python = ">=3.11"\n[dependency-groups]\ndev = {pin(dev_dependencies)}\n'
        )

    def format_import(self, name, major=1):
        return (
            f".venv/bin/python -B -c 'import {name}; assert {name}.version[0] == \"{major}\"' 2>&-"
        )


def write_dependencies(checkout, manager, dependencies, dev_dependencies=None):
    """Write the manifest and the lockfile. Each argument maps a package to its major version."""
    checkout.write_files(
        {manager.manifest: manager.format_manifest(dependencies, dev_dependencies)}
    )
    checkout.run_shell(manager.lock_command)
