"""One pass through the main commands, for tests that vary the repository or the platform."""

from tests.support import Checkout

CONFIG = '[merge]\nchecks = ["test ! -e src/broken"]\n'


def create_project(path, *options):
    repo = Checkout.init(path, *options)
    repo.commit({"src/code": "one\n", "docs/page": "one\n", ".worktree-tools.toml": CONFIG})
    repo.commit({"src/code": "two\n"})
    return repo


def list_branches(repo):
    return [row["branch"] for row in repo.run_json("list")["worktrees"]]


def run_main_loop(repo, good_branch="good"):
    repo.write_files({"node_modules/a/index.js": "a", ".env": "A=1\n"})
    repo.run_wtt("install")
    bad, worktree = repo.add_worktree("bad"), repo.create_worktree(good_branch)
    assert (bad / "node_modules/a/index.js").exists()
    assert (worktree / ".env").exists()
    bad.commit({"src/broken": ""})
    worktree.write_files({"src/work": "done\n", ".env": "A=edited\n"})
    assert "src/work" in repo.run_wtt("diff", good_branch).stdout
    worktree.commit()
    assert worktree.run_json("check")["passed"]
    assert [row["ready"] for row in worktree.run_json("list")["worktrees"]] == [True] * 3

    before = repo.run_git("rev-parse", "HEAD")
    assert repo.run_json("merge", "bad", status=1)["results"][0]["reason"] == "checks-failed"
    assert repo.run("git", "merge", "bad", status=None).returncode != 0
    assert (repo.run_git("rev-parse", "HEAD"), repo.run_git("status", "--porcelain")) == (
        before,
        "",
    )
    assert repo.run_json("merge", good_branch)["results"][0]["merged"]
    assert (repo / "src/work").read_text() == "done\n"
    assert list_branches(repo) == ["main", "bad"]

    repo.run_wtt("restore", good_branch)
    assert (worktree / ".env").read_text() == "A=edited\n"
    assert (worktree / "node_modules/a/index.js").exists()
    bad.run_wtt("notes", "--session", "one")
    bad.run_git("switch", "-c", "other")
    assert [note["kind"] for note in bad.run_json("notes", "--session", "one")["notes"]] == [
        "branch"
    ]
    assert repo.run_json("log")["events"][-1]["to"] == "other"
    repo.run_wtt("doctor")
    repo.run_wtt("uninstall")
    repo.run_git("fsck")
