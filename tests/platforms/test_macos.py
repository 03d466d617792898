"""The behaviour of macOS, reproduced on Linux: its code paths, its file system and its git."""

import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

from tests.support import Checkout, require_program, run_program, skip_or_fail, wait_until
from tests.support.main_loop import create_project, run_main_loop

DECOMPOSED_NAME = unicodedata.normalize("NFD", "café")


@pytest.fixture
def volume(tmp_path):
    """The mount point of a file system that ignores case and Unicode form."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        skip_or_fail("needs access to /dev/fuse")
    fusermount = require_program("fusermount")
    backing_directory, mount_point = tmp_path / "backing", tmp_path / "volume"
    backing_directory.mkdir()
    mount_point.mkdir()
    script = Path(__file__).with_name("case_folding_fs.py")
    with subprocess.Popen([sys.executable, script, backing_directory, mount_point]) as server:
        try:
            wait_until(mount_point.is_mount)
            yield mount_point
        finally:
            run_program(fusermount, "-uz", mount_point, cwd="/", status=None)
            server.kill()


@pytest.fixture
def precomposing_git(tmp_path, monkeypatch):
    """A git that converts its arguments to NFC, as `core.precomposeUnicode` does on macOS."""
    wrapper = tmp_path / "bin/git"
    wrapper.parent.mkdir()
    command = f'exec {shutil.which("git")} "${{@//{DECOMPOSED_NAME}/café}}"'
    wrapper.write_text(f"#!{require_program('bash')}\n{command}\n")
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(autouse=True)
def macos_code_paths(tmp_path, monkeypatch):
    """Make every Python process select the code paths of macOS."""
    script = "import worktree_tools.filetree.platform as platform\nplatform.IS_LINUX = False\n"
    Checkout(tmp_path / "site").write_files({"sitecustomize.py": script})
    # Git hooks run Python with -E, so only the `wtt` commands and their workers see this.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    probe = "from worktree_tools.filetree import platform; print(platform.IS_LINUX)"
    assert run_program(sys.executable, "-c", probe, cwd="/").stdout == "False\n"


def test_main_loop_works_in_directory_with_decomposed_name(volume, precomposing_git):
    (volume / DECOMPOSED_NAME).mkdir()
    repo = create_project(volume / DECOMPOSED_NAME / "app")
    assert repo.run_git("config", "core.ignoreCase") == "true"
    repo.write_files({f"node_modules/{index % 40}/{index}.js": "" for index in range(1100)})
    run_main_loop(repo)


@pytest.mark.parametrize(("existing", "requested"), [("main", "Main"), ("abc-123", "ABC-123")])
def test_new_refuses_name_that_differs_only_in_case_and_keeps_branch(volume, existing, requested):
    repo = create_project(volume / "app")
    repo.run_git("branch", "abc-123")
    tip = repo.run_git("rev-parse", existing)
    assert existing in repo.run_json("new", requested, status=1)["error"]["message"]
    assert repo.run_git("rev-parse", f"refs/heads/{existing}") == tip


def test_gate_applies_after_checkout_of_target_in_another_case(volume):
    repo = create_project(volume / "app")
    repo.run_wtt("install")
    repo.add_worktree("bad").commit({"src/broken": ""})
    repo.run_git("checkout", "Main")
    assert repo.run("git", "merge", "bad", status=None).returncode != 0
    assert not (repo / "src/broken").exists()


def test_cleanup_sees_process_that_entered_worktree_in_another_case(volume):
    repo = create_project(volume / "app")
    repo.run_wtt("trust")
    worktree = repo.create_worktree("fix")
    worktree.commit({"work": ""})
    other_spelling = Checkout(worktree.path.with_name("FIX"))
    with subprocess.Popen(["cat"], cwd=other_spelling, stdin=subprocess.PIPE):
        repo.run_wtt("merge", "fix")
        assert [kept["reason"] for kept in repo.run_json("clean")["kept"]] == ["in-use"]
