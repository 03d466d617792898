import os
import re

from tests.support import Checkout
from worktree_tools.ecosystems.registry import detect_projects
from worktree_tools.ecosystems.relocation.directories import find_external_reference
from worktree_tools.provision.readiness import find_readiness_problems
from worktree_tools.repository import read_repository_snapshot


def list_projects(checkout):
    return detect_projects(checkout.path, checkout.run_git("ls-files").splitlines())


def find_stale_reason(checkout):
    snapshot = read_repository_snapshot(checkout.path)
    findings = find_readiness_problems(snapshot, snapshot.current_worktree)
    return "\n".join(finding.message for finding in findings) or None


def find_reference(checkout, relative_path):
    listing = checkout.run_git("worktree", "list", "--porcelain").splitlines()
    checkouts = [line.removeprefix("worktree ") for line in listing if line.startswith("worktree ")]
    return find_external_reference(checkout.path, relative_path, checkouts)


def create_ready_worktree(repo, name, *options, expect_install=False):
    """Create a worktree, and assert that it is ready and clean and whether an installer ran.

    A manager without a dry run may install, because that is how it verifies a copy.
    """
    result = repo.run_wtt("new", name, *options)
    worktree = Checkout(result.stdout.strip())
    has_installed = bool(re.search("(?m)^(Running|Installing) ", result.stderr))
    projects = [project for project in list_projects(worktree) if project.has_install_step]
    if expect_install or all(project.build_dry_run(()) for project in projects):
        assert has_installed == expect_install, result.stderr
    assert is_ready(worktree), result.stderr + read_logs(repo)
    assert worktree.run_git("status", "--porcelain") == ""
    return worktree


def is_ready(worktree):
    listed = worktree.run_json("list")["worktrees"]
    return next(row["ready"] for row in listed if row["path"] == str(worktree.path))


def read_logs(repo):
    return "".join(log.read_text() for log in repo.path.glob(".git/worktree-tools/logs/*"))


def read_tree(directory):
    """Every file and link under a directory, but for caches and git's own."""
    result = {}
    for parent, directories, names in os.walk(directory):
        directories[:] = set(directories) - {".git", "__pycache__"}
        for path in (os.path.join(parent, name) for name in {*names, *directories} - {".git"}):
            if os.path.islink(path):
                result[path] = os.fsencode(os.readlink(path))
            elif os.path.isfile(path):
                with open(path, "rb") as file:
                    result[path] = file.read()
    return result


def list_files_referring_to(directory, checkout):
    """Return the files under `directory` that contain a path into `checkout`."""
    forms = [os.fsencode(checkout) + end for end in (b"/", b'"', b"\n")]
    forms += [form.replace(b" ", b"%20") for form in forms]
    return [
        path for path, data in read_tree(directory).items() if any(f in data + b"\n" for f in forms)
    ]


def list_retained_paths(repo, worktree):
    """Remove `worktree`, and return what its trash entry holds after the worker has run."""
    repo.run_wtt("remove", worktree)
    repo.run_wtt("setup", "--wait")
    entries = repo.run_json("trash")["entries"]
    return next(entry["holds"] for entry in entries if entry["path"] == str(worktree.path))


def detect_project(checkout, source=None):
    paths = checkout.run_git("ls-files").splitlines()
    (project,) = detect_projects(checkout.path, paths, source and source.path)
    return project


def commit_on_branch(repo, branch, files, script=None):
    """Commit `files` on a new branch, after running `script`, without touching the checkout."""
    worktree = repo.add_worktree(branch)
    worktree.write_files(files)
    if script:
        worktree.run_shell(script)
    worktree.commit()
    repo.run_git("worktree", "remove", "--force", worktree)


def assert_gate_separates_branches(repo, broken_files, good_files=None, script=None):
    """Assert that the checks refuse a branch with `broken_files` and then accept a good one."""
    commit_on_branch(repo, "broken", broken_files, script)
    commit_on_branch(repo, "good", good_files or {"notes.txt": "good\n"})
    (result,) = repo.run_json("merge", "broken", status=1)["results"]
    assert result["reason"] == "checks-failed", result["message"]
    assert not result.get("target_failing"), result["message"]
    repo.run_wtt("merge", "good")


def initialize_config(repo):
    """Commit the configuration that `wtt init` proposes, and return its checks."""
    checks = repo.run_json("init")["checks"]
    repo.commit()
    return checks
