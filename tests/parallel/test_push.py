import threading

import pytest

from tests.parallel.mock_forge import MockForge
from tests.parallel.scenarios import get_row
from tests.support import Checkout, require_program
from worktree_tools.git.runner import Git
from worktree_tools.parallel.forge import find_hosted_repository


@pytest.fixture
def colleague(repo, origin, tmp_path):
    """A second clone. The check fails on the files `left` and `right` together."""
    repo.configure('[merge]\nchecks = ["test ! -e left || test ! -e right"]\n')
    repo.run_git("push", "-q")
    repo.run_git("clone", "-q", origin, tmp_path / "colleague")
    return Checkout(tmp_path / "colleague")


@pytest.fixture(params=["gh", "glab"])
def forge(request, repo, origin, home, monkeypatch):
    """Direct the real client to a mock server. Git still pushes to `origin`."""
    require_program(request.param)
    with MockForge() as server:
        variables = {
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://{server.address}"),
            **dict.fromkeys(("DO_NOT_TRACK", "GH_NO_UPDATE_NOTIFIER"), "1"),
            **dict.fromkeys(("GLAB_CHECK_UPDATE", "GLAB_SEND_TELEMETRY"), "false"),
            **dict.fromkeys(("GH_TOKEN", "GITLAB_TOKEN"), "test"),
            **dict.fromkeys(("NO_PROXY", "no_proxy"), ""),
            "GH_HOST": "github.localhost",
            "GITLAB_HOST": f"http://{server.address}",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        server.host = host = "github.localhost" if request.param == "gh" else server.address
        repo.run_git("remote", "set-url", "origin", server.add_repository(repo, "team/app", origin))
        repo.run_git("remote", "add", "upstream", f"http://{host}/parent/app.git")
        if request.param == "glab":
            repo.commit({".gitlab-ci.yml": ""})
            repo.run("glab", "config", "set", "api_protocol", "http", "--host", host)
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()
        assert not any("parent" in name for name in server.requested_repositories)


def test_push_checks_branch_merged_with_fetched_target(repo, origin, colleague):
    repo.run_git("remote", "set-url", "origin", "../origin.git")
    good, bad = repo.create_worktree("good"), repo.create_worktree("bad")
    good_commit = good.commit({"good": ""})
    bad.commit({"right": ""})
    colleague.commit({"left": ""})
    colleague.run_git("push", "-q")
    main_commit = repo.run_git("rev-parse", "main")
    assert good.run_json("push")["pushed"]
    assert origin.run_git("rev-parse", "good") == good_commit
    assert good.run_git("rev-parse", "--abbrev-ref", "@{upstream}") == "origin/good"
    result = repo.run_json("push", "bad", status=1)
    assert (result["pushed"], result["reason"]) == (False, "checks-failed")
    assert origin.run_git("branch", "--list", "bad") == ""
    assert repo.run_git("rev-parse", "main") == main_commit
    rows = [get_row(repo, name) for name in ("good", "bad")]
    assert [(row["unpushed"], row["checks"]) for row in rows] == [(0, "passed"), (1, "failed")]


def test_push_of_branch_that_tracks_target_does_not_move_target(repo, origin):
    repo.run_git("config", "remote.origin.fetch", "+refs/heads/main:refs/remotes/origin/main")
    target_commit = origin.run_git("rev-parse", "main")
    worktree = repo.add_worktree("task", "--track", "origin/main")
    commit = worktree.commit({"own": ""})
    worktree.run_wtt("push")
    assert origin.run_git("rev-parse", "main", "task").split() == [target_commit, commit]
    assert worktree.run_git("rev-parse", "@{upstream}") == commit


def test_push_does_not_overwrite_commit_of_reviewer(repo, origin, colleague):
    repo.create_worktree("task").commit({"own": ""})
    reviewer_commit = colleague.commit({"review": ""})
    colleague.run_git("push", "-q", "origin", "HEAD:task")
    assert repo.run_json("push", "task", status=1)["reason"] == "push-failed"
    assert origin.run_git("rev-parse", "task") == reviewer_commit


def test_push_refuses_target_unknown_name_and_missing_remote(repo):
    repo.add_worktree("task").commit()
    codes = [
        repo.run_json("push", name, status=1)["error"]["code"] for name in ("main", "x", "task")
    ]
    assert codes == ["not-applicable", "unknown-worktree", "not-applicable"]


def test_push_pr_opens_one_request_per_branch_and_list_shows_its_state(repo, forge):
    title = "--web $(touch x) 'fix'"
    repo.create_worktree("parent").commit({"parent": ""}, title)
    repo.create_worktree("child", "--base", "parent").commit({"child": ""}, "child")
    assert repo.run_json("push", "child", "--pr", status=1)["error"]["code"] == "unknown-branch"
    names = ("parent", "parent", "child")
    numbers = [repo.run_json("push", name, "--pr")["pull_request"]["number"] for name in names]
    assert numbers == [1, 1, 2]
    requests = [(item["head"], item["base"], item["title"]) for item in forge.pull_requests]
    assert requests == [("parent", "main", title), ("child", "parent", "child")]
    forge.pull_requests[0]["state"] = "merged"
    assert get_row(repo, "parent")["pull_request"]["state"] == "open"
    repo.run_wtt("list", "--fetch")
    assert get_row(repo, "parent")["pull_request"]["state"] == "merged"


def test_push_pr_reports_rejected_request_and_successful_push(repo, forge):
    repo.add_worktree("task").commit({"own": ""})
    forge.is_rejecting = True
    result = repo.run_json("push", "task", "--pr", status=1)
    assert (result["pushed"], result["reason"]) == (True, "pull-request-failed")


@pytest.mark.parametrize("route", ["remote", "pushurl"])
def test_push_pr_from_fork_ignores_request_of_another_fork(repo, forge, tmp_path, route):
    fork_url = forge.add_repository(repo, "me/app", tmp_path / "fork.git")
    repo.run_git("clone", "-q", "--bare", ".", tmp_path / "fork.git")
    if route == "remote":
        repo.run_shell(f"git remote add fork {fork_url}; git config remote.pushDefault fork")
    else:
        repo.run_git("config", "remote.origin.pushurl", fork_url)
    forge.add_pull_request("other", "task", "main", "theirs")
    repo.add_worktree("task").commit({"own": ""})
    numbers = [repo.run_json("push", "task", "--pr")["pull_request"]["number"] for _ in range(2)]
    assert numbers == [2, 2]
    assert [item["owner"] for item in forge.pull_requests] == ["other", "me"]
    assert "head" not in repo.run_git("remote")


def test_push_succeeds_if_config_cannot_be_written(repo, origin, forge):
    commit = repo.add_worktree("task").commit({"own": ""})
    repo.write_files({".git/config.lock": ""})
    assert repo.run_json("push", "task", "--pr")["pull_request"]["number"] == 1
    assert origin.run_git("rev-parse", "task") == commit


@pytest.mark.parametrize(
    ("url", "expected_url"),
    [
        ("git@github.example:me/app.git", "https://github.example/me/app"),
        ("ssh://git@gitlab.example:2222/a/b/app.git/", "https://gitlab.example/a/b/app"),
        ("https://user:token@git.example:8443/me/app", "https://git.example:8443/me/app"),
        ("short:me/app", "https://github.example/me/app"),
        ("../me/app.git", None),
        ("file:///srv/me/app.git", None),
    ],
)
def test_hosted_repository_is_derived_from_remote_url(repo, url, expected_url):
    repo.run_git("config", "url.https://github.example/.insteadOf", "short:")
    repo.run_git("remote", "add", "origin", url)
    repository = find_hosted_repository(Git(repo / ".git"), "origin", for_push=True)
    assert (repository and repository.url) == expected_url
