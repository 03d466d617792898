"""Removal, the background content proofs, and merge detection for many worktrees."""

import itertools
import json
import os
import sqlite3
import statistics
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.fixtures import create_large_npm_repository
from benchmarks.harness import (
    BIN_DIRECTORY,
    GIT_WITHOUT_HOOKS,
    MEMORY_LIMIT_MB,
    BenchmarkContext,
    Comparison,
)
from worktree_tools.filetree.scan import measure_tree
from worktree_tools.fs import acquire_lock
from worktree_tools.storage.paths import Lock, RepositoryPaths

FILE_COUNT = 500


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    repository = create_large_npm_repository(context, "large")
    yield from _compare_removal(context, repository)
    yield _measure_proof_memory(context, repository)
    yield from _compare_merge_detection(context)


def _compare_removal(context: BenchmarkContext, repository: Path) -> Iterator[Comparison]:
    """Time the removal that the user waits for, and a cycle with all its background work."""
    root, numbers = repository.with_name("large-worktrees"), itertools.count()
    entry_count = measure_tree(repository / "node_modules").entry_count
    context.run_command(repository, "wtt new first; wtt remove first; wtt setup --wait")
    removal_seconds: dict[str, list[float]] = {"wtt": [], "git": []}

    def time_cycle(tool: str, create_command: str, remove_command: str) -> float:
        path = root / f"task{next(numbers)}"
        seconds = []
        for command in (create_command, remove_command):
            os.sync()
            seconds.append(context.time_command(repository, command.format(path=path)))
            if command is create_command:
                assert abs(measure_tree(path / "node_modules").entry_count - entry_count) <= 5
        assert not path.exists()
        removal_seconds[tool].append(seconds[1])
        if tool == "wtt":
            seconds.append(context.time_command(repository, "wtt setup --wait"))
        return sum(seconds)

    cycle, git_cycle = context.measure_medians(
        lambda: time_cycle("wtt", "wtt new {path.name}", "wtt remove {path}"),
        lambda: time_cycle(
            "git",
            GIT_WITHOUT_HOOKS
            + " worktree add -q {path}; cp -a --reflink=auto node_modules {path}/",
            GIT_WITHOUT_HOOKS + " worktree remove {path}",
        ),
    )
    removal, git_removal = map(statistics.median, removal_seconds.values())
    subject = f"a worktree with {entry_count:,} installed entries"
    yield Comparison(f"Remove {subject}", "`git worktree remove`", removal, git_removal, 10)
    baseline_name = "`git worktree add`, `cp -a --reflink=auto`, `git worktree remove`"
    yield Comparison(
        "Create and remove it, with all background work", baseline_name, cycle, git_cycle, 4
    )


def _measure_proof_memory(context: BenchmarkContext, repository: Path) -> Comparison:
    """Measure the worst case: every file's stat signature has changed, and one file is edited."""
    edited_file = "node_modules/lodash/lodash.js"
    with acquire_lock(RepositoryPaths(repository / ".git").get_lock(Lock.WORKER_STARTED)):
        path = Path(context.run_command(repository, "wtt new proof").strip())
        context.run_command(path, "find node_modules -type f -exec touch {} +")
        context.run_command(path, f"echo '// edited' >> {edited_file}")
        context.run_command(repository, "wtt remove proof")
        peak = context.measure_peak_memory_mb(
            repository, [BIN_DIRECTORY / "wtt", "setup", "--wait"]
        )
    entry = json.loads(context.run_command(repository, "wtt trash --json"))["entries"][-1]
    assert entry["holds"] == [edited_file], entry
    name = "Peak memory of the content proof when every installed file was rewritten"
    return Comparison(name, "the limit", peak, MEMORY_LIMIT_MB, max_ratio=1, unit="MB")


def _compare_merge_detection(context: BenchmarkContext) -> Iterator[Comparison]:
    small_count, large_count = context.select_size((50, 500), (4, 40))
    commit_count = context.select_size(2000, 100)
    small, large = (_create_history(context, n, commit_count) for n in (small_count, large_count))
    cherry = "for b in $(git for-each-ref --format='%(refname)' 'refs/heads/w*'); do "
    cherry += "git cherry main $b; done > ../cherries"
    uncached, baseline, cached, scaled = context.measure_medians(
        lambda: _time_dry_run(context, small, small_count, clear_cache=True),
        lambda: context.time_command(small, cherry),
        lambda: _time_dry_run(context, small, small_count, clear_cache=False),
        lambda: _time_dry_run(context, large, large_count, clear_cache=True),
    )
    assert (small.parent / "cherries").read_text().count("- ") == small_count // 2
    name = f"Evaluate {small_count} worktrees, {commit_count:,} commits behind, half squashed"
    yield Comparison(name, "`git cherry` on each", uncached, baseline, min_speedup=4)
    yield Comparison("The same, with cached results", "`git cherry` on each", cached, baseline)
    name = f"Evaluate {large_count} such worktrees"
    yield Comparison(name, f"evaluating {small_count}", scaled, uncached, max_ratio=10)


def _time_dry_run(
    context: BenchmarkContext, repository: Path, worktree_count: int, *, clear_cache: bool
) -> float:
    database = RepositoryPaths(repository / ".git").database
    if clear_cache and database.exists():
        with closing(sqlite3.connect(database)) as connection, connection:
            connection.execute("DELETE FROM cached_results")
    seconds = context.time_command(repository, "exec wtt clean --dry-run --json > ../report")
    report = json.loads((repository.parent / "report").read_text())
    squashed_branches = {f"w{number}" for number in range(0, worktree_count, 2)}
    assert {removed["branch"] for removed in report["removed"]} == squashed_branches
    assert [kept["reason"] for kept in report["kept"]] == ["unmerged"] * (worktree_count // 2)
    return seconds


def _create_history(context: BenchmarkContext, worktree_count: int, commit_count: int) -> Path:
    """Each branch edits a file that the target edits too, before and after any squash."""
    repository = context.directory / f"history{worktree_count}" / "app"
    repository.mkdir(parents=True)
    texts = [[f"file {file} line {line}\n" for line in range(40)] for file in range(FILE_COUNT)]
    stream = [_format_commit("main", "start", 0, dict(enumerate(texts)))]
    for n in range(worktree_count):
        edited = [*texts[n][:5], f"work {n}\n", *texts[n][6:]]
        stream.append(_format_commit(f"work/{n}", f"work {n}", 1, {n: edited}, "refs/heads/main"))
    squashes = {
        (n + 1) * commit_count // (worktree_count + 1): n for n in range(0, worktree_count, 2)
    }
    for step in range(commit_count):
        file = squashes.get(step, step * 7 % FILE_COUNT)
        # Some later commits change the line that a squash introduced.
        edits_squashed_line = texts[file][5].startswith("work") and file % 8 == 0
        line = 5 if step in squashes or edits_squashed_line else 20 + step % 20
        texts[file][line] = f"work {file}\n" if step in squashes else f"step {step}\n"
        stream.append(_format_commit("main", f"step {step}", step + 2, {file: texts[file]}))
    import_script = "git init -q; git fast-import --quiet; git reset -q --hard"
    context.run_command(repository, import_script, "".join(stream))
    script = f"""
        for n in $(seq 0 {worktree_count - 1}); do
            git worktree add -q -b w$n ../w$n work/$n~
            git -C ../w$n cherry-pick work/$n > /dev/null
        done
        git for-each-ref --format='delete %(refname)' refs/heads/work | git update-ref --stdin
        git gc -q; sleep 1
        for n in $(seq 0 {worktree_count - 1}); do git -C ../w$n status > /dev/null; done
    """
    context.run_command(repository, script)
    return repository


def _format_commit(
    branch: str, message: str, minute: int, files: dict[int, list[str]], parent: str = ""
) -> str:
    """Return one commit in the input format of `git fast-import`."""
    text = f"commit refs/heads/{branch}\n"
    text += f"committer Benchmark <benchmark@example.invalid> {1_700_000_000 + minute * 60} +0000\n"
    text += f"data {len(message)}\n{message}\n" + (f"from {parent}\n" if parent else "")
    for number, lines in files.items():
        content = "".join(lines)
        text += (
            f"M 644 inline src/part{number // 50}/file{number}\ndata {len(content)}\n{content}\n"
        )
    return text
