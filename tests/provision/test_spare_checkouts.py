"""A worktree made from a spare checkout must equal one that `git worktree add` makes."""

import os
import random

import pytest

from tests.filetree.tree_generators import overwrite_keeping_size_and_mtime, read_tree_state
from tests.support import Checkout
from worktree_tools.fs import acquire_lock
from worktree_tools.git import prepared_checkout
from worktree_tools.git.runner import GitError
from worktree_tools.lifecycle import create_and_set_up_worktree
from worktree_tools.maintenance import run_maintenance_round
from worktree_tools.provision.prebuilt import spare_checkouts
from worktree_tools.provision.prebuilt.spare_pool import (
    CHECKOUT_POOL_KEY,
    SlotState,
    get_spare_pool,
)
from worktree_tools.provision.prebuilt.spares import record_spare_demand
from worktree_tools.provision.setup import set_up_worktree
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.storage.logs import read_failures
from worktree_tools.storage.paths import Lock, RepositoryPaths


@pytest.fixture
def app(repo, monkeypatch):
    monkeypatch.setattr(prepared_checkout, "_LARGE_INDEX_ENTRY_COUNT", 10)
    (repo / "link").symlink_to("README")
    repo.commit({f"src/part{index % 3}/file{index}.txt": f"{index}\n" for index in range(40)})
    with acquire_lock(RepositoryPaths(repo / ".git").get_lock(Lock.WORKER_STARTED)):
        yield repo


def build_spare(repo):
    """Return the inode of the spare's directory, or None if there is no spare."""
    snapshot = read_repository_snapshot(repo.path)
    record_spare_demand(snapshot)
    run_maintenance_round(snapshot)
    assert read_failures(snapshot.paths) == []
    slots = get_spare_pool(snapshot, CHECKOUT_POOL_KEY).list_slots(SlotState.READY)
    return (slots[0] / "tree").stat().st_ino if slots else None


def create_worktree(repo, name="task", **options):
    snapshot = read_repository_snapshot(repo.path)
    return Checkout(create_and_set_up_worktree(snapshot, name, **options).path)


def read_checkout_state(worktree):
    state = read_tree_state(worktree.path)
    files = {path: (mode, content) for path, (mode, _, content) in state.items() if path != ".git"}
    return files, worktree.run_git("ls-files", "-stv"), worktree.run_git("status", "--porcelain")


def assert_equals_plain_worktree(repo, worktree):
    expected = repo.add_worktree("plain", worktree.run_git("rev-parse", "HEAD"))
    assert read_checkout_state(worktree) == read_checkout_state(expected)
    assert "locked" not in repo.run_git("worktree", "list", "--porcelain")


def test_spare_is_invisible_and_receives_later_commits(any_git, app):
    spare_inode = build_spare(app)
    assert len(app.run_git("worktree", "list").splitlines()) == 1
    app.run_shell("git rm -qr src/part0; chmod +x README")
    app.commit({"src/part0": "now a file", "src/part1/file1.txt": "changed"})
    worktree = create_worktree(app)
    assert worktree.path.stat().st_ino == spare_inode
    assert worktree.run_git("diff-files") == ""
    assert_equals_plain_worktree(app, worktree)


def commit_random_tree(repo, generator):
    """Commit files, executables, symlinks and submodules whose paths often collide."""
    stream = "commit refs/heads/main\ncommitter a <> 0 +0000\ndata 0\nfrom refs/heads/main^0\nD r\n"
    for _ in range(12):
        path = "/".join(generator.choices(["a", "b c", "*", ":d"], k=generator.randint(1, 3)))
        mode = generator.choice(["100644", "100755", "120000", "160000"])
        if mode == "160000":
            stream += f"M {mode} {generator.choice('12') * 40} r/{path}\n"
        else:
            stream += f"M {mode} inline r/{path}\ndata 1\n{generator.choice('ab')}\n"
    repo.run("git", "fast-import", "--quiet", input=stream)
    repo.run_git("reset", "--hard")


@pytest.mark.parametrize("seed", range(3))
def test_spare_with_random_changes_equals_plain_worktree(app, seed):
    generator = random.Random(seed)
    commit_random_tree(app, generator)
    spare_inode = build_spare(app)
    commit_random_tree(app, generator)
    worktree = create_worktree(app)
    assert worktree.path.stat().st_ino == spare_inode
    assert worktree.run_git("diff-files") == ""
    assert_equals_plain_worktree(app, worktree)


def test_large_spare_has_no_file_that_is_as_new_as_its_index(app, monkeypatch):
    monkeypatch.setattr(spare_checkouts, "_MAX_RACY_ENTRY_COUNT", 10)
    build_spare(app)
    worktree = create_worktree(app)
    newest_second = max(int(path.stat().st_mtime) for path in worktree.path.glob("src/*/*"))
    assert int((app / ".git/worktrees/task/index").stat().st_mtime) > newest_second


def test_only_a_creation_that_can_take_a_spare_requests_the_worker(app):
    worktree_path = app.add_worktree("plain").path
    snapshot = read_repository_snapshot(app.path)
    assert set_up_worktree(snapshot, snapshot.find_worktree_at(worktree_path)).is_ready
    assert not snapshot.paths.worker_request.exists()
    create_worktree(app)
    assert snapshot.paths.worker_request.exists()


def test_post_checkout_hook_runs_once_with_the_arguments_of_worktree_add(any_git, app, tmp_path):
    hook = app / ".git/hooks/post-checkout"
    hook.write_text(f'#!/bin/sh\necho "$* $PWD $(cat README)" >> {tmp_path}/calls\necho hi; exit 1')
    hook.chmod(0o755)
    spare_inode = build_spare(app)
    worktree = create_worktree(app)
    assert worktree.path.stat().st_ino == spare_inode
    expected = f"{'0' * 40} {app.run_git('rev-parse', 'HEAD')} 1 {worktree.path} hello\n"
    assert (tmp_path / "calls").read_text() == expected


def test_hook_tracked_by_the_new_branch_is_not_run(app, tmp_path):
    app.run_git("switch", "-c", "other")
    app.write_files({"hooks/post-checkout": f"#!/bin/sh\ntouch {tmp_path}/ran\n"})
    (app / "hooks/post-checkout").chmod(0o755)
    app.commit()
    app.run_shell("git switch main; git config core.hooksPath hooks")
    create_worktree(app, "other")
    assert not (tmp_path / "ran").exists()


def test_smudge_filter_runs_only_in_the_new_worktree(any_git, app, tmp_path):
    app.commit({".gitattributes": "README filter=location\n"})
    app.run_git("config", "filter.location.smudge", f"pwd | tee -a {tmp_path}/calls")
    spare_inode = build_spare(app)
    worktree = create_worktree(app)
    assert worktree.path.stat().st_ino == spare_inode
    assert (worktree / "README").read_text() == f"{worktree.path}\n"
    assert (tmp_path / "calls").read_text() == f"{worktree.path}\n"


def test_failed_checkout_leaves_no_worktree_and_no_branch(app):
    app.commit({".gitattributes": "README filter=broken\n"})
    build_spare(app)
    app.run_shell("git config filter.broken.smudge false; git config filter.broken.required true")
    with pytest.raises(GitError):
        create_worktree(app)
    assert app.run_git("branch", "--format=%(refname:short)") == "main"
    assert len(app.run_git("worktree", "list").splitlines()) == 1


@pytest.mark.parametrize(
    "script",
    [
        "git config core.autocrlf true",
        "echo '*.txt eol=crlf' > .git/info/attributes",
        "echo '*.txt eol=crlf' > src/.gitattributes; git add .; git commit -m attributes",
        "git sparse-checkout set src/part1",
    ],
)
def test_spare_is_not_used_after_a_checkout_setting_changes(app, script):
    spare_inode = build_spare(app)
    app.run_shell(script)
    worktree = create_worktree(app)
    assert worktree.path.stat().st_ino != spare_inode
    assert_equals_plain_worktree(app, worktree)


@pytest.mark.parametrize("runs_worker", [False, True])
@pytest.mark.parametrize("modify", [overwrite_keeping_size_and_mtime, os.unlink, "add"])
def test_modified_spare_does_not_reach_the_worktree(app, modify, runs_worker):
    build_spare(app)
    (path,) = app.path.with_name("app-worktrees").glob("**/file7.txt")
    path.with_name(".env").write_text("ignored") if modify == "add" else modify(path)
    if runs_worker:
        build_spare(app)
    assert_equals_plain_worktree(app, create_worktree(app))


def test_listed_but_unmodified_spare_is_used(app):
    spare_inode = build_spare(app)
    assert list(app.path.with_name("app-worktrees").glob("**/file7.txt"))
    assert create_worktree(app).path.stat().st_ino == spare_inode


@pytest.mark.parametrize(
    "config",
    [
        '[worktree]\ncopy = ["build"]',
        '[[worktree.dependencies]]\npath = "deps"\ninputs = ["Makefile"]\ninstall = "make deps"',
    ],
)
def test_no_spare_is_built_when_build_output_is_copied(app, config):
    app.configure(config)
    assert build_spare(app) is None
