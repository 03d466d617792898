"""Bring worktrees up to date with their bases. A skipped worktree is not touched."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

from worktree_tools.cleanup.fork_points import (
    ForkPoint,
    build_disputed_commit_error,
    get_fork_points,
    record_merged_base,
)
from worktree_tools.cleanup.usage import find_busy_sessions
from worktree_tools.errors import WttError, convert_exception
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.formatting import format_truncated_list
from worktree_tools.fs import acquire_lock
from worktree_tools.git.checkout import find_untracked_conflicts
from worktree_tools.git.config import read_config_boolean
from worktree_tools.git.diff import diff_trees
from worktree_tools.git.graph import count_divergence, read_unpushed_commits
from worktree_tools.git.merge import (
    add_parent,
    create_commit,
    list_conflict_paths,
    merge_commits,
    read_identity,
)
from worktree_tools.git.rebase import ConcurrentChangeError, move_branch, rebase_commits
from worktree_tools.git.reflog import list_local_commits
from worktree_tools.git.runner import GitError
from worktree_tools.git.status import read_status
from worktree_tools.git.submodules import update_submodules
from worktree_tools.git.worktrees import Worktree, get_effective_branch, get_operation_in_progress
from worktree_tools.process.spawning import quote_shell_word
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.capture import record_command
from worktree_tools.stacks import read_stack_records, record_base_commit, record_start_commit
from worktree_tools.storage.paths import Lock
lazy from worktree_tools.provision.commit_trust import is_trusted_commit
lazy from worktree_tools.provision.setup import update_dependencies


class SyncAction(StrEnum):
    FAST_FORWARD = "fast-forward"
    REBASE = "rebase"
    MERGE = "merge"


class SyncReason(StrEnum):
    DIRTY = "dirty"
    CONFLICT = "conflict"
    IN_USE = "in-use"
    OPERATION_IN_PROGRESS = "operation-in-progress"
    FAILED = "failed"  # Git or the system reported an error.


class SyncResult(NamedTuple):
    worktree: Worktree  # With its new HEAD.
    base_name: str
    message: str
    reason: SyncReason | None = None
    action: SyncAction | None = None  # None unless the branch has moved.
    findings: Sequence[Finding] = ()  # Of the dependency update.


class _SyncRequest(NamedTuple):
    worktree: Worktree
    tip: str
    fork_point: ForkPoint
    base_name: str
    base_commit: str
    is_rewritable: bool  # A rebase would lose no merge commit and strand nobody who has fetched.


_SUMMARIES = frozendict(
    {
        SyncAction.FAST_FORWARD: "Fast-forwarded to {}.",
        SyncAction.REBASE: "Rebased onto {}.",
        SyncAction.MERGE: "Merged {}.",
    }
)


def synchronize_worktrees(
    snapshot: RepositorySnapshot,
    worktrees: Sequence[Worktree],
    *,
    progress: ProgressReporter = NULL_REPORTER,
) -> list[SyncResult]:
    """Update each worktree, a stack's base before the branches on it. Each must have a branch."""
    branches = {worktree: get_effective_branch(worktree) or "" for worktree in worktrees}
    tips = {worktree: worktree.head or "" for worktree in worktrees}
    fork_points = get_fork_points(snapshot, {branches[w]: tips[w] for w in worktrees})
    branch_tips = {name: branch.tip for name, branch in snapshot.branches.items()}
    private_commits = read_unpushed_commits(snapshot.git, [*tips.values(), *snapshot.target_tips])
    pushed_names = {r.split("/", 3)[-1] for r in snapshot.branch_tips if "refs/remotes/" in r}
    busy_sessions = find_busy_sessions(snapshot)
    results: dict[Worktree, SyncResult] = {}

    def run_request(worktree: Worktree) -> SyncResult:
        fork_point = fork_points[branches[worktree]]
        base_name = fork_point.base_branch or _get_target_name(snapshot)
        base_commit = branch_tips.get(fork_point.base_branch or "", snapshot.latest_target_commit)
        is_rewritable = all(len(private_commits.get(c, ())) == 1 for c in fork_point.own_commits)
        # A branch can be pushed even if it has only the commits of its base.
        is_rewritable &= not (fork_point.excluded_commit and worktree.branch in pushed_names)
        request = _SyncRequest(
            worktree, tips[worktree], fork_point, base_name, base_commit or "", is_rewritable
        )
        try:
            session = busy_sessions.get(worktree.path)
            return _synchronize_worktree(snapshot, request, session and session.label)
        except (WttError, OSError) as error:
            reason = (
                SyncReason.IN_USE if type(error) is ConcurrentChangeError else SyncReason.FAILED
            )
            return SyncResult(worktree, base_name, convert_exception(error).message, reason)

    with ThreadPoolExecutor() as executor:
        while pending := [worktree for worktree in worktrees if worktree not in results]:
            waiting = {branches[worktree] for worktree in pending}
            ready = [w for w in pending if fork_points[branches[w]].base_branch not in waiting]
            ready = ready or pending  # None is ready if the recorded bases form a cycle.
            for worktree, result in zip(ready, executor.map(run_request, ready), strict=True):
                results[worktree] = result
                if result.action and result.worktree.head:
                    branch_tips[branches[worktree]] = result.worktree.head
    stack_records = read_stack_records(snapshot)
    with suppress(GitError):  # A sandbox may protect git's config. The reflogs remain.
        for result in filter(lambda result: result.action, results.values()):
            branch = result.worktree.name
            if base_branch := fork_points[branch].base_branch:
                record_base_commit(snapshot, branch, branch_tips[base_branch])
            else:
                record_start_commit(snapshot, result.worktree, snapshot.latest_target_commit)
                if fork_points[branch].merge_commit and (record := stack_records.get(branch)):
                    record_merged_base(snapshot, record.base_branch)
    # Installs start last: they fork, which is unsafe while threads are running.
    snapshot = snapshot.reload()
    for worktree, result in results.items():
        if result.action:
            findings = _update_dependencies(snapshot, result.worktree, progress)
            results[worktree] = result._replace(findings=findings)
    return [results[worktree] for worktree in worktrees]


def _get_target_name(snapshot: RepositorySnapshot) -> str:
    is_local = snapshot.latest_target_commit == snapshot.branch_tips.get(snapshot.target_ref)
    return snapshot.target if is_local else snapshot.target_upstream.split("/", 2)[2]


def _synchronize_worktree(
    snapshot: RepositorySnapshot, request: _SyncRequest, busy_session: str | None
) -> SyncResult:
    worktree, base_name, fork_point = request.worktree, request.base_name, request.fork_point

    def skip(reason: SyncReason, message: str) -> SyncResult:
        return SyncResult(worktree, base_name, message, reason)

    if operation := get_operation_in_progress(worktree.git_directory):
        message = f"A {operation} is in progress. Finish or abort it first."
        return skip(SyncReason.OPERATION_IN_PROGRESS, message)
    if not fork_point.commit:
        return skip(SyncReason.CONFLICT, f"It has no commit in common with {base_name}.")
    if fork_point.disputed_commit:
        error = build_disputed_commit_error(snapshot, worktree.name, fork_point)
        return skip(SyncReason.CONFLICT, str(error))
    if not (action := _select_action(snapshot, request)):
        return SyncResult(worktree, base_name, f"Up to date with {base_name}.")
    if action is SyncAction.MERGE and fork_point.has_dropped_commits:
        message = f"It contains commits that {base_name} has dropped, and a merge would keep them."
        return skip(SyncReason.CONFLICT, f"{message}\n{_format_remedy(request, SyncAction.REBASE)}")
    if action is SyncAction.FAST_FORWARD and fork_point.is_reverted:
        message = f"{base_name} has reverted its commits, and a sync would remove their changes."
        remedy = _format_remedy(request, SyncAction.MERGE)
        return skip(SyncReason.CONFLICT, f"{message}\n{remedy}\nThen `git revert` the revert.")
    if busy_session:
        message = f"The turn of {busy_session} is running. Wait for it to end."
        return skip(SyncReason.IN_USE, message)
    if paths := [entry.path for entry in read_status(worktree.git)]:
        message = f"It has uncommitted changes: {format_truncated_list(paths)}. Commit them first."
        return skip(SyncReason.DIRTY, message)
    new_tip, conflicts = request.base_commit, list[str]()
    if action is SyncAction.MERGE:
        new_tip, conflicts = _merge_base_commit(snapshot, request)
    elif action is SyncAction.REBASE and fork_point.own_commits:
        new_tip, conflicts = _rebase_own_commits(snapshot, request, fork_point.commit)
    if conflicts:
        message = f"It conflicts with {base_name} in {format_truncated_list(conflicts)}."
        return skip(SyncReason.CONFLICT, f"{message}\n{_format_remedy(request, action)}")
    changes = diff_trees(worktree.git, request.tip, new_tip)
    if paths := find_untracked_conflicts(worktree, changes):
        message = f"Ignored files would be overwritten: {format_truncated_list(paths)}. Move them."
        return skip(SyncReason.DIRTY, message)
    summary = _SUMMARIES[action].format(base_name)
    # Cleanup and the trust rule read from this message which commits were created here.
    reflog_message = f"rebase (pick): wtt sync onto {request.base_commit}"
    if new_tip == request.base_commit or action is SyncAction.MERGE:
        outcome = "Merge made" if action is SyncAction.MERGE else "Fast-forward"
        reflog_message = f"merge {base_name}: {outcome} by wtt sync"
    with record_command(worktree.git, "wtt sync"):
        move_branch(worktree, new_tip, changes, reflog_message)
        failure = update_submodules(worktree.git, snapshot.source_path, request.tip)
    if failure:
        summary += f" `git submodule update` failed: {failure}"
    return SyncResult(worktree._replace(head=new_tip), base_name, summary, action=action)


def _select_action(snapshot: RepositorySnapshot, request: _SyncRequest) -> SyncAction | None:
    # Its base may have been synced since the fork point was determined.
    behind_count, ahead_count = count_divergence(snapshot.git, request.base_commit, request.tip)
    if not ahead_count:
        return SyncAction.FAST_FORWARD if behind_count else None
    if not (request.is_rewritable and _is_local_work(snapshot, request)):
        return SyncAction.MERGE if behind_count or request.fork_point.has_dropped_commits else None
    has_foreign_commits = ahead_count > len(request.fork_point.own_commits)
    return SyncAction.REBASE if behind_count or has_foreign_commits else None


def _is_local_work(snapshot: RepositorySnapshot, request: _SyncRequest) -> bool:
    """Return False for commits of others that no remote-tracking branch has, as a fork's."""
    own_commits = request.fork_point.own_commits
    is_created_here = {*own_commits} <= {*list_local_commits(request.worktree, None)}
    return is_created_here or is_trusted_commit(snapshot, request.tip)


def _rebase_own_commits(
    snapshot: RepositorySnapshot, request: _SyncRequest, fork_commit: str
) -> tuple[str, list[str]]:
    """Return the rebased tip, or the conflicting paths."""
    worktree, tip, fork_point, _, onto, _ = request
    git, directory = snapshot.source_git, worktree.git_directory / "wtt-rebase"
    with acquire_lock(snapshot.paths.get_lock(Lock.REBASE, worktree.git_directory.name)):
        directory.mkdir(exist_ok=True)
        try:
            new_tip, conflicts = rebase_commits(git, directory, tip, fork_commit, onto)
            if conflicts and not (fork_point.excluded_commit or fork_point.is_reverted):
                # With the base as the upstream, git skips the commits whose patches the base has.
                return rebase_commits(git, directory, tip, onto, onto)
            return new_tip, conflicts
        finally:
            remove_tree(directory)  # This includes the checkouts of a killed sync.


def _merge_base_commit(
    snapshot: RepositorySnapshot, request: _SyncRequest
) -> tuple[str, list[str]]:
    """Return a merge commit, or the conflicting paths."""
    git, parents = snapshot.source_git, (request.tip, request.base_commit)
    theirs = add_parent(git, request.base_commit, request.fork_point.excluded_commit)
    if not (merge := merge_commits(git, request.tip, theirs)).is_clean:
        return request.tip, list_conflict_paths(merge)
    message = f"Merge branch '{request.base_name}' into {request.worktree.branch}\n"
    identity, sign = read_identity(git), bool(read_config_boolean(git, "commit.gpgsign"))
    return create_commit(git, merge.tree, parents, message, identity=identity, sign=sign), []


def _format_remedy(request: _SyncRequest, action: SyncAction) -> str:
    base = quote_shell_word(request.base_name)
    if action is SyncAction.REBASE and request.fork_point.excluded_commit:
        base = f"--onto {base} {request.fork_point.excluded_commit[:12]}"
    return f"To resolve that: cd {quote_shell_word(request.worktree.path)} && git {action} {base}"


def _update_dependencies(
    snapshot: RepositorySnapshot, worktree: Worktree, progress: ProgressReporter
) -> Sequence[Finding]:
    try:
        setup = update_dependencies(snapshot, worktree, progress=progress)
    except (WttError, OSError) as error:  # The other worktrees still need their update.
        return [Finding(FindingCode.SETUP_FAILED, None, None, str(convert_exception(error)))]
    return setup.findings if setup else ()
