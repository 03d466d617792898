"""The cost of agents' hooks: around each tool call, and at the start of each turn."""

import functools
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import BIN_DIRECTORY, IMPORT_CLICK_COMMAND, Comparison
from worktree_tools.repository import find_repository
from worktree_tools.storage.journal import EventKind, record_event

HOOK_COMMAND = [BIN_DIRECTORY / "wtt", "agent", "codex"]
IMPORT_CLICK = "`python -c 'import click'`"
FIRST_EDIT = "before a turn's first edit"


def build_payload(directory, event, session_id="measured", **fields):
    identity = {"session_id": session_id, "cwd": str(directory), "hook_event_name": event}
    return json.dumps(identity | fields)


def build_edit_call(path):
    patch = f"*** Begin Patch\n*** Update File: {path}\n*** End Patch"
    return {"tool_name": "apply_patch", "tool_input": {"command": patch}}


def build_shell_call(command):
    return {"tool_name": "Bash", "tool_input": {"command": command}}


def create_refreshed_repository(context, name, file_count):
    repository = context.create_repository(name, file_count)
    # Until git has seen the files a second after they were written, every status reads them.
    context.run_command(repository, "sleep 1; git status; git update-index --force-write-index")
    return repository


def measure_tool_hooks(context):
    repository = context.create_repository("tools", 200)
    context.run_command(repository, "wtt install")
    for session_id in ("measured", "second"):
        payload = build_payload(repository, "UserPromptSubmit", session_id)
        context.run_command(repository, HOOK_COMMAND, payload)
    edit, other_edit = build_edit_call(".gitignore"), build_edit_call("src/part0/file0.js")
    loop = 'for f in src/part0/file1*.js; do git log -1 "$f" 2>/dev/null | sed -n 1p; done'
    cases = [
        (FIRST_EDIT, "PreToolUse", "measured", edit),
        ("before a repeated edit", "PreToolUse", "measured", edit),
        ("before an edit of another file", "PreToolUse", "measured", other_edit),
        ("after an edit", "PostToolUse", "measured", edit),
        ("before `git status`", "PreToolUse", "second", build_shell_call("git status")),
        ("before a reading loop", "PreToolUse", "second", build_shell_call(loop)),
        ("after `git status`", "PostToolUse", "second", build_shell_call("git status")),
        ("refusing an edit", "PreToolUse", "second", edit),
    ]

    def time_hook(name, stdin):
        if name == FIRST_EDIT:
            turn_start = build_payload(repository, "UserPromptSubmit")
            context.run_command(repository, HOOK_COMMAND, turn_start)
        return context.time_command(repository, HOOK_COMMAND, stdin)

    peak_memory_mb = 0
    for name, event, session_id, call in cases:
        stdin = build_payload(repository, event, session_id, **call)
        is_refused = '"deny"' in context.run_command(repository, HOOK_COMMAND, stdin)
        assert is_refused == name.startswith("refusing")
        times = context.measure_medians(
            functools.partial(time_hook, name, stdin),
            lambda: context.time_command(repository, IMPORT_CLICK_COMMAND),
            repeat_count=context.quick_repeat_count,
        )
        yield Comparison(f"Agent hook, {name}", IMPORT_CLICK, *times, max_ratio=1.2)
        memory_mb = context.measure_peak_memory_mb(repository, HOOK_COMMAND, stdin)
        peak_memory_mb = max(peak_memory_mb, memory_mb)
    yield Comparison("Agent hook, memory", "the limit", peak_memory_mb, 30, max_ratio=1, unit="MB")

    context.run_command(repository, HOOK_COMMAND, build_payload(repository, "Stop"))
    payloads = [build_payload(repository, "PreToolUse", f"s{n}", **edit) for n in range(20)]
    with ThreadPoolExecutor(20) as pool:
        responses = list(
            pool.map(lambda p: context.run_command(repository, HOOK_COMMAND, p), payloads)
        )
    yield Comparison(
        "Writers admitted, of 20 at once", "one", responses.count(""), 1, max_ratio=1, unit=""
    )
    assert not find_repository(repository).paths.failure_log.exists()


def measure_large_repository(context):
    file_count = context.select_size(50_000, 200)
    repository = create_refreshed_repository(context, "large", file_count)
    database = find_repository(repository).database
    with database.begin_transaction():
        for number in range(file_count):
            record_event(database, EventKind.SWITCH, repository, {"message": f"event {number}"})
    database.close()
    paths, versions = sorted((repository / "src/part0").iterdir())[:10], itertools.count()

    def time_hook(event, **fields):
        for path in paths:
            path.write_text(f"version {next(versions)}\n")
        return context.time_command(
            repository, HOOK_COMMAND, build_payload(repository, event, **fields)
        )

    time_hook("UserPromptSubmit")
    turn, status, click = context.measure_medians(
        lambda: time_hook("UserPromptSubmit"),
        lambda: context.time_command(repository, ["git", "status"]),
        lambda: context.time_command(repository, IMPORT_CLICK_COMMAND),
        repeat_count=context.quick_repeat_count,
    )
    name = f"Start of a turn, {file_count:,} files and journal events"
    baseline_name = f"1.8 x {IMPORT_CLICK} + 1.5 x `git status`"
    yield Comparison(name, baseline_name, turn, 1.8 * click + 1.5 * status, max_ratio=1)


def measure_turn_with_siblings(context):
    def create_worktrees(name, sibling_count):
        """Return a worktree with a changed file. Each sibling has changed another file."""
        repository = context.create_repository(name, context.select_size(2000, 50))
        worktrees = [context.directory / f"{name}-{index}" for index in range(sibling_count + 1)]
        for index, path in enumerate(worktrees):
            context.run_command(repository, ["git", "worktree", "add", "-q", path])
            (path / f"src/part0/file{index}.js").write_text("changed\n")
        return worktrees

    def time_turn(worktrees):
        for index, path in enumerate(worktrees):
            (path / f"src/part0/file{index}.js").write_text(f"version {next(versions)}\n")
        payload = build_payload(worktrees[0], "UserPromptSubmit")
        return context.time_command(worktrees[0], HOOK_COMMAND, payload)

    versions = itertools.count()
    groups = [create_worktrees("eight", 8), create_worktrees("none", 0)]
    context.run_command(context.directory, "sleep 1")
    for worktrees in groups:
        for path in worktrees:
            context.run_command(path, "git status")
        time_turn(worktrees)
    times = context.measure_medians(
        lambda: time_turn(groups[0]),
        lambda: time_turn(groups[1]),
        repeat_count=context.quick_repeat_count,
    )
    return Comparison("Start of a turn, 8 active siblings", "no siblings", *times, max_ratio=2)


def run_benchmark(context):
    yield from measure_tool_hooks(context)
    yield from measure_large_repository(context)
    yield measure_turn_with_siblings(context)
