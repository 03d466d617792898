"""Ten times the usual size: a million dependency files, most of them empty."""

import time

from benchmarks.harness import Comparison
from benchmarks.operations import WorktreeOperations

FILE_SYSTEMS = ("tmpfs",)
FILES_PER_PACKAGE = 20


def run_benchmark(context):
    file_count = context.select_size(100_000, 2000)
    baselines = _measure_creation(context, file_count)
    for name, (seconds, peak_mb) in _measure_creation(context, 10 * file_count).items():
        label = f"{name}, {10 * file_count:,} files"
        baseline_seconds, baseline_mb = baselines[name]
        baseline_name = f"10 times {file_count:,} files"
        yield Comparison(label, baseline_name, seconds, 10 * baseline_seconds)
        yield Comparison(
            f"{label}: memory",
            f"{file_count:,} files",
            peak_mb,
            baseline_mb,
            max_ratio=10,
            unit="MB",
        )


def _create_repository(context, file_count):
    repository = context.create_repository(f"files{file_count}")
    for number in range(file_count // FILES_PER_PACKAGE):
        directory = repository / "node_modules" / f"scope{number % 500}" / f"package{number}"
        directory.mkdir(parents=True)
        for index in range(FILES_PER_PACKAGE):
            (directory / f"file{index}.js").write_text("" if index else "export {};\n")
    return repository


def _measure_creation(context, file_count):
    repository = _create_repository(context, file_count)
    operations = WorktreeOperations(context, repository, "node_modules")

    def measure_wtt_new(name):
        start_time = time.perf_counter()
        peak_mb = context.measure_peak_memory_mb(repository, ["wtt", "new", name])
        seconds = time.perf_counter() - start_time
        operations.assert_complete(operations.root / name)
        return seconds, peak_mb

    cold = measure_wtt_new("cold")
    operations.set_spares_enabled(True)
    context.run_command(repository, "wtt remove cold; wtt setup --wait")
    warm = measure_wtt_new("warm")
    operations.set_spares_enabled(False)
    return {"`wtt new`, no spare": cold, "`wtt new`": warm}
