"""Does a merge pass the checks in a fresh clone? The queue, the gate and `wtt push` ask here."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from worktree_tools.config.layers import GATE_KEYS
from worktree_tools.errors import ErrorCode, WttError, convert_exception
from worktree_tools.git.merge import add_parent, create_commit
from worktree_tools.git.refs import find_merge_base, is_ancestor, resolve_tree
from worktree_tools.git.status import read_status
from worktree_tools.merge import pass_cache, refusals
from worktree_tools.merge.results import CheckFailure, MergeReason
from worktree_tools.process.caller import format_approval_remedy
from worktree_tools.process.shell import CancellationCheck, get_marker_variable
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME
lazy from worktree_tools.cleanup.fork_points import get_fork_point
lazy from worktree_tools.databases.isolation import has_development_database
lazy from worktree_tools.git.snapshots import write_work_tree_snapshot
lazy from worktree_tools.merge.candidates import merge_with_target_drivers
lazy from worktree_tools.merge.check_history import (
    compute_input_checksum,
    record_check_state,
    record_commit_state,
)
lazy from worktree_tools.merge.check_run import (
    CheckRunner,
    convert_setup_findings,
    run_hermetic_checks,
)
lazy from worktree_tools.merge.check_worktree import lock_check_worktree
lazy from worktree_tools.provision.readiness import find_readiness_problems
lazy from worktree_tools.provision.setup import set_up_worktree

NO_CHECKS_MESSAGE = f"No checks are configured (`checks` under [merge] in {PROJECT_CONFIG_NAME})."


class Merge(NamedTuple):
    """The result of merging one or more branches into `base_commit`."""

    subject: str  # Its name in messages, such as "main + fix-export".
    base_commit: str  # The value of WTT_BASE.
    commit: str
    tree: str
    # Identifies the history from `base_commit` to `commit`, which a check can read. The id of
    # `commit` cannot, because it depends on the time.
    merged_commits: Sequence[str]


class CheckResult(NamedTuple):
    commands: Sequence[str]  # The checks that apply.
    failure: CheckFailure | None = None
    is_cached: bool = False


def check_merge(
    snapshot: RepositorySnapshot,
    merge: Merge,
    progress: ProgressReporter,
    *,
    commands: Sequence[str] | None = None,
    check_cancelled: CancellationCheck = lambda: None,
) -> CheckResult:
    """Run `commands` on `merge` in the check worktree, unless it has passed them before.

    `commands` defaults to the checks that apply to the changed paths. If they are given, they run
    even after a pass, to show whether they pass now.
    """
    uses_cache = commands is None
    if commands is None:
        commands = pass_cache.select_check_commands(snapshot, merge.base_commit, merge.tree)
        if not commands:
            return CheckResult(commands)
    require_outside_check(snapshot)
    record = pass_cache.PassRecord(merge.base_commit, commands, merge.merged_commits)
    try:
        if uses_cache and pass_cache.has_pass(snapshot, merge.tree, record):
            return CheckResult(commands, is_cached=True)
        with lock_check_worktree(snapshot, progress) as snapshot:
            check_cancelled()
            # The lock's last holder may have checked the same merge.
            if uses_cache and pass_cache.has_pass(snapshot, merge.tree, record):
                return CheckResult(commands, is_cached=True)
            progress.report_message(f"Checking {merge.subject}")
            failure = run_hermetic_checks(
                snapshot, merge.commit, merge.base_commit, commands, progress, check_cancelled
            )
            if not failure:
                pass_cache.record_pass(snapshot, merge.tree, record)
    except (WttError, OSError) as error:
        detail = str(convert_exception(error))
        failure = CheckFailure(MergeReason.NOT_READY, "The checks could not run", detail)
    return CheckResult(commands, failure)


def check_branch(
    snapshot: RepositorySnapshot,
    branch: str,
    base_commit: str,
    *,
    base_name: str,
    progress: ProgressReporter,
) -> None:
    """Raise `WttError` unless `branch` passes when merged into `base_commit`, named `base_name`."""
    git, tip = snapshot.git, snapshot.branches[branch].tip
    require_approved_checks(snapshot)
    refusals.require_committed_branch(snapshot, branch)
    fork_point = get_fork_point(snapshot, branch, tip)
    refusals.require_own_commits(snapshot, branch, tip, fork_point, keeps_history=True)
    if is_ancestor(git, tip, base_commit):
        raise refusals.build_nothing_to_merge_error(branch, base_name)
    # A stacked branch is checked together with its unmerged base.
    excluded_commit = None if fork_point.base_branch else fork_point.excluded_commit
    ours = add_parent(git, base_commit, excluded_commit)
    tree_merge = merge_with_target_drivers(snapshot, ours, tip, progress)
    if not tree_merge.is_clean:
        raise refusals.ConflictError(snapshot, branch, base_name, tree_merge.conflicts)
    commit = create_commit(git, tree_merge.tree, [base_commit, tip], f"Merge branch '{branch}'\n")
    merge = Merge(f"{base_name} + {branch}", base_commit, commit, tree_merge.tree, [tip])
    commands, failure, _ = check_merge(snapshot, merge, progress)
    if commands and (not failure or failure.reason == MergeReason.CHECKS_FAILED):
        valid_at = None if failure else refusals.get_target_commit(snapshot)
        record_commit_state(snapshot, branch, tip, is_passed=not failure, target_commit=valid_at)
    if failure:
        raise refusals.build_check_failure_error(snapshot, branch, failure, base_name)


def check_target(
    snapshot: RepositorySnapshot,
    merge: Merge,
    failure: CheckFailure,
    progress: ProgressReporter,
    check_cancelled: CancellationCheck,
) -> CheckFailure | None:
    """Return the failure of `merge.base_commit` alone, if it is at the same step as `failure`."""
    base = merge.base_commit
    tree = resolve_tree(snapshot.git, base) or base
    # A setup that has passed before can still fail now, for example without a network.
    if (passed := pass_cache.find_pass(snapshot, tree)) and failure.command in passed.commands:
        return None
    commands = pass_cache.select_check_commands(snapshot, base, merge.tree)
    commands = commands[: commands.index(failure.command) + 1] if failure.command else []
    if not (target_failure := pass_cache.find_target_failure(snapshot, base, commands)):
        target = Merge(f"{snapshot.target} alone", base, base, tree, [])
        target_failure = check_merge(
            snapshot, target, progress, commands=commands, check_cancelled=check_cancelled
        ).failure
        if target_failure and target_failure.command:
            pass_cache.record_target_failure(snapshot, base, commands, target_failure)
    return target_failure if target_failure and target_failure.step == failure.step else None


def check_head_commit(
    snapshot: RepositorySnapshot, progress: ProgressReporter
) -> CheckFailure | None:
    """Check the current worktree's HEAD in the check worktree, as a merge would."""
    require_approved_checks(snapshot)
    git, worktree = snapshot.git, snapshot.current_worktree
    target_commit = refusals.get_target_commit(snapshot)
    head = worktree.head or target_commit
    if read_status(worktree.git):
        progress.report_message("Uncommitted changes are not part of this check")
    base = find_merge_base(git, target_commit, head) or target_commit
    merge = Merge(worktree.name, base, head, resolve_tree(git, head) or head, [head])
    commands = pass_cache.select_check_commands(snapshot, base, merge.tree)
    if head == base:  # The target itself has no changed paths by which to select checks.
        commands = [check.command for check in snapshot.config.checks]
    return check_merge(snapshot, merge, progress, commands=commands).failure


def check_working_files(
    snapshot: RepositorySnapshot, progress: ProgressReporter
) -> CheckFailure | None:
    """Run every check in the current worktree. A pass here exempts no merge from its checks."""
    require_approved_checks(snapshot)
    if not snapshot.config.checks:
        return None
    worktree, target = snapshot.current_worktree, snapshot.branches.get(snapshot.target)
    if worktree == snapshot.source and worktree.head and has_development_database(snapshot):
        progress.report_message("The checks run in the check worktree, on a copy of your database")
        tree = write_work_tree_snapshot(worktree.git, lambda path: True)
        commit = create_commit(snapshot.git, tree, [worktree.head], "Uncommitted changes\n")
        merge = Merge(
            worktree.name, target.tip if target else worktree.head, commit, tree, [commit]
        )
        commands = [check.command for check in snapshot.config.checks]
        return check_merge(snapshot, merge, progress, commands=commands).failure
    runner = CheckRunner(snapshot, worktree, target.tip if target else "", progress)
    if worktree != snapshot.source and find_readiness_problems(snapshot, worktree):
        setup = set_up_worktree(
            snapshot,
            worktree,
            allow_untrusted=False,
            progress=progress,
            check_cancelled=runner.check_setup_cancelled,
        )
        if failure := convert_setup_findings(setup.findings):
            return failure
    name, status_entries = worktree.name, read_status(worktree.git)
    checksum = compute_input_checksum(snapshot, name, worktree.head or "", status_entries)
    failures = (runner.run_check(check.command) for check in snapshot.config.checks)
    failure = next(filter(None, failures), None)
    record_check_state(snapshot, name, checksum, is_passed=not failure, target_commit=None)
    return failure


def require_approved_checks(snapshot: RepositorySnapshot) -> None:
    """Raise `WttError` if a key that affects the checks has changed since its approval."""
    config = snapshot.config
    gate_keys = GATE_KEYS if config.checks else ("merge.checks",)
    if keys := [key for key in gate_keys if key in config.unapproved_keys]:
        message = f"{PROJECT_CONFIG_NAME} has a change to `{keys[0]}` that you have not approved."
        if not config.has_approval:
            message = f"{PROJECT_CONFIG_NAME} has not been approved in this clone."
        raise WttError(ErrorCode.UNTRUSTED, message, format_approval_remedy())


def require_outside_check(snapshot: RepositorySnapshot) -> None:
    """Raise `WttError` if a command in the check worktree started this process."""
    if get_marker_variable(snapshot.check_worktree_path) in os.environ:
        message = "A check started a merge in its own repository, which would wait for that check."
        raise WttError(ErrorCode.NESTED_MERGE, message, "Remove the merge from the check.")
