import itertools
import os
import random
import socket

import pytest

from tests.filetree.tree_generators import generate_packages, mutate_tree, read_tree_state
from worktree_tools.filetree import sync
from worktree_tools.filetree.manifest import load_manifest, save_manifest
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.filetree.scan import (
    ChangeKind,
    diff_tree,
    find_changed_source_directories,
    measure_tree,
)
from worktree_tools.filetree.sync import SourceChangedError, sync_tree, sync_tree_until_stable

SAMPLE_PATH = "p0/package 0é/f1.js"


def read_ctimes(root):
    return {str(path.relative_to(root)): path.lstat().st_ctime_ns for path in root.rglob("*.js")}


def test_sync_preserves_modes_mtimes_and_symlinks_and_skips_special_files(
    any_platform, source, destination, monkeypatch
):
    (source / "tool").write_text("#!/bin/sh\n")
    (source / "tool").chmod(0o775)
    (source / "link").symlink_to("p0")
    (source / "dangling").symlink_to("/nowhere")
    (source / "line\nbreak").write_text("unusual name")
    os.mkfifo(source / "fifo")
    monkeypatch.chdir(source)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
    os.utime(source / "tool", ns=(1, 123456789))
    (source / "p1").chmod(0o555)
    manifest = sync_tree(source, destination)
    assert read_tree_state(destination) == read_tree_state(source)
    assert not {"fifo", "socket"} & set(os.listdir(destination))
    assert (destination / "tool").stat().st_nlink == 1
    assert manifest.list_external_symlinks() == {"dangling": "/nowhere"}
    remove_tree(destination)
    assert not destination.exists()
    assert (source / "p0").is_dir()


def test_sync_with_manifest_rewrites_only_changed_file(source, destination):
    manifest = sync_tree(source, destination)
    old_ctimes = read_ctimes(destination)
    assert sync_tree(source, destination, manifest) is manifest
    (source / SAMPLE_PATH).write_text("changed")
    sync_tree(source, destination, manifest)
    assert list(dict(read_ctimes(destination).items() - old_ctimes.items())) == [SAMPLE_PATH]


def test_sync_does_not_write_through_hard_link(source, destination, tmp_path):
    manifest = sync_tree(source, destination)
    os.link(destination / SAMPLE_PATH, tmp_path / "store")
    (source / SAMPLE_PATH).write_text("changed")
    sync_tree(source, destination, manifest)
    assert (tmp_path / "store").read_text() == "0.1\n"


def test_sync_detects_write_within_timestamp_granularity(source, destination):
    manifest = None
    for number in range(30):
        (source / "counter").write_text(f"{number:02}")
        os.utime(source / "counter", ns=(0, 0))
        manifest = sync_tree(source, destination, manifest)
        assert (destination / "counter").read_text() == f"{number:02}"


def test_sync_splits_large_tree_and_large_directory_over_workers(any_platform, source, destination):
    generate_packages(source / "wide", 1, 2500)
    generate_packages(source / "deep", 60, 20)
    entry_counts = []
    manifest = sync_tree(source, destination, on_progress=entry_counts.append)
    assert len(entry_counts) > 1
    assert read_tree_state(destination) == read_tree_state(source)
    assert manifest.entry_count == len(read_tree_state(source))
    assert manifest.entry_count == measure_tree(source).entry_count + 1
    generator = random.Random(0)
    for _ in range(3):
        mutate_tree(source / "wide", generator, 3)
        mutate_tree(destination / "wide", generator, 3)
        manifest = sync_tree(source, destination, manifest)
        assert read_tree_state(destination) == read_tree_state(source)


@pytest.mark.parametrize("seed", range(12))
def test_sync_repairs_random_changes_on_either_side(source, destination, tmp_path, seed):
    generator = random.Random(seed)
    manifest = sync_tree(source, destination)
    for _ in range(5):
        mutate_tree(source, generator)
        if generator.random() < 0.6:
            mutate_tree(destination, generator)
        save_manifest(manifest, tmp_path / "manifest")
        previous = load_manifest(tmp_path / "manifest")
        manifest = sync_tree(source, destination, previous)
        assert read_tree_state(destination) == read_tree_state(source)
        assert diff_tree(destination, manifest) == []


@pytest.mark.parametrize("seed", range(4))
def test_next_sync_repairs_changes_made_during_a_sync(source, destination, seed):
    generator = random.Random(seed)
    generate_packages(source, 80, 30)
    manifest = sync_tree(
        source, destination, on_progress=lambda _: mutate_tree(source, generator, 2)
    )
    sync_tree(source, destination, manifest)
    assert read_tree_state(destination) == read_tree_state(source)


class TestSyncUntilStable:
    @pytest.fixture(autouse=True)
    def enlarge_source(self, source):
        generate_packages(source, 60, 30)

    def test_change_during_first_pass_reaches_the_copy(self, source, destination):
        pending_paths = list(source.glob("p*/*/f1.js"))

        def change_source(entry_count):
            while pending_paths:
                pending_paths.pop().write_text("reinstalled")

        sync_tree_until_stable(source, destination, on_progress=change_source)
        assert not pending_paths
        assert read_tree_state(destination) == read_tree_state(source)

    @pytest.fixture
    def change_source_after_each_pass(self, source, monkeypatch):
        numbers = itertools.count()

        def sync_then_change_source(*args, **options):
            manifest = sync_tree(*args, **options)
            (source / f"log{next(numbers)}").write_text("")
            return manifest

        monkeypatch.setattr(sync, "sync_tree", sync_then_change_source)

    def test_continuous_change_raises(self, source, destination, change_source_after_each_pass):
        with pytest.raises(SourceChangedError) as error:
            sync_tree_until_stable(source, destination)
        assert error.value.filename == str(source)

    def test_continuous_change_of_volatile_path_is_tolerated(
        self, source, destination, change_source_after_each_pass
    ):
        sync_tree_until_stable(source, destination, is_volatile=lambda path: path.startswith("log"))
        assert read_tree_state(destination / "p0") == read_tree_state(source / "p0")


def test_diff_distinguishes_modification_from_ctime_change(source, destination, tmp_path):
    manifest = sync_tree(source, destination)
    directory = destination / "p0/package 0é"
    (directory / "f1.js").write_text("edited")
    os.link(directory / "f2.js", tmp_path / "elsewhere")
    (directory / "f3.js").unlink()
    (directory / "notes").mkdir()
    (directory / "notes/a").write_text("mine")
    changes = diff_tree(destination, manifest)
    assert {change.path.split("é/")[1]: change.kind for change in changes} == {
        "f1.js": ChangeKind.MODIFIED,
        "f2.js": ChangeKind.CTIME_CHANGED,
        "f3.js": ChangeKind.DELETED,
        "notes": ChangeKind.DIRECTORY_ADDED,
        "notes/a": ChangeKind.ADDED,
    }


@pytest.mark.parametrize("seed", range(12))
def test_sync_limited_to_changed_directories_equals_full_sync(source, destination, seed):
    generator = random.Random(seed)
    manifest = sync_tree(source, destination)
    for _ in range(4):
        mutate_tree(source, generator)
        changed_prefixes = find_changed_source_directories(source, manifest)
        manifest = sync_tree(source, destination, manifest, changed_prefixes=changed_prefixes)
        assert read_tree_state(destination) == read_tree_state(source)
