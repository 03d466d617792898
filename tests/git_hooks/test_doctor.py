import re
import shutil

import pytest

from tests.support import PROJECT_ROOT, require_program
from worktree_tools.errors import WttError
from worktree_tools.git_hooks import installer
from worktree_tools.git_hooks.installer import verify_gate_blocks_fast_forward
from worktree_tools.repository import find_repository
from worktree_tools.storage.logs import BACKGROUND_WORK_SOURCE, log_failure


def list_faults(repo):
    return [
        check for check in repo.run_json("doctor", status=1)["checks"] if check["status"] == "fault"
    ]


def uninstall_hooks(repo):
    repo.run_wtt("uninstall")


def add_unapproved_command(repo):
    repo.write_files({".worktree-tools.toml": '[worktree]\nsetup = ["true"]'})


def add_worktree_without_setup(repo):
    repo.write_files({".env": "KEY=1\n"})
    repo.run_git("worktree", "add", "../feature", env={"WTT_SKIP": "1"})


def delete_worktree_directory(repo):
    repo.run_shell("git worktree add ../feature; rm -r ../feature")


def log_background_failure(repo):
    repo.run_wtt("setup", "--wait")
    log_failure(find_repository(repo.path).paths, BACKGROUND_WORK_SOURCE, OSError("No space left"))


@pytest.mark.parametrize(
    ("cause_fault", "topic"),
    [
        (uninstall_hooks, "hooks"),
        (add_unapproved_command, "config"),
        (add_worktree_without_setup, "worktrees"),
        (delete_worktree_directory, "worktrees"),
        (log_background_failure, "failures"),
    ],
)
def test_doctor_remedy_fixes_fault(cause_fault, topic, any_git, repo):
    repo.run_wtt("install")
    cause_fault(repo)
    [fault] = list_faults(repo)
    assert fault["topic"] == topic
    repo.run_shell(re.findall(r"`(.*?)`", fault["remedy"])[-1])
    assert repo.run_json("doctor")["ok"]


def test_doctor_does_not_run_user_hooks(any_git, repo):
    repo.run_wtt("install")
    repo.run_shell(
        "printf '#!/bin/sh\\ntouch ran' >.git/hooks/post-merge; chmod +x .git/hooks/post-merge"
    )
    repo.run_wtt("doctor", status=None)
    assert not (repo / "ran").exists()


def test_doctor_accepts_pre_commit_installed_later(repo):
    repo.run_wtt("install")
    repo.run(require_program("pre-commit"), "install", "-t", "post-checkout")
    assert repo.run_json("doctor")["ok"]


def test_doctor_reports_independent_faults_together(repo):
    repo.write_files(
        {".worktree-tools.toml": "[merge", ".git/worktree-tools/state.db": "damaged" * 999}
    )
    assert [fault["topic"] for fault in list_faults(repo)] == ["config", "hooks", "state"]


def test_refresh_keeps_disabled_hooks_disabled(any_git, repo):
    repo.run_wtt("install")
    repo.run_git("config", "core.hooksPath", "/dev/null")
    repo.run_wtt("trust")
    [fault] = list_faults(repo)
    repo.run_shell(re.findall(r"`(.*?)`", fault["remedy"])[0])
    repo.run_wtt("install")
    assert repo.run_json("doctor")["ok"]


def test_doctor_reports_whether_files_can_be_cloned(xfs, repo):
    on_xfs = repo.init(xfs / "app")
    repo.write_files({".git/worktree-tools/config.toml": f'[worktree]\nroot = "{xfs}/across"'})
    for checkout, status in ((on_xfs, "ok"), (repo, "note")):
        checks = checkout.run_json("doctor", status=1)["checks"]
        assert [check["status"] for check in checks if check["topic"] == "cloning"] == [status]


def test_gate_verification_fails_for_shim_that_runs_too_late(any_git, repo, tmp_path, monkeypatch):
    repo.run_wtt("install")
    shims_directory = shutil.copytree(PROJECT_ROOT / "hooks", tmp_path / "shims")
    gate = shims_directory / "reference-transaction"
    gate.write_text(gate.read_text().replace("ORIG_HEAD", "refs/heads/main"))
    monkeypatch.setattr(installer, "SHIPPED_SHIMS_DIRECTORY", shims_directory)
    with pytest.raises(WttError, match="no hook before a fast-forward"):
        verify_gate_blocks_fast_forward(find_repository(repo.path))


@pytest.mark.parametrize(
    "script",
    [
        "rm -f .git/hooks/post-merge; git config --unset include.path || true",
        "rm .git/worktree-tools/hooks/post-merge",
    ],
)
def test_doctor_repairs_removed_hook(script, any_git, repo):
    repo.run_wtt("install")
    repo.run_shell(script)
    assert repo.run_json("doctor")["ok"]


def test_doctor_suggests_install_method_for_manager_with_store(repo):
    def get_remedy():
        checks = repo.run_json("doctor", status=None)["checks"]
        return next(check["remedy"] for check in checks if check["topic"] == "cloning")

    assert "method" not in get_remedy()
    repo.commit({"pyproject.toml": '[project]\nname = "app"\nversion = "1"\n'})
    repo.run(require_program("uv"), "sync", "--offline")
    repo.commit()
    assert '`method = "install"` under [worktree], uv' in get_remedy()
    repo.configure('[worktree]\nmethod = "install"')
    assert "method" not in get_remedy()


def test_disk_usage_counts_the_check_worktree_and_every_private_directory(repo):
    repo.commit({"asset": "x" * 3_000_000})
    repo.configure('[merge]\nchecks = ["true"]\n')
    repo.create_worktree("fix").commit({"fix": ""})
    repo.run_wtt("merge", "fix")
    repo.write_files({"../app-worktrees/.wtt/other/data": "x" * 7_000_000})
    checks = repo.run_json("doctor", status=None)["checks"]
    (message,) = (check["message"] for check in checks if check["topic"] == "disk")
    assert re.search(r"check worktree 3(\.\d)? MB, snapshots and state 7(\.\d)? MB", message)
