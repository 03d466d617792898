import json
import subprocess

import pytest

from tests.support import Checkout

PACKAGE_FILE = "node_modules/package/index.js"


def add_dependencies(repo):
    repo.commit({".gitignore": "node_modules/\n.env\n__pycache__/\n.next/\ndata/\n"})
    repo.write_files({PACKAGE_FILE: "x" * 1_000_000, ".env": "KEY=1\n"})


def read_sizes(repo):
    rows = repo.run_json("list", "--size")["worktrees"]
    return {row["branch"]: (row["size"] // 10**6, row["size_cloned"] // 10**6) for row in rows}


def test_size_omits_nested_worktrees_and_the_repository(repo):
    add_dependencies(repo)
    repo.configure('[worktree]\nroot = "trees"')
    repo.create_worktree("large").write_files({"data/file": "x" * 3_000_000})
    (repo / ".git/large").write_text("x" * 3_000_000)
    assert {name: total for name, (total, _) in read_sizes(repo).items()} == {"main": 1, "large": 4}
    assert "size" not in repo.run_json("list")["worktrees"][0]


def test_size_names_the_cloned_part(xfs):
    repo = Checkout.init(xfs / "app")
    add_dependencies(repo)
    repo.create_worktree("task").write_files({"data/file": "x" * 2_000_000})
    assert read_sizes(repo) == {"main": (1, 0), "task": (3, 1)}


class TestFreeingArtifacts:
    @pytest.fixture
    def worktree(self, repo):
        add_dependencies(repo)
        worktree = repo.create_worktree("task")
        names = ("src/__pycache__/a.pyc", ".next/cache/a", ".next/output", "data/notes", "draft")
        worktree.write_files(dict.fromkeys(names, "text"))
        return worktree

    def test_dependencies_and_caches_go_until_the_next_setup(self, repo, worktree):
        preview = repo.run_json("clean", "--artifacts", "--dry-run")
        assert (worktree / PACKAGE_FILE).exists()
        assert repo.run_json("clean", "--artifacts") == preview
        [freed] = preview["freed"]
        assert freed["paths"] == ["node_modules", ".next/cache", "src/__pycache__"]
        assert not any((worktree / path).exists() for path in freed["paths"])
        for path in (".env", ".next/output", "data/notes", "draft"):
            assert (worktree / path).exists()
        assert [row["ready"] for row in repo.run_json("list")["worktrees"]] == [True, False]
        assert worktree.run_json("setup")["ready"]
        assert (worktree / PACKAGE_FILE).exists()

    def test_next_agent_session_sets_the_worktree_up(self, repo, worktree):
        repo.run_wtt("clean", "--artifacts")
        event = {"session_id": "s", "cwd": str(worktree.path), "hook_event_name": "SessionStart"}
        worktree.run_wtt("agent", "claude", input=json.dumps(event))
        assert (worktree / PACKAGE_FILE).exists()

    def test_modified_dependencies_are_kept(self, repo, worktree):
        worktree.write_files({PACKAGE_FILE: "patched"})
        assert repo.run_json("clean", "--artifacts")["freed"][0]["modified"] == ["node_modules"]
        assert (worktree / PACKAGE_FILE).read_text() == "patched"

    def test_worktree_in_use_or_recently_used_is_unchanged(self, repo, worktree):
        assert repo.run_json("clean", "--artifacts", "--older-than", "1d")["freed"] == []
        with subprocess.Popen(["cat"], cwd=worktree, stdin=subprocess.PIPE):
            assert repo.run_json("clean", "--artifacts")["kept"][0]["reason"] == "in-use"
        assert (worktree / PACKAGE_FILE).exists()


def test_size_includes_a_file_that_was_cloned_singly(xfs):
    repo = Checkout.init(xfs / "app")
    repo.commit({".gitignore": "model.bin\n", ".worktreeinclude": "model.bin\n"})
    repo.write_files({"model.bin": "x" * 2_000_000})
    repo.create_worktree("task")
    assert read_sizes(repo)["task"][0] == 2
