"""Eight concurrent worktrees with 94,000 dependency files each. Each row is a single run."""

from benchmarks.fixtures import create_large_npm_repository
from benchmarks.harness import Comparison
from benchmarks.operations import PLAIN_CREATE_NAME, WTT_NEW_COMMAND, WorktreeOperations

FILE_SYSTEMS = ("xfs", "btrfs")
BURST_SIZE = 8


def run_benchmark(context):
    operations = WorktreeOperations(
        context, create_large_npm_repository(context, "app"), "node_modules"
    )
    # Concurrent `git worktree add` commands sometimes fail on each other's partial entries.
    add_command, copy_command = operations.plain_create_command.split(" && ")
    plain_command = f"{add_command} || {add_command} {{name}}; {copy_command}"
    plain = operations.time_create(plain_command, BURST_SIZE)
    baseline_name = f"{BURST_SIZE} parallel {PLAIN_CREATE_NAME}"
    is_btrfs = context.file_system == "btrfs"
    operations.set_spares_enabled(True)
    operations.finish_background_work()
    first = operations.time_create(WTT_NEW_COMMAND, BURST_SIZE)
    yield Comparison("First burst", baseline_name, first, plain, 30 if is_btrfs else None)
    operations.remove_last_worktrees()
    operations.finish_background_work()
    second = operations.time_create(WTT_NEW_COMMAND, BURST_SIZE)
    yield Comparison("Second burst", baseline_name, second, plain, 30 if is_btrfs else 20)
