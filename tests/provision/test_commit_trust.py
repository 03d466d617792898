import pytest

from tests.provision.results import get_finding_codes
from tests.support import Checkout


@pytest.fixture
def server(repo, tmp_path):
    """Another clone, with a commit on `feature` and one that only a pull request has."""
    repo.run_git("clone", ".", tmp_path / "server")
    server = Checkout(tmp_path / "server")
    server.run_shell("git switch -c feature; git commit --allow-empty -m feature; git switch -d")
    server.run_git("update-ref", "refs/pull/1/head", server.commit(message="fork"))
    return server


@pytest.mark.parametrize(("remote", "is_trusted"), [("upstream", True), ("colleague", False)])
def test_only_known_remote_names_are_trusted(repo, server, remote, is_trusted):
    repo.run_git("remote", "add", "--fetch", remote, server)
    assert repo.run_json("new", "fix", "--from", f"{remote}/feature")["ready"] == is_trusted


def test_bare_clone_trusts_fetched_branches_but_not_pull_requests(server, tmp_path):
    server.run_git("clone", "--bare", "--single-branch", "-bmain", ".", tmp_path / "bare.git")
    bare = Checkout(tmp_path / "bare.git")
    bare.run_git("fetch", "origin", "feature:feature", "pull/1/head:fork")
    assert bare.run_json("new", "feature")["ready"]
    assert get_finding_codes(bare.run_json("new", "fork")) == {None: "untrusted"}
