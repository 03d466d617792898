"""The cost of a checkpoint in a large repository, and the memory that it and an undo need."""

import itertools

from benchmarks.bench_agents import (
    HOOK_COMMAND,
    build_payload,
    build_shell_call,
    create_refreshed_repository,
)
from benchmarks.harness import Comparison

IGNORED_FILES_SCRIPT = """
printf '.env\\n.venv/\\nnode_modules/\\ndist/\\n' >> .git/info/exclude
mkdir -p .venv/lib node_modules/left dist; touch .venv/pyvenv.cfg; echo KEY=1 > .env
cd dist; seq 200 | split -l 1
"""


def run_benchmark(context):
    yield from measure_checkpoint(context)
    yield from measure_memory(context)


def measure_checkpoint(context):
    file_count = context.select_size(50_000, 200)
    repository = create_refreshed_repository(context, "large", file_count)
    context.run_command(repository, IGNORED_FILES_SCRIPT)
    paths, versions = sorted((repository / "src/part0").iterdir())[:10], itertools.count()

    def time_hook(event, command):
        for path in paths:
            path.write_text(f"version {next(versions)}\n")
        payload = build_payload(repository, event, **build_shell_call(command))
        return context.time_command(repository, HOOK_COMMAND, payload)

    context.run_command(repository, HOOK_COMMAND, build_payload(repository, "UserPromptSubmit"))
    start, end, reading_start, reading_end, status = context.measure_medians(
        lambda: time_hook("PreToolUse", "npm test"),
        lambda: time_hook("PostToolUse", "npm test"),
        lambda: time_hook("PreToolUse", "git log"),
        lambda: time_hook("PostToolUse", "git log"),
        lambda: context.time_command(repository, ["git", "status"]),
        repeat_count=context.quick_repeat_count,
    )
    assert "npm test" in context.run_command(repository, "wtt undo --list")
    name = f"Checkpoint, {file_count:,} files, 10 changed, 200 ignored (writing minus reading hook)"
    yield Comparison(name, "`git status`", start - reading_start, status, max_ratio=2)
    name = "Recording the end of that command"
    yield Comparison(name, "`git status`", end - reading_end, status, max_ratio=2)


def measure_memory(context):
    file_count = context.select_size(100_000, 200)
    repository = context.create_repository("generated")
    script = f"mkdir build; cd build; seq {file_count} | xargs touch; echo mine > ../draft"
    context.run_command(repository, script)
    payload = build_payload(repository, "PreToolUse", **build_shell_call("rm draft"))
    peaks = {"checkpoint": context.measure_peak_memory_mb(repository, HOOK_COMMAND, payload)}
    (repository / "draft").unlink()
    peaks["undo"] = context.measure_peak_memory_mb(repository, ["wtt", "undo"])
    assert (repository / "draft").exists()
    for operation, peak_mb in peaks.items():
        name = f"Memory of one {operation}, {file_count:,} untracked files"
        yield Comparison(name, "The limit", peak_mb, 150, max_ratio=1, unit="MB")
