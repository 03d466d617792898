"""Conflict detection, sync and the start of an agent's turn, with many worktrees."""

import itertools
import json
import resource
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import GIT_WITHOUT_HOOKS, BenchmarkContext, Comparison

_SNAPSHOT_FUNCTION = """
write_snapshot() (
    cd "$1"; git status --porcelain >/dev/null
    cp "$(git rev-parse --git-path index)" "$HOME/index"; export GIT_INDEX_FILE="$HOME/index"
    git add -A; git commit-tree -p HEAD -m snapshot "$(git write-tree)"
)
"""
_PAIR_LOOP = """
for first; do
    shift
    for second; do git merge-tree --write-tree {} || :; done
done >/dev/null
"""
_SNAPSHOT_PER_PAIR_SCRIPT = f"{_SNAPSHOT_FUNCTION}set -- ../tasks/*" + _PAIR_LOOP.format(
    '"$(write_snapshot "$first")" "$(write_snapshot "$second")"'
)
_SNAPSHOT_PER_WORKTREE_SCRIPT = (
    f'{_SNAPSHOT_FUNCTION}set -- $(for path in ../tasks/*; do write_snapshot "$path"; done)'
    + _PAIR_LOOP.format('"$first" "$second"')
)
_STATUS_SCRIPT = """
for worktree in ../tasks/*; do
    git -C "$worktree" status --porcelain
    git -C "$worktree" rev-list --left-right --count main...HEAD
done
"""


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    file_count, worktree_count = context.select_size((5000, 20), (200, 5))
    repository = context.create_repository("app", file_count)
    size = f"{worktree_count} worktrees of {file_count:,} files"
    worktrees = [_add_task(context, repository, index) for index in range(worktree_count)]
    context.run_command(repository, f"sleep 1; {_STATUS_SCRIPT}")  # Refreshes each index.
    yield _measure_sync(context, repository, size)
    context.run_command(repository, f"sleep 1; {_STATUS_SCRIPT}")
    yield from _measure_conflicts(context, repository, worktrees, size)
    yield _measure_turn_start(context, repository, worktrees)
    yield _measure_first_list(context)


def _add_task(context: BenchmarkContext, repository: Path, index: int) -> Path:
    """Add a worktree with two commits to files that no other worktree changes."""
    path = repository.parent / "tasks" / f"task{index:02}"
    context.run_command(repository, ["git", "worktree", "add", "-q", path])
    for file_index in (2 * index, 2 * index + 1):
        context.run_command(
            path, f"echo task >>src/part0/file{file_index}.js; git commit -qam task"
        )
    return path


def _measure_sync(context: BenchmarkContext, repository: Path, size: str) -> Comparison:
    def time_after_target_moves(command: str) -> float:
        move_target = "echo main >>src/part2/file100.js; git commit -qam main"
        context.run_command(repository, f"sleep 1; {_STATUS_SCRIPT}{move_target}")
        return context.time_command(repository, command)

    rebase_loop = f'for path in ../tasks/*; do {GIT_WITHOUT_HOOKS} -C "$path" rebase -q main; done'
    seconds = context.measure_medians(
        lambda: time_after_target_moves("wtt sync --all"),
        lambda: time_after_target_moves(rebase_loop),
    )
    return Comparison(f"`wtt sync --all`, {size}", "a `git rebase` loop", *seconds, min_speedup=1)


def _measure_conflicts(
    context: BenchmarkContext, repository: Path, worktrees: list[Path], size: str
) -> Iterator[Comparison]:
    counter = itertools.count()

    def time_after_edits(command: str) -> float:
        # Each worktree shares a file with the next one: with 20, that is 10% of the pairs.
        for index, worktree in enumerate(worktrees):
            for file_index, line_index in ((50 + index, 0), (51 + index, index % 2 * 10)):
                path = worktree / f"src/part1/file{file_index}.js"
                lines = path.read_text().splitlines(keepends=True)
                lines[line_index] = f"edit {next(counter)}\n"
                path.write_text("".join(lines))
        return context.time_command(repository, command)

    changed, unchanged, baseline = context.measure_medians(
        lambda: time_after_edits("wtt conflicts"),
        lambda: context.time_command(repository, "wtt conflicts"),
        lambda: time_after_edits(_SNAPSHOT_PER_WORKTREE_SCRIPT),
    )
    name = f"`wtt conflicts`, {size}"
    baseline_name = "a status, a snapshot and `git merge-tree` for each pair"
    per_pair = context.time_command(repository, _SNAPSHOT_PER_PAIR_SCRIPT)
    yield Comparison(name, baseline_name, changed, per_pair, min_speedup=4)
    baseline_name = "the same, with only one status and snapshot for each worktree"
    yield Comparison(name, baseline_name, changed, baseline)
    yield Comparison("`wtt conflicts`, nothing changed", baseline_name, unchanged, baseline)
    context.run_command(repository, "wtt list")
    seconds = context.measure_medians(
        lambda: context.time_command(repository, "wtt list"),
        lambda: context.time_command(repository, _STATUS_SCRIPT),
    )
    baseline_name = "`git status` and `rev-list` in each"
    yield Comparison(f"`wtt list`, {size}, with conflicts", baseline_name, *seconds, min_speedup=1)


def _measure_turn_start(
    context: BenchmarkContext, repository: Path, worktrees: list[Path]
) -> Comparison:
    own_worktree = worktrees[0]

    def time_turn_start() -> float:
        payload = {"session_id": "benchmark", "cwd": str(own_worktree)}
        command: list[str | Path] = ["wtt", "agent", "claude"]
        context.run_command(
            own_worktree, command, json.dumps(payload | {"hook_event_name": "Stop"})
        )
        stdin = json.dumps(payload | {"hook_event_name": "UserPromptSubmit"})
        return context.time_command(own_worktree, command, stdin)

    seconds = []
    for removed_worktrees in (worktrees[9:], worktrees[1:9]):
        for worktree in removed_worktrees:
            context.run_command(repository, ["git", "worktree", "remove", "--force", worktree])
        time_turn_start()
        seconds += context.measure_medians(time_turn_start, repeat_count=context.quick_repeat_count)
    name = f"Start of an agent's turn, {len(worktrees[1:9])} siblings"
    return Comparison(name, "no siblings", *seconds, max_ratio=2)


def _measure_first_list(context: BenchmarkContext) -> Comparison:
    """Every worktree edits one file, so every pair may conflict, and no result is cached."""
    count, repository = context.select_size(200, 5), context.create_repository("shared/app")
    script = f"""
        seq 1000 >shared; git add shared; git commit -qm shared
        for n in $(seq {count}); do
            git worktree add -q ../w$n
            seq 1000 | sed "$((n % 100 * 4 + 1))s/$/ w$n/" >../w$n/shared
            git -C ../w$n commit -qam work
        done
        echo main >>shared; git commit -qam main
        sleep 1; for n in $(seq {count}); do git -C ../w$n status >/dev/null; done
    """
    context.run_command(repository, script)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    rows = json.loads(context.run_command(repository, "wtt list --json"))["worktrees"]
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert [(row["ahead"], row["conflicts"]) for row in rows[1:]] == [(1, False)] * count
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    name = f"CPU time of the first `wtt list`, {count} worktrees that edit one file"
    return Comparison(name, "the limit", seconds, 4, max_ratio=1)
