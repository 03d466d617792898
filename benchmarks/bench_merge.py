"""The merge queue against checking each branch in turn, and the overhead of one merge."""

import itertools
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.fixtures import create_large_npm_repository
from benchmarks.harness import BIN_DIRECTORY, GIT_WITHOUT_HOOKS, BenchmarkContext, Comparison

_MERGETRAIN = "mergetrain==3.7.1"
_IN_TURN = "merge, then check, each in turn"
_numbers = itertools.count()


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    check_seconds = context.select_size(3, 0.1)
    check, label = f"sleep {check_seconds} && test ! -e bad", f"{check_seconds} s check"
    # Checking in turn costs the same for each branch, so 8 are timed and 32 extrapolated.
    in_turn = _time_merges_in_turn(context, check, 8)
    eight = _time_concurrent_merges(context, check, 8)
    yield Comparison(f"8 good branches at once, {label}", _IN_TURN, eight, in_turn, min_speedup=5)
    yield Comparison(
        f"32 good branches at once, {label}",
        f"{_IN_TURN} (4 times the time for 8)",
        _time_concurrent_merges(context, check, context.select_size(32, 3)),
        4 * in_turn,
        min_speedup=8,
    )
    one_bad = statistics.mean(
        _time_concurrent_merges(context, check, 8, bad_index=index, repeat_count=1)
        for index in range(context.select_size(8, 1))
    )
    name = f"8 at once, one bad, mean over its positions, {label}"
    yield Comparison(name, _IN_TURN, one_bad, in_turn, min_speedup=1.5)
    peer = _time_mergetrain(context, check, 8)
    yield Comparison(f"8 good branches, {label}", _MERGETRAIN, eight, peer)
    yield _count_git_processes(context)
    yield _measure_overhead(context)


def _configure_check(context: BenchmarkContext, repository: Path, check: str) -> Path:
    (repository / ".worktree-tools.toml").write_text(f"[merge]\nchecks = [{json.dumps(check)}]\n")
    context.run_command(repository, "git add -A; git commit -qm checks; wtt trust")
    return repository


def _create_project(context: BenchmarkContext, check: str) -> Path:
    return _configure_check(context, context.create_repository(f"merge{next(_numbers)}"), check)


def _create_branches(
    context: BenchmarkContext, repository: Path, count: int, bad_index: int | None = None
) -> list[str]:
    """Create branches of one commit, each in a worktree. Each adds a file of its own name."""
    names = [f"work{next(_numbers)}" for _ in range(count)]
    for index, name in enumerate(names):
        files = f"{name} bad" if index == bad_index else name
        context.run_command(repository, f"git worktree add -qb {name} ../{name}")
        script = f"touch {files}; git add -A; git commit -qm {name}"
        context.run_command(repository.parent / name, script)
    return names


def _require_landed(context: BenchmarkContext, repository: Path, names: list[str]) -> None:
    files = set(context.run_command(repository, "git ls-tree --name-only main").split())
    assert files >= set(names), set(names) - files
    assert "bad" not in files


def _time_callers(
    context: BenchmarkContext, repository: Path, names: list[str], bad_index: int | None = None
) -> float:
    """Start one `wtt merge` for each branch, and return the time until the last has exited."""
    start_time = time.perf_counter()
    callers = [
        subprocess.Popen(
            [BIN_DIRECTORY / "wtt", "merge", "--json", name],
            cwd=repository,
            env=context.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for name in names
    ]
    results = [json.loads(caller.communicate()[0])["results"][0] for caller in callers]
    seconds = time.perf_counter() - start_time
    expected = [index != bad_index for index in range(len(names))]
    assert [result["merged"] for result in results] == expected, results
    _require_landed(context, repository, list(itertools.compress(names, expected)))
    context.run_command(repository, "wtt setup --wait")  # The worker must not slow the next timing.
    return seconds


def _time_concurrent_merges(
    context: BenchmarkContext,
    check: str,
    count: int,
    bad_index: int | None = None,
    repeat_count: int | None = None,
) -> float:
    def measure() -> float:
        repository = _create_project(context, check)
        names = _create_branches(context, repository, count, bad_index)
        context.run_command(repository, "sync")
        return _time_callers(context, repository, names, bad_index)

    return context.measure_medians(measure, repeat_count=repeat_count)[0]


def _time_merges_in_turn(context: BenchmarkContext, check: str, count: int) -> float:
    repository = _create_project(context, check)
    names = _create_branches(context, repository, count)
    scripts = (f"git merge -q --no-ff {name}; {check}" for name in names)
    seconds = sum(context.time_command(repository, script) for script in scripts)
    _require_landed(context, repository, names)
    return seconds


def _time_mergetrain(context: BenchmarkContext, check: str, count: int) -> float:
    """Time its best case: every branch is queued before its runner starts, and pushes are local."""

    def install_mergetrain(directory: Path) -> None:
        uv = [sys.executable, "-m", "uv"]
        context.run_command(directory, [*uv, "venv", "-q", "-p", sys.executable, "."])
        context.run_command(directory, [*uv, "pip", "install", "-p", ".", _MERGETRAIN])

    program = context.get_cached_directory("mergetrain", install_mergetrain) / "bin/mergetrain"
    repository = context.create_repository(f"merge{next(_numbers)}")
    remote = repository.with_suffix(".git")
    gates = [{"name": "check", "run": check}]
    settings = {"version": 2, "project": {"name": "benchmark"}, "gates": gates}
    (repository / ".mergetrain.yaml").write_text(json.dumps(settings))
    context.run_command(
        repository, "echo .mergetrain/ >> .gitignore; git add -A; git commit -qm gate"
    )
    context.run_command(repository, ["git", "clone", "-q", "--bare", ".", remote])
    context.run_command(repository, ["git", "remote", "add", "-f", "origin", remote])
    names = _create_branches(context, repository, count)
    commands = [[program, "enqueue", "--auto", "--task", name, "--branch", name] for name in names]
    commands.append([program, "daemon", "--once"])
    seconds = sum(context.time_command(repository, command) for command in commands)
    _require_landed(context, remote, names)
    return seconds


def _count_git_processes(context: BenchmarkContext) -> Comparison:
    """Count those of one `wtt merge` with its cleanup, once the check worktree exists."""
    repository = _create_project(context, "true")
    first, second = _create_branches(context, repository, 2)
    context.run_command(repository, f"wtt merge --keep {first}; wtt clean; wtt setup --wait")
    wrapper, log = context.directory / "counting/git", context.directory / "git-parents"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\necho $PPID >> "{log}"\nexec "{shutil.which("git")}" "$@"\n')
    wrapper.chmod(0o755)
    context.run_command(repository, f'PATH="{wrapper.parent}:$PATH" wtt merge {second}')
    parents = log.read_text().split()  # Later ones may belong to the background worker.
    count = parents.count(parents[0])
    return Comparison("Git processes of one merge", "the limit", count, 25, max_ratio=1, unit="")


def _measure_overhead(context: BenchmarkContext) -> Comparison:
    context.environment["npm_config_cache"] = str(context.cache_directory / "npm-cache")
    repository = create_large_npm_repository(context, "large")
    _configure_check(context, repository, "test -d node_modules/lodash && echo >> ~/runs")
    merge_counter = itertools.count()

    def time_merge() -> float:
        next(merge_counter)
        name = f"work{next(_numbers)}"
        context.run_command(repository, f"git worktree add -qb {name} ../{name}")
        script = f"touch src/{name}.js; git add -A; git commit -qm {name}"
        context.run_command(repository.parent / name, script)
        seconds = context.time_command(repository, ["wtt", "merge", name])
        context.run_command(repository, "wtt setup --wait")
        return seconds

    def time_copy() -> float:
        path = f"../copy{next(_numbers)}"
        script = f"{GIT_WITHOUT_HOOKS} worktree add -q --detach {path}; cp -a node_modules {path}"
        seconds = context.time_command(repository, script)
        context.run_command(repository, f"rm -rf {path}; git worktree prune; sync")
        return seconds

    time_merge()  # Creates the check worktree and its install.
    context.run_command(repository, "sync")
    seconds = context.measure_medians(time_merge, time_copy)
    assert int(context.run_command(repository, "wc -l < ~/runs")) == next(merge_counter)
    name = "One merge of a source file and its cleanup, 94,000 files"
    return Comparison(name, "`git worktree add` plus `cp -a`", *seconds, min_speedup=5)
