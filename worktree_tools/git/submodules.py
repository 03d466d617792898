"""Check out, inspect and relink submodules. A worktree stores them in its own git directory."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
lazy import shutil

from worktree_tools.fs import list_directory, path_exists, write_atomically
from worktree_tools.git.config import read_config_subsections, read_config_value
from worktree_tools.git.index import list_index_entries
from worktree_tools.git.refs import is_ancestor, list_refs, resolve_commit
from worktree_tools.git.runner import NO_LAZY_FETCH, Git, GitError, start_git
from worktree_tools.git.status import StatusEntry, read_status

# The source is the user's own checkout, and not a URL that a commit has chosen.
_LOCAL_TRANSPORT = ("-c", "protocol.file.allow=always")


class Submodule(NamedTuple):
    name: str
    path: str
    pinned_commit: str


class SubmoduleUpdater(NamedTuple):
    """Checks out pinned commits recursively, with the objects that a source checkout has."""

    timeout: float | None = None
    is_forced: bool = False  # For a worktree that we own. It leaves the shared config unchanged.
    git_options: Sequence[str] = ()
    env: Mapping[str, str] = frozendict()

    def update(self, git: Git, source: Path | None, old_commit: str | None = None) -> list[Git]:
        """Update the submodules of `git`, and return those at any depth that were updated.

        Without `old_commit`, a submodule is populated unless `source` leaves it unpopulated. With
        it, one that was added since is populated, and one at its old pin moves to the new pin.
        """
        updated = []
        for submodule in list_submodules(git):
            directory, source_directory = git.directory / submodule.path, None
            head = _read_submodule_head(directory)
            if source and source != git.directory:
                source_directory = source / submodule.path
            if old_commit:
                old_pin = _read_pin(git, old_commit, submodule.path)
                is_selected = head == old_pin != submodule.pinned_commit
            else:
                is_omitted = source_directory and _is_empty_directory(source_directory)
                is_selected = not is_omitted and (self.is_forced or head is None)
            if is_selected:
                if source and source_directory and path_exists(source_directory / ".git"):
                    _import_objects(git, submodule, source)
                self._check_out_pin(git, submodule, is_populated=head is not None)
                updated.append(nested_git := Git.for_work_tree(directory))
                updated += self.update(nested_git, source_directory, old_commit and head)
        return updated

    def _check_out_pin(self, git: Git, submodule: Submodule, *, is_populated: bool) -> None:
        activation = f"--config-env=submodule.{submodule.name}.active=WTT_TRUE"
        options = ["--checkout"] if self.is_forced else ["--checkout", "--init"]
        options += ["--force"] if self.is_forced or not is_populated else []
        # Git would also contact the remote for a commit that it has, but on no ref.
        options += ["--no-fetch"] if _has_pinned_commit(git, submodule) else []
        args = ("submodule", "--quiet", "update", *options, "--", f":(literal){submodule.path}")
        env = {**self.env, "WTT_TRUE": "true"}
        git.run(*self.git_options, activation, *args, env=env, timeout=self.timeout)


def update_submodules(
    git: Git, source: Path | None, old_commit: str | None = None, *, timeout: float | None = None
) -> str | None:
    """Run `SubmoduleUpdater.update` in one of the user's worktrees. Return any error message."""
    try:
        SubmoduleUpdater(timeout).update(git, source, old_commit)
    except GitError as error:
        return (
            f"A submodule of {git.directory} was not updated: {error.stderr}\n"
            "Fix the cause, then run `git submodule update --init --recursive` there."
        )
    return None


def list_submodules(git: Git) -> list[Submodule]:
    """Return the gitlinks that `.gitmodules` declares, except those outside a sparse checkout."""
    if not path_exists(git.directory / ".gitmodules"):
        return []
    names = {path: name for name, path in _read_gitmodules(git, "path").items()}
    entries = list_index_entries(git, *(f":(literal){path}" for path in names)) if names else []
    return [
        Submodule(names[entry.path], entry.path, entry.object_id)
        for entry in entries
        if entry.is_submodule and entry.tag == "H" and entry.path in names
        if _is_valid_submodule_name(names[entry.path])
    ]


def _is_valid_submodule_name(name: str) -> bool:
    """A name is a path below `modules/`. Git ignores one that would lead out of there."""
    return bool(name) and not name.startswith("/") and ".." not in name.split("/")


def _read_gitmodules(git: Git, variable: str) -> dict[str, str]:
    return read_config_subsections(git, "submodule", variable, "--file=.gitmodules")


def _read_pin(git: Git, commit: str, path: str) -> str | None:
    fields = git.run("ls-tree", commit, "--", f":(literal){path}").text.split()
    return fields[2] if fields[1:2] == ["commit"] else None


def _read_submodule_head(directory: Path) -> str | None:
    """Return None unless the submodule is populated. A failed checkout leaves it without index."""
    git = Git.for_work_tree(directory)
    return resolve_commit(git, "HEAD") if path_exists(git.git_directory / "index") else None


def _is_empty_directory(path: Path) -> bool:
    return path_exists(path) and not list_directory(path)


def _import_objects(git: Git, submodule: Submodule, source: Path) -> None:
    """Give the submodule's git directory the objects of its counterpart in `source`."""
    origin = Git(Git.for_work_tree(source / submodule.path).git_directory)
    destination = _get_module_git(git, submodule).git_directory
    urls = {
        _read_gitmodules(g, "url").get(submodule.name) for g in (git, Git.for_work_tree(source))
    }
    if len(urls) > 1:  # The branch has changed the URL, so it may be another repository.
        return
    if not path_exists(destination):
        url = read_config_value(Git(origin.directory, origin.directory), "remote.origin.url")
        url = url or read_config_value(Git.for_work_tree(source), f"submodule.{submodule.name}.url")
        # A partial clone cannot serve the objects that it lacks.
        if url and b"promisor" not in (origin.directory / "config").read_bytes():
            _clone_git_directory(origin, destination, url)
    elif not _has_pinned_commit(git, submodule):
        refspecs = ("+refs/remotes/*:refs/remotes/*", submodule.pinned_commit)
        args = ("--quiet", "--no-recurse-submodules", "--", origin.directory, *refspecs)
        _get_module_git(git, submodule).run(
            *_LOCAL_TRANSPORT, "fetch", *args, allowed_statuses=None
        )


def _get_module_git(git: Git, submodule: Submodule) -> Git:
    # The explicit work tree overrides `core.worktree`, which may name a missing directory.
    directory = git.git_directory / "modules" / submodule.name
    return Git(directory, directory)


def _has_pinned_commit(git: Git, submodule: Submodule) -> bool:
    query = ("cat-file", "-e", submodule.pinned_commit)
    result = _get_module_git(git, submodule).run(*query, allowed_statuses=None, env=NO_LAZY_FETCH)
    return result.status == 0


def _clone_git_directory(origin: Git, destination: Path, url: str) -> None:
    """Create what a clone of `url` would be. Objects are hard links or copies from `origin`."""
    staging = Git(destination.with_name(f"{destination.name}.wtt-staging"))
    shutil.rmtree(staging.directory, ignore_errors=True)
    options = ["--quiet", "--bare", "--origin=origin"]
    if path_exists(origin.directory / "objects/info/alternates"):
        options.append("--dissociate")
    refspec = "--config=remote.origin.fetch=+refs/remotes/*:refs/remotes/*"
    paths = (origin.directory, staging.directory)
    start_git(("-C", "/", *_LOCAL_TRANSPORT), ("clone", *options, refspec, "--", *paths)).wait()
    # The source's local branches would count as unpushed work of this worktree.
    deletions = staging.run("for-each-ref", "--format=delete %(refname)", "refs/heads").stdout
    staging.run("update-ref", "--stdin", stdin=deletions)
    # The clone has resolved `origin/HEAD`, which `git submodule update --remote` follows.
    for line in list_refs(origin, "%(refname) %(symref)", "refs/remotes/*/HEAD"):
        if len(names := line.split()) == 2:
            staging.run("symbolic-ref", *names)
    staging.run("config", "remote.origin.url", url)
    staging.run("config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*")
    staging.run("config", "core.bare", "false")
    if path_exists(lfs_objects := origin.directory / "lfs/objects"):
        shutil.copytree(lfs_objects, staging.directory / "lfs/objects")
    staging.directory.rename(destination)


def list_submodule_git_directories(git_directory: Path) -> list[Path]:
    """Return the git directory of each submodule at any depth, whether checked out or not."""
    git_directories = []
    for directory, subdirectories, file_names in (git_directory / "modules").walk():
        if "HEAD" in file_names and "objects" in subdirectories:
            git_directories.append(directory)
            subdirectories[:] = {"modules"}.intersection(subdirectories)
    return git_directories


def has_unpushed_commits(git_directory: Path) -> bool:
    """Return whether a ref or a reflog has a commit that is on no remote-tracking branch."""
    # The explicit work tree overrides `core.worktree`, which may name a missing directory.
    args = ("rev-list", "--max-count=1", "--all", "--reflog", "--not", "--remotes", "--")
    return bool(Git(git_directory, git_directory).run(*args).stdout)


def link_submodule(
    work_tree: Path, git_directory: Path, final_work_tree: Path, final_git_directory: Path
) -> None:
    """Link a submodule and its git directory by the paths to which both are about to move."""
    gitfile = os.fsencode(f"gitdir: {os.path.relpath(final_git_directory, final_work_tree)}\n")
    if (work_tree / ".git").read_bytes() != gitfile:
        relative_work_tree = os.path.relpath(final_work_tree, final_git_directory)
        args = ("config", "--file", git_directory / "config", "core.worktree", relative_work_tree)
        start_git(("-C", "/"), args).wait()  # Neither directory is a valid repository yet.
        write_atomically(work_tree / ".git", gitfile)


def exclude_outdated_submodules(git: Git, status: list[StatusEntry]) -> list[StatusEntry]:
    """Return `status` without the clean submodules that `git submodule update` would advance."""
    return [e for e in status if e.code != " M" or not _is_outdated_submodule(git, e.path)]


def _is_outdated_submodule(git: Git, path: str) -> bool:
    if not os.path.lexists(f"{git.directory}/{path}/.git"):
        return False
    submodule = Git.for_work_tree(git.directory / path)
    if exclude_outdated_submodules(submodule, read_status(submodule)):
        return False
    pinned_commit = git.run("rev-parse", f":0:{path}").text
    if resolve_commit(submodule, pinned_commit):
        return is_ancestor(submodule, "HEAD", pinned_commit)
    return not has_unpushed_commits(submodule.git_directory)  # The pin has not been fetched yet.
