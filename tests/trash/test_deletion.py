import os
import subprocess

import pytest

from tests.cleanup.scenarios import block_worker, create_merged_worktree
from tests.support import BIN_DIRECTORY, Checkout

pytestmark = pytest.mark.usefixtures("no_worker")


@pytest.fixture
def two_entries(repo):
    create_merged_worktree(repo, "merged")
    repo.add_worktree("draft").write_files({"notes": "mine"})
    repo.run_wtt("remove", "--force", "merged", "draft")


def list_entry_branches(repo):
    return [entry["branch"] for entry in repo.run_json("trash")["entries"]]


def run_on_terminal(repo, answer, *args):
    controller, terminal = os.openpty()
    with open(controller, "wb", buffering=0) as keyboard, open(terminal, "rb") as stdin:
        keyboard.write(answer)
        command = [BIN_DIRECTORY / "wtt", "trash", *args]
        return subprocess.run(command, cwd=repo, stdin=stdin, capture_output=True, text=True)


def test_empty_on_terminal_lists_unique_content_and_asks(repo, two_entries):
    declined = run_on_terminal(repo, b"n\n", "--empty")
    assert (declined.returncode, "draft: notes" in declined.stderr) == (1, True)
    assert list_entry_branches(repo) == ["merged", "draft"]
    assert run_on_terminal(repo, b"y\n", "--empty").returncode == 0
    assert list_entry_branches(repo) == []


def test_delete_on_terminal_does_not_ask_without_unique_content_or_with_yes(repo, two_entries):
    assert run_on_terminal(repo, b"n\n", "--delete", "merged").returncode == 0
    assert list_entry_branches(repo) == ["draft"]
    assert run_on_terminal(repo, b"n\n", "--delete", "draft", "--yes").returncode == 0
    assert list_entry_branches(repo) == []


def test_delete_with_unknown_name_deletes_nothing(repo, two_entries):
    result = repo.run_json("trash", "--delete", "merged", "--delete", "typo", status=1)
    assert result["error"]["code"] == "not-in-trash"
    assert list_entry_branches(repo) == ["merged", "draft"]


def test_empty_works_on_full_disk(small_disk, tmp_path):
    small_disk("4m")
    disk = Checkout(tmp_path / "app-worktrees")
    repo = Checkout.init(disk / "project")
    repo.add_worktree("fix").write_files({".env": "x" * 100_000})
    with block_worker(repo):
        repo.run_wtt("remove", "fix")
        disk.run_shell("cat /dev/zero > filler", status=1)
        assert [entry["branch"] for entry in repo.run_json("trash", "--empty")["emptied"]] == [
            "fix"
        ]
    assert list(disk.path.rglob(".env")) == []
