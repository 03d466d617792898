"""Creating the commit that merging a branch would add to the target, without moving a ref."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from worktree_tools.config.settings import MergeStrategy
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.config import read_config_boolean
from worktree_tools.git.diff import TreeDiffEntry, diff_trees
from worktree_tools.git.merge import (
    TreeMerge,
    add_parent,
    create_commit,
    has_attributes,
    merge_commits,
    read_commit_range,
    run_commit_message_hook,
)
from worktree_tools.git.refs import find_merge_base, resolve_tree
from worktree_tools.git.runner import Git, GitError
from worktree_tools.merge.queue_store import MergeRequest, Predecessor
from worktree_tools.merge.refusals import ConflictError, build_nothing_to_merge_error
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.cleanup.merged import find_merged_commit
lazy from worktree_tools.merge.check_worktree import (
    lock_check_worktree,
    reset_check_worktree,
)
lazy from worktree_tools.merge.lockfiles import LockfileError, regenerate_lockfiles


class Candidate(NamedTuple):
    request: MergeRequest
    parent: str  # The commit that it was built on.
    commit: str
    tree: str
    changes: list[TreeDiffEntry]  # Relative to `parent`.
    regenerated_paths: list[str]  # Lockfiles that conflicted.


class CandidateBuilder:
    """Merges `request` into the commit `parent` with the request's strategy."""

    def __init__(
        self,
        snapshot: RepositorySnapshot,
        request: MergeRequest,
        parent: str,
        progress: ProgressReporter,
    ) -> None:
        self._snapshot, self._request, self._parent = snapshot, request, parent
        self._progress = progress
        self._regenerated_paths: set[str] = set()
        # Hooks, merge drivers and signing keys may have paths relative to the target's checkout.
        checkout = snapshot.find_worktree_on_branch(snapshot.target)
        self._git = checkout.git if checkout else snapshot.source_git

    def create_candidate(self, predecessors: Sequence[Predecessor]) -> Candidate:
        """Raise `WttError` if the branch conflicts, adds nothing, or cannot be committed.

        `predecessors` are the merges in `parent` that the request's fork point predates.
        """
        git, request, parent = self._git, self._request, self._parent
        # The commits of a squashed or rebased base branch are in the target under other ids.
        inherited = [request.fork_point, *(merge.replaced_tip for merge in predecessors)]
        if predecessors:  # One may be a rewritten version of the branch's base.
            inherited.append(find_merged_commit(git, parent, request.tip, request.fork_point))
        base = add_parent(git, parent, *inherited)
        if request.strategy == MergeStrategy.REBASE:
            commit, tree = self._rebase_commits(base)
        else:
            commit, tree = None, self._merge_trees(base, request.tip)
        changes = diff_trees(git, parent, tree)
        if not changes and (
            request.strategy != MergeStrategy.MERGE
            or find_merge_base(git, parent, request.tip) == request.tip
        ):
            raise build_nothing_to_merge_error(request.branch, self._snapshot.target)
        if not commit:
            parents = (
                [parent] if request.strategy == MergeStrategy.SQUASH else [parent, request.tip]
            )
            message = _apply_commit_message_hook(
                git,
                request.branch,
                self._build_message(base),
                self._snapshot.config.timeout_seconds,
            )
            is_signed = is_signing_enabled(self._snapshot, request)
            commit = create_commit(
                git, tree, parents, message, identity=request.identity, sign=is_signed
            )
        return Candidate(request, parent, commit, tree, changes, sorted(self._regenerated_paths))

    def _merge_trees(self, ours: str, theirs: str) -> str:
        """Return the merged tree of two commits, with conflicting lockfiles regenerated."""
        snapshot, request = self._snapshot, self._request
        merge = merge_with_target_drivers(snapshot, ours, theirs, self._progress)
        if merge.is_clean:
            return merge.tree
        subcommand = "rebase" if request.strategy == MergeStrategy.REBASE else "merge"
        error = ConflictError(
            snapshot, request.branch, snapshot.target, merge.conflicts, subcommand
        )
        try:
            tree = regenerate_lockfiles(snapshot, ours, theirs, merge, self._progress)
        except LockfileError as cause:
            error.message += f" {cause.explanation}"
            error.remedy = cause.format_remedy(snapshot, request, self._parent)
            raise error from cause
        if not tree:
            raise error
        self._regenerated_paths.update(merge.conflicts)
        return tree

    def _rebase_commits(self, base: str) -> tuple[str, str]:
        """Replay the commits that `base` lacks, and return the last commit and its tree."""
        git, request = self._git, self._request
        commits = read_commit_range(git, base, request.tip)
        tip, tree = self._parent, resolve_tree(git, self._parent) or self._parent
        for commit in commits:
            if len(commit.parents) != 1:
                continue
            if commit.parents == [tip]:
                tip, tree = commit.commit, commit.tree
                continue
            # With this parent, the merge base is that of a cherry-pick.
            new_tree = self._merge_trees(
                create_commit(git, tree, commit.parents, ""), commit.commit
            )
            # Like `git rebase`, this drops a commit that has become empty.
            if new_tree != tree or commit.tree == resolve_tree(git, commit.parents[0]):
                identity, tree = {**request.identity, **commit.author}, new_tree
                is_signed = is_signing_enabled(self._snapshot, request)
                tip = create_commit(
                    git, tree, [tip], commit.message, identity=identity, sign=is_signed
                )
        has_merges = any(len(commit.parents) != 1 for commit in commits)
        if has_merges and tree != self._merge_trees(base, request.tip):
            message = f"A rebase of {request.branch} would lose changes of its merge commits."
            command = format_wtt_command("merge", "--strategy", "squash", request.branch)
            raise WttError(ErrorCode.CONFLICT, message, f"To merge it as one commit: {command}")
        return tip, tree

    def _build_message(self, base: str) -> str:
        request, target = self._request, self._snapshot.target
        if request.message:
            return f"{request.message.strip()}\n"
        if request.strategy == MergeStrategy.SQUASH:
            commits = read_commit_range(self._git, base, request.tip)
            messages = [commit.message for commit in commits if len(commit.parents) == 1]
            return _format_squash_message(messages or [commits[0].message])
        kind = "branch " if request.branch in self._snapshot.branches else ""
        destination = "" if target in ("main", "master") else f" into {target}"
        return f"Merge {kind}'{request.branch}'{destination}\n"


def merge_with_target_drivers(
    snapshot: RepositorySnapshot, ours: str, theirs: str, progress: ProgressReporter
) -> TreeMerge:
    """Merge in a work tree that has the `.gitattributes` and merge drivers of the target."""
    checkout = snapshot.find_worktree_on_branch(snapshot.target)
    if checkout and not checkout.is_missing:
        return merge_commits(checkout.git, ours, theirs)
    if not has_attributes(snapshot.git, ours):
        return merge_commits(snapshot.git, ours, theirs)
    with lock_check_worktree(snapshot, progress) as snapshot:
        return merge_commits(reset_check_worktree(snapshot, ours)[0].git, ours, theirs)


def is_signing_enabled(snapshot: RepositorySnapshot, request: MergeRequest) -> bool:
    return not request.is_dry_run and _read_signing_setting(snapshot.current_git)


@cache
def _read_signing_setting(git: Git) -> bool:
    return bool(read_config_boolean(git, "commit.gpgsign"))


def _format_squash_message(messages: Sequence[str]) -> str:
    """Return the first message, whose subject a commit-msg hook has accepted, and list the rest."""
    first, *others = (message.strip() for message in messages)
    return "\n\n".join([first, *(f"* {message}" for message in others)]) + "\n"


@cache  # A bisection builds a branch's commit several times.
def _apply_commit_message_hook(git: Git, branch: str, message: str, timeout: float) -> str:
    """Return `message` as the user's commit-msg hook leaves it, or raise `WttError`."""
    try:
        return run_commit_message_hook(git, message, timeout=timeout)
    except GitError as error:
        subject = message.partition("\n")[0]
        raise WttError(
            ErrorCode.NOT_READY,
            f"The commit-msg hook rejected the message {subject!r}:\n{error.stderr}",
            f"Give another message: {format_wtt_command('merge', '-m', 'MESSAGE', branch)}",
        ) from error
