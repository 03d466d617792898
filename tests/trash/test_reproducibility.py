"""What the trash keeps of copied and installed files, and what a restore returns."""

import json
import os

import pytest

from tests.cleanup.scenarios import block_worker, read_files, read_snapshot
from tests.support import Checkout, require_program
from worktree_tools.cleanup.removal import remove_worktree
from worktree_tools.provision.reproducibility import is_directory_unmodified
from worktree_tools.trash.restore import restore_from_trash
from worktree_tools.trash.retention import list_restorable_entries, prune_trash

pytestmark = pytest.mark.usefixtures("no_worker")

COPIED_PATHS = ["node_modules", ".env", "data"]
EDITED_FILE = "node_modules/a/index.js"
NPM_INSTALL = "npm install --silent --no-audit --no-fund --prefer-offline"


@pytest.fixture
def worktree(repo):
    repo.commit({".gitignore": "node_modules/\n.env\ndata/\n"})
    repo.write_files({EDITED_FILE: "one", "node_modules/b/index.js": "b", "data/db": "rows"})
    repo.write_files({".env": "A=1\n", "../old/notes": "from long ago"})
    repo.configure(f'[worktree]\ncopy = {COPIED_PATHS}\nenv = {{ PORT = "{{port}}" }}')
    return repo.create_worktree("fix")


def remove_and_prune(repo, worktree):
    snapshot = read_snapshot(repo)
    assert not remove_worktree(snapshot, snapshot.resolve_worktree(str(worktree.path))).skipped
    prune_trash(read_snapshot(repo))
    assert not snapshot.paths.failure_log.exists()
    return list_restorable_entries(snapshot)[-1]


@pytest.mark.parametrize(
    ("script", "expected_items"),
    [
        ("true", []),
        ("mkdir node_modules/.cache; echo x > node_modules/.cache/x", []),
        (f"ln {EDITED_FILE} ../link; rm ../link", []),
        (f"rm {EDITED_FILE}", []),
        ("rm -r node_modules; cp -R ../../app/node_modules .", []),
        ("echo A=2 > ../../app/.env", []),
        (f"echo two > {EDITED_FILE}", [EDITED_FILE]),
        (f"echo two > {EDITED_FILE}; touch -d 2001-01-01 {EDITED_FILE}", [EDITED_FILE]),
        (f"echo two > {EDITED_FILE}; touch node_modules/.package-lock.json", [EDITED_FILE]),
        ("echo x > node_modules/a/patch.js", ["node_modules/a/patch.js"]),
        ("ln -s ../../../../old node_modules/a/link", ["node_modules/a/link"]),
        ("mv ../../old node_modules/a/", ["node_modules/a/old/"]),
        (
            "git init node_modules/a; touch node_modules/.package-lock.json",
            ["node_modules/a/.git/"],
        ),
        ("for n in $(seq 30); do echo x > node_modules/a/$n; done", ["part of node_modules/"]),
        ("echo B=2 >> .env", [".env"]),
        ("echo more >> data/db", ["data/"]),
        ("rm ../../app/data/db ../../app/.env", [".env", "data/"]),
    ],
)
def test_entry_keeps_only_unproven_paths(repo, worktree, script, expected_items):
    worktree.run_shell(script)
    before = read_files(worktree)
    entry = remove_and_prune(repo, worktree)
    assert list(entry.unique_items) == expected_items
    assert not (entry.files_directory / "node_modules/b").exists()
    assert restore_from_trash(read_snapshot(repo), None).setup.is_ready
    if expected_items:
        after = read_files(worktree)
        for files in (before, after):
            files.pop("node_modules/.package-lock.json", None)
        assert after == before


def test_edit_with_same_size_and_restored_mtime_is_kept(repo, worktree):
    file = worktree / EDITED_FILE
    before = file.stat()
    file.write_text("two")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert remove_and_prune(repo, worktree).unique_items == (EDITED_FILE,)


def test_edit_is_kept_when_setup_ran_with_clock_ahead(repo, worktree, tmp_path):
    shift = "import time; s, n = time.time, time.time_ns\n"
    shift += "time.time, time.time_ns = lambda: s() + 600, lambda: n() + 600 * 10**9\n"
    Checkout(tmp_path).write_files({"ahead/sitecustomize.py": shift})
    shifted = Checkout(repo.run_json("new", "a", env={"PYTHONPATH": f"{tmp_path}/ahead"})["path"])
    shifted.write_files({EDITED_FILE: "mine"})
    assert remove_and_prune(repo, shifted).unique_items == (EDITED_FILE,)


def test_restore_repeats_deletions_beside_replaced_package(repo, worktree):
    worktree.run_shell("cd node_modules; rm -r b; mkdir c; echo c > c/index.js")
    before = read_files(worktree)
    remove_and_prune(repo, worktree)
    restore_from_trash(read_snapshot(repo), None)
    assert read_files(worktree) == before
    assert (repo / "node_modules/b/index.js").exists()


def test_interrupted_restore_is_completed_by_setup_without_losing_later_edit(
    repo, worktree, monkeypatch
):
    worktree.write_files({EDITED_FILE: "before the removal"})
    remove_and_prune(repo, worktree)

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("worktree_tools.trash.restore.set_up_worktree", interrupt)
    with pytest.raises(KeyboardInterrupt):
        restore_from_trash(read_snapshot(repo), None)
    worktree.write_files({EDITED_FILE: "after the restore"})
    assert worktree.run_git("status", "--porcelain") == ""
    worktree.run_wtt("setup")
    assert (worktree / EDITED_FILE).read_text() == "before the removal"
    [displaced] = (worktree / "node_modules/a").glob("index.js.before-restore-*")
    assert displaced.read_text() == "after the restore"
    assert not (worktree / ".wtt-restore").exists()


def test_edit_is_restored_into_btrfs_snapshot(btrfs):
    repo = Checkout.init(btrfs / "app")
    repo.write_files({f"node_modules/a/{number}.js": "x" for number in range(1200)})
    with block_worker(repo):
        repo.create_worktree("first")
        repo.run_wtt("setup", "--wait")
        worktree = repo.create_worktree("fix")
        worktree.write_files({"node_modules/a/1.js": "mine", "node_modules/new/x/y.js": "mine"})
        before = read_files(worktree)
        entry = remove_and_prune(repo, worktree)
        assert entry.unique_items == ("node_modules/a/1.js", "node_modules/new/")
        repo.run_wtt("restore")
    assert read_files(worktree) == before


def test_npm_edits_and_unsaved_package_survive_later_installs(repo):
    require_program("npm")
    repo.write_files({"package.json": json.dumps({"name": "app", "private": True})})
    repo.run_shell(f"{NPM_INSTALL} -E is-number@6.0.0 isarray@2.0.5")
    repo.commit()
    worktree = repo.create_worktree("fix")
    worktree.run_shell(f"""
        npm ci --silent --no-audit --prefer-offline
        echo '// mine' >> node_modules/is-number/index.js
        {NPM_INSTALL} -E ms@2.1.3; echo '// mine' >> node_modules/ms/index.js
        {NPM_INSTALL} --no-save is-odd@0.1.0; git commit -qam ms
    """)
    before = read_files(worktree)
    entry = remove_and_prune(repo, worktree)
    assert "node_modules/is-number/index.js" in entry.unique_items
    assert not (entry.files_directory / "node_modules/is-number/README.md").exists()
    assert not (entry.files_directory / "node_modules/isarray").exists()
    assert restore_from_trash(read_snapshot(repo), None).setup.is_ready
    after = read_files(worktree)
    for files in (before, after):
        del files["node_modules/.package-lock.json"]
    assert after == before


@pytest.fixture
def python_worktree(repo):
    require_program("uv")
    repo.commit({"requirements.txt": "six\n"})
    repo.run_shell("uv venv -q; uv pip install -q --link-mode=copy -r requirements.txt")
    return repo.create_worktree("fix")


def test_relocated_virtualenv_has_nothing_unique(repo, python_worktree):
    python_worktree.run(".venv/bin/python", "-c", "import six")
    assert remove_and_prune(repo, python_worktree).unique_items == ()
    restore_from_trash(read_snapshot(repo), None)
    python_worktree.run(".venv/bin/python", "-c", "import six")


def test_copied_patch_is_kept_after_main_checkout_was_reinstalled(repo, worktree):
    repo.run_shell("cp -R node_modules ../new; rm -r node_modules; mv ../new node_modules")
    repo.write_files({EDITED_FILE: "without the patch"})
    snapshot = read_snapshot(worktree)
    assert not is_directory_unmodified(snapshot, snapshot.current_worktree, "node_modules")
    assert remove_and_prune(repo, worktree).unique_items == (EDITED_FILE,)
    restore_from_trash(read_snapshot(repo), None)
    assert (worktree / EDITED_FILE).read_text() == "one"


def test_token_in_activate_and_undeclared_package_are_restored(repo, python_worktree):
    python_worktree.run_shell(
        "echo 'export TOKEN=mine' >> .venv/bin/activate; uv pip install -q idna"
    )
    entry = remove_and_prune(repo, python_worktree)
    assert ".venv/bin/activate" in entry.unique_items
    assert not list(entry.files_directory.rglob("six.py"))
    restore_from_trash(read_snapshot(repo), None)
    script = ". .venv/bin/activate; python -c 'import idna, six'; echo $TOKEN"
    assert python_worktree.run_shell(script).stdout == "mine\n"


@pytest.mark.parametrize("is_source_built", [True, False])
def test_key_in_cargo_target_is_kept_without_build_output(repo, is_source_built):
    require_program("cargo")
    manifest = '[package]\nname = "app"\nversion = "1.0.0"\nedition = "2021"\n'
    repo.write_files(
        {"Cargo.toml": manifest, "src/main.rs": "fn main() {}", ".gitignore": "target/"}
    )
    repo.run("cargo", "build" if is_source_built else "generate-lockfile", "--offline")
    repo.commit()
    worktree = repo.create_worktree("fix")
    worktree.run("cargo", "build", "--offline")
    worktree.write_files({"target/deploy/key.json": "mine"})
    entry = remove_and_prune(repo, worktree)
    assert list(read_files(entry.files_directory)) == ["target/deploy/key.json"]
    restore_from_trash(read_snapshot(repo), None)
    assert (worktree / "target/deploy/key.json").read_text() == "mine"


def test_package_downgraded_by_hand_is_restored_at_that_version(repo, python_worktree):
    python_worktree.run_shell("uv pip install -q six==1.15.0")
    remove_and_prune(repo, python_worktree)
    restore_from_trash(read_snapshot(repo), None)
    assert python_worktree.run_shell("uv pip freeze").stdout == "six==1.15.0\n"


def test_package_that_setup_installed_is_not_unique(repo):
    require_program("npm")
    repo.write_files({"package.json": json.dumps({"name": "app", "private": True})})
    repo.run_shell(f"{NPM_INSTALL} -E is-number@6.0.0")
    repo.commit()
    worktree = repo.create_worktree("fix")
    worktree.run_shell(f"{NPM_INSTALL} -E --package-lock-only ms@2.1.3; git commit -qam ms")
    worktree.run_wtt("setup")
    assert (worktree / "node_modules/ms").exists()
    assert remove_and_prune(repo, worktree).unique_items == ()


def test_key_in_redirected_cargo_target_is_kept(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("CARGO_TARGET_DIR", str(tmp_path / "shared"))
    repo.run(require_program("cargo"), "init", "--vcs=none")
    repo.run("cargo", "generate-lockfile", "--offline")
    repo.commit()
    worktree = repo.create_worktree("fix")
    script = "cargo build --offline; echo mine > $CARGO_TARGET_DIR/key.json"
    repo.run_wtt("exec", "fix", "--", "sh", "-ec", script)
    [item] = remove_and_prune(repo, worktree).unique_items
    restore_from_trash(read_snapshot(repo), None)
    assert (worktree / item).read_text() == "mine\n"


def test_write_through_file_that_was_open_during_removal_is_kept(repo, worktree):
    with (worktree / EDITED_FILE).open("a") as file:
        remove_and_prune(repo, worktree)
        file.write(" and later")
    prune_trash(read_snapshot(repo))
    restore_from_trash(read_snapshot(repo), None)
    assert (worktree / EDITED_FILE).read_text() == "one and later"
