"""Commands whose cost is mostly start-up: `wtt new` in a small project, `wtt list`, `--help`."""

import shlex

from benchmarks.harness import GIT_WITHOUT_HOOKS, IMPORT_CLICK_COMMAND, Comparison
from benchmarks.operations import HOOK_CREATE_COMMAND, WTT_NEW_COMMAND, WorktreeOperations

STATUS_LOOP = """
for worktree in ../listed-worktrees/*; do
    git -C "$worktree" status --porcelain
    git -C "$worktree" rev-list --left-right --count main...HEAD
done
"""


def run_benchmark(context):
    yield from _compare_creation(context)
    yield from _compare_listing(context)
    help_seconds, click_seconds = context.measure_medians(
        lambda: context.time_command(context.directory, ["wtt", "--help"]),
        lambda: context.time_command(context.directory, IMPORT_CLICK_COMMAND),
        repeat_count=context.quick_repeat_count,
    )
    yield Comparison("`wtt --help`", "`import click`", help_seconds, click_seconds, max_ratio=1.5)


def _get_listed_worktree_count(context):
    return context.select_size(50, 5)


def _create_repository_with_worktrees(context):
    """Each worktree has a commit of its own and is behind the target. Every fifth is dirty."""
    repository = context.create_repository("listed", tracked_file_count=895)
    context.run_command(
        repository, "mkdir -p node_modules/a; echo a > node_modules/a/index.js; wtt install"
    )
    for number in range(_get_listed_worktree_count(context)):
        path = f"../listed-worktrees/task{number}"
        script = f"git worktree add -q {path}; cd {path};"
        script += f"echo > f{number}; git add .; git commit -qm work"
        context.run_command(repository, script + "; echo > notes" * (number % 5 == 0))
    # Git rereads every file whose mtime is in the same second as that of the index.
    context.run_command(repository, f"git commit -q --allow-empty -m ahead; sleep 1; {STATUS_LOOP}")
    return repository


def _compare_creation(context):
    repository = context.create_repository("small")
    context.run_command(
        repository, "mkdir node_modules; cp -R src node_modules/package; echo A=1 > .env"
    )
    operations = WorktreeOperations(context, repository, "node_modules")
    operations.set_spares_enabled(True)
    plain_command = (
        f"{GIT_WITHOUT_HOOKS} worktree add -q {{path}}; cp -a node_modules .env {{path}}/;"
        + shlex.join(IMPORT_CLICK_COMMAND)
    )
    plain, hook, new = context.measure_medians(
        lambda: operations.time_create(plain_command),
        lambda: operations.time_create(HOOK_CREATE_COMMAND),
        lambda: operations.time_create(WTT_NEW_COMMAND),
        repeat_count=2 * context.repeat_count + 1,
    )
    baseline_name = "git + `cp -a` + `import click`"
    yield Comparison(
        "`git worktree add` with hooks, 200 files", baseline_name, hook, plain, max_ratio=2
    )
    yield Comparison("`wtt new`, 200 files", baseline_name, new, plain, max_ratio=2)


def _compare_listing(context):
    repository = _create_repository_with_worktrees(context)
    worktree_count = _get_listed_worktree_count(context)
    assert len(context.run_command(repository, "wtt list").splitlines()) == worktree_count + 1

    def time_list_after_commit():
        context.run_command(repository, "echo >> log; git add log; git commit -qm ahead")
        return context.time_command(repository, ["wtt", "list"])

    loop, after_commit, repeated = context.measure_medians(
        lambda: context.time_command(repository, STATUS_LOOP),
        time_list_after_commit,
        lambda: context.time_command(repository, ["wtt", "list"]),
        repeat_count=2 * context.repeat_count + 1,
    )
    baseline_name = "`git status` + `git rev-list` in each"
    yield Comparison(f"`wtt list`, {worktree_count} worktrees", baseline_name, repeated, loop, 1)
    yield Comparison("`wtt list` after the target moved", baseline_name, after_commit, loop, 1)
