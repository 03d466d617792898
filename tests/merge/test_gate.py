import pytest

from tests.merge.projects import Project, wait_for_result
from tests.support import Checkout, wait_until
from tests.support.source_repository import use_pre_commit


@pytest.fixture
def gated_project(project):
    project.run_wtt("install")
    return project


@pytest.fixture(params=["system-git", "new-git", "reftable"])
def project_on_each_git(request, tmp_path, home):
    if request.param != "system-git":
        request.getfixturevalue("new_git")
    options = ["--ref-format=reftable"] if request.param == "reftable" else []
    project = Project(Checkout.init(tmp_path / "app", *options), home).configure_check()
    project.run_wtt("install")
    return project


def assert_refused(project, script, expected_text="the file is bad"):
    before = project.read_state()
    result = project.run_shell(script, status=None)
    assert result.returncode != 0, script
    assert expected_text in result.stdout + result.stderr, result.stdout + result.stderr
    assert "WTT_SKIP" not in result.stdout + result.stderr  # This is not a terminal.
    assert project.read_state() == before, script
    return result.stdout + result.stderr


def test_gate_refuses_every_merge_form_before_files_change(project_on_each_git):
    project = project_on_each_git
    project.create_branch("bad")
    project.create_branch("good")
    for options in ("", "--ff-only", "--no-ff", "--squash", "--no-verify --no-ff"):
        assert_refused(project, f"git merge {options} bad")
    assert_refused(project, "git pull --no-rebase . bad")
    assert_refused(project, "git pull --rebase . bad")
    project.commit({"moved": ""})
    for options in ("", "--no-commit", "-X ours", "-s resolve", "good"):
        assert_refused(project, f"git merge {options} bad")
    project.write_files({"README": "edited"})
    assert_refused(project, "git merge --autostash bad")
    assert not project.run_git("stash", "list")


def test_gate_accepts_every_merge_form_after_one_check(project_on_each_git):
    project = project_on_each_git
    commands = [
        "git merge --ff-only NAME",
        "git merge --no-ff NAME",
        "git merge --squash NAME; git commit -m squashed",
        "git pull --no-rebase --no-ff . NAME",
        "git merge --no-ff NAME other",
        "echo edit >> README; git merge --autostash --no-ff NAME; grep edit README",
    ]
    project.create_branch("other")
    for number, command in enumerate(commands):
        project.create_branch(f"good{number}")
        project.run_shell(command.replace("NAME", f"good{number}"))
        assert f"good{number}" in project.list_files()
        assert len(project.list_check_runs()) == number + 1, command


def test_gate_checks_tree_that_is_committed(project_on_each_git):
    project = project_on_each_git
    project.create_branch("clash", {"README": "theirs", "bad": ""})
    project.create_branch("good")
    start = project.commit({"README": "ours"})

    def assert_commit_refused(script):
        assert "the file is bad" in project.run_shell(script, status=None).stderr, script
        assert project.get_tip() == start

    assert_commit_refused("git merge -X ours clash")
    assert_commit_refused("git commit --no-verify -m again")
    project.run_shell("git merge --abort; git merge --squash good; touch bad; git add bad")
    assert_commit_refused("git commit -m squashed")
    project.run_shell("git reset -q --hard; ! git merge clash; echo both > README")
    assert_commit_refused("git commit -am resolved")
    assert_commit_refused("git add README; git merge --continue")
    project.run_shell("rm bad; git commit -am resolved")
    assert project.run_git("rev-parse", "main^2") == project.get_tip("clash")


def test_gate_checks_real_result_of_ours_strategy(gated_project):
    gated_project.create_branch("bad")
    gated_project.run_git("merge", "-s", "ours", "bad")
    assert gated_project.run_git("rev-parse", "main^2") == gated_project.get_tip("bad")
    assert ["bad" in item for item in gated_project.list_check_runs()] == [False]


def test_gate_accepts_annotated_tag(gated_project):
    gated_project.create_branch("clash", {"README": "theirs"})
    gated_project.commit({"README": "ours"})
    gated_project.run_shell("git tag -am release v1 clash; git merge -X theirs v1")
    assert len(gated_project.list_check_runs()) == 1


def test_gate_runs_no_check_for_impossible_fast_forward(gated_project):
    gated_project.create_branch("good")
    gated_project.commit({"moved": ""})
    gated_project.run_git("merge", "--ff-only", "good", status=128)
    assert not gated_project.list_check_runs()


def test_gate_refuses_to_overwrite_ignored_file(project_on_each_git):
    project = project_on_each_git
    project.write_files({".env": "secret", ".env.d/key": "secret", ".env.x": "secret"})
    project.create_branch("file", {".env": "theirs"})
    project.create_branch("over-directory", {".env.d": "theirs"})
    project.create_branch("under-file", {".env.x/a": "theirs"})
    project.create_branch("clash", {".env": "theirs", "README": "theirs"})
    assert_refused(project, "git merge file", "checkout of main: .env.")
    project.commit({"README": "ours"})
    for name in ("file", "over-directory", "under-file", "clash"):
        assert_refused(project, f"git merge {name}", "checkout of main: .env")
    assert {(project / n).read_text() for n in (".env", ".env.d/key", ".env.x")} == {"secret"}


def test_gate_ignores_upstream_other_branches_and_direct_commits(gated_project, origin):
    gated_project.create_branch("bad")
    gated_project.run_shell("git switch -qc other; git merge --no-ff bad; git switch -q main")
    gated_project.run_git("push", "origin", "bad:main")
    gated_project.commit({"local": ""})
    gated_project.run_git("pull", "--no-rebase")
    assert "bad" in gated_project.list_files()
    assert not gated_project.list_check_runs()


def test_skip_variable_disables_gate(gated_project):
    gated_project.create_branch("bad")
    gated_project.run_git("merge", "--no-ff", "bad", env={"WTT_SKIP": "1"})
    assert "bad" in gated_project.list_files()


def test_gate_refuses_untrusted_commit_without_running_checks(gated_project, tmp_path):
    gated_project.run_git("clone", "-q", ".", tmp_path / "fork")
    Checkout(tmp_path / "fork").commit({"theirs": ""})
    gated_project.run_git("fetch", tmp_path / "fork", "main:pull-request")
    assert_refused(gated_project, "git merge pull-request", "wtt merge pull-request")
    assert_refused(
        gated_project, f"git pull --no-rebase {tmp_path / 'fork'} main", "wtt merge pull-request"
    )
    gated_project.run_shell("WTT_SKIP=1 git merge --squash pull-request")
    assert_refused(gated_project, "git commit -m squashed", "wtt merge pull-request")
    gated_project.run_git("reset", "--merge")
    assert not gated_project.list_check_runs()
    assert gated_project.merge_for_reasons("pull-request") == [None]


def test_gate_ignores_config_of_merged_branch(gated_project):
    gated_project.create_branch("bad", {"bad": "", ".worktree-tools.toml": "", "README": "theirs"})
    assert_refused(gated_project, "git merge bad")
    gated_project.commit({"README": "ours"})
    gated_project.run_shell("! git merge bad; git add README")
    assert_refused(gated_project, "git commit -m resolved")


@pytest.mark.parametrize("config", ["", '[merge]\nchecks = ["true"]\n'])
def test_gate_refuses_changed_checks_until_approved(gated_project, config):
    gated_project.commit({".worktree-tools.toml": config})
    gated_project.create_branch("good")
    assert_refused(gated_project, "git merge good", "wtt trust")
    assert gated_project.merge_for_reasons("good") == ["untrusted"]
    assert gated_project.run_json("check", status=1)["error"]["code"] == "untrusted"
    gated_project.run_wtt("trust")
    gated_project.run_git("merge", "good")


def test_invalid_config_refuses_only_merges_into_target(gated_project):
    gated_project.create_branch("good")
    side = gated_project.add_worktree("side")
    gated_project.commit({".worktree-tools.toml": "[merge]\nchekcs = []\n"})
    assert_refused(gated_project, "git merge good", "merge.checks")
    assert gated_project.run_json("merge", "good", status=1)["error"]["code"] == "bad-config"
    side.run_git("merge", "good")


def test_misspelled_target_does_not_disable_gate(gated_project):
    gated_project.create_branch("bad")
    gated_project.run_shell(
        """echo 'target = "mian"' >> .worktree-tools.toml; git commit -qam typo"""
    )
    assert_refused(gated_project, "git merge bad", "`merge.target` that you have not approved")
    gated_project.run_wtt("trust")
    assert_refused(gated_project, "git merge bad", "'mian' does not exist")


def test_damaged_database_skips_no_check(gated_project):
    for name in ("bad", "good", "better"):
        gated_project.create_branch(name)
    for item in gated_project.path.glob(".git/worktree-tools/state.db*"):
        item.unlink()
    (gated_project / ".git/worktree-tools/state.db").write_text("not a database" * 100)
    assert_refused(gated_project, "git merge bad")
    gated_project.run_git("merge", "good")
    assert gated_project.merge_for_reasons("bad", "better") == ["checks-failed", None]


def test_gate_refuses_merge_if_target_moves_during_check(any_git, gated_project):
    gated_project.create_branch("hold")
    merge_process = gated_project.start_caller("merge", "hold", program=["git"])
    gated_project.wait_for_blocked_check()
    moved = gated_project.commit({"other": ""})
    gated_project.unblock_checks()
    assert merge_process.wait(60) != 0
    assert "main moved" in merge_process.stderr_path.read_text()
    assert (gated_project.get_tip(), gated_project.run_git("status", "--porcelain")) == (moved, "")


def test_queue_waits_for_running_plain_merge(any_git, gated_project):
    gated_project.create_branch("left", {"left": "", "hold": ""})
    gated_project.create_branch("right")
    plain = gated_project.start_caller("merge", "left", program=["git"])
    gated_project.wait_for_blocked_check()
    queued = gated_project.start_caller("right")
    wait_until(lambda: "Waiting" in queued.stderr_path.read_text())
    gated_project.unblock_checks()
    assert plain.wait(60) == 0
    assert wait_for_result(queued)["reason"] == "checks-failed"
    assert not gated_project.run_git("status", "--porcelain")


def test_check_that_runs_git_init_leaves_repository_unchanged(unconfigured_project):
    project = unconfigured_project
    project.configure("""
        [merge]
        checks = ['mkdir scratch && cd scratch && git init -q && git commit -q --allow-empty -m x']
    """)
    project.run_wtt("install")
    project.create_branch("good")
    project.run_shell("git switch -qc elsewhere; git worktree add -q ../target main")
    config = (project / ".git/config").read_text()
    Checkout(project / "../target").run_shell("git merge --no-ff --no-commit good; touch more")
    Checkout(project / "../target").run_shell("git add more; git commit -am merged")
    assert (project / ".git/config").read_text() == config
    assert "x" not in project.run_git("log", "--all", "--format=%s").split("\n")


def test_reset_in_post_merge_hook_is_not_gated(project):
    project.write_files({".git/hooks/post-merge": "#!/bin/sh\ngit reset -q && touch .git/reset\n"})
    (project / ".git/hooks/post-merge").chmod(0o755)
    project.run_wtt("install")
    project.create_branch("good")
    project.run_git("merge", "--no-ff", "good")
    assert (project / ".git/reset").exists()


def test_gate_works_through_pre_commit(any_git, project, tmp_path_factory, monkeypatch):
    use_pre_commit(project, tmp_path_factory, monkeypatch)
    project.commit({"first": ""})  # The first run puts the early gate in place.
    project.create_branch("bad")
    project.create_branch("clash", {"README": "theirs", "bad": ""})
    project.create_branch("good")
    assert_refused(project, "git merge --ff-only bad")
    project.commit({"README": "ours"})
    assert_refused(project, "git merge bad")
    project.run_shell("! git merge clash; echo both > README")
    assert_refused(project, "git commit --no-verify -am resolved")
    project.run_shell("git merge --abort; git merge good")
    assert project.merge_for_reasons("bad") == ["checks-failed"]
    project.run_git("merge", "bad", env={"SKIP": "merge-checks"})
    assert {"good", "bad"} <= project.list_files()
    events = project.run_json("log")["events"]
    assert [event["branch"] for event in events if event["kind"] == "unchecked-merge"] == ["bad"]
