import os

import pytest

from tests.parallel.scenarios import commit_line, get_row, list_conflicts, replace_line
from tests.support import run_program, skip_or_fail


@pytest.fixture
def mount_read_only():
    directories = []

    def mount(directory):
        result = run_program(
            "mount", "--bind", "-o", "ro", directory, directory, cwd="/", status=None
        )
        if result.returncode:
            skip_or_fail("needs root, to mount a directory read-only")
        directories.append(directory)
        assert not os.access(directory, os.W_OK)

    yield mount
    for directory in directories:
        run_program("umount", "-l", directory, cwd="/")


def test_list_diff_and_conflicts_work_with_read_only_git_directory(repo, mount_read_only):
    first, second = repo.create_worktree("a"), repo.add_worktree("b")
    commit_line(first, 2, "a")
    replace_line(first, 15, "a")
    replace_line(second, 15, "b")
    second.write_files({"untracked": "new\n"})
    commit_line(repo, 2, "main")
    mount_read_only(repo / ".git")
    row = get_row(first, "a")
    assert (row["ready"], row["conflicts"], row["conflicts_with"]) == (True, True, ["b"])
    assert "+new\n" in second.run_wtt("diff").stdout
    assert ("a", "b", "f", "conflict") in list_conflicts(first)
