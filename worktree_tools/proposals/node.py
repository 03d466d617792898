"""Proposals for a Node project: its scripts, the builds of its libraries, and its migrations."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from worktree_tools.ecosystems.parsing import Table, call_or_default, parse_json
from worktree_tools.proposals.base import Directory, Proposal

_CHECK_SCRIPTS = ("check", "lint", "typecheck", "type-check", "test")
# A script that is a placeholder, never exits, edits the code, or needs a browser and a server.
_UNSUITABLE_SCRIPT = (
    r"no test specified|--(watch(All)?|fix|apply)(?![\w=-])|--write\b"
    r"|\b(playwright test|cypress|wdio|nightwatch|testcafe|detox)\b"
)
_SCRIPT_RUNNER = r"\b(npm|pnpm|yarn|bun|run-[sp]|npm-run-all|concurrently|turbo|nx|lerna)\b"
_WORKSPACE_RUNNER = (
    r"\b(turbo|nx|lerna|workspaces?|cd)\b| (-[wrFC]|-ws|--(filter|recursive|prefix|cwd|dir))\b"
)
_APPLICATION_BUILD = r"\b(next|nuxt|nuxi|nest|astro|remix|gatsby|expo|electron|react-scripts)\b"
_APPLICATION_SCRIPTS = frozenset({"start", "serve", "preview"})
_BUILD_OUTPUT = r"(dist|build|lib|out)/"
_RECURSIVE_COMMANDS = frozendict(
    npm="npm run {} --workspaces --if-present",
    pnpm="pnpm --recursive run {}",
    bun="bun run --filter '*' {}",
)
_PROGRAM_RUNNERS = frozendict(npm="npx --no", pnpm="pnpm exec", yarn="yarn run", bun="bun run")
_DEPLOYMENT = r"prod|stag|live|remote|URL="
# For each tool: its command, its config file, and a file in its migrations directory (group 1).
_MIGRATION_TOOLS = (
    ("prisma migrate deploy", r"(.*/)?[^/]+\.prisma", r"(.+)/[^/]+/migration\.sql"),
    (
        "drizzle-kit migrate",
        r"drizzle\.config\.\w+",
        r"(.+)/(meta/_journal\.json|[^/]+/migration\.sql)",
    ),
)


class _Package:
    def __init__(self, directory: Directory, manager: str) -> None:
        self.directory, self.manager = directory, manager
        text = directory.read_file("package.json")
        self.manifest = call_or_default(lambda: parse_json(text), Table)
        self.name = str(self.manifest.get("name"))
        self.scripts = self._read_string_map("scripts")
        keys = ("dependencies", "devDependencies", "peerDependencies")
        self.dependency_names = {name for key in keys for name in self._read_string_map(key)}

    def format_script(self, name: str) -> str:
        # `bun test` is bun's own test runner, not the script.
        is_builtin = name == "test" and self.manager != "bun"
        return f"{self.manager} {name}" if is_builtin else f"{self.manager} run {name}"

    def is_imported_from_build(self) -> bool:
        """Return whether other code needs the output of `build`. Type declarations do not count."""
        if "build" not in self.scripts or re.search(_APPLICATION_BUILD, self.scripts["build"]):
            return False
        fields = [self.manifest.get("exports") or self.manifest.get("main")]
        paths = map(posixpath.normpath, _iterate_entry_points([*fields, self.manifest.get("bin")]))
        return any(
            re.match(_BUILD_OUTPUT, path) and path not in self.directory.tracked_paths
            for path in paths
        )

    def _read_string_map(self, key: str) -> dict[str, str]:
        return call_or_default(lambda: self.manifest.get_string_map(key), dict)


def propose_node_commands(directory: Directory, manager: str) -> Iterator[Proposal]:
    root = _Package(directory, manager)
    globs: list[str] = call_or_default(lambda: _read_workspace_globs(root), list)
    members = [
        _Package(member, manager) for member in directory.list_members("package.json", globs)
    ]
    libraries = _list_built_libraries(root, members)
    for library in libraries:
        paths = () if library is root else ("**",)
        yield library.directory.propose_setup(library.format_script("build"), *paths)
    for package in members or [root]:
        yield from _propose_migrations(package)
    # A `check` script often runs the others.
    called_names = re.findall(r"(?:npm|yarn|bun)(?: run)? ([\w:-]+)", root.scripts.get("check", ""))
    for name in (*_CHECK_SCRIPTS, "build"):
        is_called = name in called_names and _is_suitable_check(root, "check", members)
        if not (is_called or (name == "build" and root in libraries)):
            yield from _propose_script(root, members, name)


def _read_workspace_globs(root: _Package) -> list[str]:
    if root.manager == "pnpm":
        text = re.sub(r"(?m)(^|\s)#.*", "", root.directory.read_file("pnpm-workspace.yaml"))
        section = re.search(r"(?ms)^packages:(.*?)(?=^\w|\Z)", text)
        return re.findall(r"""(?!-\s)[^\s"',\[\]]+""", section[1]) if section else []
    if isinstance(root.manifest.get("workspaces"), dict):
        return root.manifest.get_table("workspaces").get_strings("packages")
    return root.manifest.get_strings("workspaces")


def _iterate_entry_points(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for condition, item in value.items() if not condition.startswith("types")]
    if isinstance(value, list):
        for item in value:
            yield from _iterate_entry_points(item)
    elif isinstance(value, str) and not re.search(r"\.d\.[cm]?ts$", value):
        yield value


def _list_built_libraries(root: _Package, members: Sequence[_Package]) -> list[_Package]:
    """Return the packages to build during setup, each after its dependencies."""
    if not members:
        is_library = _APPLICATION_SCRIPTS.isdisjoint(root.scripts)
        return [root] if is_library and root.is_imported_from_build() else []
    graph = {m: [other for other in members if other.name in m.dependency_names] for m in members}
    with suppress(CycleError):
        members = list(TopologicalSorter(graph).static_order())
    used_names = {name for package in (root, *members) for name in package.dependency_names}
    return [m for m in members if m.name in used_names and m.is_imported_from_build()]


def _propose_script(root: _Package, members: Sequence[_Package], name: str) -> Iterator[Proposal]:
    """Propose the root's script `name`, or else that of each member in which it is suitable."""
    if _is_suitable_check(root, name, members):
        yield root.directory.propose_check(root.format_script(name))
    elif name == "test" or name in root.scripts:
        owners = [member for member in members if name in member.scripts]
        suitable = [member for member in owners if _is_suitable_check(member, name, ())]
        if owners and suitable == owners and root.manager in _RECURSIVE_COMMANDS:
            yield root.directory.propose_check(_RECURSIVE_COMMANDS[root.manager].format(name))
        else:
            yield from (m.directory.propose_check(m.format_script(name)) for m in suitable)


def _is_suitable_check(package: _Package, name: str, members: Sequence[_Package]) -> bool:
    """Examine the script `name`, and every script that it may run here or in `members`."""
    if not package.scripts.get(name):
        return False
    scripts = [(package, name)]
    for owner, script_name in scripts:
        line = owner.scripts[script_name]
        if re.search(_UNSUITABLE_SCRIPT, line):
            return False
        if re.search(_SCRIPT_RUNNER, line):
            callees = [owner, *members] if re.search(_WORKSPACE_RUNNER, line) else [owner]
            words = set(re.findall(r"\w[\w:.-]*", line))
            called = {
                (callee, word) for callee in callees for word in words & callee.scripts.keys()
            }
            scripts += called.difference(scripts)
    return True


def _propose_migrations(package: _Package) -> Iterator[Proposal]:
    directory = package.directory
    for command, config_pattern, migration_pattern in _MIGRATION_TOOLS:
        migrations = directory.find_files(migration_pattern)
        if not (migrations and directory.find_files(config_pattern)):
            continue
        # The project's own script loads the env files that the tool needs.
        names = [
            name
            for name, line in package.scripts.items()
            if re.fullmatch(rf"[^&;|]*{command}", line) and not re.search(_DEPLOYMENT, name + line)
        ]
        runner = _PROGRAM_RUNNERS[package.manager]
        line = package.format_script(names[0]) if names else f"{runner} {command}"
        yield directory.propose_migration(line, re.sub(migration_pattern, r"\1/**", migrations[0]))
