"""The time from no worktree to the first passing test, with the package manager's cache warm."""

from benchmarks.fixtures import create_pnpm_repository, create_uv_repository
from benchmarks.harness import GIT_WITHOUT_HOOKS, Comparison
from benchmarks.operations import WorktreeOperations

FILE_SYSTEMS = ("ext4",)


def run_benchmark(context):
    uv_repository = create_uv_repository(context, "uv")
    yield _compare_first_test(context, uv_repository, ".venv", ["uv run pytest"], min_speedup=2)
    pnpm_repository = create_pnpm_repository(context, "pnpm")
    commands = ["pnpm install", "pnpm test"]
    yield _compare_first_test(context, pnpm_repository, "node_modules", commands, min_speedup=1.2)


def _compare_first_test(context, repository, dependency_directory, plain_commands, min_speedup):
    test_command = plain_commands[-1]
    context.run_command(repository, test_command)
    operations = WorktreeOperations(context, repository, dependency_directory)
    plain_script = "; ".join(
        [f"{GIT_WITHOUT_HOOKS} worktree add -q {{path}}; cd {{path}}", *plain_commands]
    )
    (plain,) = context.measure_medians(lambda: operations.time_create(plain_script))
    operations.set_spares_enabled(True)
    (warm,) = context.measure_medians(
        lambda: operations.time_warm_create(f"wtt new {{name}}; cd {{path}}; {test_command}")
    )
    baseline_name = " + ".join(f"`{command}`" for command in ["git worktree add", *plain_commands])
    return Comparison(f"`wtt new` + `{test_command}`", baseline_name, warm, plain, min_speedup)
