"""Whatever happens during an undo, every written byte is in place or restorable afterwards."""

import itertools
import os
import random
import threading
from contextlib import contextmanager

import pytest

from tests.cleanup.scenarios import read_snapshot, run_until_killed
from tests.snapshots.commands import fill_disk, run_command
from tests.support import Checkout
from worktree_tools.snapshots.restore import restore_checkpoint
from worktree_tools.snapshots.store import open_store

SEED_COUNT = int(os.environ.get("WTT_TEST_SEED_COUNT", 4))
PATHS = ["tracked", "src/tracked", "draft", "src/draft", ".env", "data/db"]
COMMANDS = [
    "git reset -q --hard; git clean -qfdx",
    "git reset -q --hard HEAD~; rm -f .env",
    "rm -rf src data",
    "echo generated | tee tracked draft .env created",
    "git add -A; git commit -qm work; rm -r data",
]


def read_files(checkout):
    paths = (path for path in checkout.path.rglob("*") if ".git" not in path.parts)
    return {str(p.relative_to(checkout.path)): p.read_text() for p in paths if p.is_file()}


def read_restorable_lines(checkout):
    """Return the lines that are in place, or in place after restoring any one checkpoint."""
    lines = {*content.splitlines() for content in read_files(checkout).values()}
    for checkpoint in checkout.run_json("undo", "--list")["checkpoints"]:
        snapshot = read_snapshot(checkout)
        restore_checkpoint(snapshot, snapshot.current_worktree, checkpoint["id"])
        lines |= {*content.splitlines() for content in read_files(checkout).values()}
    return lines


@contextmanager
def write_concurrently(checkout, path, is_append):
    """Yield the lines that a thread appends to `path`, or the last one that it saved by rename."""
    lines, stop = [], threading.Event()

    def write_lines():
        for index in itertools.count():
            line = f"concurrent {index}"
            with (checkout / path if is_append else checkout / "../saved").open("a") as file:
                file.write(f"\n{line}\n")
            if not is_append:
                (checkout / "../saved").rename(checkout / path)
                lines.clear()
            lines.append(line)
            if stop.wait(0.002):
                return

    thread = threading.Thread(target=write_lines)
    thread.start()
    try:
        yield lines
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("fault", ["writer", "kill", "full-disk"])
@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_undo_loses_no_written_line(request, tmp_path, seed, fault):
    generator = random.Random(f"{fault} {seed}")
    directory = tmp_path / "app-worktrees"
    if fault == "full-disk":
        request.getfixturevalue("small_disk")("8m")
    repo = Checkout.init(directory / "app")
    repo.commit({".gitignore": ".env\ndata/\n", "tracked": "base\n", "src/tracked": "base\n"})
    repo.commit({"second": "second\n"})
    repo.write_files({path: f"mine in {path}\n" * generator.choice([1, 9000]) for path in PATHS})
    repo.run_git("add", generator.choice(PATHS[:4]))
    expected_files = read_files(repo)
    run_command(repo, generator.choice(COMMANDS))
    has_later_merge = generator.random() < 0.5
    if has_later_merge:
        repo.add_worktree("other").commit({"merged": "merged\n"})
        repo.run_git("merge", "-q", "other")
    repo.write_files({"later": "later\n"})
    written_lines = {*text.splitlines() for text in read_files(repo).values()}

    if fault == "writer":
        path = generator.choice(["tracked", "draft", ".env"])
        with write_concurrently(repo, path, is_append=seed % 2 == 0) as lines:
            repo.run_wtt("undo")
        written_lines.update(lines)
        del expected_files[path]
    elif fault == "kill":
        run_until_killed(repo, generator.randrange(5, 60), "undo")
    else:
        with fill_disk(directory, generator.randrange(300_000)):
            repo.run_wtt("undo", status=None)
    [latest, *_] = open_store(read_snapshot(repo).current_git).iterate_checkpoints()
    if latest.restoring_id or not latest.command.startswith("wtt undo"):
        repo.run_wtt("undo")

    files = read_files(repo)
    if has_later_merge:
        assert repo.run_git("rev-parse", "main") == repo.run_git("rev-parse", "other")
        assert files["merged"] == "merged\n"
        del expected_files["second"]  # The command may have reset it away, below the merge.
    assert {path: files.get(path) for path in expected_files} == expected_files
    assert files["later"] == "later\n"
    assert written_lines <= read_restorable_lines(repo)
