"""Sparse worktrees, branch prefixes, and creations that were killed."""

import json
import subprocess

import pytest

from tests.support import BIN_DIRECTORY, Checkout, wait_until


def list_files(checkout):
    paths = (path.relative_to(checkout) for path in checkout.path.rglob("*") if path.is_file())
    return sorted(str(path) for path in paths if path.name != ".git")


class TestSparseWorktrees:
    @pytest.fixture(autouse=True)
    def create_directories(self, any_git, repo):
        names = ("api/code", "web/code", "apps/[id] x/code", "apps/y/code", ".claude/settings.json")
        repo.commit(dict.fromkeys(names, "{}"))

    @pytest.mark.parametrize(
        "options",
        [("--sparse", "api/", "apps/[id] x"), ("--sparse", "./api", "--sparse", "apps/[id] x")],
    )
    def test_only_named_directories_top_files_and_agent_settings_are_written(self, repo, options):
        worktree = repo.create_worktree("fix", *options)
        expected = [".claude/settings.json", ".gitignore", "README", "api/code", "apps/[id] x/code"]
        assert list_files(worktree) == expected
        assert worktree.run_git("status", "--porcelain") == ""
        assert (repo.create_worktree("whole") / "web/code").exists()

    def test_merge_is_checked_on_the_whole_tree(self, repo):
        repo.configure('[merge]\nchecks = ["cmp api/code web/code"]')
        worktree = repo.create_worktree("fix", "--sparse", "api")
        worktree.commit({"api/code": "other"})
        [result] = worktree.run_json("merge", status=1)["results"]
        assert result["reason"] == "checks-failed"
        worktree.commit({"api/code": "{}", "api/new": ""})
        repo.run_wtt("merge", "fix")
        assert (repo / "api/new").exists()
        assert (repo / "web/code").exists()

    def test_only_the_dependencies_that_its_directories_need_are_copied(self, npm_app):
        files = {"api/requirements.txt": "", "web/package.json": "{}", "lib/package.json": "{}"}
        npm_app.write_files(files)
        npm_app.run_shell('npm pkg set --json \'workspaces=["web", "lib"]\'; npm install')
        npm_app.commit()
        assert not (npm_app.create_worktree("api", "--sparse", "api") / "node_modules").exists()
        result = npm_app.run_json("new", "web", "--sparse", "web")
        assert (result["ready"], result["placed"][0]["path"]) == (True, "node_modules")
        assert [(f["code"], f["path"]) for f in result["findings"]] == [
            ("skipped", "lib/package.json")
        ]

    def test_task_runs_in_a_sparse_worktree(self, repo):
        assert repo.run_wtt("run", "--sparse", "api", "web", "--", "ls").stdout.split() == [
            "README",
            "api",
            "web",
        ]

    def test_path_that_is_no_tracked_directory_creates_nothing(self, repo):
        for path in ("absent", "README", "../app", ".", "/api"):
            error = repo.run_json("new", "fix", "--sparse", "api", path, status=1)["error"]
            assert error["code"] == "bad-path"
        assert repo.run_git("branch", "--list", "fix") == ""


class TestBranchPrefix:
    @pytest.fixture(autouse=True)
    def configure_prefix(self, repo):
        repo.configure('[worktree]\nbranch_prefix = "me/"')

    @pytest.mark.parametrize(
        ("args", "branch", "directory_name"),
        [
            (["fix"], "me/fix", "fix"),
            (["me/fix"], "me/fix", "fix"),
            (["ui/fix"], "me/ui/fix", "ui-fix"),
            (["Fix it", "--task", "7"], "me/task-7-fix-it", "task-7-fix-it"),
        ],
    )
    def test_new_branch_has_prefix_once(self, repo, args, branch, directory_name):
        worktree = repo.create_worktree(*args)
        assert worktree.run_git("branch", "--show-current") == branch
        assert worktree.path.name == directory_name

    def test_existing_branches_keep_their_names(self, repo, origin):
        repo.run_shell("git branch local; git push -q origin main:remote main:me/mine; git fetch")
        branches = [repo.run_json("new", name)["branch"] for name in ("local", "remote", "mine")]
        assert branches == ["local", "remote", "me/mine"]
        assert repo.run_git("config", "branch.me/mine.remote") == "origin"

    def test_commands_accept_the_short_name(self, repo):
        worktree = repo.create_worktree("ui/fix")
        tip = worktree.commit({"fix": ""})
        assert repo.run_json("path", "ui/fix")["path"] == str(worktree.path)
        assert repo.run_json("new", "ui/fix", status=1)["error"]["code"] == "already-checked-out"
        assert repo.create_worktree("next", "--base", "ui/fix").run_git("rev-parse", "@") == tip
        repo.run_wtt("merge", "ui/fix")
        assert (repo / "fix").exists()

    def test_task_branch_has_prefix(self, repo):
        output = repo.run_wtt("run", "--name", "Fix it", "--", "git", "branch", "--show-current")
        assert output.stdout == "me/fix-it\n"

    def test_invalid_prefix_is_a_config_error(self, repo):
        repo.write_files({".worktree-tools.toml": '[worktree]\nbranch_prefix = "my name/"'})
        assert repo.run_json("new", "fix", status=1)["error"]["code"] == "bad-config"


class TestInterruptedCreation:
    @pytest.fixture
    def worktree(self, any_git, repo):
        """A worktree that is registered and locked, and has no files."""
        repo.commit({"large": "x" * 9000, "directory/file": "content"})
        return repo.add_worktree("fix", "--no-checkout", "--lock", "--reason=initializing")

    @pytest.mark.parametrize(
        "script",
        [
            "true",
            "printf '%040d\\n' 0 >../../app/.git/worktrees/fix/HEAD",
            "rm .git",
            "touch $(git rev-parse --git-path index.lock)",
            "touch README; git show @:large | head -c 4096 >large",
        ],
    )
    def test_next_new_completes_the_worktree(self, repo, worktree, script):
        worktree.run_shell(script)
        result = repo.run_json("new", "fix")
        assert (result["path"], result["ready"]) == (str(worktree.path), True)
        assert worktree.run_git("status", "--porcelain", "--branch") == "## fix"
        assert "locked" not in repo.run_git("worktree", "list")

    def test_file_edited_since_the_kill_is_kept(self, repo, worktree):
        worktree.write_files({"README": "mine"})
        repo.run_wtt("new", "fix")
        assert worktree.run_git("status", "--porcelain") == "M README"
        assert (worktree / "README").read_text() == "mine"


def test_slow_post_checkout_hook_does_not_block_another_creation(repo, tmp_path):
    hook = repo / ".git/hooks/post-checkout"
    hook.write_text(
        f'#!/bin/sh\ncase $PWD in */slow) touch "{tmp_path}/started"\n'
        f'until test -e "{tmp_path}/finish"; do sleep 0.05; done; esac\n'
    )
    hook.chmod(0o755)
    command = [BIN_DIRECTORY / "wtt", "new", "slow", "--json"]
    with subprocess.Popen(command, cwd=repo, stdout=subprocess.PIPE) as slow_creation:
        try:
            wait_until((tmp_path / "started").exists)
            assert repo.run_json("new", "fast")["ready"]
        finally:
            (tmp_path / "finish").touch()
        assert (Checkout(json.load(slow_creation.stdout)["path"]) / "README").exists()
