"""One project for each package manager, with the same parts.

Each has third-party packages, the development package `tool`, and the path package `local`. Its
install also copies `input.js` to the ignored `dist/`, where the manager has scripts.
"""

import json
import os
import shutil
import sys

from tests.support import require_program, skip_or_fail

_SCRIPT = "mkdir -p dist && cp input.js dist/"
# A build backend without dependencies. It packages every file in `local/src`.
_BUILD_BACKEND = """\
import os, sys, zipfile
def build_wheel(directory, config_settings=None, metadata_directory=None):
    if not os.path.exists("README.md"):
        sys.exit("README.md is missing")
    name = "local-1-py3-none-any.whl"
    with zipfile.ZipFile(f"{directory}/{name}", "w") as wheel:
        for file in os.listdir("src"):
            wheel.write(f"src/{file}", f"local/{file}")
        metadata = "Metadata-Version: 2.1\\nName: local\\nVersion: 1\\n"
        wheel.writestr("local-1.dist-info/METADATA", metadata)
        wheel.writestr("local-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr("local-1.dist-info/RECORD", "".join(f"{n},,\\n" for n in wheel.namelist())
                       + "local-1.dist-info/RECORD,,\\n")
    return name
"""


class Npm:
    lockfile = "package-lock.json"
    lock_command = "npm install --package-lock-only --ignore-scripts"
    install_command = "npm ci"
    package_directory = "node_modules"
    installed_files = "left/index.js deep/index.js extra/index.js @scope/tool/index.js local/src/*"
    variables = ({"NODE_ENV": "production"}, {"NPM_CONFIG_IGNORE_SCRIPTS": "true"})
    settings = frozendict({".npmrc": "install-links=true\n"})

    def __init__(self, registry, monkeypatch, home):
        require_program(self.lock_command.split()[0])
        (home / ".npmrc").write_text(
            f"registry={registry}\naudit=false\nfund=false\nupdate-notifier=false\n"
        )

    def build_files(self, versions, *, has_local_package, has_script):
        dependencies = {name: f"{major}.0.0" for name, major in versions.items()}
        manifest = {
            "name": "app",
            "private": True,
            "dependencies": dependencies | ({"local": "file:./local"} if has_local_package else {}),
            "devDependencies": {"@scope/tool": "1.0.0"},
            "scripts": {"postinstall": _SCRIPT} if has_script else {},
        }
        return {
            "package.json": json.dumps(manifest, indent=2),
            "local/package.json": '{"name": "local", "version": "1.0.0"}',
            **self.settings,
        }


class Pnpm(Npm):
    lockfile = "pnpm-lock.yaml"
    lock_command = "pnpm install --lockfile-only --ignore-scripts --no-frozen-lockfile"
    install_command = "pnpm install --frozen-lockfile"
    variables = ({"PNPM_CONFIG_IGNORE_SCRIPTS": "true"}, {"PNPM_CONFIG_PRODUCTION": "true"})
    # An edit of an installed file must not reach pnpm's store through a hard link.
    settings = frozendict({"pnpm-workspace.yaml": "packageImportMethod: copy\n"})


class YarnClassic(Npm):
    lockfile = "yarn.lock"
    lock_command = "yarn install --ignore-scripts"
    install_command = "yarn install --frozen-lockfile"
    variables = ({"NODE_ENV": "production"}, {"YARN_IGNORE_SCRIPTS": "true"})
    settings = frozendict()

    def __init__(self, registry, monkeypatch, home):
        super().__init__(registry, monkeypatch, home)
        monkeypatch.setenv("YARN_REGISTRY", registry)
        monkeypatch.setenv("YARN_DISABLE_SELF_UPDATE_CHECK", "true")


class YarnBerry(Npm):
    lockfile = "yarn.lock"
    lock_command = "yarn install --mode=update-lockfile"
    install_command = "yarn install --immutable"
    variables = ({"YARN_ENABLE_SCRIPTS": "false"}, {"YARN_NM_HOISTING_LIMITS": "dependencies"})
    settings = frozendict({".yarnrc.yml": "nodeLinker: node-modules\n"})

    def __init__(self, registry, monkeypatch, home):
        program = os.environ.get("WTT_TEST_YARN_BERRY") or skip_or_fail("needs WTT_TEST_YARN_BERRY")
        monkeypatch.setenv("PATH", os.path.dirname(program), os.pathsep)
        monkeypatch.setenv("YARN_NPM_REGISTRY_SERVER", registry)
        monkeypatch.setenv("YARN_UNSAFE_HTTP_WHITELIST", "127.0.0.1")
        monkeypatch.setenv("YARN_ENABLE_TELEMETRY", "0")


class Uv:
    lockfile = "uv.lock"
    lock_command = "uv lock"
    install_command = "uv sync --locked"
    package_directory = ".venv/lib/python{}.{}/site-packages".format(*sys.version_info)
    installed_files = "left.py deep.py extra.py tool.py local/*.*"
    variables = ({"UV_NO_DEV": "1"}, {"UV_NO_EDITABLE": "1"})
    local_files = frozendict(
        {
            "local/backend.py": _BUILD_BACKEND,
            "local/pyproject.toml": '[project]\nname = "local"\nversion = "1"\n[build-system]\n'
            'requires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        }
    )

    def __init__(self, registry, monkeypatch, home):
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{registry}/simple")
        monkeypatch.setenv("PIP_INDEX_URL", f"{registry}/simple")
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
        monkeypatch.setenv("UV_LINK_MODE", "copy")
        monkeypatch.delenv("UV_PYTHON")

    def build_files(self, versions, *, has_local_package, has_script):
        requirements = [f"{name}=={major}.0" for name, major in versions.items()]
        manifest = (
            '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\n'
            f"dependencies = {json.dumps(requirements + ['local'] * has_local_package)}\n"
            '[dependency-groups]\ndev = ["tool"]\n[tool.uv.sources]\nlocal = { path = "local" }\n'
        )
        return {"pyproject.toml": manifest, **self.local_files}


class Pip(Uv):
    lockfile = None
    lock_command = "true"
    install_command = (
        "python3 -m venv --without-pip .venv; pip --python .venv install -r requirements.txt"
    )
    variables = ({"PIP_NO_DEPS": "1"},)

    def build_files(self, versions, *, has_local_package, has_script):
        requirements = [f"{name}=={major}.0" for name, major in versions.items()]
        lines = [*requirements, "tool", *["./local"] * has_local_package]
        return {"requirements.txt": "\n".join(lines), **self.local_files}


class Composer:
    lockfile = "composer.lock"
    lock_command = "composer update --no-install --no-scripts"
    install_command = "composer install"
    package_directory = "vendor/demo"
    installed_files = "left/index.php extra/index.php tool/index.php local/src/*"
    variables = ({"COMPOSER_NO_DEV": "1"},)

    def __init__(self, registry, monkeypatch, home):
        require_program("composer")
        for name in ("ALLOW_SUPERUSER", "NO_INTERACTION", "NO_AUDIT"):
            monkeypatch.setenv(f"COMPOSER_{name}", "1")
        self.packages = []
        for name, major in (("left", 1), ("left", 2), ("extra", 1), ("tool", 1)):
            (directory := home / f"{name}{major}").mkdir()
            (directory / "index.php").write_text(f"{major}\n")
            dist = {
                "type": "tar",
                "url": shutil.make_archive(directory, "tar", directory, "index.php"),
            }
            self.packages.append({"name": f"demo/{name}", "version": f"{major}.0.0", "dist": dist})

    def build_files(self, versions, *, has_local_package, has_script):
        requirements = {f"demo/{name}": f"{major}.0.0" for name, major in versions.items()}
        manifest = {
            "repositories": [
                {"type": "path", "url": "local", "options": {"symlink": False}},
                {"type": "package", "package": self.packages},
                {"packagist.org": False},
            ],
            "require": requirements | ({"demo/local": "1.0.0"} if has_local_package else {}),
            "require-dev": {"demo/tool": "1.0.0"},
            "scripts": {"post-install-cmd": _SCRIPT} if has_script else {},
        }
        return {
            "composer.json": json.dumps(manifest, indent=2),
            "local/composer.json": '{"name": "demo/local", "version": "1.0.0"}',
        }
