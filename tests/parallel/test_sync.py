import os

import pytest

from tests.parallel.scenarios import (
    commit_line,
    get_row,
    list_subjects,
    read_file_states,
    replace_line,
    run_sync,
    send_agent_event,
)
from tests.support import Checkout, require_program


def test_sync_all_rebases_merges_or_fast_forwards(any_git, repo, origin):
    unpushed, pushed = repo.add_worktree("unpushed"), repo.add_worktree("pushed")
    repo.add_worktree("empty")
    repo.add_worktree("release/1")
    commit_line(unpushed, 2, "one")
    unpushed.run_git(
        "commit",
        "-q",
        "--allow-empty",
        "-m",
        "é\n\nbody",
        "--author=A <a@a>",
        "--date=@86400 +0200",
    )
    pushed_commit = commit_line(pushed, 5, "shared")
    pushed.run_git("push", "-q", "origin", "pushed")
    commit_line(repo, 10, "main")
    log_args = ("log", "--format=%an %ae %ad %B", "main..unpushed")
    expected_log = repo.run_git(*log_args)
    os.utime(unpushed / "f", (1, 1))
    expected_actions = {"unpushed": "rebase", "pushed": "merge", "empty": "fast-forward"}
    assert run_sync(repo, "--all") == expected_actions
    assert repo.run_git(*log_args) == expected_log
    assert (
        repo.run_git("rev-parse", "unpushed~2", "pushed^2", "empty").split()
        == [repo.run_git("rev-parse", "main")] * 3
    )
    assert repo.run_git("rev-parse", "pushed^") == pushed_commit
    assert (unpushed / "f").read_text().split()[1:10:8] == ["one", "main"]
    assert unpushed.run_git("status", "--porcelain") == ""
    assert run_sync(repo, "--all") == dict.fromkeys(expected_actions)
    assert (get_row(repo, "empty")["kept"], get_row(repo, "unpushed")["kept"]) == (
        "no-commits",
        "unmerged",
    )
    repo.run_git("fsck", "--strict")


def test_sync_leaves_skipped_worktrees_exactly_as_they_were(repo, tmp_path):
    names = ("conflict", "dirty", "untracked", "ignored", "bisecting", "busy")
    worktrees = {name: repo.add_worktree(name) for name in names}
    commit_line(worktrees["conflict"], 2, "mine")
    replace_line(worktrees["dirty"], 19, "draft")
    worktrees["untracked"].write_files({"draft": ""})
    worktrees["ignored"].write_files({".env.example": "mine\n"})
    worktrees["bisecting"].run_git("bisect", "start")
    send_agent_event(worktrees["busy"], "UserPromptSubmit")
    repo.run_shell("echo theirs > .env.example; git add -f .env.example")
    commit_line(repo, 2, "theirs")
    directories = (tmp_path / "app-worktrees", repo / ".git/worktrees", repo / ".git/refs")
    file_states = list(map(read_file_states, directories))
    assert run_sync(repo, "--all", status=1) == {
        "conflict": "conflict",
        "dirty": "dirty",
        "untracked": "dirty",
        "ignored": "dirty",
        "bisecting": "operation-in-progress",
        "busy": "in-use",
    }
    assert list(map(read_file_states, directories)) == file_states


@pytest.mark.parametrize("is_caller", [True, False])
def test_sync_updates_worktree_of_calling_or_idle_agent(repo, is_caller):
    worktree = repo.add_worktree("task")
    send_agent_event(worktree, "UserPromptSubmit")
    assert get_row(repo, "task")["activity"] == "working"
    if not is_caller:
        send_agent_event(worktree, "Stop")
        assert get_row(repo, "task")["activity"] == "idle"
    repo.commit()
    env = {"CLAUDE_CODE_SESSION_ID": "agent"} if is_caller else {}
    assert run_sync(worktree, env=env) == {"task": "fast-forward"}


def test_sync_restores_files_if_branch_is_locked_and_updates_the_others(repo):
    locked = repo.add_worktree("locked")
    repo.add_worktree("other")
    repo.commit({"f": "changed\n", "added": ""})
    repo.write_files({".git/refs/heads/locked.lock": ""})
    assert run_sync(repo, "--all", status=1) == {"locked": "failed", "other": "fast-forward"}
    assert locked.run_git("status", "--porcelain") == ""


def test_list_counts_against_upstream_while_target_is_behind_it(repo, origin):
    repo.add_worktree("task").commit({"own": ""})
    repo.commit({"upstream": ""})
    repo.run_shell("git push -q; git reset -q --hard HEAD~")
    assert get_row(repo, "task")["behind"] == 1
    run_sync(repo, "task")
    assert (get_row(repo, "task")["ahead"], get_row(repo, "task")["behind"]) == (1, 0)


def test_undo_reverses_sync(repo):
    worktree = repo.create_worktree("task")
    old_commit = commit_line(worktree, 2, "mine")
    repo.commit({"later": ""})
    run_sync(worktree)
    worktree.run_wtt("undo")
    assert worktree.run_git("rev-parse", "task") == old_commit
    assert not (worktree / "later").exists()


def test_synced_branch_is_cleaned_after_it_is_merged(repo):
    worktree = repo.create_worktree("task")
    commit_line(worktree, 2, "mine")
    repo.commit({"later": ""})
    run_sync(repo, "task")
    repo.run_wtt("merge", "task")
    assert not worktree.path.exists()


def test_sync_drops_commit_that_target_applied_and_then_changed(repo):
    worktree = repo.add_worktree("task")
    picked_commit = commit_line(worktree, 2, "picked")
    commit_line(worktree, 15, "own")
    repo.commit({"first": ""})
    repo.run_git("cherry-pick", picked_commit)
    commit_line(repo, 2, "changed again")
    assert run_sync(worktree) == {"task": "rebase"}
    assert list_subjects(repo, "main..task") == ["own"]


def test_sync_keeps_changes_made_in_a_merge_commit(repo):
    worktree = repo.add_worktree("task")
    worktree.commit({"own": ""})
    repo.commit({"first": ""})
    worktree.run_git("merge", "--no-commit", "main")
    worktree.commit({"resolution": ""})
    repo.commit({"second": ""})
    assert run_sync(worktree) == {"task": "merge"}
    assert (worktree / "resolution").exists()


def test_sync_fetch_uses_upstream_and_does_not_make_a_pull_request_trusted(repo, origin, tmp_path):
    repo.configure('[worktree]\nsetup = ["touch ../setup-ran"]\n')
    repo.run_git("push", "-q")
    repo.run_git("clone", "-q", origin, tmp_path / "other")
    other = Checkout(tmp_path / "other")
    other.commit({"foreign": ""})
    other.run_shell("git push -q origin HEAD:refs/pull/7/head; git reset -q --hard HEAD~")
    path = repo.run_json("new", "--pr", "7", status=None)["path"]
    other.commit({"upstream": ""})
    other.run_git("push", "-q")
    assert run_sync(repo, "--all", "--fetch", status=None) == {"pr-7": "merge"}
    assert (Checkout(path) / "upstream").exists()
    repo.run_wtt("new", "copy", "--base", "pr-7", status=None)
    assert not (tmp_path / "app-worktrees/setup-ran").exists()


def test_sync_signs_commits_if_configured(repo, home):
    repo.run(require_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", home / "key")
    worktree = repo.add_worktree("task")
    worktree.run_git("commit", "-q", "--allow-empty", "-m", "x", "--date=@86400 +0200")
    repo.commit({"later": ""})
    repo.run_shell("git config gpg.format ssh; git config user.signingkey ~/key")
    repo.run_git("config", "commit.gpgsign", "true")
    run_sync(worktree)
    assert "gpgsig" in worktree.run_git("cat-file", "commit", "HEAD")
    assert worktree.run_git("log", "-1", "--format=%ad", "--date=raw") == "86400 +0200"


def test_sync_updates_dependencies(repo):
    repo.configure("""
        [[worktree.dependencies]]
        path = "node_modules"
        inputs = ["lock"]
        install = "mkdir -p node_modules && cp lock node_modules/installed"
    """)
    repo.commit({"lock": "1\n", "node_modules/installed": "1\n"})
    worktree = repo.create_worktree("task")
    worktree.commit({"own": ""})
    repo.commit({"lock": "2\n"})
    run_sync(repo, "task")
    assert (worktree / "node_modules/installed").read_text() == "2\n"


def test_sync_checks_out_new_submodule_commit(repo, tmp_path):
    repo.run_git("config", "--global", "protocol.file.allow", "always")
    library = Checkout.init(tmp_path / "library")
    repo.run_git("submodule", "add", "-q", library, "lib")
    repo.commit()
    worktree = repo.add_worktree("task")
    worktree.run_git("submodule", "update", "-q", "--init")
    library.commit({"new": ""})
    repo.run_git("-C", "lib", "pull", "-q")
    repo.commit()
    run_sync(worktree)
    assert (worktree / "lib/new").exists()
    assert worktree.run_git("status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("args", "expected_code"),
    [
        (["task", "main"], "not-applicable"),
        (["task", "typo"], "unknown-worktree"),
        (["task", "--all"], "usage"),
        (["task", "--fetch"], "not-applicable"),
    ],
)
def test_sync_with_bad_arguments_changes_nothing(repo, args, expected_code):
    old_commit = repo.add_worktree("task").run_git("rev-parse", "HEAD")
    repo.commit()
    assert repo.run_json("sync", *args, status=None)["error"]["code"] == expected_code
    assert repo.run_git("rev-parse", "task") == old_commit


def run_sync_with_interleaved_script(worktree, tmp_path, git_arguments, script):
    """Run `script` in the worktree once, just before sync runs git with `git_arguments`."""
    wrapper = tmp_path / "wrapper/git"
    wrapper.parent.mkdir()
    wrapper.write_text(f"""#!/bin/sh
        PATH='{os.environ["PATH"]}'
        case "$*" in *"{git_arguments}"*)
            mkdir '{tmp_path}/once' 2>/dev/null && (cd '{worktree.path}'; {script}) </dev/null
        esac
        exec git "$@"
    """)
    wrapper.chmod(0o755)
    return run_sync(worktree, status=1, env={"PATH": f"{wrapper.parent}:{os.environ['PATH']}"})


@pytest.mark.parametrize("git_arguments", ["rebase --quiet", "update-ref -m"])
def test_sync_keeps_commit_made_meanwhile(repo, tmp_path, git_arguments):
    worktree = repo.add_worktree("task")
    worktree.commit({"own": ""}, "own")
    commit_line(repo, 2, "main")
    script = "touch mine; git add mine; git commit -qm mine"
    results = run_sync_with_interleaved_script(worktree, tmp_path, git_arguments, script)
    assert results == {"task": "in-use"}
    assert list_subjects(repo, "main..task") == ["own", "mine"]
    assert worktree.run_git("status", "--porcelain") == ""


@pytest.mark.parametrize(("script", "expected_content"), [("echo mine >f", "mine\n"), (": >f", "")])
def test_sync_keeps_file_saved_meanwhile(repo, tmp_path, script, expected_content):
    worktree = repo.add_worktree("task")
    old_commit = worktree.commit({"own": ""})
    repo.commit({"added": "", "f": "main\n"})
    results = run_sync_with_interleaved_script(worktree, tmp_path, "--no-recurse-sub", script)
    assert results == {"task": "in-use"}
    assert worktree.run_git("rev-parse", "HEAD") == old_commit
    assert worktree.run_git("status", "--porcelain") == "M f"
    assert (worktree / "f").read_text() == expected_content


def test_sync_keeps_file_saved_after_git_has_verified_it(repo):
    """The filter runs while git writes `a`, which is after it has verified `f`."""
    worktree = repo.add_worktree("task")
    old_commit = worktree.commit({"own": ""})
    repo.commit({"a": "new\n", "f": "main\n"})
    repo.write_files({".git/info/attributes": "a filter=save\n"})
    repo.run_git("config", "filter.save.smudge", "echo mine >>.env.link; cat")
    os.link(worktree / "f", worktree / ".env.link")  # Like a descriptor that an editor has open.
    assert run_sync(worktree, status=1) == {"task": "in-use"}
    assert worktree.run_git("rev-parse", "HEAD") == old_commit
    assert worktree.run_git("status", "--porcelain") == "M f"
    assert (worktree / "f").read_text().endswith("20\nmine\n")


@pytest.mark.parametrize("option", ["--ref-format=reftable", "--object-format=sha256"])
def test_sync_rebases_in_other_repository_formats(new_git, tmp_path, option):
    repo = Checkout.init(tmp_path / "other", option)
    worktree = repo.add_worktree("task")
    worktree.commit({"own": ""}, "own")
    repo.commit({"later": ""})
    assert run_sync(worktree) == {"task": "rebase"}
    assert list_subjects(repo, "task~2..task") == ["change", "own"]


def test_sync_runs_tracked_merge_driver_and_moves_no_other_branch(repo):
    repo.commit({".gitattributes": "f merge=both\n", "driver.sh": 'cat "$2" >>"$1"\n'})
    repo.run_git("config", "merge.both.driver", "sh driver.sh %A %B")
    repo.run_git("config", "rebase.updateRefs", "true")
    worktree = repo.add_worktree("task")
    commit = worktree.commit({"f": "task\n"})
    worktree.run_git("branch", "backup")
    repo.commit({"f": "main\n"})
    assert run_sync(worktree) == {"task": "rebase"}
    assert (worktree / "f").read_text() == "main\ntask\n"
    assert repo.run_git("rev-parse", "backup") == commit


def test_synced_commits_stay_trusted(repo):
    repo.configure('[worktree]\nsetup = ["touch .env.setup"]\n')
    worktree = repo.add_worktree("task")
    worktree.commit({"first": ""})
    worktree.commit({"second": ""})
    repo.commit({"later": ""})
    run_sync(worktree)
    assert (repo.create_worktree("copy", "--base", "task") / ".env.setup").exists()


def test_sync_runs_no_config_hook_in_temporary_checkout(new_git, repo, tmp_path):
    repo.add_worktree("task").commit({"own": ""})
    repo.commit({"later": ""})
    repo.run_git("config", "hook.log.command", f"touch '{tmp_path}/ran' #")
    for event in ("post-checkout", "prepare-commit-msg", "post-commit"):
        repo.run_git("config", "--add", "hook.log.event", event)
    assert run_sync(repo, "task") == {"task": "rebase"}
    assert not (tmp_path / "ran").exists()


def test_sync_deletes_temporary_checkout_of_killed_sync(repo):
    repo.add_worktree("task").commit({"shared": "task"})
    repo.commit({"shared": "main"})
    driver = "kill -KILL $(cat " + str(repo / ".git/pid") + "); false"
    repo.run_git("config", "merge.kill.driver", driver)
    (repo / ".git/info/attributes").write_text("shared merge=kill\n")
    repo.run_shell("sh -c 'echo $$ >.git/pid; exec wtt sync task' || true")
    assert list((repo / ".git").rglob("wtt-rebase*"))
    (repo / ".git/info/attributes").write_text("shared merge=union\n")
    assert run_sync(repo, "task") == {"task": "rebase"}
    assert not list((repo / ".git").rglob("wtt-rebase*"))


def test_sync_keeps_changes_of_merged_branch_that_target_reverted(repo):
    worktree = repo.add_worktree("task")
    worktree.commit({"own": "work"})
    repo.run_shell("git merge -q --no-ff --no-edit task; git revert --no-edit -m1 HEAD")
    assert run_sync(repo, "task", status=1) == {"task": "conflict"}
    repo.run_wtt("clean")
    assert (worktree / "own").read_text() == "work"


def test_merge_applies_removal_on_plain_stack_whose_base_was_split(repo):
    repo.add_worktree("base").commit({"feature": "one", "debug": "trace"})
    child = repo.add_worktree("child", "base")
    child.run_shell("git rm -q debug; git commit -qm 'Remove the trace'")
    repo.commit({"debug": "trace"})
    repo.commit({"feature": "one"})
    repo.run_wtt("merge", "child")
    assert (repo / "feature").exists()
    assert not (repo / "debug").exists()
