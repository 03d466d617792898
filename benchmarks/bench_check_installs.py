"""What the install of a merge check costs: time when it is reused or repeated, and disk space."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from benchmarks.fixtures import create_npm_repository
from benchmarks.harness import GIT_WITHOUT_HOOKS, BenchmarkContext, Comparison

_CONFIG = '[worktree]\nspares = 1\n[merge]\nchecks = ["node test.js"]\n'
_INSTALL = "npm ci --prefer-offline --no-audit --no-fund"


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    context.environment["npm_config_cache"] = str(context.cache_directory / "npm-cache")
    repository = create_npm_repository(context, "checks")
    (repository / ".worktree-tools.toml").write_text(_CONFIG)
    context.run_command(repository, "git add -A; git commit -qm checks; wtt trust")
    names = (f"work{number}" for number in itertools.count())

    def time_merge(suffix: str) -> float:
        name = next(names)
        script = f"touch src/{name}{suffix}; git add -A; git commit -qm {name}"
        context.run_command(repository, f"git switch -qc {name}; {script}; git switch -q main")
        _finish_background_work(context, repository)
        return context.time_command(repository, ["wtt", "merge", name])

    def time_new_checkout(command: str, *, includes_checkout: bool) -> float:
        path = context.directory / next(names)
        script = f"{GIT_WITHOUT_HOOKS} worktree add -q --detach {path}"
        checkout_seconds = context.time_command(repository, script)
        seconds = context.time_command(path, command)
        context.run_command(repository, f"rm -rf {path}; git worktree prune; sync")
        return seconds + checkout_seconds * includes_checkout

    context.run_command(repository, "wtt new first; wtt remove first")
    time_merge(".js")  # Creates the check worktree, and fills npm's cache.
    copy = f"cp -a {repository}/node_modules ."
    reuse_seconds, copy_seconds, reinstall_seconds, install_seconds = context.measure_medians(
        lambda: time_merge(".js"),
        lambda: time_new_checkout(copy, includes_checkout=True),
        lambda: time_merge(".json"),
        lambda: time_new_checkout(f"{_INSTALL}; node test.js", includes_checkout=False),
    )
    name, baseline = "A merge that changes only source", "`git worktree add` plus `cp -a`"
    yield Comparison(name, baseline, reuse_seconds, copy_seconds, min_speedup=5)
    name, baseline = "A merge that changes an install input", "`npm ci` and the check, plus 1 s"
    yield Comparison(name, baseline, reinstall_seconds, install_seconds + 1, max_ratio=1)
    _finish_background_work(context, repository)
    own_mb, dependency_mb = (
        int(context.run_command(repository, f"du -smc {paths}").split()[-2])
        for paths in ("../checks-worktrees .git/worktree-tools .git/worktrees", "node_modules")
    )
    name = "Everything that wtt keeps, with one spare"
    yield Comparison(name, "`node_modules`", own_mb, dependency_mb, max_ratio=2.5, unit="MB")


def _finish_background_work(context: BenchmarkContext, repository: Path) -> None:
    context.run_command(repository, "wtt setup --wait; sync")
