import mmap
import os
import random
import signal
import subprocess
import time

import pytest

from tests.filetree.tree_generators import (
    generate_packages,
    mutate_tree,
    overwrite_keeping_size_and_mtime,
    read_tree_state,
)
from tests.support import BIN_DIRECTORY, Checkout, run_program, wait_until
from worktree_tools.filetree.directory import open_directory
from worktree_tools.filetree.subvolume import is_subvolume
from worktree_tools.fs import acquire_lock
from worktree_tools.maintenance import run_maintenance_round
from worktree_tools.provision.prebuilt import source_comparison
from worktree_tools.provision.prebuilt.spare_policy import get_target_spare_count, log_pool_demand
from worktree_tools.provision.prebuilt.spare_pool import SlotState, SparePool, get_spare_pool
from worktree_tools.provision.prebuilt.spares import (
    record_spare_demand,
    recycle_directory,
    stage_directory_copy,
)
from worktree_tools.provision.worker_control import hold_foreground_lock
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.storage.paths import Lock, RepositoryPaths, WorktreePaths


@pytest.fixture
def app(repo):
    generate_packages(repo / "node_modules", 50, 22)
    return repo


def list_spares(repo):
    """List as the product does, so that the spares stay verified."""
    pools = map(SparePool, repo.path.parent.glob("app-worktrees/.wtt/spares/*/*"))
    return [slot for pool in pools for slot in pool.list_slots(SlotState.READY)]


@pytest.fixture
def no_worker(app):
    """Keep commands from starting a worker, so that only `setup --wait` builds spares."""
    with acquire_lock(RepositoryPaths(app / ".git").get_lock(Lock.WORKER_STARTED)):
        yield


def edit_files_under_root(app, pattern):
    paths = list(app.path.with_name("app-worktrees").glob(f".wtt/**/{pattern}"))
    assert paths
    for path in paths:
        overwrite_keeping_size_and_mtime(path)


def create_verified_worktree(repo, name):
    """Return a new worktree that equals the source, and whether it used a spare."""
    result = repo.run_json("new", name)
    worktree = Checkout(result["path"])
    assert read_tree_state(worktree / "node_modules") == read_tree_state(repo / "node_modules")
    return worktree, result["placed"][0]["spare"]


def test_second_worktree_uses_spare_and_sees_source_change_with_same_size_and_mtime(app):
    assert not create_verified_worktree(app, "one")[1]
    app.wait_for_background_processes()
    assert (app / "../app-worktrees/.wtt").stat().st_mode & 0o077 == 0
    overwrite_keeping_size_and_mtime(app / "node_modules/p0/package 0é/f1.js")
    assert create_verified_worktree(app, "two")[1]


def test_install_builds_spare_and_uninstall_removes_it(app):
    app.run_wtt("install")
    wait_until(lambda: list_spares(app))
    app.run_wtt("uninstall")
    assert not (app / "../app-worktrees").exists()


def test_directory_of_removed_worktree_is_recycled_without_its_changes(app, no_worker):
    worktree, _ = create_verified_worktree(app, "one")
    inode = (worktree / "node_modules").stat().st_ino
    worktree.write_files({"node_modules/.cache/trace": "of one"})
    app.run_wtt("remove", "one")
    app.run_wtt("setup", "--wait")
    assert len(list_spares(app)) == 1
    worktree, _ = create_verified_worktree(app, "two")
    assert (worktree / "node_modules").stat().st_ino == inode


def test_full_pool_of_plain_copies_takes_no_recycled_directory(app, no_worker):
    worktree = app.create_worktree("one")
    app.run_wtt("setup", "--wait")
    is_cloned = worktree.run_json("setup")["placed"][0]["method"] == "reflink"
    app.run_wtt("remove", "one")
    app.run_wtt("setup", "--wait")
    assert len(list_spares(app)) == (2 if is_cloned else 1)


def test_worker_recycles_nothing_after_uninstall(app, no_worker):
    app.create_worktree("one")
    app.run_wtt("remove", "one")
    app.run_wtt("uninstall")
    run_maintenance_round(read_repository_snapshot(app.path))
    assert not list(app.path.parent.glob("app-worktrees/.wtt/spares/*"))
    assert not list(app.path.parent.glob("app-worktrees/**/f1.js"))


def test_spare_with_deleted_files_is_repaired(app):
    app.run_wtt("setup", "--wait")
    run_program("find", app / "../app-worktrees", "-name", "f3.js", "-delete", cwd="/")
    assert create_verified_worktree(app, "one")[1]


def test_replaced_source_directory_gets_new_spare(app):
    app.run_wtt("setup", "--wait")
    app.run_shell("cp -R node_modules fresh; rm -r node_modules; mv fresh node_modules")
    assert not create_verified_worktree(app, "one")[1]
    app.run_wtt("setup", "--wait")
    assert create_verified_worktree(app, "two")[1]


def test_no_spare_is_kept_for_small_directory_or_spares_0(app):
    app.run_wtt("setup", "--wait")
    app.configure("[worktree]\nspares = 0")
    app.run_wtt("setup", "--wait")
    assert list_spares(app) == []
    app.configure("")
    app.run_shell("rm -r node_modules/p[1-4]")
    app.run_wtt("setup", "--wait")
    assert list_spares(app) == []


def test_uncloned_spare_is_removed_after_two_idle_weeks(app, xfs):
    app.configure(f'[worktree]\nroot = "{xfs}"')
    app.run_wtt("setup", "--wait")
    assert list(xfs.glob(".wtt/spares/*/*/ready-*"))
    old_time = time.time() - 15 * 86400
    os.utime(app / ".git/worktree-tools/spares-wanted", (old_time, old_time))
    (app / ".git/worktree-tools/work-wanted").touch()
    app.run_wtt("worker")
    assert not list(xfs.glob(".wtt/spares/*/*/*"))


def test_spare_above_a_twentieth_of_free_space_is_not_built(app, small_disk):
    small_disk("40m")
    app.run_wtt("setup", "--wait")
    assert list_spares(app) == []
    small_disk("400m")
    app.run_wtt("setup", "--wait")
    assert len(list_spares(app)) == 1


def test_commands_do_not_wait_for_busy_worker(app):
    with acquire_lock(app / ".git/worktree-tools/locks/worker"):
        create_verified_worktree(app, "one")
        app.run_wtt("remove", "one")
        assert list_spares(app) == []
    wait_until(lambda: list_spares(app))


def test_worker_pauses_while_foreground_lock_is_held(app):
    with hold_foreground_lock(RepositoryPaths(app / ".git")):
        app.run_wtt("setup")
        time.sleep(1)
        assert list_spares(app) == []
    wait_until(lambda: list_spares(app))


@pytest.mark.parametrize("seed", range(3))
def test_spare_equals_source_after_random_changes_and_killed_workers(app, seed):
    generator = random.Random(seed)
    snapshot = read_repository_snapshot(app.path)
    spare_uses = []
    # This lock keeps commands from starting workers of their own.
    with acquire_lock(snapshot.paths.get_lock(Lock.WORKER_STARTED)):
        for number in range(6):
            worktree, used_spare = create_verified_worktree(app, f"task{number}")
            spare_uses.append(used_spare)
            mutate_tree(worktree / "node_modules", generator)
            manifest_path = WorktreePaths(app / f".git/worktrees/task{number}").get_manifest(
                "node_modules"
            )
            recycle_directory(snapshot, "node_modules", worktree / "node_modules", manifest_path)
            args = [BIN_DIRECTORY / "wtt", "setup", "--wait"]
            options = {"stdout": subprocess.DEVNULL, "start_new_session": True}
            with subprocess.Popen(args, cwd=app, **options) as worker:
                time.sleep(generator.uniform(0.05, 0.25))
                mutate_tree(app / "node_modules", generator, 2)
                if number % 2:
                    os.killpg(worker.pid, signal.SIGKILL)
            mutate_tree(app / "node_modules", generator, 2)
            generate_packages(app / f"node_modules/more{number}", 20, 22)
    assert any(spare_uses)


@pytest.mark.parametrize("runs_worker", [False, True])
def test_spare_edited_in_place_is_repaired(app, no_worker, runs_worker):
    app.run_wtt("setup", "--wait")
    edit_files_under_root(app, "f1.js")
    if runs_worker:
        app.run_wtt("setup", "--wait")
    assert create_verified_worktree(app, "one")[1]


def test_spare_with_an_open_file_is_not_used(app, no_worker):
    app.run_wtt("setup", "--wait")
    with next(app.path.with_name("app-worktrees").glob(".wtt/**/f1.js")).open("a"):
        assert not create_verified_worktree(app, "one")[1]


def test_directory_with_an_open_file_is_not_recycled(app, no_worker):
    worktree, _ = create_verified_worktree(app, "one")
    with (worktree / "node_modules/p0/package 0é/f1.js").open("a", buffering=1) as log:
        app.run_wtt("remove", "one")
        app.run_wtt("setup", "--wait")
        worktrees = [create_verified_worktree(app, name)[0] for name in ("two", "three")]
        log.write("written after the removal\n")
    expected_state = read_tree_state(app / "node_modules")
    assert all(read_tree_state(w / "node_modules") == expected_state for w in worktrees)


@pytest.mark.parametrize("handle", ["mapping", "directory"])
def test_directory_with_a_mapping_or_directory_descriptor_is_not_recycled(app, no_worker, handle):
    worktree, _ = create_verified_worktree(app, "one")
    directory = worktree / "node_modules"
    manifest_path = WorktreePaths(app / ".git/worktrees/one").get_manifest("node_modules")
    arguments = (read_repository_snapshot(app.path), "node_modules", directory, manifest_path)
    with (directory / "p0/package 0é/f1.js").open("r+b") as file:
        if handle == "mapping":
            resource = mmap.mmap(file.fileno(), 0, trackfd=False)
        else:
            resource = open_directory(str(directory / "p0"))
    with resource:
        assert not recycle_directory(*arguments)
    assert recycle_directory(*arguments)


def test_pool_grows_to_the_last_burst_unless_spares_is_set(app, no_worker):
    for number in range(3):
        app.create_worktree(f"task{number}")
    app.configure("[worktree]\nspares = 1")
    app.run_wtt("setup", "--wait")
    assert len(list_spares(app)) == 1
    app.configure("")
    app.run_wtt("setup", "--wait")
    assert len(list_spares(app)) == 3


@pytest.mark.parametrize(
    ("ages_in_seconds", "expected_count"),
    [([5] * 20, 8), ([600 * n for n in range(9)], 1), ([8 * 86400] * 5 + [3600] * 2, 2)],
)
def test_target_count_is_the_largest_burst_of_the_last_week(repo, ages_in_seconds, expected_count):
    snapshot = read_repository_snapshot(repo.path)
    record_spare_demand(snapshot)
    pool, other_pool = (get_spare_pool(snapshot, path) for path in ("node_modules", ".venv"))
    for age in ages_in_seconds:
        log_pool_demand(snapshot, pool, time.time() - age, 1)
    assert get_target_spare_count(snapshot, pool) == expected_count
    assert get_target_spare_count(snapshot, other_pool) == 1


def test_pool_does_not_grow_when_each_worktree_is_recycled_before_the_next(app, no_worker):
    for name in ("one", "two", "three"):
        app.create_worktree(name)
        app.run_wtt("remove", name)
        app.run_wtt("setup", "--wait")
    assert len(list_spares(app)) == 1


def test_spare_budget_limits_built_and_recycled_spares(small_disk, app, no_worker):
    small_disk("2g")
    app.configure('[worktree]\nspares = 4\nspare_budget = "9 MB"')
    app.create_worktree("one")
    app.run_wtt("setup", "--wait")
    assert len(list_spares(app)) == 2
    app.run_wtt("remove", "one")
    app.run_wtt("setup", "--wait")
    assert len(list_spares(app)) == 2
    app.configure('[worktree]\nspares = 4\nspare_budget = "5 MB"')
    app.run_wtt("setup", "--wait")
    assert len(list_spares(app)) == 1


def test_comparison_is_shared_only_with_requests_that_preceded_it(app, no_worker, monkeypatch):
    app.configure("[worktree]\nspares = 3")
    app.run_wtt("setup", "--wait")
    snapshot, source = read_repository_snapshot(app.path), app / "node_modules"
    find_changes, scans = source_comparison.find_changed_source_directories, []
    monkeypatch.setattr(source_comparison, "is_fork_safe", lambda: False)
    monkeypatch.setattr(
        source_comparison,
        "find_changed_source_directories",
        lambda *args: scans.append(args) or find_changes(*args),
    )

    def register_request():
        with source_comparison.start_source_scan(snapshot) as scan:
            return scan

    def stage_copy(request, name):
        slot = app.path.with_name(name)
        staged = stage_directory_copy(
            snapshot, request, "node_modules", source, slot, slot / "saved"
        )
        assert staged.used_spare
        assert read_tree_state(staged.path) == read_tree_state(source)

    first, second = register_request(), register_request()
    stage_copy(first, "first")
    stage_copy(second, "second")
    assert len(scans) == 1
    overwrite_keeping_size_and_mtime(source / "p0/package 0é/f1.js")
    stage_copy(register_request(), "third")
    assert len(scans) == 2


class TestBtrfsTemplate:
    @pytest.fixture
    def repo(self, btrfs):
        return Checkout.init(btrfs / "app")

    def test_one_template_serves_every_worktree_in_isolation(self, app, no_worker):
        app.run_wtt("setup", "--wait")
        for name in ("one", "two", "three"):
            worktree, used_spare = create_verified_worktree(app, name)
            assert used_spare
            assert is_subvolume(worktree / "node_modules")
            overwrite_keeping_size_and_mtime(worktree / "node_modules/p0/package 0é/f1.js")
            overwrite_keeping_size_and_mtime(app / "node_modules/p1/package 1é/f2.js")
        app.run_wtt("remove", "one")
        app.run_wtt("setup", "--wait")
        assert len(list_spares(app)) == 1
        assert not is_subvolume(app / "node_modules")
        edit_files_under_root(app, "f3.js")
        assert create_verified_worktree(app, "four")[1]
        app.run_git("worktree", "remove", "four")

    def test_template_above_the_budget_is_not_built(self, app, no_worker):
        app.configure('[worktree]\nspare_budget = "2 MB"')
        app.run_wtt("setup", "--wait")
        assert list_spares(app) == []

    def test_template_follows_a_reinstalled_source(self, app, no_worker):
        app.run_wtt("setup", "--wait")
        app.run_shell("cp -R node_modules fresh; rm -r node_modules; mv fresh node_modules")
        app.run_wtt("setup", "--wait")
        assert create_verified_worktree(app, "one")[1]
