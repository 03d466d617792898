"""Merge and commit in the object database, and inspect the merge that git has in progress."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import NamedTuple
lazy import tempfile

from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.git.config import read_config_subsections
from worktree_tools.git.runner import NO_LAZY_FETCH, Git, GitError, encode_lines

_ROLES = ("AUTHOR", "COMMITTER")
# For commits that no branch ever contains. The user may not have configured an identity.
PLACEHOLDER_IDENTITY = frozendict(
    {f"GIT_{role}_NAME": "worktree-tools" for role in _ROLES}
    | {f"GIT_{role}_EMAIL": "worktree-tools@localhost" for role in _ROLES}
)
_MERGE_TREE = ("merge-tree", "--write-tree", "--name-only", "--no-messages", "-z")
_MAX_SQUASHED_COMMIT_COUNT = 1000


class TreeMerge(NamedTuple):
    tree: str
    is_clean: bool
    conflicts: list[str]  # May be empty even if the merge is not clean.


class Commit(NamedTuple):
    commit: str
    tree: str
    parents: list[str]
    author: Mapping[str, str]  # As GIT_AUTHOR_* variables.
    message: str


def merge_commits(
    git: Git,
    ours: str,
    theirs: str,
    *,
    global_options: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
) -> TreeMerge:
    """Merge two commits, with the `.gitattributes` files of `git`'s work tree."""
    args = (*global_options, *_MERGE_TREE, "--allow-unrelated-histories", ours, theirs)
    result = git.run(*args, allowed_statuses=(0, 1), env=env)
    if not result.fields:  # Some errors have the same status as a conflict.
        raise GitError(args, result.stderr)
    tree, *conflicts = result.fields
    return TreeMerge(tree, result.status == 0, conflicts)


def merge_commit_pairs(
    git: Git,
    pairs: Sequence[tuple[str, str]],
    *,
    allow_fetch: bool = True,
    disable_drivers: bool = False,
) -> list[TreeMerge | None]:
    """Merge each pair in one process. None means that git cannot, as when objects are missing."""
    if not pairs:
        return []
    env, stdin = {} if allow_fetch else {**NO_LAZY_FETCH}, encode_lines(map(" ".join, pairs))
    options = []
    if disable_drivers:
        drivers = read_config_subsections(git, "merge", "driver")
        options = [f"--config-env=merge.{name}.driver=WTT_DRIVER" for name in drivers]
        options += ["-c", "merge.renormalize=false"]
        env["WTT_DRIVER"] = "false"
    batch = git.run(*options, *_MERGE_TREE, "--stdin", stdin=stdin, allowed_statuses=None, env=env)
    if batch.status == 0:
        records = (record.split("\0") for record in batch.text.split("\0\0")[:-1])
        return [TreeMerge(tree, status == "1", paths) for status, tree, *paths in records]
    # One failing merge aborts the whole batch, and git 2.38 has no `--stdin`.
    merges: list[TreeMerge | None] = [None] * len(pairs)
    for index, pair in enumerate(pairs):
        with suppress(GitError):
            merges[index] = merge_commits(git, *pair, global_options=options, env=env)
    return merges


def list_conflict_paths(merge: TreeMerge) -> list[str]:
    """Return at least one path for an unclean merge, without the suffixes that git adds."""
    # A file that a directory displaces is reported as `path~commit`.
    paths = {re.sub("~[0-9a-f]{40,64}$", "", path) for path in merge.conflicts}
    return sorted(paths) or ([] if merge.is_clean else ["."])


def add_parent(git: Git, commit: str, *parents: str | None) -> str:
    """Return a temporary commit like `commit`, which merges as if it contained `parents`."""
    all_parents = dict.fromkeys(filter(None, (commit, *parents)))
    return create_commit(git, f"{commit}^{{tree}}", all_parents, "") if any(parents) else commit


def create_commit(
    git: Git,
    tree: str,
    parents: Iterable[str],
    message: str,
    *,
    identity: Mapping[str, str] = PLACEHOLDER_IDENTITY,
    sign: bool = False,
) -> str:
    options = [word for parent in parents for word in ("-p", parent)]
    options += ["--gpg-sign"] if sign else []
    return git.run("commit-tree", *options, tree, stdin=os.fsencode(message), env=identity).text


def read_commit_range(git: Git, base: str, tip: str) -> list[Commit]:
    """Return the commits that `tip` has and `base` lacks, parents first."""
    fields = "%x00".join(("%H", "%T", "%P", "%an", "%ae", "%ad", "%B"))
    options = ("-z", "--topo-order", "--reverse", "--date=raw", "--no-show-signature")
    result = git.run("log", *options, f"--format={fields}", f"{base}..{tip}", "--")
    commits = []
    for commit, tree, parents, name, email, date, message in batched(result.fields, 7, strict=True):
        author = {"GIT_AUTHOR_NAME": name, "GIT_AUTHOR_EMAIL": email, "GIT_AUTHOR_DATE": f"@{date}"}
        commits.append(Commit(commit, tree, parents.split(), author, message))
    return commits


def run_commit_message_hook(git: Git, message: str, *, timeout: float) -> str:
    """Return `message` as the hook left it. Raise `GitError` if the hook rejects it."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "COMMIT_EDITMSG")
        path.write_bytes(os.fsencode(message))
        git.run("hook", "run", "--ignore-missing", "commit-msg", "--", path, timeout=timeout)
        return os.fsdecode(path.read_bytes())


def read_identity(git: Git) -> dict[str, str]:
    """Return the user's identity as variables, so that another process can commit for them."""
    git_processes = {role: git.start("var", f"GIT_{role}_IDENT") for role in _ROLES}
    for git_process in git_processes.values():  # Reap both before either can raise.
        git_process.process.wait()
    identity: dict[str, str] = {}
    for role, git_process in git_processes.items():
        name, email, _ = re.split(" <|> ", git_process.wait().text)
        identity |= {f"GIT_{role}_NAME": name, f"GIT_{role}_EMAIL": email}
    return identity


def has_attributes(git: Git, commit: str) -> bool:
    args = ("grep", "--quiet", "-e", ".", commit, "--", "*.gitattributes")
    return git.run(*args, allowed_statuses=(0, 1)).status == 0


def get_environment_merge_heads() -> dict[str, str]:
    """Return the commits that the calling `git merge` is merging, with their names as typed."""
    return {
        variable.removeprefix("GITHEAD_"): name
        for variable, name in os.environ.items()
        if variable.startswith("GITHEAD_") and re.fullmatch("GITHEAD_[0-9a-f]{40,}", variable)
    }


def is_merge_in_progress(git_directory: Path) -> bool:
    # During pre-merge-commit only the environment shows the merge.
    return bool(get_environment_merge_heads()) or any(
        (git_directory / name).exists() for name in ("MERGE_HEAD", "SQUASH_MSG")
    )


def read_pending_merge_heads(git: Git) -> list[str] | None:
    """Return the commits that the next commit merges or squashes, or None if it does neither."""
    if (merge_heads := read_bytes_if_exists(git.git_directory / "MERGE_HEAD")) is not None:
        # The file has the id of the tag object if an annotated tag is being merged.
        revisions = (f"{head}^{{commit}}" for head in merge_heads.decode().split())
        return git.run("rev-parse", *revisions).lines
    if (message := read_bytes_if_exists(git.git_directory / "SQUASH_MSG")) is None:
        return None
    # The message lists the squashed commits, newest first.
    commits = re.findall(r"(?m)^commit ([0-9a-f]{40,})", os.fsdecode(message))
    args = ("merge-base", "--independent", *commits[:_MAX_SQUASHED_COMMIT_COUNT])
    return git.run(*args).lines if commits else []
