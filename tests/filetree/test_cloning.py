import os
import random
import subprocess
import time
from pathlib import Path

import pytest
import reflink_copy

from tests.filetree.tree_generators import (
    generate_packages,
    overwrite_keeping_size_and_mtime,
    read_tree_state,
)
from tests.support import require_program, run_program
from worktree_tools.filetree import directory_clone, platform
from worktree_tools.filetree.sync import sync_tree, sync_tree_until_stable


def has_shared_extents(path):
    return "shared" in run_program(require_program("filefrag"), "-v", path, cwd="/").stdout


def test_copy_on_xfs_shares_extents_and_is_independent(any_platform, xfs):
    (xfs / "source").mkdir()
    (xfs / "source/large").write_bytes(random.Random(0).randbytes(1 << 20) * 64)
    assert sync_tree(xfs / "source", xfs / "copy").is_cloned
    assert has_shared_extents(xfs / "copy/large")
    with (xfs / "copy/large").open("r+b") as file:
        file.write(b"own")
    assert not (xfs / "source/large").read_bytes().startswith(b"own")


def test_clone_preserves_modes_and_names_that_are_not_utf_8(any_platform, xfs):
    generate_packages(xfs / "source", 2, 4)
    for name, mode in {"secret": 0o600, "tool": 0o4755, os.fsdecode(b"\xff"): 0o444}.items():
        (xfs / "source" / name).write_text(name.encode(errors="replace").hex())
        (xfs / "source" / name).chmod(mode)
    assert sync_tree(xfs / "source", xfs / "copy").is_cloned
    assert read_tree_state(xfs / "copy") == read_tree_state(xfs / "source")


def test_existing_destination_file_does_not_disable_cloning(any_platform, xfs):
    for side in ("source", "copy"):
        (xfs / side).mkdir()
        for name in "abc":
            (xfs / side / name).write_text(side * 4096)
    assert sync_tree(xfs / "source", xfs / "copy").is_cloned
    assert all(has_shared_extents(xfs / "copy" / name) for name in "abc")


def test_copy_across_file_systems_is_reported_as_not_cloned(any_platform, source, xfs):
    assert not sync_tree(source, xfs / "copy").is_cloned
    assert read_tree_state(xfs / "copy") == read_tree_state(source)


@pytest.mark.parametrize("script", ["touch empty", "ln -s nowhere link"])
def test_directory_without_data_reports_clone_support_of_its_file_system(tmp_path, xfs, script):
    for root in (tmp_path, xfs):
        run_program("sh", "-ec", f"mkdir bare full; echo x > full/x; cd bare; {script}", cwd=root)
        bare, full = (sync_tree(root / name, root / f"{name}-copy") for name in ("bare", "full"))
        assert bare.is_cloned == full.is_cloned


class TestDirectoryCloning:
    """`cp -a` replaces the clone call, which accepts a directory only on APFS."""

    @pytest.fixture(autouse=True)
    def cloned_paths(self, monkeypatch):
        def clone_path(source, destination):
            if os.path.lexists(destination):
                raise FileExistsError(destination)
            subprocess.run(["cp", "-a", source, destination], check=True)
            paths.append(os.path.basename(source))

        paths = []
        monkeypatch.setattr(platform, "IS_LINUX", False)
        monkeypatch.setattr(reflink_copy, "reflink", clone_path)
        monkeypatch.setattr(directory_clone, "MAX_ENTRY_COUNT", 12)
        return paths

    def test_each_package_is_cloned_in_one_call(self, source, destination, cloned_paths):
        (source / "p0/package 0é/link").symlink_to("/nowhere")
        (source / "p1").chmod(0o555)
        time.sleep(0.02)
        manifest = sync_tree(source, destination)
        assert sorted(cloned_paths) == sorted(path.name for path in source.glob("*/*"))
        assert read_tree_state(destination) == read_tree_state(source)
        assert manifest.is_cloned
        assert manifest.list_external_symlinks() == {"p0/package 0é/link": "/nowhere"}
        assert sync_tree(source, destination, manifest) is manifest

    def test_source_change_after_the_clone_call_reaches_the_copy(
        self, source, destination, monkeypatch
    ):
        clone_path = reflink_copy.reflink

        def clone_then_edit(source_path, destination_path):
            clone_path(source_path, destination_path)
            if os.path.isdir(source_path):
                overwrite_keeping_size_and_mtime(Path(source_path, "f1.js"))

        monkeypatch.setattr(reflink_copy, "reflink", clone_then_edit)
        sync_tree_until_stable(source, destination)
        assert read_tree_state(destination) == read_tree_state(source)
