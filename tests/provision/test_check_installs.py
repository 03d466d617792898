"""The check worktree's dependencies, and when the previous install is reused."""

import pytest

from tests.provision.results import commit_on_branch, list_installs, set_scripts


def check_branch(repo, branch, files, status=0):
    commit_on_branch(repo, branch, files)
    return repo.run_json("merge", "--dry-run", branch, status=status)["results"][0]


def test_dependency_directory_replaced_by_a_link_is_not_followed(custom_app):
    custom_app.write_files({"deps/edited": ""})
    check_branch(custom_app, "one", {"check.sh": 'rm -r deps; ln -s "$WTT_SOURCE/deps" deps'})
    check_branch(custom_app, "two", {"check.sh": "test ! -L deps"})
    assert (custom_app / "deps/edited").exists()


def test_cache_inside_a_dependency_directory_survives_synchronization(custom_app):
    custom_app.configure((custom_app / ".worktree-tools.toml").read_text() + 'cache = ["deps/tmp"]')
    check_branch(custom_app, "one", {"check.sh": "mkdir deps/tmp; touch deps/tmp/kept deps/lost"})
    check_branch(custom_app, "two", {"check.sh": "test -e deps/tmp/kept && test ! -e deps/lost"})


@pytest.mark.parametrize("path", [".env", "node_modules/left-pad/index.js"])
def test_change_to_an_unmanaged_copied_file_invalidates_a_pass(app, path):
    app.configure(f'[merge]\nchecks = ["! grep broken {path}"]')
    check_branch(app, "fix", {"work": ""})
    assert app.run_json("merge", "--dry-run", "fix")["results"][0]["cached"]
    app.write_files({path: "broken"})
    app.run_wtt("merge", "--dry-run", "fix", status=1)


def test_branch_that_deletes_the_project_is_checked_without_its_dependencies(npm_app):
    npm_app.configure('[merge]\nchecks = ["test -e node_modules/left"]')
    npm_app.run_shell("git switch -c fix; git rm package*.json; git commit -m x; git switch main")
    npm_app.run_wtt("merge", "fix", status=1)


@pytest.mark.parametrize("is_declared_in_main", [True, False])
def test_pass_is_not_reused_after_a_sibling_path_dependency_changes(repo, is_declared_in_main):
    manifest = '[package]\nname = "app"\n[dependencies]\nstore = { path = "../store" }\n'
    repo.write_files({"../store/Cargo.toml": "", "../store/lib.rs": "good", "../runs.log": ""})
    repo.configure(
        f"[merge]\nchecks = ['echo run >>\"{repo.path}/../runs.log\"; grep good ../store/lib.rs']"
    )
    repo.commit({"Cargo.toml": manifest} if is_declared_in_main else {"other": ""})
    check_branch(repo, "fix", {"Cargo.toml": manifest, "work": ""})
    repo.run_wtt("merge", "--dry-run", "fix")
    runs = (repo / "../runs.log").read_text()
    repo.write_files({"../store/.git/index": "", "../store/target/CACHEDIR.TAG": ""})
    repo.run_wtt("merge", "--dry-run", "fix")
    assert (repo / "../runs.log").read_text() == runs
    repo.write_files({"../store/lib.rs": "broken"})
    result = repo.run_json("merge", "--dry-run", "fix", status=1)["results"][0]
    assert result["reason"] == "checks-failed"


def test_install_is_reused_after_a_change_of_source_but_not_of_any_other_file(custom_app):
    custom_app.write_files({"deps/edited-in-main": ""})
    script = 'test "$(ls deps)" = version && test ! -e out && mkdir out && touch deps/added'
    custom_app.commit({"check.sh": script})
    changes = ["src/a.js", "docs/b.md", "src/data.unknown", "top.js", ".tool/c.js"]
    counts = []
    for index, path in enumerate(changes):
        custom_app.commit({path: ""})
        check_branch(custom_app, f"branch-{index}", {"src/work.js": ""})
        counts.append(len(list_installs(custom_app)))
    assert counts == [1, 1, 2, 3, 4]


def test_install_is_not_reused_after_an_edit_or_under_other_variables(custom_app, monkeypatch):
    custom_app.commit({"check.sh": "test ! -e src/damage.js || echo 9 >deps/version"})
    check_branch(custom_app, "one", {"src/damage.js": ""})
    check_branch(custom_app, "two", {"src/a.js": ""})
    monkeypatch.setenv("NODE_ENV", "production")
    check_branch(custom_app, "three", {"src/b.js": ""})
    assert list_installs(custom_app) == ["merge-check"] * 3


def test_npm_install_is_reused_only_without_scripts(npm_app):
    npm_app.configure('[merge]\nchecks = ["ls -i node_modules/left/index.js"]')

    def is_installed_again(branch):
        commit_on_branch(npm_app, branch, {f"src/{branch}.js": ""})
        return "Installing" in npm_app.run_wtt("merge", "--dry-run", branch).stderr

    assert [is_installed_again("a"), is_installed_again("b")] == [True, False]
    set_scripts(npm_app, {"postinstall": "cat src/*.js"}, {})
    assert [is_installed_again("c"), is_installed_again("d")] == [True, True]


def test_dependency_directory_in_cache_is_kept_and_updated(npm_app):
    npm_app.configure('[merge]\nchecks = ["sh check.sh"]\ncache = ["node_modules"]')
    check_branch(npm_app, "one", {"check.sh": "touch node_modules/left/kept"})
    npm_app.run("npm", "install", "extra")
    npm_app.commit()
    check_branch(npm_app, "two", {"check.sh": "ls node_modules/left/kept node_modules/extra"})
    unlocked = {"package.json": '{"dependencies": {"left": "2.0.0"}}', "check.sh": ""}
    assert check_branch(npm_app, "three", unlocked, status=1)["reason"] == "not-ready"


def test_failed_install_refuses_the_merge_with_its_output(custom_app):
    result = check_branch(custom_app, "fix", {"deps.txt": "broken"}, status=1)
    assert result["reason"] == "not-ready"
    assert "  broken\n" in result["message"]
    assert "wtt setup" not in result["message"]


def test_copy_mode_checks_against_the_packages_of_the_source(npm_app):
    npm_app.configure('[merge]\nchecks = ["sh check.sh"]\ndependencies = "copy"')
    npm_app.run("npm", "install", "--no-save", "extra")
    check_branch(npm_app, "one", {"check.sh": "rm -r node_modules/extra"})
    check_branch(npm_app, "two", {"check.sh": "rm -r node_modules/extra # again"})


def test_stored_installs_of_earlier_release_are_deleted(repo):
    repo.write_files({"../app-worktrees/.wtt/installs/repository/key/tree/deps/version": "1"})
    repo.run_wtt("setup", "--wait")
    assert not (repo / "../app-worktrees/.wtt/installs").exists()


def test_teardown_follows_each_run_and_a_killed_one(repo, tmp_path):
    log = tmp_path / "events.log"
    repo.configure(
        f"[worktree]\nsetup = ['echo up >>{log}']\nteardown = ['cat name >>{log}']\n"
        "[merge]\nchecks = ['sh check.sh']"
    )
    repo.commit({"name": "main\n", "check.sh": ""})
    commit_on_branch(repo, "killed", {"name": "killed\n", "check.sh": "kill -9 $(cat $PID_FILE)"})
    command = "echo $$ >$PID_FILE; exec wtt merge --dry-run killed"
    repo.run("sh", "-c", command, env={"PID_FILE": str(tmp_path / "pid")}, status=-9)
    check_branch(repo, "good", {"name": "good\n"})
    assert log.read_text().split() == ["up", "killed", "up", "good"]
