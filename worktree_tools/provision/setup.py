"""Running the steps in a task worktree. It is safe to repeat and to kill."""

from collections.abc import Callable
from contextlib import nullcontext

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import acquire_lock
from worktree_tools.git.prepared_checkout import is_initializing
from worktree_tools.git.worktrees import Worktree
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.provision import readiness
from worktree_tools.provision.allocation import claim_allocation
from worktree_tools.provision.commit_trust import approve_worktree, is_trusted_worktree
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.context import SetupResult as SetupResult
from worktree_tools.provision.files import env_setup
from worktree_tools.provision.files.restored_files import find_restored_files
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.prebuilt import spares
from worktree_tools.provision.prebuilt.source_comparison import SourceScan, start_source_scan
from worktree_tools.provision.prebuilt.spare_policy import MIN_SPARE_ENTRY_COUNT
from worktree_tools.provision.steps import Step, iterate_steps, run_steps
from worktree_tools.provision.worker_control import hold_foreground_lock
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths
lazy from worktree_tools.provision.create import complete_interrupted_checkout


def set_up_worktree(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    *,
    allow_untrusted: bool = True,
    rerun: bool = False,
    refresh: bool = False,
    progress: ProgressReporter = NULL_REPORTER,
    check_cancelled: Callable[[], None] | None = None,
    source_scan: SourceScan | None = None,
    uses_spare_checkouts: bool = False,
) -> SetupResult:
    """Copy the ignored files that `worktree` lacks, and run every step that is due.

    Without `allow_untrusted`, an untrusted commit receives nothing and nothing runs in it.
    `rerun` repeats the commands and lifecycle scripts, and `refresh` the copies of unedited files.
    `source_scan` is started here, unless the caller did that before it added the worktree.
    With `uses_spare_checkouts`, spares are requested even if no large directory was copied.
    """
    if is_initializing(worktree) and complete_interrupted_checkout(snapshot, worktree):
        snapshot = snapshot.reload()
        worktree = snapshot.find_worktree_at(worktree.path) or worktree
    if worktree.is_missing:
        message = f"The directory {worktree.path} is missing."
        raise WttError(ErrorCode.DIRECTORY_MISSING, message, "Mount its disk, or move it back.")
    is_source = worktree.is_main or worktree == snapshot.source
    if is_source or readiness.find_incomplete_checkout(worktree):
        findings = readiness.find_readiness_problems(snapshot, worktree)
        return SetupResult(worktree.path, worktree.branch, not findings, (), findings)
    setup_lock = WorktreePaths(worktree.git_directory).setup_lock
    scan_context = nullcontext(source_scan) if source_scan else start_source_scan(snapshot)
    with scan_context as scan, acquire_lock(setup_lock):
        restored_files = find_restored_files(worktree.path)
        context = SetupContext(snapshot, worktree, progress, check_cancelled)
        context.refreshes_copies, context.source_scan = refresh, scan
        context.findings += readiness.find_unapproved_settings(snapshot)

        def should_run(step: Step) -> bool:
            is_rerun = rerun and (step.reads_source or step.name.startswith("command:"))
            return is_rerun or step.is_repeated or _is_outdated(context, step)

        with hold_foreground_lock(snapshot.paths):
            claim_allocation(snapshot, worktree)
            if allow_untrusted:
                approve_worktree(snapshot, worktree)
            if allow_untrusted or is_trusted_worktree(snapshot, worktree):
                run_steps(context, should_run)
                env_setup.report_absent_env_paths(context)
            else:
                untrusted = _build_untrusted_finding(context, "nothing was copied or run")
                context.save_record(context.record._replace(failures=(untrusted,)))
        result = context.build_result(readiness.inspect_worktree(context))
        if restored_files:
            restored_files.move_into_place(is_ready=result.is_ready)
    if uses_spare_checkouts or context.largest_copy_entry_count >= MIN_SPARE_ENTRY_COUNT:
        spares.request_spares(snapshot)
    return result


def update_dependencies(
    snapshot: RepositorySnapshot, worktree: Worktree, *, progress: ProgressReporter = NULL_REPORTER
) -> SetupResult | None:
    """Run the steps that a merge, a rebase or a switch has made due.

    Return None if there is nothing to do. Nothing runs for an untrusted commit.
    """
    paths = WorktreePaths(worktree.git_directory)
    is_source = worktree.is_main or worktree == snapshot.source
    if is_source or snapshot.is_check_worktree(worktree) or not paths.setup_record.exists():
        return None
    # A git command that setup itself runs must not wait for that setup.
    with acquire_lock(paths.setup_lock, wait=False) as is_acquired:
        if not is_acquired:
            return None
        context = SetupContext(snapshot, worktree, progress)
        if not any(_is_outdated(context, step) for step in iterate_steps(context)):
            return None
        if not is_trusted_worktree(snapshot, worktree):
            untrusted = _build_untrusted_finding(context, "its dependencies were not installed")
            return context.build_result([untrusted])
        # An earlier setup may have stopped before it had copied everything.
        has_failed = bool(context.record.failures)

        def should_run(step: Step) -> bool:
            is_needed = has_failed or step.name == "path-dependencies"
            return (step.is_repeated and is_needed) or _is_outdated(context, step)

        with hold_foreground_lock(snapshot.paths):
            run_steps(context, should_run)
        result = context.build_result(readiness.inspect_worktree(context))
        return result._replace(provisioned_paths=())


def _is_outdated(context: SetupContext, step: Step) -> bool:
    has_other_source = step.reads_source and context.record.commit != context.worktree.head
    return has_other_source or step.is_due(context.record)


def _build_untrusted_finding(context: SetupContext, consequence: str) -> Finding:
    message = (
        f"This commit is untrusted, so {consequence}. Review it, then run {context.retry_command}."
    )
    return Finding(FindingCode.UNTRUSTED, None, None, message)
