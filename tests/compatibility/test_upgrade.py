"""Everything that release 0.1.0 stored, opened after an upgrade in place with no `wtt install`.

The release runs from this repository's history, because its files hold absolute paths and inodes.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import click
import pytest

from tests.support import PROJECT_ROOT, Checkout, run_program, skip_or_fail, wait_until

RELEASE_COMMIT = "aa57bae"
CONFIG = """
[worktree]
env = { PORT = "{port}" }
setup = ["echo run >> $HOME/setup-runs"]
[merge]
target = "main"
checks = ["while [ -e $HOME/block ]; do touch $HOME/blocked; sleep 0.05; done; test ! -e broken"]
"""


class Installation:
    """A virtualenv whose copy of the package can be replaced, as `pip install --upgrade` does."""

    def __init__(self, directory):
        run_program(sys.executable, "-m", "venv", "--without-pip", directory, cwd="/")
        self.site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
        (self.site_packages / "libraries.pth").write_text(str(Path(click.__file__).parents[1]))
        self.program = directory / "bin/wtt"
        script = "from worktree_tools.cli.main import main\nmain()\n"
        self.program.write_text(f"#!{directory}/bin/python\n{script}")
        self.program.chmod(0o755)

    def install_package(self, source_directory):
        package = self.site_packages / "worktree_tools"
        if package.exists():
            shutil.rmtree(package)
        shutil.copytree(source_directory / "worktree_tools", package)
        shutil.copytree(source_directory / "hooks", package / "hooks")


def install_release(commit, tmp_path, monkeypatch):
    """Install the package as of `commit`, first on PATH."""
    release = tmp_path / "release"
    release.mkdir()
    archive = ("git", "-c", "safe.directory=*", "archive", "-o", release / "tar", commit)
    if run_program(*archive, cwd=PROJECT_ROOT, status=None).returncode:
        skip_or_fail(f"needs commit {commit} in the history: run `git fetch --unshallow`")
    run_program("tar", "-xf", "tar", cwd=release)
    installation = Installation(tmp_path / "venv")
    installation.install_package(release)
    monkeypatch.setenv("PATH", f"{installation.program.parent}{os.pathsep}{os.environ['PATH']}")
    return installation


@pytest.fixture
def installation(tmp_path, monkeypatch):
    return install_release(RELEASE_COMMIT, tmp_path, monkeypatch)


def run_json(checkout, *args, status=0):
    return json.loads(checkout.run("wtt", *args, "--json", status=status).stdout)


def send_agent_event(checkout, event, **fields):
    payload = {"session_id": "agent", "cwd": str(checkout.path), "hook_event_name": event, **fields}
    env = {"CLAUDE_PID": str(os.getpid())}
    return checkout.run("wtt", "agent", "claude", input=json.dumps(payload), env=env).stdout


def read_visible_state(repo):
    def select_keys(rows, *keys):
        return [[row[key] for key in keys] for row in rows]

    return {
        "worktrees": select_keys(
            run_json(repo, "list")["worktrees"], "path", "ready", "port", "kept"
        ),
        "trash": select_keys(run_json(repo, "trash")["entries"], "id", "path", "holds", "expires"),
        "sessions": select_keys(
            run_json(repo, "session", "list")["sessions"], "id", "title", "path"
        ),
        "events": run_json(repo, "log")["events"],
    }


def test_state_of_released_version_opens_whole_after_upgrade(any_git, installation, repo, home):
    repo.commit({".worktree-tools.toml": CONFIG})
    repo.write_files({f"node_modules/a/{index}.js": "a" for index in range(1100)})
    repo.write_files(
        {".env": "A=1\n", ".git/hooks/post-merge": "#!/bin/sh\ntouch $HOME/own-hook\n"}
    )
    (repo / ".git/hooks/post-merge").chmod(0o755)
    original_hooks = {path: path.read_bytes() for path in (repo / ".git/hooks").iterdir()}
    repo.run_shell("wtt install --agent claude --agent gemini")
    active, bad, merged, trashed = map(repo.add_worktree, ["active", "bad", "merged", "trashed"])
    active.commit({"active": ""})
    bad.commit({"broken": ""})
    merged.commit({"merged": ""})
    trashed.run_shell("echo staged > staged; git add staged; echo untracked > untracked")
    trashed.write_files({"node_modules/a/0.js": "edited", ".env": "A=edited\n"})
    trashed_status = trashed.run_git("status", "--porcelain")
    repo.run_shell("wtt merge merged; wtt remove --force trashed; wtt setup --wait")
    repo.wait_for_background_processes()
    send_agent_event(active, "UserPromptSubmit", prompt="Fix the export")
    send_agent_event(active, "Stop")
    released_state = read_visible_state(repo)
    setup_runs = (home / "setup-runs").read_text()

    installation.install_package(PROJECT_ROOT)

    assert read_visible_state(repo) == released_state
    assert run_json(active, "setup")["ready"]
    assert (home / "setup-runs").read_text() == setup_runs
    copies = run_json(repo, "new", "from-spare")["placed"]
    assert [copy["path"] for copy in copies if copy["spare"]] == ["node_modules"]
    assert (repo.add_worktree("from-hook") / "node_modules/a/1.js").exists()
    assert repo.run("git", "merge", "bad", status=None).returncode != 0
    assert not (repo / "broken").exists()

    repo.wait_for_background_processes()
    repo.run_shell("git gc --quiet --prune=now; wtt restore trashed; wtt restore merged")
    assert trashed.run_git("status", "--porcelain") == trashed_status
    assert (trashed / "node_modules/a/0.js").read_text() == "edited"
    assert (trashed / ".env").read_text() == "A=edited\n"
    assert (merged / "node_modules/a/0.js").read_text() == "a"

    active.run_git("switch", "-c", "renamed")
    assert "renamed" in send_agent_event(active, "UserPromptSubmit", prompt="Continue")
    send_agent_event(active, "SessionEnd")
    (home / "own-hook").unlink()
    repo.run_git("merge", "renamed")
    assert (home / "own-hook").exists()
    assert run_json(repo, "doctor")["ok"]

    repo.run_shell("wtt uninstall")
    assert {path: path.read_bytes() for path in (repo / ".git/hooks").iterdir()} == original_hooks
    assert not (repo / ".claude/settings.local.json").exists()
    assert "worktree-tools" not in (repo / ".git/info/exclude").read_text()


def test_installed_hooks_gate_first_git_command_after_upgrade(any_git, installation, repo):
    repo.commit({".worktree-tools.toml": CONFIG})
    repo.run_shell("wtt install")
    repo.add_worktree("bad").commit({"broken": ""})
    good = repo.add_worktree("good")
    good.commit({"good": ""})
    repo.wait_for_background_processes()
    installation.install_package(PROJECT_ROOT)
    assert repo.run("git", "merge", "bad", status=None).returncode != 0
    assert not (repo / "broken").exists()
    repo.run_git("merge", "good")
    assert not good.path.exists()


def test_queue_of_killed_released_version_is_recovered_after_upgrade(installation, repo, home):
    repo.commit({".worktree-tools.toml": CONFIG})
    repo.run_shell("wtt trust")
    for name in ("first", "second"):
        Checkout(run_json(repo, "new", name)["path"]).commit({name: ""})
    (home / "block").touch()
    with subprocess.Popen(["wtt", "merge", "first"], cwd=repo, stderr=subprocess.DEVNULL) as caller:
        wait_until((home / "blocked").exists)
        installation.install_package(PROJECT_ROOT)
        caller.kill()
    (home / "block").unlink()
    results = run_json(repo, "merge", "second", "first")["results"]
    assert [result["merged"] for result in results] == [True, True]
