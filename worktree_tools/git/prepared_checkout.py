"""Check out files before their worktree exists, and complete a `--no-checkout` worktree."""

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from worktree_tools.fs import (
    StrPath,
    is_directory,
    read_bytes_if_exists,
    remove_empty_parents,
    write_atomically,
)
from worktree_tools.git.diff import TreeDiffEntry
from worktree_tools.git.refs import resolve_commit
from worktree_tools.git.runner import (
    NO_LAZY_FETCH,
    Git,
    build_config_options,
    encode_fields,
)
from worktree_tools.git.worktrees import Worktree
from worktree_tools.hashing import hash_values
lazy from worktree_tools.git.checkout import is_partial_write

# No worktree exists yet, so neither hooks nor a file system monitor may see these commands.
_PREPARATION_OPTIONS = build_config_options(
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "core.untrackedCache=false",
    "core.trustctime=true",
    "core.checkStat=default",
    "core.ignoreStat=false",
)
# The settings that determine the bytes and modes of checked-out files, or the index format.
_CHECKOUT_SETTINGS_PATTERN = (
    r"^(core\.(autocrlf|eol|symlinks|filemode|ignorecase|ignorestat|precomposeunicode"
    r"|attributesfile|sparsecheckout)|attr\.tree|index\..*|feature\..*)$"
)
_CHECKOUT_BATCH_SIZE = 10_000
_LARGE_INDEX_ENTRY_COUNT = 500  # Below this, the extra git processes cost what a spare saves.


def has_large_index(git_directory: Path) -> bool:
    """Return whether a checkout takes long enough to be worth preparing."""
    return read_index_entry_count(git_directory) >= _LARGE_INDEX_ENTRY_COUNT


def read_index_entry_count(git_directory: Path) -> int:
    """Read the count from the index header, because a git process would list every entry."""
    return int.from_bytes((read_bytes_if_exists(git_directory / "index", 12) or b"")[8:])


def compute_checkout_settings_digest(git: Git, common_directory: Path) -> str:
    """Return a digest of everything outside a commit that affects its checkout, except filters."""
    query = ("config", "-z", "--get-regexp", _CHECKOUT_SETTINGS_PATTERN)
    settings = dict(
        field.partition("\n")[::2] for field in git.run(*query, allowed_statuses=(0, 1)).fields
    )
    config_home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    user_attributes = settings.get("core.attributesfile", f"{config_home}/git/attributes")
    paths: tuple[StrPath, ...] = (
        "/etc/gitattributes",
        os.path.expanduser(user_attributes),
        common_directory / "info/attributes",
    )
    umask = os.umask(0o077)
    os.umask(umask)
    inputs = (sorted(settings.items()), umask, *map(read_bytes_if_exists, paths))
    return hash_values(inputs)


def list_blob_sizes(git: Git, commit: str) -> list[int] | None:
    """Return the size of each file in `commit`, or None if a partial clone lacks any object."""
    query = ("rev-list", "--objects", "--missing=print", "--no-object-names", "--no-walk", commit)
    if b"?" in git.run(*query, "--", env=NO_LAZY_FETCH).stdout:
        return None
    sizes = git.run("ls-tree", "-r", "--full-tree", "--format=%(objectsize)", commit).lines
    return [int(size) for size in sizes if size.isdecimal()]


def check_out_unfiltered_files(git: Git, commit: str, on_progress: Callable[[int], None]) -> bool:
    """Fill the index, write the files that have no filter, and return whether any were omitted."""
    git.run(*_PREPARATION_OPTIONS, "read-tree", commit)
    paths = git.run(*_PREPARATION_OPTIONS, "ls-files", "-z", "--", ":(attr:!filter)").fields
    for index, batch in enumerate(itertools.batched(paths, _CHECKOUT_BATCH_SIZE, strict=False)):
        on_progress(index * _CHECKOUT_BATCH_SIZE)
        command = ("checkout-index", "--index", "--force", "-z", "--stdin")
        git.run(*_PREPARATION_OPTIONS, *command, stdin=encode_fields(batch))
    return bool(git.run(*_PREPARATION_OPTIONS, "ls-files", "--deleted").stdout)


def rewrite_index(git: Git) -> None:
    """Give the index a new mtime. Git rereads every file that is not older than its index."""
    options = ("-q", "--ignore-missing", "--refresh", "--force-write-index")
    git.run(*_PREPARATION_OPTIONS, "update-index", *options)


def is_prepared_checkout_intact(git: Git, *, has_omitted_files: bool) -> bool:
    """Return whether no file has been added, removed or touched since the checkout."""
    pathspec = [":(attr:!filter)"] if has_omitted_files else []
    changes = git.start(*_PREPARATION_OPTIONS, "diff-files", "--name-only", "--", *pathspec)
    additions = git.start(*_PREPARATION_OPTIONS, "ls-files", "--others", "--directory")
    return not any([changes.wait().stdout, additions.wait().stdout])


def apply_tree_changes(git: Git, changes: Sequence[TreeDiffEntry]) -> None:
    """Apply `changes` to an unmodified checkout. `git read-tree` would visit every entry."""
    for change in changes:
        if change.code in ("D", "T"):
            _remove_entry(git.directory, change.path)
    # Deletions come first, because a file may replace a directory.
    ordered_changes = sorted(changes, key=lambda change: change.code != "D")
    entries = encode_fields(f"{c.mode} {c.object_id}\t{c.path}" for c in ordered_changes)
    git.run("update-index", "-z", "--index-info", stdin=entries)
    if paths := encode_fields(change.path for change in changes if change.code != "D"):
        git.run("checkout-index", "--index", "--force", "-z", "--stdin", stdin=paths)


def _remove_entry(root: Path, relative_path: str) -> None:
    path = root / relative_path
    if is_directory(path, follow_symlinks=False):  # A submodule, which is not checked out.
        path.rmdir()
    else:
        path.unlink(missing_ok=True)
    remove_empty_parents(root, relative_path)


def reset_files(git: Git) -> None:
    """Check out HEAD with the command that `git worktree add` runs."""
    git.run("reset", "--hard", "--no-recurse-submodules", "--quiet")


def check_out_missing_files(git: Git) -> None:
    """Complete an interrupted checkout of HEAD. A file that was edited since then is kept."""
    (git.git_directory / "index.lock").unlink(missing_ok=True)
    git.run("read-tree", "--reset", "HEAD")
    git.run("sparse-checkout", "reapply", allowed_statuses=None)  # It fails unless sparse.
    git.run("update-index", "-q", "--refresh")
    for path in git.run("diff-files", "-z", "--name-only", "--diff-filter=M").fields:
        if is_partial_write(git, path, ["HEAD"]):
            (git.directory / path).unlink()
    git.run("checkout-index", "--all", "--index", "--quiet", allowed_statuses=(0, 1, 128))


def repair_worktree_links(worktree: Worktree, branch: str | None, fallback_revision: str) -> None:
    """Write the `.git` file and HEAD of `worktree`, if its creation was killed before it did."""
    if worktree.is_missing:
        gitfile = os.fsencode(f"gitdir: {worktree.git_directory}\n")
        write_atomically(worktree.path / ".git", gitfile)
    (worktree.git_directory / "HEAD.lock").unlink(missing_ok=True)
    if resolve_commit(worktree.git, "HEAD"):
        return
    if branch:
        worktree.git.run("symbolic-ref", "HEAD", f"refs/heads/{branch}")
    else:
        worktree.git.run("update-ref", "--no-deref", "HEAD", fallback_revision)


def run_initial_checkout_hook(worktree: Worktree, hooks_directory: Path) -> str:
    """Run post-checkout with the arguments that `git worktree add` passes; return its output."""
    commit = worktree.head or ""
    options = build_config_options(f"core.hooksPath={hooks_directory}")
    args = ("--ignore-missing", "post-checkout", "--", "0" * len(commit), commit, "1")
    return worktree.git.run(*options, "hook", "run", *args, allowed_statuses=None).stderr


def add_locked_empty_worktree(git: Git, path: Path, branch: str) -> None:
    """Add a worktree without files, locked for the reason that git uses during a checkout."""
    options = ("--quiet", "--no-checkout", "--lock", "--reason=initializing")
    git.run("worktree", "add", *options, "--", path, branch, detached=True)


def is_initializing(worktree: Worktree) -> bool:
    lock_path = worktree.git_directory / "locked"
    return worktree.is_locked and read_bytes_if_exists(lock_path) == b"initializing\n"


def unlock_worktree(git_directory: Path) -> None:
    (git_directory / "locked").unlink(missing_ok=True)


def remove_incomplete_worktree(git: Git, path: Path) -> None:
    git.run("worktree", "remove", "--force", "--force", "--", path, allowed_statuses=None)
