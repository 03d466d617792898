"""Which plain git commands the gate applies to: those that take another branch into the target."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from worktree_tools.errors import WttError
from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.git.merge import get_environment_merge_heads, read_pending_merge_heads
from worktree_tools.git.reachability import are_commits_contained, is_commit_referenced
from worktree_tools.git.refs import is_null_id, parse_branch_ref, resolve_commit
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME, get_user_config_path
lazy from worktree_tools.git.fetch_head import list_fetched_branches
lazy from worktree_tools.git.reflog import ReflogAction, classify_entry, read_head_reflog
lazy from worktree_tools.merge.plain_git import GitCommand
lazy from worktree_tools.merge.refusals import get_target_commit
lazy from worktree_tools.provision.commit_trust import list_trusted_remotes


class BranchUpdate(NamedTuple):
    branch: str
    base_commit: str  # The tip of `branch` before the update.
    heads: Sequence[str]  # The commits that it takes in. Empty for a squash of unknown origin.


def describe_merge(snapshot: RepositorySnapshot, base_commit: str | None) -> BranchUpdate | None:
    """Return the update that the calling `git merge` makes. `base_commit` defaults to HEAD."""
    heads = list(get_environment_merge_heads())
    return _describe_head_update(snapshot, heads, base_commit) if heads else None


def describe_merge_commit(snapshot: RepositorySnapshot) -> BranchUpdate | None:
    """Return the update that the next commit makes, if it concludes a merge or a squash."""
    heads = read_pending_merge_heads(snapshot.current_git) if snapshot.work_tree else None
    return None if heads is None else _describe_head_update(snapshot, heads, None)


def describe_ref_update(snapshot: RepositorySnapshot, ref: str, head: str) -> BranchUpdate | None:
    """Return the update in which `ref` takes in `head`, unless `ref` is created or deleted."""
    branch = snapshot.branches.get(parse_branch_ref(snapshot.git, ref) or "")
    return (
        BranchUpdate(branch.name, branch.tip, [head]) if branch and not is_null_id(head) else None
    )


def describe_push(snapshot: RepositorySnapshot, ref: str, commit: str) -> BranchUpdate | None:
    """Return the update for a push of a local commit. Other clones' pushes are direct commits."""
    update = describe_ref_update(snapshot, ref, commit)
    return update if update and is_commit_referenced(snapshot.git, commit) else None


def describe_transaction(
    snapshot: RepositorySnapshot, command: GitCommand | None, ref: str, commit: str
) -> BranchUpdate | None:
    """Return the update if a rebase or a fetch moves `ref`. A hidden `command` may be either."""
    if command and command.subcommand not in ("rebase", "fetch"):
        return None
    if command and command.subcommand == "fetch":
        update = describe_ref_update(snapshot, ref, commit)
        return None if update and _is_upstream_fetch(snapshot, command, update.branch) else update
    for directory in ("rebase-merge", "rebase-apply"):
        if onto := read_bytes_if_exists(snapshot.git_directory / directory / "onto"):
            return describe_ref_update(snapshot, ref, onto.decode().strip())
    if command:  # `git rebase --apply` writes that file only when it stops at a conflict.
        entries = read_head_reflog(snapshot.current_git)
        bases = (e.new_id for e in entries if classify_entry(e.message) != ReflogAction.REBASE_PICK)
        commit = next(bases, commit)
    return describe_ref_update(snapshot, ref, commit)


def is_update_gated(
    snapshot: RepositorySnapshot, update: BranchUpdate, progress: ProgressReporter
) -> bool:
    """Return whether the target receives commits from outside its history and its upstream."""
    try:
        require_valid_target(snapshot)
        if update.branch != snapshot.target:
            return False
    except WttError as error:
        if not _could_be_target(snapshot, update.branch):
            progress.report_message(str(error))
            return False
    return not (update.heads and _are_heads_upstream(snapshot, update))


def has_merge_checks(snapshot: RepositorySnapshot) -> bool:
    """Return whether checks are configured, approved or not. An invalid config may have some."""
    try:
        return bool(snapshot.config.checks) or "merge.checks" in snapshot.config.unapproved_keys
    except WttError:
        return True


def require_valid_target(snapshot: RepositorySnapshot) -> None:
    """Raise for an invalid config or a misspelled target, which must not disable the gate."""
    config = snapshot.config
    is_absent = config.checks and config.target_branch and snapshot.target not in snapshot.branches
    if is_absent and not resolve_commit(snapshot.git, snapshot.target_upstream):
        get_target_commit(snapshot)


def format_heads(snapshot: RepositorySnapshot, heads: Sequence[str]) -> str:
    """Return the branch names of `heads`, preferring the names that the user typed."""

    def get_head_name(head: str) -> str:
        names = [branch.name for branch in snapshot.branches.values() if branch.tip == head]
        typed_name = get_environment_merge_heads().get(head, "")
        return typed_name if typed_name in names else next(iter(names), head[:12])

    return " + ".join(map(get_head_name, heads)) or "the squash"


def _describe_head_update(
    snapshot: RepositorySnapshot, heads: Sequence[str], base_commit: str | None
) -> BranchUpdate | None:
    worktree = snapshot.current_worktree if snapshot.work_tree else None
    if worktree and worktree.branch and worktree.head:
        return BranchUpdate(worktree.branch, base_commit or worktree.head, heads)
    return None


def _are_heads_upstream(snapshot: RepositorySnapshot, update: BranchUpdate) -> bool:
    """Return whether the branch, its upstream or its namesake on a trusted remote has the heads."""
    remotes = _list_remotes_leniently(snapshot)
    revisions = [update.base_commit, snapshot.get_upstream_ref(update.branch)]
    revisions += [f"refs/remotes/{remote}/{update.branch}" for remote in remotes]
    if are_commits_contained(snapshot.git, update.heads, revisions):
        return True
    if commit := list_fetched_branches(snapshot.current_git, remotes).get(update.branch):
        return are_commits_contained(snapshot.git, update.heads, [*revisions, commit])
    return False


def _is_upstream_fetch(snapshot: RepositorySnapshot, command: GitCommand, branch: str) -> bool:
    """Decide from the arguments, because git updates remote-tracking branches only afterwards."""
    refspecs = [
        arg.lstrip("+").replace("refs/heads/", "").split(":")
        for arg in command.args
        if arg.count(":") == 1
    ]
    if not refspecs:  # The remote's configured refspecs apply.
        return "." not in command.args
    sources = {source for source, destination in refspecs if destination in (branch, "*")}
    is_trusted_remote = not set(command.args).isdisjoint(_list_remotes_leniently(snapshot))
    return is_trusted_remote and sources <= {branch, "*"}


def _list_remotes_leniently(snapshot: RepositorySnapshot) -> list[str]:
    try:
        return list_trusted_remotes(snapshot)
    except WttError:  # A pull may bring the fix for an invalid config.
        return ["origin"]


def _could_be_target(snapshot: RepositorySnapshot, branch: str) -> bool:
    """Guess the target of an invalid config, which must not block merges into other branches."""
    main_worktree = snapshot.main_worktree
    paths = [get_user_config_path(), snapshot.paths.local_config]
    paths += [main_worktree.path / PROJECT_CONFIG_NAME] if main_worktree else []
    for path in paths:
        with suppress(OSError):
            if os.fsencode(branch) in path.read_bytes():
                return True
    default_names = ("main", "master", snapshot.branch_listing.remote_default_branch)
    return not main_worktree or branch in default_names
