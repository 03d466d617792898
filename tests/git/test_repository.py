import json

import pytest

from tests.support import Checkout
from worktree_tools.errors import WttError
from worktree_tools.git.discovery import read_repository_paths
from worktree_tools.repository import read_repository_snapshot


def test_snapshot_is_unchanged_until_reloaded(repo):
    snapshot = read_repository_snapshot(repo.path)
    assert (len(snapshot.worktrees), list(snapshot.branches)) == (1, ["main"])
    repo.add_worktree("task")
    assert (len(snapshot.worktrees), list(snapshot.branches)) == (1, ["main"])
    assert list(snapshot.reload().branches) == ["main", "task"]


def test_resolver_accepts_branch_path_and_directory_name(repo):
    worktree = repo.add_worktree("feat/x")
    snapshot = read_repository_snapshot(repo.path)
    for name in ("feat/x", "feat-x", str(worktree.path), "app-worktrees/feat-x/"):
        assert snapshot.resolve_worktree(name).path == worktree.path
    worktree.run_git("bisect", "start")
    worktree.run_git("switch", "-q", "--detach")
    assert snapshot.reload().resolve_worktree("feat/x").path == worktree.path


def test_resolver_accepts_prefix_only_on_request_and_only_if_unique(repo):
    for branch in ("fix-export", "fix-import"):
        repo.add_worktree(branch)
    snapshot = read_repository_snapshot(repo.path)
    assert snapshot.resolve_worktree("fix-e", allow_prefix=True).branch == "fix-export"
    assert snapshot.find_worktree("fix-e") is None
    with pytest.raises(WttError, match="fix-export, fix-import"):
        snapshot.resolve_worktree("fix", allow_prefix=True)


def test_latest_target_commit_is_upstream_only_if_target_is_behind_it(repo, origin):
    upstream_commit = repo.commit()
    repo.run_shell("git push -q; git reset -q --hard HEAD~; git branch --unset-upstream")
    assert read_repository_snapshot(repo.path).latest_target_commit == upstream_commit
    diverged_commit = repo.commit({"local": ""})
    assert read_repository_snapshot(repo.path).latest_target_commit == diverged_commit


def test_separate_git_directory_is_found_from_format_1_record(tmp_path):
    repo = Checkout.init(tmp_path / "app", f"--separate-git-dir={tmp_path / 'store'}")
    worktree = repo.add_worktree("task")
    record = {"worktree-tools/main-checkout.json": json.dumps(str(repo.path))}
    Checkout(tmp_path / "store").write_files(record)
    assert read_repository_snapshot(worktree.path).source_path == repo.path


@pytest.mark.parametrize(
    ("script", "start"),
    [
        ("mkdir -p a/b", "a/b"),
        ("git worktree add -q inner; mkdir inner/a; ln -s inner/a link", "link"),
        ("git worktree add -q inner", ".git/worktrees/inner"),
        ("git init -q nested", "nested"),
        ("git init -q --bare bare.git", "bare.git/refs"),
        ("mkdir -p empty/.git", "empty"),
        ("mkdir elsewhere; git config core.worktree $PWD/elsewhere", "."),
        ("git config core.bare true", "."),
        ("mv .git ../store; ln -s ../store .git", "."),
    ],
)
def test_discovery_agrees_with_git(repo, script, start):
    repo.run_shell(script)
    query = ("--path-format=absolute", "--git-common-dir", "--git-dir", "--show-toplevel")
    expected_paths = repo.run_git("-C", start, "rev-parse", *query, status=None).splitlines()
    assert list(map(str, read_repository_paths(repo / start))) == expected_paths
