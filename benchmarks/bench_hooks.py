"""What our hooks add to plain git, installed by `wtt install` and through pre-commit."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.harness import BenchmarkContext, Comparison

PROJECT_ROOT = Path(__file__).parent.parent
_serial_numbers = count()

type Measurement = Callable[[BenchmarkContext, Path], float]


def run_benchmark(context: BenchmarkContext) -> Iterator[Comparison]:
    plain, hooked, with_id, with_four_ids, empty_hook = (
        _create_project(context, name)
        for name in ("plain", "hooked", "with-id", "with-four-ids", "empty-hook")
    )
    # No gate for fast-forwards can cost less than this hook.
    hook_path = empty_hook / ".git/hooks/reference-transaction"
    hook_path.write_text("#!/bin/sh\n")
    hook_path.chmod(0o755)
    context.run_command(hooked, "wtt install; wtt setup --wait")
    _use_pre_commit(context, with_id, "README.md")
    _use_pre_commit(context, with_four_ids, "docs/pre-commit.md")

    def compare(
        name: str, measure: Measurement, repeat_count: int, max_ratio: float | None = None
    ) -> Iterator[Comparison]:
        sides = (partial(measure, context, repo) for repo in (plain, hooked, with_id))
        baseline, installed, by_id = context.measure_medians(*sides, repeat_count=repeat_count)
        [by_four_ids] = context.measure_medians(partial(measure, context, with_four_ids))
        for label, value, target in (
            ("wtt install", installed, max_ratio),
            ("pre-commit id", by_id, max_ratio),
            ("four pre-commit ids", by_four_ids, None),
        ):
            yield Comparison(f"{name}, {label}", "no hooks", value, baseline, max_ratio=target)

    yield from compare("git switch", _time_switch, context.quick_repeat_count, max_ratio=3)
    assert _count_events(context, hooked, "switch") == context.quick_repeat_count
    switches = (partial(_time_switch, context, repo) for repo in (hooked, empty_hook))
    value, minimum = context.measure_medians(*switches, repeat_count=context.quick_repeat_count)
    yield Comparison("git switch, wtt install", "an empty hook", value, minimum)
    yield from compare("file checkout", _time_file_checkout, context.quick_repeat_count)
    yield from compare("git commit", _time_commit, context.repeat_count)
    yield from compare("git worktree add", _time_worktree_add, context.repeat_count)
    yield from compare("git merge, checked and cleaned up", _time_merge, context.repeat_count)
    yield from compare("git pull --rebase", _time_pull, context.repeat_count)
    yield from _compare_many_refs(context, plain, hooked, empty_hook)


def _create_project(context: BenchmarkContext, name: str) -> Path:
    repo = context.create_repository(name)
    (repo / ".env").write_text("KEY=1\n")
    (repo / ".worktree-tools.toml").write_text(f'[merge]\nchecks = ["touch {repo}.checked"]\n')
    context.run_command(
        repo,
        "git add -A; git commit -qm configure; git switch -qc other;"
        "echo other >src/part0/file2.js; git commit -qam other; git switch -q main;"
        f"git clone -q --bare . ../{name}.git; git remote add origin ../{name}.git;"
        "git fetch -q; git branch -qu origin/main",
    )
    return repo


def _use_pre_commit(context: BenchmarkContext, repo: Path, page: str) -> None:
    """Install the config that `page` documents, at this project's last commit."""
    config = re.findall(r"```yaml\n(.*?)```", (PROJECT_ROOT / page).read_text(), re.DOTALL)[0]
    revision = context.run_command(PROJECT_ROOT, "git rev-parse HEAD").strip()
    config = re.sub("repo: .*", f"repo: {PROJECT_ROOT.as_uri()}", config)
    (repo / ".pre-commit-config.yaml").write_text(re.sub("rev: .*", f'rev: "{revision}"', config))
    context.run_command(
        repo,
        "git add -A; git commit -qm hooks; git rebase -q main other; git switch -q main;"
        "pre-commit install --install-hooks; wtt trust; git commit -q --allow-empty -m install",
    )


def _count_events(context: BenchmarkContext, repo: Path, kind: str) -> int:
    events = json.loads(context.run_command(repo, "wtt log --json"))["events"]
    return sum(event["kind"] == kind for event in events)


def _time_switch(context: BenchmarkContext, repo: Path) -> float:
    seconds = context.time_command(repo, ["git", "switch", "other"])
    context.run_command(repo, "WTT_SKIP=1 git switch main")
    return seconds


def _time_file_checkout(context: BenchmarkContext, repo: Path) -> float:
    (repo / "src/part0/file0.js").write_text("changed\n")
    return context.time_command(repo, ["git", "checkout", "--", "src/part0/file0.js"])


def _time_commit(context: BenchmarkContext, repo: Path) -> float:
    (repo / "src/part0/file1.js").write_text(f"{next(_serial_numbers)}\n")
    return context.time_command(repo, ["git", "commit", "-am", "change"])


def _time_worktree_add(context: BenchmarkContext, repo: Path) -> float:
    path = context.directory / f"added-{next(_serial_numbers)}"
    seconds = context.time_command(repo, ["git", "worktree", "add", path])
    assert (path / ".env").exists() == (repo.name != "plain")
    context.run_command(repo, ["git", "worktree", "remove", "--force", path])
    return seconds


def _time_merge(context: BenchmarkContext, repo: Path) -> float:
    path, marker = context.directory / f"merged-{next(_serial_numbers)}", Path(f"{repo}.checked")
    context.run_command(repo, ["git", "worktree", "add", path])
    context.run_command(path, f"touch {path.name}; git add -A; git commit -qm work")
    marker.unlink(missing_ok=True)
    seconds = context.time_command(repo, ["git", "merge", "--no-ff", "--no-edit", path.name])
    assert marker.exists() == (not path.exists()) == (repo.name != "plain")
    context.run_command(repo, "wtt setup --wait")
    return seconds


def _time_pull(context: BenchmarkContext, repo: Path) -> float:
    commit = f"$(git commit-tree -p HEAD -m {next(_serial_numbers)} HEAD^{{tree}})"
    context.run_command(repo, f"git push -q origin {commit}:main")
    _time_commit(context, repo)
    return context.time_command(repo, ["git", "pull", "--rebase"])


def _compare_many_refs(
    context: BenchmarkContext, plain: Path, hooked: Path, empty_hook: Path
) -> Iterator[Comparison]:
    ref_count = context.select_size(2000, 20)
    remote = context.create_repository("many-refs", tracked_file_count=1)
    updates = "".join(f"create refs/heads/b{index} HEAD\n" for index in range(ref_count))
    context.run_command(remote, "git update-ref --stdin; git pack-refs --all", updates)

    def time_fetch(repo: Path, *options: str) -> float:
        shutil.rmtree(repo / ".git/refs/many", ignore_errors=True)
        command = ["git", "fetch", "-q", *options, remote, "refs/heads/b*:refs/many/*"]
        seconds = context.time_command(repo, command)
        assert len(os.listdir(repo / ".git/refs/many")) == ref_count
        return seconds

    for name, measure in (
        ("git fetch --atomic", lambda repo: time_fetch(repo, "--atomic")),
        ("git fetch", time_fetch),
        ("git pack-refs", lambda repo: context.time_command(repo, ["git", "pack-refs", "--all"])),
    ):
        value, baseline, minimum = map(measure, (hooked, plain, empty_hook))
        yield Comparison(f"{name}, {ref_count:,} refs", "no hooks", value, baseline)
        yield Comparison(f"{name}, {ref_count:,} refs", "an empty hook", value, minimum)
