"""Random worktrees, with cleanup killed at random points. Every byte must be restorable."""

import itertools
import os
import random

import pytest

from tests.cleanup.scenarios import (
    block_worker,
    create_merged_worktree,
    read_files,
    read_snapshot,
    run_until_killed,
)
from tests.support import Checkout
from worktree_tools.trash.entry import load_entries
from worktree_tools.trash.restore import restore_from_trash
from worktree_tools.trash.retention import prune_trash

pytestmark = pytest.mark.usefixtures("no_worker")

IGNORED = [
    "echo $R >> .env",
    "mkdir -p local/deep; echo $R > local/deep/notes; ln -sf notes local/deep/link",
    "echo $R > src/dev.db; chmod 600 src/dev.db",
    "echo $R >> node_modules/left/index.js",
    "echo $R > node_modules/left/added.js",
    "git init -q local/clone; git -C local/clone commit -q --allow-empty -m $R",
]
UNCOMMITTED = [
    "echo $R > untracked",
    "echo $R >> README",
    "echo $R > staged; git add staged; echo later > staged",
    "echo $R > gone; git add gone; rm gone",
    "git update-index --assume-unchanged src/a; echo $R >> src/a",
    "echo $R > more; git add more; git commit -qm $R",
    "git switch -q --detach; git commit -q --allow-empty -m $R",
]


def read_worktree_state(worktree):
    query = "git rev-parse HEAD --symbolic-full-name HEAD; git ls-files -sv; git diff --cached"
    return worktree.run_shell(query).stdout, read_files(worktree)


def restore_and_set_up(repo, worktree):
    prune_trash(read_snapshot(repo))
    if not worktree.path.exists():
        restore_from_trash(read_snapshot(repo), str(worktree.path))
    repo.run_wtt("setup", worktree)


@pytest.mark.parametrize("seed", range(int(os.environ.get("WTT_TEST_SEEDS", 5))))
def test_random_states_survive_random_kills(repo, seed):
    generator = random.Random(seed)
    repo.commit({".gitignore": "node_modules/\n.env\nlocal/\n*.db\n", "src/a": "a\n"})
    repo.write_files({".env": "KEY=1\n", "node_modules/left/index.js": "left\n"})
    worktrees = [
        create_merged_worktree(repo, name, repo.create_worktree(name))
        for name in ("one", "two", "three")
    ]
    for worktree in worktrees:
        scripts = generator.sample(IGNORED, generator.randint(0, 3))
        scripts += generator.sample(UNCOMMITTED, generator.choice([0, 0, 1, 3]))
        for script in scripts:
            worktree.run_shell(script, env={"R": f"{generator.getrandbits(64):x}"})
    before = [read_worktree_state(worktree) for worktree in worktrees]
    for _ in range(8):
        path = generator.choice(worktrees).path
        args, event_count = generator.choice(
            [
                (["clean"], 120),
                (["remove", "--force", path], 50),
                (["remove", "--force", path], 50),
                (["restore", path], 30),
                (["setup", "--wait"], 50),
            ]
        )
        run_until_killed(repo, generator.randint(1, event_count), *args)
        if generator.random() < 0.4:
            repo.run_shell("git worktree prune; git gc -q --prune=now")
    for worktree in worktrees:
        restore_and_set_up(repo, worktree)
    assert [read_worktree_state(worktree) for worktree in worktrees] == before
    for checkout in (repo, *worktrees):
        checkout.run_git("fsck", "--no-dangling")
    assert "locked" not in repo.run_git("worktree", "list")


@pytest.mark.parametrize("command", ["remove", "restore"])
def test_move_killed_at_any_write_loses_nothing(repo, command):
    worktree = repo.add_worktree("fix")
    worktree.run_shell("echo staged > a; git add a; echo unstaged > a; echo mine > .env")
    before = read_worktree_state(worktree)
    for event_number in itertools.count(1):
        if command == "restore":
            repo.run_wtt("remove", "--force", "fix")
        was_killed = run_until_killed(
            repo, event_number, command, *["--force"] * (command == "remove"), "fix"
        )
        repo.run_shell("git worktree prune; git prune --expire=now")
        prune_trash(read_snapshot(repo))
        if not worktree.path.exists():
            restore_from_trash(read_snapshot(repo), "fix")
        assert read_worktree_state(worktree) == before
        assert load_entries(read_snapshot(repo)) == []
        assert "locked" not in repo.run_git("worktree", "list")
        if not was_killed:
            break
    assert event_number > 15
    assert os.listdir(read_snapshot(repo).root_paths.trash_directory) == []
    worktree.run_git("fsck", "--no-dangling")


def test_removal_killed_before_rename_does_not_block_next_removal(tmp_path):
    repo = Checkout.init(tmp_path / "other")
    create_merged_worktree(repo)
    with block_worker(repo):
        for event_number in itertools.count(15):
            assert run_until_killed(repo, event_number, "clean")
            if "locked" in repo.run_git("worktree", "list"):
                break
        assert [item["branch"] for item in repo.run_json("clean")["removed"]] == ["fix"]
