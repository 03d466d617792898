"""One worktree with 94,000 dependency files."""

import os
import shutil

from benchmarks.fixtures import create_large_npm_repository
from benchmarks.harness import MEMORY_LIMIT_MB, Comparison
from benchmarks.operations import (
    HOOK_CREATE_COMMAND,
    PLAIN_CREATE_NAME,
    WTT_NEW_COMMAND,
    WorktreeOperations,
)

FILE_SYSTEMS = ("xfs", "btrfs", "ext4", "apfs")


def run_benchmark(context):
    operations = WorktreeOperations(
        context, create_large_npm_repository(context, "app"), "node_modules"
    )
    plain, cold = context.measure_medians(
        lambda: operations.time_create(operations.plain_create_command),
        lambda: operations.time_create(WTT_NEW_COMMAND),
        repeat_count=max(1, context.repeat_count - 1),
    )
    yield Comparison("`wtt new`, no spare", PLAIN_CREATE_NAME, cold, plain)
    yield from _measure_costs(context, operations)
    new, hook = context.measure_medians(
        lambda: operations.time_warm_create(WTT_NEW_COMMAND),
        lambda: operations.time_warm_create(HOOK_CREATE_COMMAND),
    )
    min_speedup = 20 if context.file_system in ("xfs", "btrfs") else 10
    yield Comparison("`wtt new`", PLAIN_CREATE_NAME, new, plain, min_speedup)
    yield Comparison("`git worktree add` with hooks", PLAIN_CREATE_NAME, hook, plain, min_speedup)


def _measure_costs(context, operations):
    def get_free_mb():
        os.sync()
        return shutil.disk_usage(operations.root).free / 2**20

    repository = operations.repository
    operations.set_spares_enabled(True)
    initial_free_mb = get_free_mb()
    peak_mb = context.measure_peak_memory_mb(repository, ["wtt", "setup", "--wait"])
    used_mb = initial_free_mb - get_free_mb()
    source_mb = int(context.run_command(repository, "du -sk node_modules").split()[0]) / 1024
    yield Comparison(
        "Memory, building a spare", "limit", peak_mb, MEMORY_LIMIT_MB, max_ratio=1, unit="MB"
    )
    yield Comparison("Disk usage of a spare", "`du node_modules`", used_mb, source_mb, unit="MB")
