import json
import os
import resource
import signal
import sys

import pytest

from tests.filetree.tree_generators import generate_packages, read_tree_state
from tests.provision.results import get_finding_codes, is_ready, list_provisioned_paths
from tests.support import Checkout, run_program


def test_setup_without_config_copies_dependencies_and_env_files_at_any_depth(app):
    app.commit({"web/index.js": "", ".gitignore": "node_modules/\n.env\n.env.*\ndist/\n"})
    app.write_files(
        dict.fromkeys(["web/node_modules/a/i.js", "web/.env.local", "dist/out.js"], "x")
    )
    app.write_files({".env.production": "x", ".env.prod": "x", "gone/node_modules/a": "x"})
    result = app.run_json("new", "fix")
    assert list_provisioned_paths(result) == [
        ".env",
        "node_modules",
        "web/.env.local",
        "web/node_modules",
    ]
    assert result["ready"]
    assert get_finding_codes(result) == {".env.prod": "skipped", ".env.production": "skipped"}
    worktree = Checkout(result["path"])
    assert read_tree_state(worktree / "node_modules") == read_tree_state(app / "node_modules")
    assert worktree.run_git("status", "--porcelain") == ""


def test_skipped_production_env_file_is_printed_only_by_setup_and_can_be_included(app):
    app.write_files({".env.production": "x"})
    app.run_wtt("install")
    assert ".env.production" not in app.run("git", "worktree", "add", "../fix").stderr
    assert ".env.production was not copied" in app.run_wtt("setup", "fix").stderr
    app.commit({".worktreeinclude": ".env.production\n"})
    result = app.run_json("setup", "fix")
    assert (".env.production" in list_provisioned_paths(result), result["findings"]) == (True, [])


def test_finding_for_skipped_path_names_its_config_key(app):
    app.configure('[worktree]\ncopy = ["nothing", "README", "notes.txt", ".env"]\nlink = ["*.txt"]')
    app.write_files({"notes.txt": "not ignored"})
    result = app.run_json("new", "fix")
    assert {(f["path"], f["code"], f["key"]) for f in result["findings"]} == {
        ("nothing", "absent", "worktree.copy"),
        ("README", "tracked", "worktree.copy"),
        ("notes.txt", "not-ignored", "worktree.link"),
    }
    assert list_provisioned_paths(result) == [".env"]
    assert result["ready"]


def test_env_file_that_branch_does_not_ignore_is_not_copied(app):
    app.run_shell(
        "git switch -c careless; echo node_modules > .gitignore; git commit -am x; git switch -"
    )
    result = app.run_json("new", "careless")
    assert get_finding_codes(result) == {".env": "not-ignored"}
    assert not os.path.exists(f"{result['path']}/.env")


def test_recursive_glob_skips_dependency_directories(app):
    app.commit({"a/b/code": "", ".gitignore": "node_modules/\n*.pem\n.env\n"})
    app.write_files({"a/b/key.pem": "k", "top.pem": "k", "node_modules/x/test.pem": "k"})
    app.configure('[worktree]\ncopy = ["**/*.pem"]')
    assert list_provisioned_paths(app.run_json("new", "fix")) == ["a/b/key.pem", "top.pem"]


@pytest.mark.parametrize("encode_text", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_worktreeinclude_copies_only_matching_ignored_paths(app, encode_text):
    rules = "sécrets/\n*.key\ndata/*\n!data/huge\nuntracked.txt\n"
    ignore = "node_modules/\n.env\nsécrets/\ncerts/\ndata/\n"
    app.commit({".worktreeinclude": encode_text(rules), ".gitignore": ignore})
    names = ["sécrets/a", "certs/a.key", "certs/a.csr", "data/small", "data/huge", "untracked.txt"]
    app.write_files(dict.fromkeys([*names, "node_modules/x/b.key"], "x"))
    worktree = app.create_worktree("fix")
    assert [name for name in names if (worktree / name).exists()] == [
        "sécrets/a",
        "certs/a.key",
        "data/small",
    ]


def test_linked_path_is_reported_as_shared_and_cannot_be_staged(app):
    app.configure('[worktree]\nlink = ["node_modules"]')
    result = app.run_json("new", "fix")
    worktree = Checkout(result["path"])
    assert get_finding_codes(result) == {"node_modules": "shared-link"}
    assert result["ready"]
    assert (worktree / "node_modules").resolve() == app / "node_modules"
    worktree.run_git("add", "-A")
    assert worktree.run_git("status", "--porcelain") == ""


def test_symlinks_in_copied_dependencies_do_not_resolve_into_source(app, tmp_path):
    (app / "node_modules/absolute").symlink_to(app / "README")
    (app / "node_modules/workspace").symlink_to("../README")
    (tmp_path / "library").write_text("outside")
    (app / "node_modules/neighbour").symlink_to("../../library")
    worktree = app.create_worktree("fix")
    assert (worktree / "node_modules/absolute").resolve() == worktree / "README"
    assert os.readlink(worktree / "node_modules/workspace") == "../README"
    assert (worktree / "node_modules/neighbour").read_text() == "outside"


def test_env_symlink_to_outside_file_becomes_regular_file(app, tmp_path):
    (app / ".env").rename(tmp_path / "secrets")
    (app / ".env").symlink_to("../secrets")
    worktree = app.create_worktree("fix")
    assert not (worktree / ".env").is_symlink()
    assert (worktree / ".env").read_text() == "SECRET=1\n"


def test_setup_does_not_write_through_tracked_symlink(app, tmp_path):
    (tmp_path / "outside").mkdir()
    app.run_shell(
        f"git switch -qc odd; ln -s {tmp_path}/outside web; git add web; git commit -qm x"
    )
    app.run_git("switch", "main")
    app.write_files({"web/.env": "SECRET=2"})
    app.create_worktree("odd")
    assert os.listdir(tmp_path / "outside") == []


def test_worktree_root_named_in_copy_is_not_copied(app):
    app.commit({".gitignore": "node_modules/\n.env\n.trees/\n"})
    app.configure('[worktree]\nroot = ".trees"\ncopy = [".trees", "**/node_modules"]')
    first = app.create_worktree("one")
    result = app.run_json("new", "two")
    assert first.path == app / ".trees/one"
    assert list_provisioned_paths(result) == ["node_modules"]
    assert not (app / ".trees/two/.trees").exists()


def test_setup_keeps_existing_file_and_reports_it(app):
    worktree = app.add_worktree("fix")
    worktree.write_files({".env": "EDITED=1\n"})
    assert not is_ready(app, "fix")
    result = worktree.run_json("setup")
    assert get_finding_codes(result) == {".env": "already-present"}
    assert (worktree / ".env").read_text() == "EDITED=1\n"
    assert is_ready(app, "fix")
    assert app.run_json("setup", "fix") == result


def test_worktree_with_deleted_dependencies_is_not_ready_until_setup(app):
    worktree = app.create_worktree("fix")
    worktree.run_shell("rm -r node_modules")
    assert not is_ready(app, "fix")
    assert list_provisioned_paths(app.run_json("setup", worktree)) == [".env", "node_modules"]
    assert is_ready(app, "fix")


def test_setup_resumes_at_failed_command_without_repeating_passed_ones(app):
    app.configure(
        """
        [worktree]
        setup = ["cat .env >> ../ran", "echo no database; test -e ../database"]
        """
    )
    result = app.run_json("new", "fix")
    worktree = Checkout(result["path"])
    (finding,) = result["findings"]
    assert (result["ready"], finding["code"]) == (False, "setup-failed")
    assert f"wtt setup {worktree.path}" in finding["message"]
    (log,) = (p for p in app.path.glob(".git/*/logs/*") if "no database" in p.read_text())
    assert str(log) in finding["message"]
    assert "no database\n" in log.read_text()
    assert not is_ready(app, "fix")
    worktree.run_shell("touch ../database")
    assert worktree.run_json("setup")["ready"]
    assert worktree.run_json("setup")["ready"]
    assert (worktree / "../ran").read_text() == "SECRET=1\n"


def test_unapproved_setup_command_runs_only_after_trust(app):
    app.commit({".worktree-tools.toml": '[worktree]\nsetup = ["touch ran"]'})
    result = app.run_json("new", "fix")
    worktree = Checkout(result["path"])
    assert (result["ready"], get_finding_codes(result)) == (False, {None: "untrusted"})
    assert not (worktree / "ran").exists()
    assert "touch ran" in app.run_wtt("trust").stdout
    assert not is_ready(app, "fix")
    assert worktree.run_json("setup")["ready"]
    assert (worktree / "ran").exists()


def test_command_environment_is_redirected_and_has_no_git_variables(app):
    app.configure('[worktree]\nsetup = ["env > ../env"]')
    env = {
        "PATH": f"{app / 'node_modules/.bin'}:{os.environ['PATH']}",
        "VIRTUAL_ENV": str(app / ".venv"),
        "GIT_DIR": str(app / ".git"),
        "GITHEAD_abc": "x",
    }
    worktree = Checkout(app.run_json("new", "a/b", env=env)["path"])
    environment = dict(
        line.partition("=")[::2] for line in (worktree / "../env").read_text().split("\n")
    )
    assert environment["PATH"].startswith(f"{worktree / 'node_modules/.bin'}:")
    assert environment["VIRTUAL_ENV"] == str(worktree / ".venv")
    assert (environment["WTT_BRANCH"], environment["WTT_SLUG"]) == ("a/b", "a-b")
    assert (environment["WTT_PATH"], environment["WTT_SOURCE"]) == (
        str(worktree.path),
        str(app.path),
    )
    assert not {*run_program("git", "rev-parse", "--local-env-vars", cwd=app).stdout.split()} & {
        *environment
    }
    assert "GITHEAD_abc" not in environment


def test_ports_and_slugs_are_unique_and_survive_setup(app):
    worktrees = [app, app.create_worktree("a/b"), app.create_worktree("a-b")]
    variables = [worktree.run_json("env") for worktree in worktrees]
    ports = sorted(int(values["WTT_PORT"]) for values in variables)
    assert min(ports[1] - ports[0], ports[2] - ports[1]) >= 10
    assert len({values["WTT_SLUG"] for values in variables}) == 3
    worktrees[1].run_wtt("setup")
    printed_port = worktrees[1].run_shell('eval "$(wtt env)"; echo "$WTT_PORT"').stdout
    assert printed_port.strip() == variables[1]["WTT_PORT"]


@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_env_templates_change_only_their_own_assignments(app, bom, newline):
    original = (
        f'{bom}PORT=3000{newline}# café{newline}KEY="two{newline}PORT=lines"{newline}export DB=old'
    )
    (app / ".env").write_bytes(original.encode())
    app.configure('[worktree]\nenv = { PORT = "{port}", DB = "app {slug}", API = "{port+1}" }')
    worktree = app.create_worktree("fix")
    port = int(worktree.run_json("env")["WTT_PORT"])
    assert (worktree / ".env").read_bytes().decode() == (
        f'{bom}PORT={port}{newline}# café{newline}KEY="two{newline}PORT=lines"{newline}'
        f"export DB='app fix'{newline}API={port + 1}{newline}"
    )
    assert (app / ".env").read_bytes() == original.encode()


def test_edited_env_value_naming_source_is_reported(app):
    app.create_worktree("fix").write_files(
        {".env": f"DATA={app.path}/data\n# {app.path}\nOTHER={app.path}-data\n"}
    )
    result = app.run_json("setup", "fix")
    assert (result["ready"], get_finding_codes(result)) == (False, {".env": "points-elsewhere"})
    assert "sets DATA to" in result["findings"][0]["message"]
    app.configure('[worktree]\nenv = { DATA = "{path}/data" }')
    assert app.run_json("setup", "fix")["ready"]


def test_killed_copy_publishes_nothing_and_next_setup_completes(app):
    app.configure("[worktree]\nspares = 0")
    generate_packages(app / "node_modules", 120, 25)
    worktree = app.add_worktree("fix")
    kill_during_copy = (
        "import signal; from worktree_tools.filetree import pool;"
        "pool._receive_batch = lambda worker: signal.raise_signal(signal.SIGKILL);"
        "from worktree_tools.cli.main import main; main()"
    )
    worktree.run(sys.executable, "-c", kill_during_copy, "setup", status=-signal.SIGKILL)
    assert (worktree / ".wtt-staging/slot/tree/p0").exists()
    assert not (worktree / "node_modules").exists()
    assert worktree.run_git("status", "--porcelain") == ""
    assert not is_ready(app, "fix")
    assert app.run_json("new", "fix")["ready"]
    assert read_tree_state(worktree / "node_modules") == read_tree_state(app / "node_modules")
    assert not (worktree / ".wtt-staging").exists()


def test_descriptor_exhaustion_is_reported_and_publishes_nothing(app):
    app.configure("[worktree]\nspares = 0")
    generate_packages(app / "node_modules", 60, 25)
    worktree = app.add_worktree("fix")
    results = set()
    for limit in range(8, 20):

        def lower_limit(limit=limit):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

        result = worktree.run_json("setup", preexec_fn=lower_limit, status=None)
        results.add("error" if "error" in result else result["ready"])
        if not result.get("ready"):
            assert "Too many open files" in str(result)
            assert not (worktree / "node_modules").exists()
    assert len(results) > 1
    assert worktree.run_json("setup")["ready"]
    assert read_tree_state(worktree / "node_modules") == read_tree_state(app / "node_modules")


def test_full_disk_during_copy_names_path_and_publishes_nothing(app, small_disk):
    small_disk("1m")
    app.write_files({"node_modules/large/blob": "x" * 2_000_000})
    result = app.run_json("new", "fix")
    assert get_finding_codes(result) == {"node_modules": "setup-failed"}
    assert "No space left on device" in result["findings"][0]["message"]
    assert "large/blob" in result["findings"][0]["message"]
    assert sorted(os.listdir(result["path"])) == [".env", ".git", ".gitignore", "README"]
    small_disk("8m")
    result = app.run_json("setup", "fix")
    assert result["ready"]
    assert {entry["method"] for entry in result["placed"]} == {"copy"}


def test_full_disk_during_checkout_leaves_no_branch_or_directory(app, small_disk):
    small_disk("1m")
    app.commit({"large": "x" * 2_000_000})
    assert "unable to write" in app.run_json("new", "fix", status=1)["error"]["message"]
    assert app.run_git("branch", "--list", "fix") == ""
    assert os.listdir(app / "../app-worktrees") == []


def test_copy_on_xfs_uses_reflinks(xfs):
    repo = Checkout.init(xfs / "app")
    repo.write_files({"node_modules/a/index.js": "a"})
    assert [entry["method"] for entry in repo.run_json("new", "fix")["placed"]] == ["reflink"]


def test_repeated_setup_command_must_pass_each_time(app):
    app.configure('[worktree]\nsetup = ["test ! -e .env.x", "touch .env.x", "test ! -e .env.x"]')
    worktree = app.create_worktree("fix")
    assert not worktree.run_json("setup")["ready"]
    (worktree / ".env.x").unlink()
    assert worktree.run_json("setup")["ready"]
    assert not (worktree / ".env.x").exists()


def test_unknown_key_in_setup_record_is_ignored(app):
    worktree = app.create_worktree("fix")
    record_path = app / ".git/worktrees/fix/wtt/setup.json"
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"later": 1}))
    assert is_ready(app, "fix")
    assert list_provisioned_paths(worktree.run_json("setup")) == [".env", "node_modules"]
