import json
import subprocess

import pytest

from tests.support import BIN_DIRECTORY, Checkout, run_program
from worktree_tools.lifecycle import create_and_set_up_worktree
from worktree_tools.repository import read_repository_snapshot
from worktree_tools.stacks import read_stack_records


@pytest.fixture
def other_clone(origin, tmp_path):
    run_program("git", "clone", "-q", origin, "other-clone", cwd=tmp_path)
    return Checkout(tmp_path / "other-clone")


def test_new_branch_starts_at_target_without_upstream(repo, origin):
    tip = repo.run_git("rev-parse", "HEAD")
    repo.run_shell("git switch -qc elsewhere; git commit -q --allow-empty -m other")
    worktree = Checkout(repo.run_wtt("new", "fix").stdout.strip())
    assert worktree.path == repo.path.with_name("app-worktrees") / "fix"
    assert worktree.run_git("rev-parse", "HEAD") == tip
    assert worktree.run_git("config", "branch.fix.merge", status=1) == ""


def test_new_branch_starts_at_upstream_only_if_target_is_behind_it(repo, other_clone):
    remote_commit = other_clone.commit({"theirs": ""})
    other_clone.run_git("push")
    repo.run_git("fetch")
    assert repo.create_worktree("one").run_git("rev-parse", "HEAD") == remote_commit
    local_commit = repo.commit({"ours": ""})
    assert repo.create_worktree("two").run_git("rev-parse", "HEAD") == local_commit


@pytest.mark.parametrize("name", ["team/feature", "origin/team/feature"])
def test_new_with_remote_branch_name_tracks_that_branch(repo, other_clone, name):
    remote_commit = other_clone.commit({"theirs": ""})
    other_clone.run_git("push", "origin", "HEAD:team/feature")
    repo.run_git("fetch")
    result = repo.run_json("new", name)
    assert (result["branch"], result["ready"]) == ("team/feature", True)
    assert (
        repo.run_git("rev-parse", "team/feature", "team/feature@{u}").split() == [remote_commit] * 2
    )


def test_from_task_and_carry_options_set_start_point_name_and_changes(repo):
    first_commit = repo.run_git("rev-parse", "HEAD")
    repo.commit({"second": ""})
    assert (
        repo.create_worktree("old", "--from", "HEAD~").run_git("rev-parse", "HEAD") == first_commit
    )
    assert (
        repo.run_json("new", "Fix the Café!", "--task", "AB-7")["branch"]
        == "task-AB-7-fix-the-cafe"
    )
    repo.run_shell("echo staged > README; git add README; echo new > untracked")
    expected_status = repo.run_git("status", "--porcelain")
    assert (
        repo.create_worktree("carried", "--carry").run_git("status", "--porcelain")
        == expected_status
    )
    assert repo.run_git("status", "--porcelain") == expected_status


@pytest.mark.parametrize(
    ("args", "code"),
    [
        (["two words"], "bad-name"),
        (["--", "-f"], "bad-name"),
        (["main"], "already-checked-out"),
        (["main/inner"], "git-failed"),
        (["Main"], "branch-exists"),
        (["fix", "--from", "nowhere"], "unknown-branch"),
        (["--pr", "9"], "unknown-pull-request"),
    ],
)
def test_refused_new_leaves_no_branch(repo, args, code):
    error = json.loads(repo.run_wtt("new", "--json", *args, status=1).stdout)["error"]
    assert error["code"] == code
    assert error["remedy"]
    assert repo.run_git("for-each-ref", "--format=%(refname)") == "refs/heads/main"
    assert len(repo.run_git("worktree", "list").splitlines()) == 1


def test_new_with_unusable_root_leaves_no_branch(repo):
    repo.path.with_name("app-worktrees").write_text("in the way")
    assert "app-worktrees" in repo.run_wtt("new", "fix", status=1).stderr
    assert repo.run_git("branch", "--list", "fix") == ""


@pytest.mark.parametrize(
    ("existing_name", "name"), [("abc-123", "ABC-123"), ("caf\u00e9", "CAFE\u0301")]
)
def test_name_equal_to_a_branch_after_folding_is_refused(repo, existing_name, name):
    repo.run_git("branch", existing_name)
    assert repo.run_json("new", name, status=1)["error"]["code"] == "branch-exists"
    branches = repo.run_git("branch", "--format=%(refname:short)").split()
    assert branches == [existing_name, "main"]


def test_failed_add_keeps_a_branch_that_existed_before(repo):
    repo.run_git("branch", "fix")
    repo.path.with_name("app-worktrees").write_text("not a directory")
    repo.run_wtt("new", "fix", status=1)
    assert repo.run_git("rev-parse", "fix") == repo.run_git("rev-parse", "main")


@pytest.mark.parametrize("name", ["develop", "Develop", "origin/develop", "team"])
def test_task_gets_new_branch_when_its_name_is_used(repo, other_clone, name):
    other_clone.commit({"unreleased": ""})
    other_clone.run_git("push", "origin", "HEAD:develop")
    repo.run_shell("git fetch; git branch team/topic")
    snapshot = read_repository_snapshot(repo.path)
    result = create_and_set_up_worktree(snapshot, name, always_new_branch=True)
    assert result.branch == f"{name}-2"
    assert Checkout(result.path).run_git("rev-parse", "HEAD") == repo.run_git("rev-parse", "main")


def test_base_option_starts_at_the_base_and_records_it(repo):
    parent_tip = repo.create_worktree("parent").commit({"parent": ""})
    assert (
        repo.create_worktree("child", "--base", "parent").run_git("rev-parse", "HEAD") == parent_tip
    )
    assert read_stack_records(read_repository_snapshot(repo.path))["child"].base_branch == "parent"
    assert (
        repo.run_json("new", "other", "--base", "absent", status=1)["error"]["code"]
        == "unknown-branch"
    )


def test_pull_request_workflow_fetches_first_and_survives_a_failed_fetch(repo, origin, other_clone):
    repo.configure('[policy]\nworkflow = "pull-request"')
    repo.run_git("push")
    other_clone.run_git("pull")
    remote_commit = other_clone.commit({"merged": ""})
    other_clone.run_git("push")
    assert repo.create_worktree("one").run_git("rev-parse", "HEAD") == remote_commit
    origin.path.rename(origin.path.with_name("offline"))
    assert "Could not fetch origin" in repo.run_wtt("new", "two").stderr
    assert repo.run_git("rev-parse", "two") == remote_commit


def test_twenty_concurrent_new_commands_succeed_with_distinct_ports(any_git, repo, origin):
    repo.write_files({"node_modules/a/index.js": "a", ".env": "A=1"})
    repo.run_wtt("install")
    commands = ([BIN_DIRECTORY / "wtt", "new", f"task{number}", "--json"] for number in range(20))
    children = [subprocess.Popen(args, cwd=repo, stdout=subprocess.PIPE) for args in commands]
    results = [json.loads(child.communicate()[0]) for child in children]
    assert [(result.get("ready"), len(result["placed"])) for result in results] == [(True, 2)] * 20
    assert len(repo.run_git("branch").splitlines()) == 21
    assert len({row["port"] for row in repo.run_json("list")["worktrees"][1:]}) == 20


class TestUntrustedCommits:
    @pytest.fixture(autouse=True)
    def create_pull_request(self, repo, origin, other_clone):
        repo.configure('[worktree]\nsetup = ["touch ran"]')
        repo.write_files({"node_modules/a/index.js": "a", ".env": "SECRET=1"})
        other_clone.commit({"theirs": ""})
        other_clone.run_git("push", "origin", "HEAD:refs/pull/7/head")

    def assert_no_secret_and_no_command(self, worktree):
        assert (worktree / "theirs").exists()
        assert not (worktree / "node_modules").exists()  # Its caches may contain secrets.
        assert not (worktree / ".env").exists()
        assert not (worktree / "ran").exists()

    def test_pull_request_gets_secrets_and_commands_only_from_explicit_setup(self, repo):
        result = repo.run_json("new", "--pr", "7")
        worktree = Checkout(result["path"])
        assert (result["branch"], result["ready"]) == ("pr-7", False)
        assert [finding["code"] for finding in result["findings"]] == ["untrusted"]
        self.assert_no_secret_and_no_command(worktree)
        assert not repo.run_json("list")["worktrees"][1]["ready"]
        assert worktree.run_json("setup")["ready"]
        assert (worktree / ".env").exists()
        assert (worktree / "ran").exists()

    @pytest.mark.parametrize(
        "fetch_script",
        [
            "git fetch origin pull/7/head:theirs",
            "git fetch origin pull/7/head; git switch -c theirs main~;"
            "git merge FETCH_HEAD; git switch -",
            "git fetch origin pull/7/head:refs/remotes/origin/pr/7; git branch theirs origin/pr/7",
            "git config --add remote.origin.fetch 'refs/pull/*/head:refs/remotes/origin/review/*';"
            "git fetch; git branch theirs origin/review/7",
            "git remote add fork ../other-clone; git fetch fork; git branch theirs fork/main",
        ],
    )
    def test_hook_withholds_secrets_for_any_fetch_method(self, repo, fetch_script):
        repo.run_shell(fetch_script)
        repo.run_wtt("install")
        output = repo.run("git", "worktree", "add", "../review", "theirs").stderr
        self.assert_no_secret_and_no_command(Checkout(repo / "../review"))
        assert "wtt setup" in output

    def test_locally_created_commits_are_trusted(self, repo):
        repo.run_shell(
            "git switch -qc mine main~; git commit -q --allow-empty -m a; git switch -q main"
        )
        assert repo.run_json("new", "mine")["ready"]
        worktree = repo.add_worktree("rebased", "main~")
        worktree.commit({"file": ""})
        worktree.run_git("rebase", "main")
        repo.run_git("worktree", "remove", worktree)
        assert repo.run_json("new", "rebased")["ready"]
