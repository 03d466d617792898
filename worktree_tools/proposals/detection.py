"""Collects the proposals of every project in the source checkout, and those for its ports."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from worktree_tools.config.env_file import parse_env_values
from worktree_tools.databases.isolation import has_isolated_database
from worktree_tools.ecosystems.base import Project
from worktree_tools.ecosystems.parsing import Table, call_or_default, parse_json, read_bytes
from worktree_tools.ecosystems.registry import detect_projects
from worktree_tools.git.index import start_ignored_listing, start_tracked_listing
from worktree_tools.git.submodules import list_submodules
from worktree_tools.proposals.base import Directory, Proposal, Purpose
from worktree_tools.proposals.node import propose_node_commands
from worktree_tools.proposals.python import propose_python_commands
from worktree_tools.provision.files.copy_plan import is_development_env_file
from worktree_tools.repository import RepositorySnapshot

_LOOPBACK_ORIGIN = r"(?:(?:https?|wss?)://)?(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\]):"
_ENV_TEMPLATE_NAME = r"example|sample|template|dist|schema|envrc"


class ProposedConfig(NamedTuple):
    projects: Sequence[Project]
    proposals: Sequence[Proposal]  # Those for setup are first.
    env_templates: Mapping[str, str]
    cache_paths: Sequence[str]

    @property
    def setup_proposals(self) -> list[Proposal]:
        return [proposal for proposal in self.proposals if proposal.purpose is not Purpose.CHECK]

    @property
    def check_proposals(self) -> list[Proposal]:
        return [proposal for proposal in self.proposals if proposal.purpose is Purpose.CHECK]


def propose_config(snapshot: RepositorySnapshot) -> ProposedConfig:
    checkout = snapshot.source_directory
    tracked_paths = start_tracked_listing(snapshot.source_git).wait().paths
    ignored_paths = start_ignored_listing(snapshot.source_git).wait()
    top = Directory(checkout, ".", list(tracked_paths))
    projects = _select_primary_projects(detect_projects(checkout, tracked_paths))
    proposals = []
    # Setup takes the populated submodules from this checkout.
    submodules = list_submodules(snapshot.source_git)
    if not all((checkout / submodule.path / ".git").exists() for submodule in submodules):
        proposals.append(top.propose_setup("git submodule update --init --recursive"))
    for project in projects:
        if propose := _PROPOSERS.get(project.manager):
            proposals += propose(top.open_subdirectory(project.root), project.manager)
    proposals = [
        proposal
        for proposal in proposals
        if proposal.purpose is not Purpose.MIGRATION
        or has_isolated_database(snapshot, proposal.directory, tracked_paths, ignored_paths)
    ]
    make_target = re.search(r"(?m)^(test|check) *:(?!=)", top.read_file("Makefile"))
    if make_target and all(proposal.purpose is not Purpose.CHECK for proposal in proposals):
        proposals.append(top.propose_check(f"make {make_target[1]}"))
    return ProposedConfig(
        projects,
        sorted(proposals, key=lambda proposal: proposal.purpose.value),
        _propose_port_templates(checkout, [*tracked_paths, *ignored_paths]),
        [os.path.normpath(f"{p.root}/target") for p in projects if p.manager == "cargo"],
    )


def _select_primary_projects(projects: list[Project]) -> list[Project]:
    """Return the outermost and the installed projects. The rest are examples or fixtures."""
    depths = {project: len(Path(project.root).parts) for project in projects}
    minimum_depth = min([*depths.values(), 2])
    return [p for p in projects if depths[p] == minimum_depth or p.is_installed()]


def _propose_port_templates(checkout: Path, paths: Iterable[str]) -> dict[str, str]:
    """Return `worktree.env` for `PORT`, and for the loopback URLs that name its value."""
    files = {
        path: parse_env_values(read_bytes(checkout / path))
        for path in filter(is_development_env_file, paths)
        if not re.search(_ENV_TEMPLATE_NAME, os.path.basename(path))
    }
    ports = {path: file["PORT"] for path, file in files.items() if file.get("PORT", "").isdecimal()}
    # `worktree.env` gives a name one value, so the ports of two applications would collide.
    has_one_application = len(set(map(os.path.dirname, ports))) == 1
    if not (has_one_application or len(set(ports.values())) == 1):
        return {}
    address = rf"({_LOOPBACK_ORIGIN})(?:{'|'.join(ports.values())})\b"
    templates: dict[str, set[str]] = {}
    for file in files.values():
        for name, value in file.items():
            templates.setdefault(name, set()).add(re.sub(address, r"\1{port}", value))
    # The config is committed, so a URL with a password or a query is left out.
    return {"PORT": "{port}"} | {
        name: template
        for name, (template, *others) in templates.items()
        if not others and "{port}" in template and re.fullmatch(r"[][\w:/.,{} -]+", template)
    }


def _propose_composer_commands(directory: Directory, manager: str) -> Iterator[Proposal]:
    if "artisan" in directory.tracked_paths:
        command = "php artisan migrate --no-interaction"
        yield directory.propose_migration(command, "database/migrations/**")
    text = directory.read_file("composer.json")
    scripts = call_or_default(lambda: parse_json(text).get_table("scripts"), Table)
    commands = [f"composer run-script {name}" for name in ("check", "test") if name in scripts]
    for package, program in (("pestphp/pest", "pest"), ("phpunit/phpunit", "phpunit")):
        if not commands and f'"{package}"' in text:
            commands.append(f"composer exec {program}")
    yield from map(directory.propose_check, commands)


def _propose_bundler_commands(directory: Directory, manager: str) -> Iterator[Proposal]:
    is_rails = "bin/rails" in directory.tracked_paths
    if is_rails:
        # Without `SCHEMA`, the task would rewrite the tracked db/schema.rb.
        yield directory.propose_migration("SCHEMA=/dev/null bin/rails db:migrate", "db/migrate/**")
    gems = directory.read_file("Gemfile") + directory.read_file("Gemfile.lock")
    rakefile = directory.read_file("Rakefile")
    tasks = [t for t in ("test", "spec", "default") if re.search(rf"task\W+{t}\b", rakefile)]
    if (directory.path / "spec").is_dir() and "rspec" in gems:
        yield directory.propose_check("bundle exec rspec")
    elif is_rails:
        yield directory.propose_check("bin/rails test")
    elif tasks or "TestTask" in rakefile:
        yield directory.propose_check(f"bundle exec rake {[*tasks, 'test'][0]}")


def _propose_cmake_commands(directory: Directory, manager: str) -> Iterator[Proposal]:
    build = directory.path / "build"
    name = "cmake-build" if build.exists() and not (build / "CMakeCache.txt").exists() else "build"
    configure = f"mkdir -p {name} && echo '*' > {name}/.gitignore && cmake -S . -B {name}"
    yield directory.propose_setup(configure)
    # `wtt check` also runs in the main checkout, where no setup command has configured it.
    yield directory.propose_check(f"{configure} && cmake --build {name}")
    if re.search(r"(?i)enable_testing|include *\( *CTest", directory.read_file("CMakeLists.txt")):
        yield directory.propose_check(f"ctest --test-dir {name} --output-on-failure")


def _propose_build_tool_checks(directory: Directory, manager: str) -> Iterator[Proposal]:
    is_workspace = "\n[workspace" in f"\n{directory.read_file('Cargo.toml')}"
    commands = {
        "cargo": ["cargo test --workspace" if is_workspace else "cargo test"],
        "go": ["go vet ./...", "go test ./..."],
        # `install` would publish the branch's artifacts to the cache that all checkouts share.
        "maven": [f"{_select_wrapper(directory, 'mvnw', 'mvn')} --batch-mode verify"],
        # A daemon would be terminated with the check, perhaps while it serves another checkout.
        "gradle": [f"{_select_wrapper(directory, 'gradlew', 'gradle')} --no-daemon check"],
    }
    return map(directory.propose_check, commands[manager])


def _select_wrapper(directory: Directory, wrapper: str, program: str) -> str:
    if not (directory.path / wrapper).is_file():
        return program
    return f"./{wrapper}" if os.access(directory.path / wrapper, os.X_OK) else f"sh {wrapper}"


_PROPOSERS: dict[str, Callable[[Directory, str], Iterator[Proposal]]] = {
    **dict.fromkeys(("npm", "pnpm", "yarn", "bun"), propose_node_commands),
    **dict.fromkeys(("uv", "poetry", "pip", "conda"), propose_python_commands),
    **dict.fromkeys(("cargo", "go", "maven", "gradle"), _propose_build_tool_checks),
    "composer": _propose_composer_commands,
    "bundler": _propose_bundler_commands,
    "cmake": _propose_cmake_commands,
}
