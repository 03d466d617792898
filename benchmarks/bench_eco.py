"""The cost of relocation, and `wtt new` against each manager's own install."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import fixtures
from benchmarks.harness import GIT_WITHOUT_HOOKS, BenchmarkContext, Comparison

# Runs in a separate process, so that imports are included.
_RELOCATION_SCRIPT = """
import os, sys, time
from pathlib import Path
from worktree_tools.filetree.sync import sync_tree

source, worktree, name = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
start_time = time.perf_counter()
sync_tree(source / name, worktree / name)
copy_end_time = time.perf_counter()
from worktree_tools.ecosystems.relocation.directories import relocate_copy
from worktree_tools.ecosystems.registry import detect_projects
assert not relocate_copy(worktree / name, name, source, worktree, [source]).external_reference
(project,) = detect_projects(worktree, os.listdir(worktree), source)
assert project.compute_input_digest() and project.compute_state_digest()
print(time.perf_counter() - copy_end_time, copy_end_time - start_time)
"""
_PROJECTS = (
    (fixtures.create_uv_repository, ".venv", "uv sync --locked --offline", ".venv/bin/pytest"),
    (
        fixtures.create_pnpm_repository,
        "node_modules",
        "pnpm install --offline --frozen-lockfile",
        "node test.js",
    ),
    (fixtures.create_npm_repository, "node_modules", "npm ci --prefer-offline", "node test.js"),
)


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    for create_repository, directory_name, install_command, test_command in _PROJECTS:
        repository = create_repository(context, install_command.split()[0])
        yield from _compare_with_install(
            context, repository, directory_name, install_command, test_command
        )


def _compare_with_install(
    context: BenchmarkContext,
    repository: Path,
    directory_name: str,
    install_command: str,
    test_command: str,
) -> Iterator[Comparison]:
    manager = repository.name
    paths = (context.directory / f"{manager}-worktrees/task-{n}" for n in itertools.count())
    add_worktree = f"{GIT_WITHOUT_HOOKS} worktree add -q -d"

    def time_install() -> float:
        path = next(paths)
        seconds = context.time_command(
            repository, f"{add_worktree} {path}; cd {path}; {install_command}"
        )
        context.run_command(path, f"{test_command}; sync")
        return seconds

    def time_creation(spare_count: int) -> float:
        (repository / ".worktree-tools.toml").write_text(f"[worktree]\nspares = {spare_count}\n")
        context.run_command(repository, "wtt setup --wait; sync")
        path = next(paths)
        seconds = context.time_command(repository, ["wtt", "new", path.name])
        assert not list(repository.glob(".git/worktree-tools/logs/*setup*")), "An installer ran."
        context.run_command(path, test_command)
        return seconds

    if manager != "npm":
        path = next(paths)
        context.run_command(repository, f"{add_worktree} {path}; sync")
        arguments = [sys.executable, "-c", _RELOCATION_SCRIPT, repository, path, directory_name]
        seconds, copy_seconds = map(float, context.run_command(repository, arguments).split())
        context.run_command(path, test_command)
        name = f"Relocation and install key ({manager})"
        yield Comparison(name, "a cold copy", seconds, copy_seconds, max_ratio=0.1)
    context.run_command(repository, "wtt new first")  # The only one that asks the manager.
    install_seconds, cold_seconds, spare_seconds = context.measure_medians(
        time_install, lambda: time_creation(0), lambda: time_creation(1), repeat_count=1
    )
    baseline = f"git worktree add + {install_command}"
    for state, seconds in (("spare ready", spare_seconds), ("cold", cold_seconds)):
        name = f"wtt new, {state} ({manager})"
        yield Comparison(name, baseline, seconds, install_seconds, min_speedup=1)
