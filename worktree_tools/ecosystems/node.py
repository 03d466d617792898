"""npm, pnpm, Yarn and bun."""

import json
import os
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
lazy import shutil

from worktree_tools.ecosystems.base import DryRun, MarkerFiles, Project, select_package_manager
from worktree_tools.ecosystems.parsing import (
    Table,
    call_or_default,
    parse_json,
    read_bytes,
    read_text,
)
from worktree_tools.errors import ParseError
from worktree_tools.fs import list_directory
from worktree_tools.relative_paths import list_enclosing_directories
lazy from worktree_tools.ecosystems.relocation.node import RECORD_NAMES, PnpMap, YarnData

_DEPENDENCY_KEYS = ("dependencies", "devDependencies", "optionalDependencies")
_LIFECYCLE_SCRIPTS = ("preinstall", "install", "postinstall", "prepublish", "prepare")
_WRAPPER_SCRIPTS = ("preprepare", "postprepare", "dependencies", "pnpm:devPreinstall")
# Settings of other tools and descriptive fields, which no install reads.
_KEYS_WITHOUT_EFFECT = {
    *("author", "browserslist", "bugs", "contributors", "description", "eslintConfig", "exports"),
    *("files", "homepage", "jest", "keywords", "license", "lint-staged", "main", "module"),
    *("prettier", "repository", "scripts", "type", "types"),
}
# Matches a command that only installs git hooks or checks the manager, and so generates nothing.
_INERT_COMMAND = (
    r"(npx |pnpm (exec|dlx) |yarn )?(-y |--yes )?"
    r"(husky|simple-git-hooks|lefthook install|only-allow|is-ci|true|exit 0)( [\w./ -]*)?"
)
_CONFIG_NAMES = (
    *(".npmrc", ".nvmrc", ".node-version", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "bun.lockb"),
    *("pnpm-workspace.yaml", ".pnpmfile.cjs", ".pnpmfile.mjs"),
)
_VERSION_FILE_NAMES = (".nvmrc", ".node-version", ".tool-versions", "mise.toml", ".mise.toml")
_GLOB_TOKENS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_GLOB_TOKENS |= {"{": "(?:", "}": ")", ",": "|"}


class NodeProject(Project):
    """A package, or a workspace with its members."""

    runtimes = ("node",)
    user_config_paths = (".npmrc", ".yarnrc", ".yarnrc.yml", ".bunfig.toml", ".config/pnpm/rc")
    record_name: str  # The file in node_modules in which the manager lists what it installed.

    def __init__(self, checkout: Path, source: Path, root: str, lockfile_name: str) -> None:
        super().__init__(checkout, source, root)
        self.lockfile_name = lockfile_name
        self.members = [root]  # The workspace's package directories, relative to the checkout.

    def has_member(self, directory: str) -> bool:
        path = posixpath.relpath(directory, self.root)
        matches = [included for included, pattern in self._member_globs if pattern.fullmatch(path)]
        return bool(matches) and matches[-1]

    def read_manifest(self, member: str) -> Table:
        """Return the package.json of `member`, which is empty if the file is damaged."""
        return _read_package_json(self.checkout / member)

    def get_declared_manager(self) -> str:
        return str(self.read_manifest(self.root).get("packageManager") or "").partition("@")[0]

    def is_selected_manager(self) -> bool:
        if declared_manager := self.get_declared_manager():
            return declared_manager == self.manager
        return self.has_install_record()

    def has_install_record(self) -> bool:
        return (self.directory / "node_modules" / self.record_name).exists()

    def declares_dependencies(self) -> bool:
        return any(self._iterate_dependencies())

    def list_manifest_paths(self) -> list[str]:
        return [
            *super().list_manifest_paths(),
            *self._join_member_paths("package.json"),
            *map(self.join_path, _CONFIG_NAMES),
            *self.list_tracked_files(self.join_path(".yarn/patches")),
            *self.list_patch_paths(),
        ]

    def list_patch_paths(self) -> list[str]:
        paths: list[str] = []
        for member in self.members:
            scripts = "\n".join(self._read_scripts(member).values())
            if "patch-package" in scripts:
                option = re.search(r"--patch-dir[ =]([\w./-]+)", scripts)
                directory = self.checkout / member / (option[1] if option else "patches")
                paths += (os.path.relpath(p, self.checkout) for p in directory.glob("**/*.patch"))
        return paths

    def list_copied_files(self) -> list[str]:
        directories = self._list_copied_directories()
        return [path for directory in directories for path in self.list_tracked_files(directory)]

    def read_install_input(self, path: str) -> bytes:
        directory, name = posixpath.split(path)
        if name == "package.json" and (manifest := self.read_manifest(directory)).values:
            fields = {key: manifest.get(key) for key in manifest if key not in _KEYS_WITHOUT_EFFECT}
            scripts = self._read_scripts(directory)
            return json.dumps([fields, [scripts.get(key) for key in _LIFECYCLE_SCRIPTS]]).encode()
        content = super().read_install_input(path)
        # A new token for a registry does not change what is installed.
        return re.sub(rb"(?m)^//.*\n?", b"", content) if name == ".npmrc" else content

    def iterate_path_dependencies(self) -> Iterator[str]:
        for member, _, version_range in self._iterate_dependencies():
            if match := re.fullmatch(r"(?:file:|link:|portal:|(?=\.\.?/))(.+)", version_range):
                yield posixpath.normpath(posixpath.join(member, match[1]))

    def has_build_scripts(self) -> bool:
        return bool(
            self._list_members_with_scripts()
            or self._list_copied_directories()
            or self._has_prisma_client()
        )

    def has_only_third_party_packages(self) -> bool:
        """Workspace members are links, but a manager links a command only if its file exists."""
        has_commands = any(
            "bin" in manifest or "directories" in manifest
            for manifest in map(self.read_manifest, self.members[1:])
        )
        # An override or an indirect dependency can name a path too.
        text = self.read_file(self.lockfile_name) + self.read_file("package.json")
        has_paths = any(self.iterate_path_dependencies()) or re.search(r"\bfile:(?![ \n])", text)
        return not (has_commands or has_paths or self.has_build_scripts())

    def list_install_directories(self) -> list[str]:
        return self._join_member_paths("node_modules")

    def list_state_paths(self) -> list[str]:
        return [*self.list_install_directories(), self.join_path("node_modules", self.record_name)]

    def list_undeclared_packages(self) -> list[str]:
        if not self.is_locked:
            return []  # Indirect dependencies cannot be distinguished from undeclared packages.
        names: set[str] = set()
        for directory in map(self.checkout.joinpath, self.list_install_directories()):
            for entry in list_directory(directory):
                if entry.startswith("@"):
                    names.update(f"{entry}/{name}" for name in list_directory(directory / entry))
                elif not entry.startswith("."):
                    names.add(entry)
        return sorted(names - _list_mentioned_names(self.read_file(self.lockfile_name)))

    def list_added_package_paths(self, former_lockfile: str) -> list[str]:
        names = set(self.list_undeclared_packages()) - _list_mentioned_names(former_lockfile)
        return [path for name in sorted(names) for path in self.list_package_paths(name)]

    def list_package_paths(self, name: str) -> list[str]:
        """Return the directories of the package `name`, and the links to its commands."""
        paths = []
        for directory in self.list_install_directories():
            commands = (self.checkout / directory / ".bin").glob("*")
            links = (command for command in commands if command.is_symlink())
            paths += [f"{directory}/{name}"]
            paths += (
                f"{directory}/.bin/{link.name}"
                for link in links
                if os.readlink(link).startswith(f"../{name}/")
            )
        return [path for path in paths if os.path.lexists(self.checkout / path)]

    def build_update_command(self, options: Sequence[str]) -> str:
        commands = self.list_update_commands()
        # An update does not repeat the install script of @prisma/client, which reads the schema.
        if self._has_prisma_client() and not self._list_members_with_scripts():
            commands.append("node_modules/.bin/prisma generate")
        return " && ".join(commands)

    def build_manual_command(self, options: Sequence[str]) -> str:
        return f"{self.manager} install"

    def list_update_commands(self) -> list[str]:
        return [self.build_install_command(())]

    def has_other_node_version(self) -> bool:
        """Return whether the checkout selects another Node than the source built its addons for."""
        source = self.for_checkout(self.source)
        return any(self.read_file(name) != source.read_file(name) for name in _VERSION_FILE_NAMES)

    def _join_member_paths(self, name: str) -> list[str]:
        return [posixpath.normpath(f"{member}/{name}") for member in self.members]

    def _read_scripts(self, member: str) -> dict[str, str]:
        return call_or_default(lambda: self.read_manifest(member).get_string_map("scripts"), dict)

    def _list_members_with_scripts(self) -> list[str]:
        def has_scripts(member: str) -> bool:
            scripts = self._read_scripts(member)
            lines = filter(None, map(scripts.get, _LIFECYCLE_SCRIPTS + _WRAPPER_SCRIPTS))
            commands = (command for line in lines for command in re.split(r"&&|\|\||;", line))
            is_inert = all(re.fullmatch(_INERT_COMMAND, command.strip()) for command in commands)
            return not is_inert or (self.checkout / member / "binding.gyp").exists()

        return list(filter(has_scripts, self.members))

    def _iterate_dependencies(self) -> Iterator[tuple[str, str, str]]:
        """Yield the member, the name and the version range of each direct dependency."""
        for member in self.members:
            for table in map(self.read_manifest(member).get, _DEPENDENCY_KEYS):
                if isinstance(table, dict):
                    yield from ((member, name, str(value)) for name, value in table.items())

    def _list_copied_directories(self) -> list[str]:
        """Return the local packages that the manager installed as copies, not as symlinks."""
        directories = []
        for member, name, version_range in self._iterate_dependencies():
            if version_range.startswith(("file:", "workspace:")) and self._is_copy(member, name):
                if version_range.startswith("file:"):
                    path = version_range.removeprefix("file:")
                    directories.append(posixpath.normpath(posixpath.join(member, path)))
                else:
                    directories += (
                        m for m in self.members if self.read_manifest(m).get("name") == name
                    )
        return [path for path in directories if (self.checkout / path).is_dir()]

    def _is_copy(self, member: str, name: str) -> bool:
        for directory in (member, *list_enclosing_directories(member)):
            if (path := self.checkout / directory / "node_modules" / name).exists():
                return "/node_modules/" in os.path.realpath(path).removeprefix(str(self.checkout))
        return False

    def _has_prisma_client(self) -> bool:
        package = os.path.realpath(self.directory / "node_modules/@prisma/client")
        return (
            os.path.exists(f"{package}/../../.prisma/client/schema.prisma")
            and (self.directory / "node_modules/.bin/prisma").exists()
        )

    @cached_property
    def _member_globs(self) -> list[tuple[bool, re.Pattern[str]]]:
        """Each workspace glob, and whether it includes rather than excludes."""
        return call_or_default(lambda: list(map(_compile_glob, self.read_member_globs())), list)

    def read_member_globs(self) -> list[str]:
        manifest = self.read_manifest(self.root)
        if isinstance(manifest.get("workspaces"), dict):
            return manifest.get_table("workspaces").get_strings("packages")
        return manifest.get_strings("workspaces")


class Npm(NodeProject):
    manager = "npm"
    record_name = ".package-lock.json"

    def has_complete_install(self) -> bool:
        return self.has_install_record() or not self.declares_dependencies()

    def build_dry_run(self, options: Sequence[str]) -> DryRun:
        # A package that npm would remove was added by hand.
        flags = "--dry-run --json --loglevel=warn --offline --ignore-scripts"
        return DryRun(f"{self._format_update()} {flags}", r'"(added|changed)": [1-9]')

    def build_install_command(self, options: Sequence[str]) -> str:
        return "npm ci --prefer-offline --no-audit --no-fund"

    def list_update_commands(self) -> list[str]:
        commands = [f"{self._format_update()} --prefer-offline"]
        # `npm install` ignores a damaged lockfile and succeeds, whereas `npm ci` fails.
        if not call_or_default(
            lambda: parse_json(self.read_file(self.lockfile_name)), Table
        ).values:
            commands.insert(0, "npm ci --dry-run --ignore-scripts")
        return [*commands, "npm rebuild"] if self.has_other_node_version() else commands

    def build_exact_update_command(self, options: Sequence[str]) -> str:
        """Only `npm ci` refuses a lockfile that does not match package.json."""
        return f"npm ci --dry-run --ignore-scripts && {self.build_update_command(options)}"

    def build_lock_command(self) -> str:
        return "npm install --package-lock-only --ignore-scripts --no-audit --no-fund"

    def _format_update(self) -> str:
        # `npm ci` would delete the copy first; without --no-save the lockfile may be rewritten.
        return "npm install --no-save --include=dev --no-audit --no-fund"


class Pnpm(NodeProject):
    manager = "pnpm"
    record_name = ".pnpm/lock.yaml"
    can_install_from_store = True

    def has_member(self, directory: str) -> bool:
        settings = self.read_file("pnpm-workspace.yaml") + self.read_file(".npmrc")
        has_own_lockfile = re.search(r"(?i)shared-?workspace-?lockfile *[:=] *false", settings)
        return not has_own_lockfile and super().has_member(directory)

    def read_member_globs(self) -> list[str]:
        return _read_pnpm_member_globs(self.directory)

    def build_dry_run(self, options: Sequence[str]) -> DryRun | None:
        # A release that does not write this file ignores the setting.
        if not any(self.directory.glob("node_modules/.pnpm-workspace-state*.json")):
            return None
        return DryRun("pnpm --config.verify-deps-before-run=error exec true")

    def build_install_command(self, options: Sequence[str]) -> str:
        return "pnpm install --frozen-lockfile --prefer-offline"

    def list_update_commands(self) -> list[str]:
        # pnpm would prompt before rebuilding a node_modules that came from another store, and
        # would skip the install if its own record looks recent.
        command = (
            f"{self.build_install_command(())} --prod=false"
            " --config.confirm-modules-purge=false --config.optimistic-repeat-install=false"
        )
        return [command, "pnpm -r rebuild"] if self.has_other_node_version() else [command]

    def build_lock_command(self) -> str:
        return "pnpm install --lockfile-only --no-frozen-lockfile --ignore-scripts"


class YarnClassic(NodeProject):
    manager = "yarn"
    record_name = ".yarn-integrity"

    def build_dry_run(self, options: Sequence[str]) -> DryRun:
        return DryRun("yarn check --integrity --production=false --non-interactive")

    def build_install_command(self, options: Sequence[str]) -> str:
        return "yarn install --frozen-lockfile --prefer-offline --non-interactive"

    def list_update_commands(self) -> list[str]:
        # Yarn takes the copy of a local package as current, unless it is forced.
        flag = "--force" if self.list_copied_files() else "--check-files"
        return [f"{self.build_install_command(())} {flag} --production=false"]

    def build_lock_command(self) -> str:
        return "yarn install --ignore-scripts --non-interactive"


class YarnBerry(NodeProject):
    """Yarn 2 and later, with node_modules or Plug'n'Play."""

    manager = "yarn"
    record_name = ".yarn-state.yml"

    def has_install_record(self) -> bool:
        return super().has_install_record() or (self.directory / ".pnp.cjs").exists()

    def list_installed_paths(self) -> list[str]:
        paths = map(self.join_path, (*PnpMap.names, *YarnData.names))
        return super().list_installed_paths() + [p for p in paths if (self.checkout / p).exists()]

    def list_state_paths(self) -> list[str]:
        return [*super().list_state_paths(), *map(self.join_path, (*PnpMap.names, ".yarn/cache"))]

    def build_install_command(self, options: Sequence[str]) -> str:
        return "yarn install --immutable"

    def list_update_commands(self) -> list[str]:
        # An update repeats a workspace's scripts only if its dependencies have changed.
        names = [self.read_manifest(m).get("name") for m in self._list_members_with_scripts()]
        rebuild = shlex.join(["yarn", "rebuild", *(map(str, names) if all(names) else ())])
        return (
            [self.build_install_command(()), rebuild] if names else super().list_update_commands()
        )

    def build_lock_command(self) -> str:
        return "YARN_ENABLE_IMMUTABLE_INSTALLS=false yarn install --mode=update-lockfile"


class Bun(NodeProject):
    manager = "bun"
    record_name = ".bun"

    def has_install_record(self) -> bool:
        names = list_directory(self.directory / "node_modules")
        return bool(names) and set(names).isdisjoint(RECORD_NAMES)

    def build_install_command(self, options: Sequence[str]) -> str:
        return "bun install --frozen-lockfile"

    def build_removal_command(self, former_lockfile: str) -> str | None:
        names = _list_mentioned_names(former_lockfile).intersection(self.list_undeclared_packages())
        paths = [path for name in sorted(names) for path in self.list_package_paths(name)]
        arguments = shlex.join(posixpath.relpath(path, self.root) for path in paths)
        return f"rm -rf -- {arguments}" if paths else None

    def build_lock_command(self) -> str:
        return "bun install --lockfile-only --ignore-scripts"


class UnlockedProject(NodeProject):
    """A project without a lockfile, or with only the binary bun.lockb."""

    record_name = ".package-lock.json"
    is_locked = False
    _MANAGER_BY_FILE = frozendict(
        {
            "bun.lockb": "bun",
            "bun.lock": "bun",
            "pnpm-workspace.yaml": "pnpm",
            "node_modules/.modules.yaml": "pnpm",
            "node_modules/.yarn-integrity": "yarn",
            "node_modules/.package-lock.json": "npm",
        }
    )
    _INSTALL_COMMANDS = frozendict(
        npm="npm install --prefer-offline --no-package-lock --include=dev --no-audit --no-fund",
        pnpm="pnpm install --prefer-offline --no-lockfile --config.confirm-modules-purge=false",
        yarn="yarn install --prefer-offline --no-lockfile --non-interactive",
        bun="bun install --no-save",
    )

    def __init__(self, checkout: Path, source: Path, root: str) -> None:
        super().__init__(checkout, source, root, "package.json")
        managers = (
            manager
            for base in (checkout, source)
            for directory in (root, *list_enclosing_directories(root))
            for name, manager in self._MANAGER_BY_FILE.items()
            if (base / directory / name).exists()
        )
        declared = self.get_declared_manager()
        self.manager = declared if declared in self._INSTALL_COMMANDS else next(managers, "npm")

    def read_member_globs(self) -> list[str]:
        return _read_pnpm_member_globs(self.directory) or super().read_member_globs()

    def build_dry_run(self, options: Sequence[str]) -> DryRun | None:
        if self.manager != "npm":
            return None
        return Npm(self.checkout, self.source, self.root, self.lockfile_name).build_dry_run(options)

    def build_install_command(self, options: Sequence[str]) -> str:
        return self._INSTALL_COMMANDS[self.manager]


def detect_node_projects(
    checkout: Path, source: Path, marker_files: MarkerFiles
) -> list[NodeProject]:
    """Return the projects, in which each workspace member belongs to its workspace."""
    projects: dict[str, NodeProject] = {}
    for root, names in marker_files.items():
        if names.isdisjoint(("package.json", "pnpm-lock.yaml")):
            continue
        ancestors = filter(None, map(projects.get, list_enclosing_directories(root)))
        workspaces = [project for project in ancestors if project.has_member(root)]
        for workspace in workspaces:
            workspace.members.append(root)
        if not workspaces:
            candidates = [
                manager(checkout, source, root, name)
                for name, manager in _iterate_managers(checkout / root, names)
            ]
            projects[root] = select_package_manager(
                candidates or [UnlockedProject(checkout, source, root)]
            )
    return list(projects.values())


def _iterate_managers(directory: Path, names: set[str]) -> Iterator[tuple[str, type[NodeProject]]]:
    """Yield each lockfile among `names` with its manager, in order of priority."""
    if "pnpm-lock.yaml" in names:
        yield "pnpm-lock.yaml", Pnpm
    if "bun.lock" in names:
        yield "bun.lock", Bun
    if "yarn.lock" in names:
        is_berry = b"__metadata" in read_bytes(directory / "yarn.lock", 512)
        yield "yarn.lock", YarnBerry if is_berry else YarnClassic
    if "npm-shrinkwrap.json" in names and _is_shrinkwrap_supported():
        yield "npm-shrinkwrap.json", Npm
    if "package-lock.json" in names:
        yield "package-lock.json", Npm


def _is_shrinkwrap_supported() -> bool:
    """Return whether the npm on PATH reads npm-shrinkwrap.json, which npm 12 does not."""
    package = Path(shutil.which("npm") or "npm").resolve().parent.parent
    major_version = str(_read_package_json(package).get("version")).partition(".")[0]
    return major_version.isdigit() and int(major_version) < 12


def _list_mentioned_names(text: str) -> set[str]:
    """Return every word of `text` that could be the name of a package."""
    return set(re.findall(r"(?:@[\w.-]+/)?[\w.-]+", text))


def _read_package_json(directory: Path) -> Table:
    return call_or_default(lambda: parse_json(read_text(directory / "package.json")), Table)


def _read_pnpm_member_globs(directory: Path) -> list[str]:
    """Return the list `packages` of pnpm-workspace.yaml, in block or flow style."""
    text = re.sub(r"(?m)(^|\s)#.*", "", read_text(directory / "pnpm-workspace.yaml"))
    section = re.search(r"""(?m)^["']?packages["']?:(.*(?:\n(?:[ \t\]-].*)?)*)""", text)
    pattern = r"""(["'])(.+?)\1|(?!- )((?:[^\s,\[\]{}]|\{.*?\})+)"""
    return [
        quoted or plain for _, quoted, plain in re.findall(pattern, section[1] if section else "")
    ]


def _compile_glob(glob: str) -> tuple[bool, re.Pattern[str]]:
    tokens = re.findall(r"\*\*/?|.", posixpath.normpath(glob.lstrip("!")))
    try:
        pattern = re.compile("".join(_GLOB_TOKENS.get(t) or re.escape(t) for t in tokens))
    except re.error as error:
        raise ParseError(f"the workspace pattern {glob!r} has unbalanced braces") from error
    return not glob.startswith("!"), pattern
