"""Setup records and reference installs of the version that had lockfile parsers."""

from tests.compatibility.test_snapshot_upgrade import installation as installation
from tests.provision.results import is_ready, read_version, set_scripts
from tests.support import PROJECT_ROOT, Checkout


def test_worktree_stays_ready_and_repeats_nothing_after_the_upgrade(installation, npm_app):
    set_scripts(npm_app, {"postinstall": "echo script >>.env.runs"}, {})
    npm_app.configure(
        '[worktree]\nenv = { PORT = "{port}" }\n'
        'setup = ["echo command >>.env.runs", "echo command >>.env.runs"]\n'
        '[merge]\nchecks = ["true"]'
    )
    worktree = Checkout(npm_app.run_shell("wtt new fix").stdout.strip())
    npm_app.run_shell("git switch -c other; git commit --allow-empty -m x; git switch main")
    npm_app.run_shell("wtt merge --dry-run other")
    npm_app.wait_for_background_processes()
    references = npm_app / "../app-worktrees/.wtt/installs"
    assert any(references.glob("*/*/tree/node_modules"))

    installation.install_package(PROJECT_ROOT)
    assert is_ready(npm_app, "fix")
    assert worktree.run_json("setup", "--wait")["ready"]
    assert (worktree / ".env.runs").read_text().split() == ["script", "command", "command"]
    assert not references.exists()
    npm_app.run_shell("npm install --ignore-scripts left@2.0.0; git commit -am upgrade")
    worktree.run_git("merge", "main")
    assert not is_ready(npm_app, "fix")
    assert worktree.run_json("setup")["ready"]
    assert read_version(worktree) == "2.0.0"
