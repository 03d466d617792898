"""Hand edits survive the installs and scripts that the hooks run."""

from tests.cleanup.scenarios import get_unprivileged_wtt
from tests.provision.results import is_ready, read_version, set_scripts
from tests.snapshots.commands import run_command
from tests.support import Checkout


def upgrade_left(repo):
    repo.run("npm", "install", "--save-exact", "left@2.0.0")
    repo.commit()


def read_backups(worktree):
    directories = worktree.path.glob(".wtt-backup/*/")
    files = ((d, path) for d in directories for path in d.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_text() for directory, path in files}


def test_update_keeps_added_packages_and_backs_up_overwritten_edits(npm_app):
    npm_app.run_wtt("install")
    worktree = npm_app.create_worktree("fix")
    worktree.run("npm", "install", "--no-save", "extra", "@scope/tool")
    worktree.write_files({"node_modules/left/index.js": "edit", "node_modules/deep/notes": "kept"})
    upgrade_left(npm_app)
    assert ".wtt-backup" in worktree.run("git", "merge", "main").stderr
    assert (read_version(worktree), read_version(worktree, "extra")) == ("2.0.0", "1.0.0")
    assert (worktree / "node_modules/.bin/tool").exists()
    assert (worktree / "node_modules/deep/notes").read_text() == "kept"
    assert read_backups(worktree) == {"node_modules/left/index.js": "edit"}
    assert is_ready(npm_app, "fix")
    assert worktree.run_git("status", "--porcelain") == ""


def test_script_output_is_backed_up_only_where_it_was_edited(npm_app):
    paths = ["node_modules/generated", "node_modules/edited", ".env.a", ".env.edited", "tracked"]
    script = f"cat schema | tee {' '.join(paths)}"
    set_scripts(npm_app, {"postinstall": script}, {"schema": "1", "tracked": "1"})
    npm_app.run_wtt("install")
    worktree = npm_app.create_worktree("fix")
    edits = dict.fromkeys(["node_modules/edited", ".env.edited", "tracked"], "edit")
    worktree.write_files(edits)
    npm_app.commit({"schema": "2"})
    worktree.run_git("merge", "main")
    assert {(worktree / path).read_text() for path in paths} == {"2"}
    assert read_backups(worktree) == edits


def test_no_install_runs_if_the_backup_fails(custom_app):
    worktree = custom_app.create_worktree("fix")
    worktree.write_files({"deps/version": "edit", "deps.txt": "2"})
    custom_app.run_shell("cd .git; rm -rf worktree-tools-snapshots; touch worktree-tools-snapshots")
    result = worktree.run_json("setup")
    assert not result["ready"]
    assert "could not be backed up" in result["findings"][0]["message"]
    assert (worktree / "deps/version").read_text() == "edit"


def test_backup_is_restored_with_a_removed_worktree(custom_app):
    worktree = custom_app.create_worktree("fix")
    worktree.commit({"deps.txt": "2"})
    worktree.write_files({"deps/version": "edit"})
    assert [finding["code"] for finding in worktree.run_json("setup")["findings"]] == ["backed-up"]
    custom_app.run_wtt("remove", "--force", "fix")
    custom_app.run_wtt("setup", "--wait")
    custom_app.run_wtt("restore", "fix")
    assert read_backups(worktree) == {"deps/version": "edit"}


def test_script_that_overwrites_or_deletes_local_files_leaves_a_backup(npm_app, tmp_path):
    library = Checkout.init(tmp_path / "library")
    npm_app.run_git("-c", "protocol.file.allow=always", "submodule", "add", library, "library")
    npm_app.commit({".gitignore": "node_modules/\n.env*\nout/\n", "settings": "", "run.sh": ""})
    set_scripts(npm_app, {"postinstall": "sh run.sh"}, {})
    npm_app.write_files({".env.copied": "from the main checkout"})
    npm_app.run_wtt("install")
    worktree = npm_app.create_worktree("fix")
    worktree.run_git("-c", "protocol.file.allow=always", "submodule", "update", "--init")
    worktree.run_git("update-index", "--skip-worktree", "settings")
    overwritten_paths = ["notes", "new/notes", ".env.local", "settings", "library/notes"]
    overwritten_paths.append("tool/node_modules/left/index.js")
    lost_files = {path: f"my {path}" for path in (*overwritten_paths, "out/deleted")}
    worktree.write_files(lost_files | {"kept": "mine", "out/kept": "mine"})
    worktree.run_git("init", "out")
    npm_app.commit(
        {"run.sh": f"rm out/deleted; echo new | tee .env.copied {' '.join(overwritten_paths)}"}
    )
    assert ".wtt-backup" in worktree.run("git", "merge", "main").stderr
    assert read_backups(worktree) == lost_files
    assert {(worktree / path).read_text() for path in overwritten_paths} == {"new\n"}


def test_setup_command_backs_up_local_file_but_not_its_own_output(repo):
    repo.commit({"input": "1", ".gitignore": "out/\n"})
    repo.configure(
        '[worktree]\nsetup = ["mkdir -p out; cp input out/a; cp input out/$(cat input)"]'
    )
    worktree = repo.create_worktree("fix")
    worktree.commit({"input": "2"})
    worktree.write_files({"out/2": "mine"})
    assert worktree.run_json("setup", "--rerun")["ready"]
    assert (worktree / "out/a").read_text() == "2"
    assert read_backups(worktree) == {"out/2": "mine"}


def test_unreadable_directory_does_not_prevent_backup_of_its_siblings(repo):
    repo.configure('[worktree]\nsetup = ["rm -f data/notes"]')
    worktree = repo.create_worktree("fix")
    worktree.write_files({"data/notes": "mine", "data/volume/rows": "", "data/secret": ""})
    worktree.run("chmod", "0", "data/volume", "data/secret")
    worktree.run(*get_unprivileged_wtt(), "setup", "--rerun")
    assert read_backups(worktree) == {"data/notes": "mine"}


def test_rebuilt_output_is_kept_once_and_undo_restores_only_the_lost_files(repo):
    repo.commit({".gitignore": "out/\n"})
    repo.configure('[worktree]\nsetup = ["mkdir -p out; echo setup > out/a"]')
    worktree = repo.create_worktree("fix")
    for version in "123":
        worktree.write_files({"out/a": version})
        [finding] = worktree.run_json("setup", "--rerun")["findings"]
    assert list(worktree.path.glob(".wtt-backup/*/")) == [worktree / finding["path"]]
    assert read_backups(worktree) == {"out/a": "3"}
    worktree.write_files({"later": "mine"})
    worktree.run_wtt(*finding["message"].split("`")[1].split()[1:])
    assert [(worktree / path).read_text() for path in ("out/a", "later")] == ["3", "mine"]


def test_files_over_the_checkpoint_limits_are_backed_up_only_if_they_are_lost(repo):
    command = "echo new > large; rm -rf data; head -c 51M /dev/zero > output"
    repo.configure(f'[worktree]\nsetup = ["{command}"]')
    repo.commit({".gitignore": "data/\noutput\n"})
    worktree = repo.create_worktree("fix")
    worktree.run_shell(
        "truncate -s 51M large untouched; mkdir data; cd data; seq 5100 | xargs touch"
    )
    worktree.run_wtt("setup", "--rerun")
    (directory,) = worktree.path.glob(".wtt-backup/*/")
    assert sorted(path.name for path in directory.iterdir()) == ["data", "large"]
    assert (directory / "large").stat().st_size == 51 << 20
    assert len(list((directory / "data").iterdir())) == 5100


def test_undo_reinstalls_the_dependencies_of_the_main_checkout(npm_app):
    npm_app.run_wtt("install")
    run_command(npm_app, "git clean -qfdx")
    assert npm_app.run_json("undo")["unrestored"] == []
    assert read_version(npm_app) == "1.0.0"
    assert npm_app.run_git("status", "--porcelain") == ""


def test_backup_that_does_not_fit_the_disk_runs_no_command_and_leaves_no_copy(repo, small_disk):
    small_disk("80m")
    repo.configure('[worktree]\nsetup = ["rm -f large"]')
    worktree = repo.create_worktree("fix")
    worktree.run_shell("head -c 51M /dev/urandom > large")
    assert not worktree.run_json("setup", "--rerun", status=None)["ready"]
    assert (worktree / "large").exists()
    assert not list(worktree.path.glob(".wtt-backup/*/"))
