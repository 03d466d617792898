"""Proves that a tip was merged by a pull request which received further commits on the server."""

from contextlib import suppress
from typing import NamedTuple

from worktree_tools.cleanup.fork_points import get_fork_point, get_fork_points
from worktree_tools.git.refs import is_ancestor, resolve_commit
from worktree_tools.git.runner import GitError
from worktree_tools.git.worktrees import Worktree
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.stacks import save_worktree_record
from worktree_tools.storage import records
from worktree_tools.storage.paths import WorktreePaths
lazy from worktree_tools.git.diff import list_changed_paths
lazy from worktree_tools.git.graph import read_commits_to_paths
lazy from worktree_tools.git.remotes import fetch_candidate_heads


class _Lookup(NamedTuple):
    tip: str
    newest_commit: str  # The last commit of the target that changed the tip's paths.
    merged_head: str | None  # The head of a merged pull request that contains `tip`.


_LOOKUP_FORMAT = records.RecordFormat(
    records.define_record(
        _Lookup,
        tip=("tip", records.STRING),
        newest_commit=("newest_commit", records.STRING),
        merged_head=("merged_head", records.define_optional(records.STRING)),
    ),
    version=1,
)


def load_merged_head(snapshot: RepositorySnapshot, worktree: Worktree) -> str | None:
    """Return the result of the last lookup for this tip, unless gc has deleted that commit."""
    lookup = _load_lookup(worktree)
    return (
        resolve_commit(snapshot.git, lookup.merged_head) if lookup and lookup.merged_head else None
    )


def look_up_merged_head(snapshot: RepositorySnapshot, worktree: Worktree, *, repeat: bool) -> bool:
    """Search the remote's pull requests, and return whether a merged one contains the tip.

    Without `repeat`, the remote is asked once for each new commit to the tip's paths.
    """
    git, tip = snapshot.git, worktree.head
    target = snapshot.branch_tips.get(snapshot.target_upstream)
    if tip is None or target is None:
        return False
    with suppress(GitError):  # An unreachable remote proves nothing.
        paths = list_changed_paths(git, get_fork_point(snapshot, worktree.name, tip).commit, tip)
        if not (messages := paths and read_commits_to_paths(git, target, tip, paths)):
            return False
        lookup = _Lookup(tip, next(reversed(messages)), None)
        if lookup == _load_lookup(worktree) and not repeat:
            return False
        _save_lookup(worktree, lookup)
        heads = fetch_candidate_heads(snapshot.source_git, snapshot.remote, messages.values())
        fork_points = get_fork_points(snapshot, {h: h for h in heads if is_ancestor(git, tip, h)})
        if merged_head := next((head for head in fork_points if fork_points[head].is_merged), None):
            _save_lookup(worktree, lookup._replace(merged_head=merged_head))
            return True
    return False


def _load_lookup(worktree: Worktree) -> _Lookup | None:
    path = WorktreePaths(worktree.git_directory).pull_request_head_record
    lookup = records.load_record(_LOOKUP_FORMAT, path)
    return lookup if lookup and lookup.tip == worktree.head else None


def _save_lookup(worktree: Worktree, lookup: _Lookup) -> None:
    path = WorktreePaths(worktree.git_directory).pull_request_head_record
    save_worktree_record(_LOOKUP_FORMAT, path, lookup)
