"""Helpers for the setup tests, mostly accessors for JSON output."""

import json


def get_finding_codes(result):
    return {finding["path"]: finding["code"] for finding in result["findings"]}


def list_provisioned_paths(result):
    return sorted(entry["path"] for entry in result["placed"])


def is_ready(repo, branch):
    return next(w for w in repo.run_json("list")["worktrees"] if w["branch"] == branch)["ready"]


def list_installs(repo):
    """Return the slug of each worktree in which the install of `custom_app` has run."""
    return (repo / "../installs.log").read_text().split()


def commit_on_branch(repo, branch, files):
    repo.run_git("switch", "-c", branch)
    repo.commit(files)
    repo.run_git("switch", "main")


def read_version(checkout, package="left"):
    return checkout.run("node", "-p", f"require('{package}')").stdout.strip()


def set_scripts(repo, scripts, other_files):
    """Commit `other_files`, and a package.json with `scripts`."""
    package = json.loads((repo / "package.json").read_text()) | {"scripts": scripts}
    repo.commit({"package.json": json.dumps(package), **other_files})
