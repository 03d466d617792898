"""No state of an earlier run may affect the result of a later one."""

import json
import shutil
import sys

import pytest

from tests.merge.projects import HANG_SCRIPT, Project
from tests.support import BIN_DIRECTORY, Checkout, has_exited, require_program
from worktree_tools.merge.check_worktree import remove_check_worktree
from worktree_tools.repository import read_repository_snapshot


def test_reset_deletes_outputs_caches_and_additions_to_copied_directories(unconfigured_project):
    project = unconfigured_project
    project.write_files({"node_modules/a/index.js": "", ".git/info/exclude": "dist/\n"})
    outputs = "dist stray nested .mypy_cache a.tsbuildinfo node_modules/generated"
    unlisted = "src/pipe src/.git"
    assert_clean = f"test -e node_modules/a/index.js && ! ls -d {outputs} {unlisted} 2>&- | grep ."
    write_outputs = f"git init -q nested; mkdir -p {outputs}; touch dist/a .mypy_cache/a"
    project.write_files({"src/tracked": ""})
    project.configure_commands(assert_clean, write_outputs, "mkfifo src/pipe; git init -q src")
    for name in ("one", "two"):
        project.create_branch(name)
        project.merge_branches(name)
    assert project.check_worktree.name not in project.run_wtt("list").stdout


@pytest.mark.parametrize(
    ("damage", "expected_reason"),
    [
        ("rm .git", None),
        ('rm -rf "$PWD"', "not-ready"),
        ('touch "$(git rev-parse --git-dir)/index.lock"', None),
        ("git update-index --skip-worktree README && echo x > README", "checks-failed"),
        ("git update-index --assume-unchanged README && echo x > README", "checks-failed"),
        ("echo x > README && git commit -qam hidden", "checks-failed"),
        ("git switch -qC other-branch", None),
        ("mkdir sealed && touch sealed/a && chmod 0 sealed", None),
    ],
)
def test_check_worktree_recovers_from_damage_by_a_check(
    unconfigured_project, damage, expected_reason
):
    project = unconfigured_project.configure_commands(
        "grep -x hello README && test ! -e sealed", f"test ! -e one || {{ {damage}; }}"
    )
    project.create_branch("one")
    project.create_branch("two")
    assert project.merge_for_reasons("--dry-run", "one") == [expected_reason]
    assert project.merge_for_reasons("two") == [None]


def test_copied_paths_are_refreshed_from_main_checkout(unconfigured_project):
    project = unconfigured_project
    project.write_files({".git/info/exclude": "data/\n"})
    check = 'cat .env data/rows >> "$HOME/seen"; echo x > .env; echo x > data/rows'
    project.configure_commands(check, worktree_toml='copy = [".env", "data"]')
    for name in ("one", "two"):
        project.write_files({".env": f"{name} ", "data/rows": f"{name} "})
        project.create_branch(name)
        project.merge_branches(name)
    assert (project.home / "seen").read_text().split() == ["one", "one", "two", "two"]


def test_dependency_file_tracked_by_earlier_branch_is_restored(unconfigured_project):
    project = unconfigured_project
    project.write_files({"node_modules/a/index.js": "real"})
    project.configure_commands("grep real node_modules/a/index.js")
    project.create_branch("one")
    project.merge_branches("one")
    project.create_branch("odd", {"node_modules/a/index.js": "other"})
    project.create_branch("two")
    project.run_git("switch", "-c", "elsewhere")
    assert project.merge_for_reasons("odd") + project.merge_for_reasons("two") == [
        "checks-failed",
        None,
    ]


def test_bytecode_of_earlier_tree_is_not_executed(unconfigured_project):
    project = unconfigured_project
    project.write_files({"value.py": "OK = 1\n", "package/__init__.py": ""})
    project.configure_commands(
        f"{sys.executable} -E -c 'import package, value; exit(not value.OK)' 2>&-"
    )
    project.create_branch("good")
    project.create_branch("same-size", {"value.py": "OK = 0\n"})
    project.create_branch("deleted", {"package/__init__.py": None})
    assert project.merge_for_reasons("--dry-run", "good") == [None]
    assert (
        project.merge_for_reasons("same-size") + project.merge_for_reasons("deleted")
        == ["checks-failed"] * 2
    )


def test_package_installed_for_earlier_branch_is_removed(unconfigured_project, tmp_path):
    project = unconfigured_project
    npm = require_program("npm")
    for name in ("base", "extra"):
        manifest = json.dumps({"name": name, "version": "1.0.0"})
        Checkout(tmp_path).write_files({f"{name}/package.json": manifest, f"{name}/index.js": ""})
        project.run(npm, "pack", "--silent", tmp_path / name)
    project.write_files({"package.json": "{}", "test.js": "require('base')"})
    project.run(npm, "install", "--offline", "./base-1.0.0.tgz")
    project.configure_commands("node test.js")
    adds = project.create_worktree("adds")
    adds.run(npm, "install", "--offline", "./extra-1.0.0.tgz")
    adds.commit({"test.js": "require('extra')"})
    project.create_branch("forgets", {"test.js": "require('extra')"})
    assert project.merge_for_reasons("--dry-run", "adds") == [None]
    assert project.merge_for_reasons("forgets") == ["checks-failed"]
    assert not (project / "node_modules/extra").exists()


def test_setup_runs_for_each_merge_and_its_server_is_terminated(unconfigured_project):
    setup = ["test ! -e broken", "ls > built", 'sleep 600 & echo $! > "$HOME/pid"']
    checks = ('kill -0 "$(cat "$HOME/pid")"', "grep -x good built")
    project = unconfigured_project.configure_commands(
        *checks, worktree_toml=f"setup = {json.dumps(setup)}"
    )
    for name in ("good", "broken", "other"):
        project.create_branch(name)
    assert project.merge_for_reasons("--dry-run", "good") == [None]
    assert has_exited(int((project.home / "pid").read_text()))
    assert project.merge_for_reasons("other") + project.merge_for_reasons("broken") == [
        "checks-failed",
        "not-ready",
    ]


def test_setup_timeout_refuses_only_that_branch(unconfigured_project):
    setup = json.dumps([f"test ! -e hang || {HANG_SCRIPT}"])
    project = unconfigured_project.configure_check(f"timeout = 900\n[worktree]\nsetup = {setup}")
    project.create_branch("hang")
    project.create_branch("good")
    timed_out, good = project.merge_with_simulated_clock("hang", "good")
    assert (timed_out["reason"], good["reason"]) == ("not-ready", None)
    assert "timed out after 900 s" in timed_out["message"]


def test_daemon_of_killed_caller_is_terminated_by_next_merge(unconfigured_project):
    project = unconfigured_project.configure_check()
    daemon = "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True).pid)"
    start = f'test ! -e hold || {sys.executable} -c "{daemon}" > "$HOME/pid"'
    project.configure_commands(f"{start}; sh check.sh")
    project.create_branch("hold")
    project.create_branch("good")
    caller = project.start_caller("hold")
    project.wait_for_blocked_check()
    caller.kill()
    project.merge_branches("good")
    assert has_exited(int((project.home / "pid").read_text()))


def test_merge_started_by_a_check_is_refused(unconfigured_project):
    project = unconfigured_project.configure_commands(f"{BIN_DIRECTORY / 'wtt'} merge good")
    project.create_branch("good")
    assert "would wait for that check" in project.merge_branches("good", status=1)[0]["message"]


def test_sparse_checkout_is_checked_with_all_files(any_git, unconfigured_project):
    project = unconfigured_project
    project.commit({"near/a": "", "far/a": ""})
    project.configure_commands("test -e far/a && test ! -e far/bad")
    project.run_git("sparse-checkout", "set", "--sparse-index", "near")
    project.create_branch("bad", {"far/bad": ""})
    project.create_branch("good", {"far/good": ""})
    assert project.merge_for_reasons("bad", "good") == ["checks-failed", None]
    assert not (project / "far").exists()


def test_submodules_are_checked_at_the_merged_pin(unconfigured_project, tmp_path):
    project, library = unconfigured_project, Checkout.init(tmp_path / "library")
    project.run_git("config", "--global", "protocol.file.allow", "always")
    library.commit({"bad": ""})
    project.run_git("submodule", "add", library, "library")
    project.run_shell("git commit -qm add; git branch bad; git -C library checkout -q HEAD^")
    project.configure_commands("test -e library/README && test ! -e library/bad")
    project.create_branch("good")
    project.run_shell("""
        git switch -qC bad; git -C library checkout -q main; git commit -qam bump
        git switch -q main; git submodule -q update
    """)
    assert project.merge_for_reasons("bad") + project.merge_for_reasons("good") == [
        "checks-failed",
        None,
    ]


def test_remove_check_worktree_deletes_directory_and_registration(project):
    project.create_branch("good")
    project.merge_branches("good")
    remove_check_worktree(read_repository_snapshot(project.path))
    assert not project.check_worktree.exists()
    assert "_merge-check" not in project.run_git("worktree", "list")


def test_foreign_directory_at_check_worktree_path_is_not_deleted(project):
    Checkout(project.check_worktree).write_files({"notes": "mine"})
    project.create_branch("good")
    assert project.merge_for_reasons("good") == ["not-ready"]
    remove_check_worktree(read_repository_snapshot(project.path))
    assert (project.check_worktree / "notes").read_text() == "mine"


def test_check_worktree_of_deleted_clone_is_replaced(project, home):
    project.create_branch("one")
    project.merge_branches("one")
    shutil.rmtree(project)
    new_clone = Project(Checkout.init(project.path), home).configure_check()
    new_clone.create_branch("two")
    assert new_clone.merge_for_reasons("two") == [None]


def test_check_that_changes_tracked_file_fails_with_the_diff(unconfigured_project):
    project = unconfigured_project
    project.configure_commands("sed -i.old /debugger/d README", "git checkout -q README")
    project.create_branch("debug", {"README": "hello\ndebugger\n"})
    (result,) = project.merge_branches("debug", status=1)
    assert (result["reason"], result["target_failing"]) == ("checks-failed", False)
    assert "changed tracked files" in result["message"]
    assert "  -debugger" in result["message"]


def test_setup_that_changes_tracked_file_fails_with_the_diff(unconfigured_project):
    project = unconfigured_project
    project.configure_commands("true", worktree_toml='setup = ["test ! -e one || echo x >> one"]')
    project.create_branch("one", {"one": "1\n"})
    (result,) = project.merge_branches("one", status=1)
    assert result["reason"] == "not-ready"
    assert "  +x" in result["message"]


def test_unnormalized_line_endings_and_mode_set_by_setup_are_not_changes(unconfigured_project):
    project = unconfigured_project
    project.configure_commands("true", worktree_toml='setup = ["chmod +x README; touch crlf"]')
    project.create_branch("crlf", {"crlf": "line\r\n", ".gitattributes": "crlf text\n"})
    assert project.merge_for_reasons("--dry-run", "crlf") == [None]


def test_build_cache_is_kept_until_a_run_is_interrupted(unconfigured_project):
    project = unconfigured_project
    project.write_files({".git/info/exclude": "out/\n"})
    check = """
        mkdir -p out/cache; echo x >> out/cache/count; echo x >> out/count
        echo $(cat out/cache/count out/count | wc -l) >> "$HOME/counts"
        test ! -e killed || kill -9 $$
    """
    project.configure_commands(check, merge_toml='cache = ["out/cache"]')
    for name in ("one", "two", "killed", "three"):
        project.create_branch(name)
        project.merge_branches(name, status=None)
    assert (project.home / "counts").read_text().split() == ["2", "3", "4", "2"]


def test_cached_bytecode_of_same_size_file_is_not_executed(unconfigured_project):
    project = unconfigured_project
    project.write_files({"value.py": "OK = 1\n"})
    check = f"{sys.executable} -E -c 'import value; exit(not value.OK)'"
    project.configure_commands(check, merge_toml='cache = ["__pycache__"]')
    project.create_branch("good")
    project.create_branch("same-size", {"value.py": "OK = 0\n"})
    assert project.merge_for_reasons("--dry-run", "good") == [None]
    assert project.merge_for_reasons("same-size") == ["checks-failed"]


def test_hooks_of_user_do_not_run_in_check_worktree(new_git, project):
    hook = 'pwd >> "$HOME/hook-directories"'
    project.create_branch("one")
    project.create_branch("two")
    project.write_files({".git/hooks/post-checkout": f"#!/bin/sh\n{hook}\n"})
    (project / ".git/hooks/post-checkout").chmod(0o755)
    project.run_git("config", "hook.my=hook.command", f"{hook} #")
    for event in ("post-checkout", "post-index-change", "reference-transaction"):
        project.run_git("config", "--add", "hook.my=hook.event", event)
    assert project.merge_for_reasons("one") + project.merge_for_reasons("two") == [None, None]
    directories = (project.home / "hook-directories").read_text().splitlines()
    assert set(directories) == {str(project.path)}


@pytest.mark.parametrize("command", ["wtt merge good", "git merge good"])
def test_gate_survives_a_setup_that_replaces_the_hooks(project, command):
    project.configure_commands("git config core.hooksPath .other-hooks; sh check.sh")
    project.create_branch("good")
    project.create_branch("bad")
    project.run_wtt("install")
    project.run_shell(command)
    assert "the file is bad" in project.run_shell("git merge bad 2>&1 || true").stdout
    assert "bad" not in project.list_files()
