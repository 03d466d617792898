"""Helpers shared by the git hook tests."""

import os

CHECKS = '[merge]\nchecks = ["test ! -e bad"]\n'


def read_hook_files(repo, home):
    """Return the content and mode of every file that installing hooks may change."""
    git_directory = repo / ".git"
    paths = [home / ".gitconfig", git_directory / "info/exclude", *repo.path.glob(".husky/_/*")]
    for pattern in ("config*", "hooks*", "hooks*/*"):
        paths += git_directory.glob(pattern)
    return {str(p): (_read_content(p), p.lstat().st_mode) for p in paths if p.exists()}


def _read_content(path):
    if path.is_symlink():
        return os.fsencode(path.readlink())
    return path.read_bytes() if path.is_file() else b""


def list_events(repo, kind):
    return [event for event in repo.run_json("log")["events"] if event["kind"] == kind]


def list_switch_destinations(repo):
    return [event["to"] for event in list_events(repo, "switch")]


def create_bad_branch(repo):
    """Create the branch `bad`, which fails `CHECKS`, and switch back to main."""
    repo.run_shell(
        "git switch -qc bad; touch bad; git add bad; git commit -qm bad; git switch -q main"
    )
