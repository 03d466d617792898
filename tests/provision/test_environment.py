"""Ports, `wtt env` and `wtt exec`."""

import json
import shutil

from tests.support import Checkout, require_program, run_program, skip_or_fail


def get_port(worktree):
    return worktree.run_json("env")["WTT_PORT"]


def test_ports_differ_between_repositories_and_are_freed_with_the_worktree(repo, tmp_path):
    first = repo.create_worktree("fix")
    port = get_port(first)
    # The same path hashes to the same port, and the first worktree still holds that.
    repo.run_git("worktree", "move", first, tmp_path / "moved")
    other = Checkout.init(tmp_path / "other")
    other.run_git("worktree", "add", first)
    assert get_port(first) != port
    other.run_git("worktree", "remove", first)
    shutil.rmtree(repo)
    other.run_git("worktree", "add", "--detach", first)
    assert get_port(first) == port


def test_setup_succeeds_when_the_port_registry_is_unusable(repo, tmp_path):
    (tmp_path / "state").write_text("not a directory")
    assert repo.run_json("new", "fix", env={"XDG_STATE_HOME": str(tmp_path / "state")})["ready"]


def test_env_with_read_only_git_directory_prints_the_later_allocation(repo):
    worktree = repo.add_worktree("fix")
    if run_program(require_program("unshare"), "-m", "true", cwd="/", status=None).returncode:
        skip_or_fail("needs root, to mount a read-only git directory")
    script = 'mount --bind -o ro "$0" "$0" && wtt env --json'
    printed = worktree.run("unshare", "-m", "sh", "-c", script, repo / ".git").stdout
    assert json.loads(printed) == worktree.run_json("env")


def test_env_templates_are_exported_where_env_file_is_not_ignored(repo):
    repo.commit({".gitignore": ""})
    repo.configure('[worktree]\nenv = { DB = "app {slug}" }')
    result = repo.run_json("new", "fix")
    assert "wtt env" in result["findings"][0]["message"]
    assert Checkout(result["path"]).run_shell('eval "$(wtt env)"; echo "$DB"').stdout == "app fix\n"
    assert repo.run_wtt("exec", "fix", "--", "printenv", "DB").stdout == "app fix\n"
    assert "DB" not in repo.run_json("env")


def test_shared_build_caches_are_replaced_by_an_ignored_directory_per_worktree(repo, tmp_path):
    repo.commit({"turbo.json": "{}", "Cargo.toml": '[package]\nname = "app"\n'})
    worktree = repo.create_worktree("fix")
    script = 'eval "$(wtt env)"; for d in "$CARGO_TARGET_DIR" "$TURBO_CACHE_DIR"; do'
    script += ' mkdir -p "$d"; touch "$d/output"; echo "$d"; done'
    printed = worktree.run_shell(script, env={"CARGO_TARGET_DIR": str(tmp_path / "shared")}).stdout
    assert [line.startswith(f"{worktree.path}/") for line in printed.splitlines()] == [True, True]
    assert worktree.run_git("status", "--porcelain") == ""


def test_exec_runs_in_the_worktree_and_returns_the_status(repo):
    worktree = repo.create_worktree("fix")
    script = 'echo "$PWD $WTT_SLUG $1"; exit 7'
    result = repo.run_wtt("exec", "fix", "--", "sh", "-c", script, "sh", "--json", status=7)
    assert result.stdout == f"{worktree.path} fix --json\n"
    assert "Cannot run 'nothing'" in repo.run_wtt("exec", "fix", "--", "nothing", status=127).stderr
    repo.run_wtt("exec", "fix", status=2)


def test_exec_all_continues_after_a_failure_and_skips_untrusted_worktrees(repo):
    repo.create_worktree("one")
    repo.create_worktree("two")
    commit = repo.run_git("commit-tree", "-p", "HEAD", "-m", "fork", "HEAD^{tree}")
    repo.create_worktree("fork", "--from", commit)
    command = ("sh", "-c", 'echo output; test "$WTT_BRANCH" != one')
    result = repo.run_wtt("exec", "--all", "--json", "--", *command, status=1)
    statuses = {row["branch"]: row["status"] for row in json.loads(result.stdout)["results"]}
    assert statuses == {"main": 0, "one": 1, "two": 0}
    assert "Skipped fork" in result.stderr


def test_every_variable_that_leads_into_another_checkout_is_redirected(repo):
    repo.commit({"src/hook.js": "", "removed/a": "", ".gitignore": "*.pem\nnode_modules/\n"})
    worktree = repo.create_worktree("fix")
    worktree.run_git("rm", "-r", "removed")
    repo.write_files({"key.pem": "", "node_modules/.bin/tool": ""})
    templates = {
        "NX_WORKSPACE_ROOT_PATH": "{0}",
        "SOURCES": "/usr/lib:{0}/src/:{0}/removed:{0}/node_modules/.bin:{0}/new.log",
        "NODE_OPTIONS": "--require {0}/src/hook.js --title=x",
        "CFLAGS": "-I{0}/src",
        "CONFIG_URL": "file://{0}/src/hook.js?raw",
    }
    kept = {"KEY_PATH": f"{repo.path}/key.pem", "HOOKS": f"{repo.path}/.git/hooks"}
    kept |= {"SIBLING": f"--root={repo.path}-other/src", "OLDPWD": str(repo.path)}
    env = kept | {name: text.format(repo.path) for name, text in templates.items()}
    exports = worktree.run_json("env", env=env)
    expected = {name: text.format(worktree.path) for name, text in templates.items()}
    assert {name: exports[name] for name in env if name in exports} == expected
