"""The main loop (create, check, merge, clean, restore) in each repository layout."""

import os
import sqlite3
from contextlib import closing

import pytest

from tests.support import Checkout, require_program, run_program
from tests.support.main_loop import create_project, run_main_loop


def clone_project(tmp_path, *options, name="app"):
    create_project(tmp_path / "upstream").run_git("config", "uploadpack.allowFilter", "true")
    run_program("git", "clone", "-q", *options, f"file://{tmp_path}/upstream", name, cwd=tmp_path)
    return Checkout(tmp_path / name)


def create_bare_layout(tmp_path):
    clone_project(tmp_path, "--bare", name="app.git").run_git("worktree", "add", "../main", "main")
    return Checkout(tmp_path / "main")


def create_hidden_bare_layout(tmp_path):
    clone_project(tmp_path, "--bare", name="app/.bare")
    (tmp_path / "app/.git").write_text("gitdir: ./.bare\n")
    Checkout(tmp_path / "app").run_git("worktree", "add", "main", "main")
    return Checkout(tmp_path / "app/main")


def create_sparse_layout(tmp_path):
    repo = clone_project(tmp_path)
    repo.run_git("sparse-checkout", "set", "src")
    return repo


def create_with_submodule_layout(tmp_path):
    library, repo = create_project(tmp_path / "library"), create_project(tmp_path / "app")
    repo.run_git("config", "--global", "protocol.file.allow", "always")
    repo.run_git("submodule", "add", library, "library")
    repo.commit()
    return repo


def create_inside_submodule_layout(tmp_path):
    return Checkout(create_with_submodule_layout(tmp_path) / "library")


def create_lfs_layout(tmp_path):
    require_program("git-lfs")
    repo = create_project(tmp_path / "app")
    repo.run_shell("git lfs install; git lfs track '*.bin' src/work")
    repo.commit({"large.bin": "large"})
    return repo


LAYOUTS = {
    "bare": create_bare_layout,
    "hidden-bare": create_hidden_bare_layout,
    "sha256": lambda parent: create_project(parent / "app", "--object-format=sha256"),
    "separate-git-dir": lambda parent: create_project(
        parent / "app", f"--separate-git-dir={parent}/store"
    ),
    "sparse": create_sparse_layout,
    "partial": lambda parent: clone_project(parent, "--filter=blob:none"),
    "shallow": lambda parent: clone_project(parent, "--depth=1"),
    "with-submodule": create_with_submodule_layout,
    "inside-submodule": create_inside_submodule_layout,
    "lfs": create_lfs_layout,
    "odd-path": lambda parent: create_project(
        parent / 'it\'s "my" $(touch run) café [1] *' / "a b"
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_main_loop_works_in_every_layout(tmp_path, layout):
    run_main_loop(LAYOUTS[layout](tmp_path))
    assert not list(tmp_path.rglob("run"))


def test_main_loop_works_with_reftable(new_git, tmp_path):
    run_main_loop(create_project(tmp_path / "app", "--ref-format=reftable"))


@pytest.mark.parametrize("name", ["$(touch${IFS}run)", 'it\'s-"é";x', "v1"])
def test_main_loop_treats_branch_name_as_text(tmp_path, name):
    repo = create_project(tmp_path / "app")
    repo.run_git("tag", "v1", "HEAD~")
    repo.run_git("tag", "main", "HEAD~")
    run_main_loop(repo, name)
    assert not list(tmp_path.rglob("run"))


def test_moved_repository_keeps_working(tmp_path):
    (tmp_path / "old").mkdir()
    repo = create_project(tmp_path / "old/app")
    repo.write_files({"node_modules/a/index.js": "a"})
    repo.run_wtt("install")
    repo.create_worktree("first").commit({"first": ""})
    repo.create_worktree("second").commit({"second": ""})
    repo.run_wtt("merge", "first")
    repo.wait_for_background_processes()
    os.rename(tmp_path / "old", tmp_path / "new")
    repo = Checkout(tmp_path / "new/app")
    repo.run_git("worktree", "repair", "../app-worktrees/second")
    assert (repo.add_worktree("third") / "node_modules/a/index.js").exists()
    assert repo.run_json("merge", "second")["results"][0]["merged"]
    assert repo.run_json("restore", "first")["path"] == str(tmp_path / "new/app-worktrees/first")


def test_moved_worktree_keeps_its_port_and_stays_ready(repo, tmp_path):
    repo.write_files({"node_modules/a/index.js": "a"})
    worktree = repo.create_worktree("fix")
    port = worktree.run_json("env")["WTT_PORT"]
    repo.run_git("worktree", "move", worktree, tmp_path / "moved")
    row = repo.run_json("list")["worktrees"][1]
    assert (row["path"], row["port"], row["ready"]) == (str(tmp_path / "moved"), int(port), True)


@pytest.mark.parametrize("condition", ["locked", "damaged", "newer"])
def test_unusable_database_neither_breaks_git_nor_causes_removal(tmp_path, condition):
    repo = create_project(tmp_path / "app")
    repo.run_wtt("install")
    repo.create_worktree("trashed")
    repo.run_wtt("remove", "trashed")
    repo.wait_for_background_processes()
    database_path = repo / ".git/worktree-tools/state.db"
    with closing(sqlite3.connect(database_path, isolation_level=None)) as connection:
        if condition == "locked":
            connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        elif condition == "newer":
            connection.execute("PRAGMA user_version = 99")
        else:
            database_path.write_bytes(b"not a database" * 1000)
        worktree = repo.add_worktree("fix")
        worktree.run_git("switch", "-c", "work")
        worktree.commit({"work": ""})
        repo.run_git("merge", "work")
        assert (repo / "work").exists()
        assert worktree.path.exists()
        assert "state.db" in repo.run_wtt("log", status=1).stderr
        assert os.path.isdir(repo.run_json("restore", "trashed")["path"])
