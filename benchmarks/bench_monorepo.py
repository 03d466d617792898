"""A new worktree and its first `git status`, with 80,000 tracked files."""

from benchmarks.harness import GIT_WITHOUT_HOOKS, MEMORY_LIMIT_MB, Comparison
from benchmarks.operations import WorktreeOperations

STATUS_COMMAND = 'test -z "$(git -C {path} status --porcelain)"'


def run_benchmark(context):
    repository = context.create_repository("app", context.select_size(80_000, 5000))
    context.run_command(repository, "git gc -q; sleep 1; git status")
    operations = WorktreeOperations(context, repository, "src")
    plain_command = f"{GIT_WITHOUT_HOOKS} worktree add -q {{path}}; {STATUS_COMMAND}"

    def time_wtt_new():
        operations.prepare_one_spare()
        context.run_command(repository, "echo >> src/part0/file0.js; git commit -qam ahead")
        return operations.time_create(f"wtt new {{name}}; {STATUS_COMMAND}")

    (plain,) = context.measure_medians(
        lambda: operations.time_create(plain_command), repeat_count=max(1, context.repeat_count - 1)
    )
    operations.set_spares_enabled(True)
    (new,) = context.measure_medians(time_wtt_new)
    baseline_name = "`git worktree add` + `git status`"
    yield Comparison("`wtt new` + `git status`", baseline_name, new, plain, min_speedup=8)
    peak_mb = context.measure_peak_memory_mb(repository, ["wtt", "setup", "--wait"])
    yield Comparison(
        "Memory, building a spare", "limit", peak_mb, MEMORY_LIMIT_MB, max_ratio=1, unit="MB"
    )
