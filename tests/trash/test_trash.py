import json
import os
import shutil
import time
from pathlib import Path

import pytest

from tests.cleanup.scenarios import (
    block_worker,
    collect_garbage,
    create_merged_worktree,
    list_branches,
    read_files,
    read_snapshot,
)
from tests.support import BIN_DIRECTORY, Checkout, require_program, run_on_terminal, skip_or_fail
from worktree_tools.cleanup.removal import remove_worktree
from worktree_tools.trash import pruning
from worktree_tools.trash.entry import ENTRY_FORMAT, load_entries
from worktree_tools.trash.restore import restore_from_trash
from worktree_tools.trash.retention import list_restorable_entries, measure_trash_size, prune_trash

pytestmark = pytest.mark.usefixtures("no_worker")

FILE_URLS = ("-c", "protocol.file.allow=always")


def prune_after_days(repo, monkeypatch, days):
    now = time.time() + days * 86400
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: now)
        prune_trash(read_snapshot(repo))


def get_unique_items(repo):
    return {
        entry.name: list(entry.unique_items)
        for entry in list_restorable_entries(read_snapshot(repo))
    }


@pytest.fixture
def project(repo):
    repo.commit({".gitignore": "node_modules/\n.env\nlocal/\n*.db\n__pycache__/\n"})
    repo.write_files({".env": "KEY=1\n", "node_modules/left/index.js": "left\n"})
    return repo


def test_ignored_files_are_reported_kept_and_restored(any_git, project):
    worktree = create_merged_worktree(project, "fix", project.create_worktree("fix"))
    worktree.write_files(
        {".env": "KEY=mine\n", "local/notes": "n", "dev.db": "rows", "__pycache__/a": "x"}
    )
    Checkout.init(worktree / "local/clone")
    before = read_files(worktree, skip=["__pycache__"])
    assert "the trash keeps .env, dev.db, local/." in project.run_wtt("clean").stdout
    prune_trash(read_snapshot(project))
    [entry] = project.run_json("trash")["entries"]
    assert (entry["expires"], entry["size"] > 0) == (None, True)
    assert not {"node_modules", "__pycache__", ".git"} & set(os.listdir(entry["files"]))
    collect_garbage(project)
    restored = project.run_json("restore", "fix")
    assert (restored["path"], restored["branch"], restored["ready"]) == (
        str(worktree.path),
        "fix",
        True,
    )
    assert read_files(worktree) == before
    assert project.run_json("trash")["entries"] == []
    assert project.run_git("for-each-ref", "refs/worktree-tools-*") == ""


@pytest.mark.parametrize("removal", [["clean"], ["remove", "fix"]])
def test_restored_squashed_worktree_is_ready(project, removal):
    project.configure("[worktree]\nsetup = ['true']")
    worktree = project.create_worktree("fix")
    worktree.commit({"x": "x"})
    project.run_shell("git merge -q --squash fix; git commit -qm squash")
    project.run_wtt(*removal)
    project.run_wtt("setup", "--wait")
    assert project.run_json("restore")["ready"]
    assert (worktree / "node_modules/left/index.js").exists()


STATES = {
    "staged and unstaged": "echo 1 > a; git add a; echo 2 > a; git rm -q README; echo n > new",
    "staged and deleted": "mkdir d; echo only-staged > d/a; git add d; git write-tree; rm -r d",
    "intent to add": "echo x > a; git add -N a",
    "split index": "git update-index --split-index; echo 1 > a; git add a; echo 2 > a",
    "sparse index": "mkdir d e; echo x | tee d/a > e/a; git add d e; git commit -qm x; "
    "git sparse-checkout set --sparse-index d; echo staged > d/a; git add d; echo y > d/a",
    "conflict": "mkdir d; echo s > d/s; create_conflict; git merge side || git add d; "
    "git branch -D side",
    "resolved conflict": "create_conflict; git cherry-pick side || git add README; "
    "git branch -D side",
    "rebase with autostash": "create_conflict; echo w >> .gitignore; "
    "git rebase --autostash side || true",
    "dropped commit": "echo x > x; git add x; git commit -qm x; git reset -q --hard HEAD~",
    "own ref": "git update-ref refs/worktree/a $(git commit-tree -m mine HEAD^{tree})",
    "no commit yet": "git switch -q --orphan fresh; echo x > x; git add x",
}
CONFLICT_FUNCTION = """create_conflict() {
    git switch -qc side; echo side > README; git commit -qam side
    git switch -q fix; echo fix > README; git commit -qam fix
}
"""


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("options", [(), ("--ref-format=reftable",)], ids=["files", "reftable"])
def test_git_state_of_entry_survives_gc(request, tmp_path, state, options):
    if options:
        request.getfixturevalue("new_git")
    repo = Checkout.init(tmp_path / "other", *options)
    worktree = repo.add_worktree("fix")
    worktree.run_shell(CONFLICT_FUNCTION + STATES[state])
    query = "git status; git diff --cached; git diff; git ls-files -s; git reflog || true"
    query += "; git for-each-ref refs/worktree"
    before = worktree.run_shell(query).stdout, read_files(worktree)
    with block_worker(repo):
        assert (
            remove_worktree(
                read_snapshot(repo), read_snapshot(worktree).current_worktree, force=True
            ).skipped
            == []
        )
    repo.run_git("gc", "-q", "--prune=now")
    restore_from_trash(read_snapshot(repo), None)
    assert (worktree.run_shell(query).stdout, read_files(worktree)) == before
    worktree.run_shell("git fsck --no-dangling; git gc -q --prune=now")


def test_submodules_are_restored_when_git_directory_name_was_reused(project, tmp_path):
    inner, library = Checkout.init(tmp_path / "inner"), Checkout.init(tmp_path / "library")
    for parent, child in ((library, inner), (project, library)):
        parent.run_git(*FILE_URLS, "submodule", "add", "-q", child, "libs/sub")
        parent.commit()
    plain, worktree = create_merged_worktree(project, "plain"), create_merged_worktree(project)
    for item in (plain, worktree):
        item.run_git(*FILE_URLS, "submodule", "update", "-q", "--init", "--recursive")
    deep = Checkout(worktree / "libs/sub/libs/sub")
    deep.run_shell(
        "git switch -qc wip; git commit -q --allow-empty -m unpushed; git switch -qd HEAD~"
    )
    deep.write_files({".env": "mine"})
    project.run_wtt("clean")
    assert get_unique_items(project) == {
        "plain": [],
        "fix": ["libs/sub/libs/sub/.env", "commits in the submodule sub"],
    }
    collect_garbage(project)
    namesake = Checkout(tmp_path / "elsewhere" / "fix")
    project.run_git("worktree", "add", "-q", "-b", "namesake", namesake)
    project.run_wtt("restore", "fix")
    assert deep.run_git("log", "-1", "--format=%s", "wip") == "unpushed"
    assert deep.run_git("rev-parse", "--show-toplevel") == str(deep.path)
    assert worktree.run_git("status", "--porcelain", "-b") == "## fix"
    assert namesake.run_git("status", "--porcelain", "-b") == "## namesake"


def test_content_hidden_from_git_status_is_unique(repo):
    repo.run_git("config", "filter.strip.clean", "grep -v output")
    repo.commit({".gitattributes": "*.nb filter=strip\n", "src/a.nb": "code\n", "b.nb": "code\n"})
    worktree = create_merged_worktree(repo)
    worktree.run_shell("echo output >> src/a.nb; git add src; git init -q src")
    repo.run_wtt("clean")
    assert get_unique_items(repo) == {"fix": ["src/a.nb", "src/.git"]}


def test_self_ignoring_virtualenv_is_one_pending_directory(repo):
    worktree = create_merged_worktree(repo)
    worktree.run(require_program("uv"), "venv", "-q", "tools/env")
    repo.run_wtt("clean")
    [entry] = list_restorable_entries(read_snapshot(repo))
    assert (entry.unique_items, entry.pending_directories) == ((), ("tools/env",))


def test_entry_does_not_expire_after_its_merge_was_reset(project, monkeypatch):
    worktree = create_merged_worktree(project)
    tip = worktree.run_git("rev-parse", "HEAD")
    project.run_wtt("clean")
    assert project.run_json("trash")["entries"][0]["expires"]
    project.run_git("reset", "-q", "--hard", f"{tip}~")
    prune_after_days(project, monkeypatch, 31)
    [entry] = project.run_json("trash")["entries"]
    assert (entry["expires"], entry["holds"]) == (None, ["commits that no branch contains"])


def test_table_of_long_paths_fits_the_terminal(repo):
    worktree = repo.add_worktree("a-long-branch-name" * 4)
    worktree.write_files({f"{number}{'long' * 40}": "mine" for number in range(5)})
    repo.run_wtt("remove", "--force", worktree.path)
    output = run_on_terminal(
        BIN_DIRECTORY / "wtt", "trash", cwd=repo.path, env={"COLUMNS": "80", "NO_COLOR": "1"}
    )
    assert 40 < max(map(len, output.splitlines())) <= 80


def test_only_entries_without_unique_items_expire(project, monkeypatch):
    worktrees = {
        name: create_merged_worktree(project, name, project.create_worktree(name))
        for name in ("a", "env", "dep", "late")
    }
    worktrees["env"].write_files({".env": "mine"})
    worktrees["dep"].write_files({"node_modules/left/index.js": "patched by hand"})
    project.run_wtt("clean")
    entries = {entry.name: entry for entry in list_restorable_entries(read_snapshot(project))}
    prune_after_days(project, monkeypatch, 29)
    (entries["late"].files_directory / "README").write_text("edited in the trash")
    assert len(get_unique_items(project)) == 4
    prune_after_days(project, monkeypatch, 31)
    assert get_unique_items(project) == {
        "env": [".env"],
        "dep": ["node_modules/left/index.js"],
        "late": ["README"],
    }
    assert not entries["a"].storage_directory.exists()
    assert len(project.run_git("for-each-ref", "refs/worktree-tools-*").splitlines()) == 3
    project.run_wtt("restore", "dep")
    assert (worktrees["dep"] / "node_modules/left/index.js").read_text() == "patched by hand"


def test_empty_deletes_record_when_root_was_deleted(repo):
    create_merged_worktree(repo)
    repo.run_wtt("clean")
    shutil.rmtree(read_snapshot(repo).worktree_root)
    assert "Deleted only the record of fix" in repo.run_wtt("trash", "--empty").stdout
    assert load_entries(read_snapshot(repo)) == []


def test_empty_deletes_files_and_refs(project):
    create_merged_worktree(project).run_shell(
        "mkdir -p local/ro; echo x > local/ro/x; chmod 500 local/ro"
    )
    project.run_wtt("clean")
    assert measure_trash_size(read_snapshot(project)) > 0
    assert "local/" in project.run_wtt("trash").stdout
    assert project.run_wtt("trash", "--empty").stdout == "Deleted fix permanently.\n"
    assert os.listdir(read_snapshot(project).root_paths.trash_directory) == []
    assert project.run_git("for-each-ref", "refs/worktree-tools-*") == ""
    assert project.run_json("restore", status=1)["error"]["code"] == "not-in-trash"


@pytest.mark.parametrize(
    ("occupy_script", "release_script", "code"),
    [
        ("mkdir $W; touch $W/x", "rm $W/x", "path-taken"),
        ("git worktree add -qd $W; rm -r $W", "git worktree prune", "path-taken"),
        ("git branch fix main", "git branch -m fix other", "branch-taken"),
        ("git switch -qc fix main^2", "git switch -q main", "branch-taken"),
        ("git branch fix/next", "git branch -qD fix/next", "branch-taken"),
    ],
)
def test_restore_refuses_while_path_or_branch_is_in_use(repo, occupy_script, release_script, code):
    worktree = create_merged_worktree(repo)
    repo.run_wtt("clean")
    repo.run_shell(occupy_script, env={"W": str(worktree.path)})
    before = list_branches(repo)
    assert repo.run_json("restore", "fix", status=1)["error"]["code"] == code
    assert list_branches(repo) == before
    repo.run_shell(release_script, env={"W": str(worktree.path)})
    assert repo.run_wtt("restore", "fix").stdout == f"{worktree.path}\n"


def test_restore_selects_newest_entry_by_name_and_any_by_id(repo):
    worktree = repo.add_worktree("fix")
    for text in ("first", "second"):
        worktree.write_files({"draft": text})
        repo.run_wtt("remove", "-f", "fix")
        repo.run_git("worktree", "add", "-q", worktree, "fix")
    first = repo.run_json("trash")["entries"][0]["id"]
    repo.run_git("worktree", "remove", worktree)
    for name, text in (("fix", "second"), (first, "first")):
        repo.run_wtt("restore", name)
        assert (worktree / "draft").read_text() == text
        repo.run_wtt("remove", "-f", "fix")


NEW_ROOT = "printf '[worktree]\\nroot = \"../new\"\\n' > top/app/.git/worktree-tools/config.toml"


@pytest.mark.parametrize(
    ("move", "main", "path"),
    [
        ("rm -r top/app/.git/worktree-tools", "top/app", "top/app-worktrees/fix"),
        ("mv top moved", "moved/app", "moved/app-worktrees/fix"),
        ("mv top/app renamed", "renamed", "top/app-worktrees/fix"),
        ("mv top/app top/b; mv top/app-worktrees top/b-worktrees", "top/b", "top/b-worktrees/fix"),
        (NEW_ROOT, "top/app", "top/app-worktrees/fix"),
        (f"{NEW_ROOT}; mv top/app-worktrees top/new", "top/app", "top/new/fix"),
        ("cp -Rp top copy", "copy/app", "copy/app-worktrees/fix"),
    ],
)
def test_entry_is_restorable_after_repository_or_root_moves(tmp_path, move, main, path):
    repo = Checkout.init(tmp_path / "top/app")
    create_merged_worktree(repo).write_files({".env": "mine"})
    with block_worker(repo):
        repo.run_wtt("clean")
    Checkout(tmp_path).run_shell(move)
    repo, worktree = Checkout(tmp_path / main), Checkout(tmp_path / path)
    assert [entry["holds"] for entry in repo.run_json("trash")["entries"]] == [[".env"]]
    assert repo.run_json("restore", "fix")["path"] == str(worktree.path)
    assert (worktree / ".env").read_text() == "mine"
    assert worktree.run_git("status", "--porcelain", "-b") == "## fix"


def test_empty_in_repository_copy_keeps_original_trash(repo, tmp_path):
    worktree = create_merged_worktree(repo)
    worktree.write_files({".env": "mine"})
    repo.run_wtt("clean")
    shutil.copytree(repo, tmp_path / "copy")
    Checkout(tmp_path / "copy").run_wtt("trash", "--empty")
    repo.run_wtt("restore")
    assert (worktree / ".env").read_text() == "mine"


@pytest.mark.parametrize(
    "text", [json.dumps({"format": ENTRY_FORMAT.version + 1}), "{", '{"format": 1}']
)
def test_entry_with_unreadable_record_is_never_deleted(repo, monkeypatch, text):
    create_merged_worktree(repo)
    repo.run_wtt("clean")
    [entry] = list_restorable_entries(read_snapshot(repo))
    (entry.record_directory / "entry.json").write_text(text)
    prune_after_days(repo, monkeypatch, 99)
    assert "Left alone" in repo.run_wtt("trash", "--empty").stderr
    assert repo.run_json("restore", status=1)["error"]["code"] == "trash-unreadable"
    assert (entry.files_directory / "README").exists()


def test_removal_on_another_file_system_is_a_rename(repo, xfs):
    if xfs.stat().st_dev == repo.path.stat().st_dev:
        skip_or_fail("needs a second file system")
    worktree = Checkout(xfs / "fix")
    repo.run_git("worktree", "add", "-q", "-b", "fix", worktree)
    create_merged_worktree(repo, "fix", worktree).write_files({".env": "mine"})
    inode = (worktree / ".env").stat().st_ino
    repo.run_wtt("clean")
    files = Path(repo.run_json("trash")["entries"][0]["files"])
    assert (files.is_relative_to(xfs / ".wtt"), (files / ".env").stat().st_ino) == (True, inode)
    assert (xfs / ".wtt").stat().st_mode & 0o077 == 0
    (xfs / ".wtt").rename(xfs / "unmounted")
    assert repo.run_json("restore", status=1)["error"]["code"] == "trash-missing"
    assert "unavailable" in repo.run_wtt("trash").stdout
    prune_trash(read_snapshot(repo))
    (xfs / "unmounted").rename(xfs / ".wtt")
    repo.run_wtt("restore")
    assert (worktree / ".env").read_text() == "mine"


@pytest.mark.parametrize("step", ["is_dependency_path", "purge_entry", "scan_entry_files"])
def test_restore_during_pruning_does_not_block_or_lose_files(project, monkeypatch, step):
    worktree = create_merged_worktree(project, "fix", project.create_worktree("fix"))
    before = read_files(worktree)
    project.run_wtt("clean")
    original = getattr(pruning, step)

    def run_step_with_restore(*args):
        """Restore in another process, which could not finish if the pruner held a lock here."""
        monkeypatch.setattr(pruning, step, original)
        result = None if step == "purge_entry" else original(*args)
        assert project.run_json("restore")["ready"]
        return result or original(*args)

    monkeypatch.setattr(pruning, step, run_step_with_restore)
    prune_trash(read_snapshot(project))
    assert read_files(worktree) == before
    assert load_entries(read_snapshot(project)) == []
