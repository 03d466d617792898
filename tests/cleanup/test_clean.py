import os
import shutil
import subprocess
import sys
import time

import pytest

from tests.cleanup.scenarios import (
    create_merged_worktree,
    get_keep_reasons,
    list_branches,
    read_files,
    read_snapshot,
    run_process_in,
)
from tests.support import BIN_DIRECTORY, Checkout
from worktree_tools.cleanup import removal
from worktree_tools.cleanup.policy import HistoryState, LocationState, RemovalCandidate, UsageState
from worktree_tools.cleanup.selection import clean_worktrees
from worktree_tools.process.inspection import identify_process
from worktree_tools.storage.sessions import Session, SessionStore
from worktree_tools.trash import transaction

pytestmark = pytest.mark.usefixtures("no_worker")


def test_clean_removes_merged_worktree_and_reports_keep_reasons(repo):
    done, new, busy = (
        create_merged_worktree(repo),
        repo.add_worktree("new"),
        repo.add_worktree("busy"),
    )
    busy.commit({"x": "x"})
    plan = repo.run_json("clean", "--dry-run")
    assert done.path.exists()
    report = repo.run_json("clean")
    for item in (plan, report):
        assert [(r["path"], r["branch"]) for r in item["removed"]] == [(str(done.path), "fix")]
    assert {k["branch"]: k["reason"] for k in report["kept"]} == {
        "new": "no-commits",
        "busy": "unmerged",
    }
    assert report["removed"][0]["message"] == "Removed fix and its worktree. Undo: wtt restore fix"
    assert not done.path.exists()
    assert new.path.exists()
    assert list_branches(repo) == ["busy", "main", "new"]
    assert str(done.path) not in repo.run_git("worktree", "list")
    assert [event["kind"] for event in repo.run_json("log")["events"]] == ["removal"]


KEEP_REASONS = {
    "echo x > new-file": "dirty",
    "echo x >> README": "dirty",
    "echo x > new; git add new; rm new": "dirty",
    "git config status.showUntrackedFiles no; echo x > new-file": "dirty",
    "git update-index --skip-worktree README; echo x >> README": "dirty",
    "git update-index --assume-unchanged README; echo x >> README": "dirty",
    "git update-index --assume-unchanged README; rm README": "dirty",
    "git update-index --skip-worktree --assume-unchanged README; echo x >> README": "dirty",
    "git update-index --assume-unchanged fix.txt; git update-index --split-index; "
    "echo x > fix.txt": "dirty",
    "git update-index --assume-unchanged --index-version 4 fix.txt; echo x > fix.txt": "dirty",
    "git commit -q --allow-empty -m more": "unmerged",
    "git switch -q --detach; echo x > x; git add x; git commit -qm x": "unmerged",
    "git worktree lock .": "locked",
    "git bisect start": "operation-in-progress",
    "touch $(git rev-parse --git-dir)/index.lock": "operation-in-progress",
    "git worktree add -q --detach node_modules/inner": "contains-worktree",
    "git branch -m release/1": "protected",
    "echo garbage > $(git rev-parse --git-dir)/index": "unknown",
    "rm .git; git init -q; git add -A; git commit -qm another": "unknown",
    "mv $PWD $PWD.unmounted": "missing",
}


@pytest.mark.parametrize("script", KEEP_REASONS)
def test_clean_keeps_worktree_with_expected_reason(repo, script):
    worktree = create_merged_worktree(repo)
    worktree.run_shell(script)
    before = list_branches(repo), repo.run_git("worktree", "list")
    assert KEEP_REASONS[script] in get_keep_reasons(repo).values()
    assert not clean_worktrees(read_snapshot(repo)).removed
    assert (list_branches(repo), repo.run_git("worktree", "list")) == before


@pytest.mark.parametrize(
    "script",
    ["git update-index --skip-worktree README", "git sparse-checkout set --no-cone /README"],
)
def test_clean_removes_worktree_with_index_flag_but_no_edit(repo, script):
    create_merged_worktree(repo).run_shell(script)
    assert [item.unique_items for item in clean_worktrees(read_snapshot(repo)).removed] == [()]


def test_clean_keeps_worktree_until_process_inside_exits(repo):
    worktree = create_merged_worktree(repo)
    (worktree / "deep").mkdir()
    sibling = create_merged_worktree(repo, "fi")
    with run_process_in(worktree / "deep") as process:
        [kept] = repo.run_json("clean")["kept"]
        assert (kept["reason"], kept["branch"]) == ("in-use", "fix")
        assert f"cat (process {process.pid})" in kept["detail"]
        assert repo.run_json("remove", "--force", "fix", status=1)["kept"][0]["reason"] == "in-use"
    assert not sibling.path.exists()
    assert len(repo.run_json("clean")["removed"]) == 1


def test_clean_keeps_worktree_until_session_ends(repo):
    worktree = create_merged_worktree(repo)
    with run_process_in(repo) as agent:
        store = SessionStore(read_snapshot(repo).database)
        session = Session(store, "s1", "Fix it", worktree.path, process=identify_process(agent.pid))
        store.add_session(session)
        assert get_keep_reasons(repo) == {"fix": "in-use"}
    assert get_keep_reasons(repo) == {"fix": None}


def test_clean_inside_worktree_reports_remedy(repo):
    worktree = create_merged_worktree(repo)
    assert "you are inside it; change to another directory and run `wtt clean`" in (
        worktree.run_wtt("clean").stdout
    )
    assert worktree.run_json("remove", ".", status=1)["error"]["code"] == "in-use"


@pytest.mark.parametrize("damage", ["echo garbage > state.db", "newer"])
def test_clean_with_unusable_database_removes_nothing(repo, damage):
    create_merged_worktree(repo)
    if damage == "newer":
        read_snapshot(repo).database.execute("PRAGMA user_version = 99")
    else:
        Checkout(repo / ".git/worktree-tools").run_shell(damage)
    assert [item["reason"] for item in repo.run_json("clean")["kept"]] == ["unknown"]


@pytest.mark.parametrize(
    ("module", "step", "removed"),
    [
        (removal, "build_inventory", False),
        (transaction, "protect_objects", False),
        (transaction, "recover_move", True),
    ],
)
def test_commit_during_removal_keeps_branch(repo, monkeypatch, module, step, removed):
    worktree, original, late = create_merged_worktree(repo), getattr(module, step), []

    def run_step_then_commit(*args, **options):
        result = original(*args, **options)
        if removed:
            late.append(repo.run_git("commit-tree", "-p", "fix", "-m", "late", "fix^{tree}"))
            repo.run_git("update-ref", "refs/heads/fix", late[0])
        else:
            late.append(worktree.commit({"late": "x"}))
        return result

    monkeypatch.setattr(module, step, run_step_then_commit)
    assert bool(clean_worktrees(read_snapshot(repo)).removed) == removed
    assert repo.run_git("rev-parse", "refs/heads/fix") == late[0]
    assert worktree.path.exists() != removed
    assert "locked" not in repo.run_git("worktree", "list")


def test_unmounted_worktree_keeps_registration_and_index(repo):
    away, _ = repo.add_worktree("away"), create_merged_worktree(repo)
    away.run_shell("echo x > staged; git add staged")
    os.rename(away, f"{away.path}.unmounted")
    assert len(repo.run_json("clean")["removed"]) == 1
    repo.run_wtt("remove", "--force", "away", status=1)
    os.rename(f"{away.path}.unmounted", away)
    assert away.run_git("status", "--porcelain") == "A  staged"


def test_clean_in_repository_copy_keeps_original_worktrees(repo, tmp_path):
    create_merged_worktree(repo)
    shutil.copytree(repo, tmp_path / "copy")
    assert get_keep_reasons(Checkout(tmp_path / "copy")) == {"fix": "unknown"}


def test_clean_and_remove_keep_main_checkout_and_target_worktree(repo, tmp_path):
    repo.run_git("switch", "-qc", "side")
    repo.commit({"side": "x"})
    target = Checkout(tmp_path / "target")
    repo.run_git("worktree", "add", "-q", target, "main")
    target.run_shell("git merge -q side; git commit -q --allow-empty -m own")
    outside = repo.add_worktree("outside")
    for prepare in ("true", "git bisect start; git checkout -q --detach"):
        target.run_shell(prepare)
        assert outside.run_json("clean", "--gone")["removed"] == []
        for name in (repo, target):
            kept = outside.run_json("remove", "--force", name, status=1)["kept"]
            assert kept[0]["reason"] == "protected"


def test_remove_keeps_branch_and_requires_force_for_unique_work(repo):
    worktree = repo.add_worktree("fix")
    tip = worktree.commit({"x": "x"})
    worktree.write_files({"draft": "x"})
    assert "wtt remove --force fix" in repo.run_wtt("remove", "fix", status=1).stderr
    assert (
        "the trash keeps draft. Undo: wtt restore fix" in repo.run_wtt("remove", "-f", "fix").stdout
    )
    assert repo.run_git("rev-parse", "fix") == tip
    loose = repo.add_worktree("loose")
    loose.run_shell("git switch -q --detach; git commit -q --allow-empty -m loose")
    assert repo.run_json("remove", loose, status=1)["kept"][0]["reason"] == "unmerged"
    assert repo.run_json("remove", "-f", loose)["removed"][0]["holds"] == [
        "commits that are not in main"
    ]


def test_clean_keeps_branch_checked_out_in_another_worktree(repo, tmp_path):
    create_merged_worktree(repo)
    repo.run_git("worktree", "add", "-qf", tmp_path / "twin", "fix")
    assert len(repo.run_json("clean")["removed"]) == 1
    assert "fix" in list_branches(repo)


def test_clean_with_fetch_and_gone_removes_squashed_and_closed_branches(repo, origin, tmp_path):
    for name in ("squashed", "closed", "open", "draft"):
        worktree = repo.add_worktree(name)
        worktree.commit({name: "x"})
        worktree.run_git("push", "-qu", "origin", name)
    worktree.write_files({"notes": "x"})
    repo.run_git("clone", "-q", origin, tmp_path / "server")
    Checkout(tmp_path / "server").run_shell(
        "git merge -q --squash origin/squashed; git commit -qm squash;"
        "git push -q origin main :squashed :closed :draft"
    )
    assert repo.run_json("clean", "--gone")["removed"] == []
    assert [item["branch"] for item in repo.run_json("clean", "--fetch")["removed"]] == ["squashed"]
    [closed] = repo.run_json("clean", "--gone")["removed"]
    assert (closed["branch"], closed["holds"]) == ("closed", ["commits that are not in main"])
    assert list_branches(repo) == ["draft", "main", "open"]
    assert "branch.closed" not in repo.run_git("config", "--list")
    repo.run_wtt("restore", "closed")
    assert repo.run_git("config", "branch.closed.merge") == "refs/heads/closed"


def test_clean_with_fetch_keeps_local_branches_of_mirror(repo, tmp_path):
    bare = Checkout(tmp_path / "mirror.git")
    repo.run_git("clone", "-q", "--mirror", repo, bare)
    bare.run_git("branch", "local-only")
    worktree = bare.add_worktree("fix")
    worktree.commit({"x": "x"})
    repo.commit({"x": "x"}, "squash")
    assert [item["branch"] for item in bare.run_json("clean", "--fetch")["removed"]] == ["fix"]
    assert list_branches(bare) == ["local-only", "main"]


def test_teardown_runs_before_removal_and_only_when_approved(repo, tmp_path):
    log = tmp_path / "torn"
    text = f"[worktree]\nteardown = ['cat fix.txt >> {log}; test -e {tmp_path}/allowed']\n"
    repo.commit({".worktree-tools.toml": text})
    worktree = create_merged_worktree(repo)
    assert get_keep_reasons(repo) == {"fix": "unknown"}
    assert "wtt trust" in repo.run_wtt("remove", "--force", "fix", status=1).stderr
    assert not log.exists()
    repo.run_wtt("trust")
    assert "teardown failed" in repo.run_json("clean")["kept"][0]["detail"]
    assert worktree.path.exists()
    (tmp_path / "allowed").touch()
    assert len(repo.run_json("clean")["removed"]) == 1
    assert log.read_text() == "fix\nfix\n"


def test_commit_during_teardown_keeps_worktree(repo):
    repo.configure("[worktree]\nteardown = ['git commit -q --allow-empty -m late']")
    create_merged_worktree(repo)
    assert [item["reason"] for item in repo.run_json("clean")["kept"]] == ["unmerged"]


def test_concurrent_cleans_remove_each_worktree_once(repo):
    for number in range(4):
        create_merged_worktree(repo, f"w{number}")
    runs = [
        subprocess.Popen(
            [BIN_DIRECTORY / "wtt", "clean"], cwd=repo, stdout=subprocess.PIPE, text=True
        )
        for _ in range(3)
    ]
    output = "".join(run.communicate()[0] for run in runs) + repo.run_wtt("clean").stdout
    assert [output.count(f"Removed w{number} ") for number in range(4)] == [1] * 4
    assert len(repo.run_json("trash")["entries"]) == 4


@pytest.mark.parametrize("name", ["a/b", "it's-$(x)", "café", "v1"])
def test_undo_command_restores_branch_with_special_characters(repo, name):
    repo.run_git("tag", "v1")
    worktree = create_merged_worktree(repo, name)
    [removed] = repo.run_json("clean")["removed"]
    assert list_branches(repo) == ["main"]
    repo.run_shell(removed["message"].partition("Undo: ")[2])
    assert worktree.run_git("symbolic-ref", "HEAD") == f"refs/heads/{name}"


@pytest.mark.parametrize("name", ["-x", os.fsdecode(b"caf\xe9")], ids=["dash", "latin-1"])
def test_printed_undo_command_restores_branch_that_is_not_a_plain_word(repo, name):
    worktree = create_merged_worktree(repo)
    repo.run_git("update-ref", f"refs/heads/{name}", "fix")
    worktree.run_git("symbolic-ref", "HEAD", f"refs/heads/{name}")
    repo.run_shell(repo.run_wtt("remove", worktree).stdout.partition("Undo: ")[2])
    assert worktree.run_git("symbolic-ref", "HEAD") == f"refs/heads/{name}"


def test_summary_of_unmerged_worktrees_does_not_import_psutil(repo):
    repo.add_worktree("open").commit({"x": "x"})
    probe = (
        "import sys; from worktree_tools.cleanup.evaluation import summarize_worktrees;"
        "from worktree_tools.repository import read_repository_snapshot;"
        "summarize_worktrees(read_repository_snapshot()); print('psutil' in sys.modules)"
    )
    assert repo.run(sys.executable, "-c", probe).stdout == "False\n"


def test_list_and_dry_run_write_no_worktree_metadata(repo):
    create_merged_worktree(repo)
    before = read_files(repo / ".git/worktrees")
    assert get_keep_reasons(repo) == {"fix": None}
    assert read_files(repo / ".git/worktrees") == before


@pytest.mark.parametrize("record", [LocationState, HistoryState, UsageState, RemovalCandidate])
def test_removal_state_has_no_default_fields(record):
    assert record._field_defaults == {}


def test_remove_with_several_names_removes_what_it_can(repo):
    first, dirty, second = map(repo.add_worktree, ("first", "dirty", "second"))
    dirty.write_files({"draft": "x"})
    assert repo.run_json("remove", "first", "typo", status=1)["error"]["code"] == "unknown-worktree"
    assert first.path.exists()
    report = repo.run_json("remove", "first", "dirty", second, "first", status=1)
    assert [item["branch"] for item in report["removed"]] == ["first", "second"]
    assert (report["kept"][0]["branch"], report["error"]["code"]) == ("dirty", "dirty")


def test_older_than_removes_idle_clean_worktrees_and_keeps_their_branches(repo):
    worktrees = {name: repo.add_worktree(name) for name in ("empty", "open", "dirty", "recent")}
    worktrees["open"].commit({"x": "x"})
    worktrees["dirty"].write_files({"draft": "x"})
    create_merged_worktree(repo)
    old_time = time.time() - 15 * 86400
    for name in ("empty", "open", "dirty"):
        for path in (repo / ".git/worktrees" / name).iterdir():
            os.utime(path, (old_time, old_time))
    assert len(repo.run_json("clean", "--dry-run", "--older-than", "3w")["removed"]) == 1
    report = repo.run_json("clean", "--older-than", "14d")
    assert sorted(item["branch"] for item in report["removed"]) == ["empty", "fix", "open"]
    assert {k["branch"]: k["reason"] for k in report["kept"]} == {
        "dirty": "dirty",
        "recent": "no-commits",
    }
    assert list_branches(repo) == ["dirty", "empty", "main", "open", "recent"]
    repo.run_wtt("restore", "open")
    assert repo.run_json("clean", "--older-than", "14d")["removed"] == []
    assert "as in 14d" in repo.run_wtt("clean", "--older-than", "14", status=2).stderr


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("true", None),
        ("git fetch -q", None),
        ("echo x >> README", "dirty"),
        ("git commit -q --allow-empty -m mine", "dirty"),
        ("git fetch -q; git switch -qd origin/main; git commit -q --allow-empty -m mine", "dirty"),
    ],
)
def test_submodule_behind_its_pin_is_not_a_change(repo, tmp_path, script, reason):
    library, allow_files = Checkout.init(tmp_path / "library"), ("-c", "protocol.file.allow=always")
    repo.run_git(*allow_files, "submodule", "add", "-q", library, "sub")
    repo.commit()
    worktree = create_merged_worktree(repo)
    worktree.run_git(*allow_files, "submodule", "update", "-q", "--init")
    library.commit({"newer": "x"})
    repo.run_shell("git -C sub pull -q; git commit -qam 'Move the pin'")
    worktree.run_git("merge", "-q", "main")
    Checkout(worktree / "sub").run_shell(script)
    assert get_keep_reasons(repo) == {"fix": reason}
    assert [item["holds"] for item in repo.run_json("clean")["removed"]] == ([] if reason else [[]])
