"""Our hooks together with the real hook managers, on both git versions."""

import json
import os
import shutil

import pytest

from tests.git_hooks.helpers import read_hook_files
from tests.support import BIN_DIRECTORY, Checkout, require_program

EVENTS = ("post-checkout", "prepare-commit-msg", "post-merge", "pre-commit")


def format_log_command(event):
    return f'echo {event} >>"$HOME/user-hooks.log"'


def write_scripts(directory):
    directory.mkdir(parents=True, exist_ok=True)
    for event in EVENTS:
        (directory / event).write_text(f"#!/bin/sh\n{format_log_command(event)}\n")
        (directory / event).chmod(0o755)


def set_up_hook_scripts(repo):
    write_scripts(repo / ".git/hooks")


def set_up_symlinked_directory(repo):
    write_scripts(repo / "githooks")
    repo.commit()
    shutil.rmtree(repo / ".git/hooks")
    (repo / ".git/hooks").symlink_to("../githooks")


def set_up_tracked_hooks_path(repo):
    write_scripts(repo / ".githooks")
    repo.commit()
    repo.run_git("config", "core.hooksPath", ".githooks")


def set_up_global_hooks_path(repo):
    write_scripts(repo.path.parent / "home" / "hooks")
    repo.run_git("config", "--global", "core.hooksPath", "~/hooks")


def set_up_worktree_hooks_path(repo):
    write_scripts(repo.path.parent / "own hooks")
    repo.run_git("config", "extensions.worktreeConfig", "true")
    repo.run_git("config", "--worktree", "core.hooksPath", repo.path.parent / "own hooks")


def set_up_husky(repo):
    repo.commit({f".husky/{event}": format_log_command(event) for event in EVENTS})
    repo.run(require_program("husky"))


def set_up_lefthook(repo):
    jobs = "".join(
        f"{event}:\n  jobs:\n    - run: {format_log_command(event)}\n" for event in EVENTS
    )
    repo.commit({"lefthook.yml": jobs})
    repo.run(require_program("lefthook"), "install")


def set_up_pre_commit(repo, program="pre-commit"):
    hooks = "".join(
        f"  - {{id: {event}, name: {event}, language: system, stages: [{event}], always_run: true,"
        f" pass_filenames: false, entry: sh -c '{format_log_command(event)}'}}\n"
        for event in EVENTS
    )
    config = f"default_install_hook_types: [{', '.join(EVENTS)}]\nrepos:\n- repo: local\n  hooks:\n"
    repo.commit({".pre-commit-config.yaml": config + hooks})
    repo.run(require_program(program), "install")


def set_up_prek(repo):
    set_up_pre_commit(repo, "prek")


DEFAULT_DIRECTORY_MANAGERS = [set_up_hook_scripts, set_up_lefthook, set_up_pre_commit, set_up_prek]
HOOKS_PATH_MANAGERS = [
    set_up_husky,
    set_up_tracked_hooks_path,
    set_up_global_hooks_path,
    set_up_worktree_hooks_path,
    set_up_symlinked_directory,
]


@pytest.fixture
def project(any_git, repo):
    repo.write_files({".env": "KEY=1\n"})
    repo.configure('[merge]\nchecks = ["test ! -e bad"]')
    return repo


def pop_logged_hooks(home):
    """Return the user's hooks that have run since the last call."""
    log = home / "user-hooks.log"
    events = log.read_text().split() if log.exists() else []
    log.unlink(missing_ok=True)
    return events


def assert_user_hooks_and_ours_run(repo, home):
    pop_logged_hooks(home)
    path = repo.path.parent / "feature"
    added = repo.run("git", "worktree", "add", "-b", "feature", path)
    feature = Checkout(path)
    assert (feature / ".env").exists()
    assert added.stderr.count("Ready") == 1
    assert pop_logged_hooks(home) == ["post-checkout"]

    feature.commit({"bad": "1"})
    assert pop_logged_hooks(home) == ["pre-commit", "prepare-commit-msg"]
    assert "Not merged" in repo.run("git", "merge", "feature", status=128).stderr
    assert not (repo / "bad").exists()

    feature.run_git("switch", "-c", "good", "main")
    assert [e["to"] for e in repo.run_json("log")["events"] if e["kind"] == "switch"] == ["good"]
    feature.commit({"good": "1"})
    pop_logged_hooks(home)
    repo.run_git("merge", "--no-ff", "good")
    assert pop_logged_hooks(home) == ["prepare-commit-msg", "post-merge"]
    assert not path.exists()


@pytest.mark.parametrize("set_up_manager", DEFAULT_DIRECTORY_MANAGERS + HOOKS_PATH_MANAGERS)
def test_install_after_manager_runs_both(set_up_manager, project, home):
    set_up_manager(project)
    before = read_hook_files(project, home)
    project.run_wtt("install")
    assert project.run_git("status", "--porcelain") == ""
    assert_user_hooks_and_ours_run(project, home)
    project.run_wtt("uninstall")
    assert read_hook_files(project, home) == before


@pytest.mark.parametrize("set_up_manager", DEFAULT_DIRECTORY_MANAGERS)
def test_install_before_manager_runs_both(set_up_manager, project, home):
    project.run_wtt("install")
    set_up_manager(project)
    assert_user_hooks_and_ours_run(project, home)
    project.run_wtt("uninstall")
    remaining = b"\n".join(data for data, _ in read_hook_files(project, home).values())
    # The manager's hooks name its virtualenv, whose path may contain our name.
    assert b"worktree-tools" not in remaining.replace(bytes(BIN_DIRECTORY), b"")
    project.commit({"more": "1"})
    assert pop_logged_hooks(home) == ["pre-commit", "prepare-commit-msg"]


@pytest.mark.parametrize("set_up_manager", HOOKS_PATH_MANAGERS[1:])
def test_hooks_path_set_after_install_is_repaired(set_up_manager, project, home):
    """An older git then runs none of our hooks, so only a `wtt` command can repair them."""
    project.run_wtt("install")
    set_up_manager(project)
    project.run_wtt("log")
    assert_user_hooks_and_ours_run(project, home)


def test_husky_installed_later_and_reinstalled_runs_both(project, home):
    project.run_wtt("install")
    assert project.run_git("config", "core.hooksPath", status=1) == ""
    project.write_files({f".husky/{event}": format_log_command(event) for event in EVENTS})
    project.run(require_program("husky"))
    project.commit()
    project.run("husky")
    assert_user_hooks_and_ours_run(project, home)


@pytest.mark.parametrize("path", ["web/app/.husky/.gitkeep", "web/package.json"])
def test_husky_in_subdirectory_keeps_our_hooks(path, project, home):
    project.commit({path: '{"devDependencies": {"husky": "9"}}'})
    project.run_wtt("install")
    project.write_files({f"web/app/.husky/{event}": format_log_command(event) for event in EVENTS})
    project.run(require_program("husky"), "web/app/.husky")
    project.commit()
    assert_user_hooks_and_ours_run(project, home)


def test_husky_in_subdirectory_of_pre_commit_project_keeps_our_hooks(project, home):
    project.commit({f"web #1/.husky/{event}": format_log_command(event) for event in EVENTS})
    project.commit({".pre-commit-config.yaml": "repos: []\n"})
    project.run_wtt("install")
    assert project.run_git("config", "core.hooksPath", status=1) == ""
    project.run(require_program("husky"), "web #1/.husky")
    assert_user_hooks_and_ours_run(project, home)


@pytest.mark.parametrize("is_declared_before_install", [True, False])
def test_simple_git_hooks_keeps_our_hooks(is_declared_before_install, project, home):
    manifest = json.dumps(
        {"simple-git-hooks": {event: format_log_command(event) for event in EVENTS}}
    )
    if is_declared_before_install:
        project.commit({"package.json": manifest})
    project.run_wtt("install")
    project.write_files({"package.json": manifest, "node_modules/simple-git-hooks/index.js": ""})
    project.run(require_program("simple-git-hooks"))
    project.commit()
    project.run("simple-git-hooks")
    assert_user_hooks_and_ours_run(project, home)


def test_husky_installed_from_linked_worktree_keeps_our_hooks(project, home):
    project.commit({".husky/pre-commit": format_log_command("pre-commit")})
    project.run_wtt("install")
    project.add_worktree("first").run(require_program("husky"))
    assert (project.add_worktree("second") / ".env").exists()


@pytest.mark.parametrize("set_up_manager", [set_up_lefthook, set_up_pre_commit, set_up_prek])
def test_manager_reinstall_keeps_our_hooks(set_up_manager, project, home):
    set_up_manager(project)
    project.run_wtt("install")
    project.run(set_up_manager.__name__.removeprefix("set_up_").replace("_", "-"), "install", "-f")
    assert_user_hooks_and_ours_run(project, home)


def test_install_leaves_global_hooks_directory_unchanged(project, home, tmp_path):
    set_up_global_hooks_path(project)
    before = {path.name: path.read_bytes() for path in (home / "hooks").iterdir()}
    project.run_wtt("install")
    assert {path.name: path.read_bytes() for path in (home / "hooks").iterdir()} == before
    other = Checkout.init(tmp_path / "other")
    other.write_files({".env": "KEY=1\n"})
    assert not (other.add_worktree("feature") / ".env").exists()
    assert not (other / ".git/worktree-tools").exists()


def test_hook_added_later_to_user_directory_runs(project, home):
    set_up_global_hooks_path(project)
    project.run_wtt("install")
    for event in ("commit-msg", "reference-transaction"):
        (home / "hooks" / event).write_text(f"#!/bin/sh\n{format_log_command(event)}\n")
        (home / "hooks" / event).chmod(0o755)
    project.commit()
    assert {"commit-msg", "reference-transaction"} <= set(pop_logged_hooks(home))


def test_new_worktree_uses_post_checkout_of_main_checkout(project, home):
    set_up_tracked_hooks_path(project)
    project.run_git("switch", "-c", "other")
    project.commit({".githooks/post-checkout": f"#!/bin/sh\n{format_log_command('the-branch')}\n"})
    project.run_git("switch", "main")
    project.run_wtt("install")
    pop_logged_hooks(home)
    project.run_git("worktree", "add", "../other", "other")
    assert pop_logged_hooks(home) == ["post-checkout"]


@pytest.mark.parametrize("set_up_manager", [set_up_hook_scripts, set_up_husky])
def test_moved_repository_runs_both(set_up_manager, project, home, tmp_path):
    set_up_manager(project)
    project.run_wtt("install")
    moved = tmp_path / "elsewhere" / 'it\'s [a] "café"'
    moved.parent.mkdir()
    project.wait_for_background_processes()
    os.rename(project, moved)
    assert_user_hooks_and_ours_run(Checkout(moved), home)
