"""The pipeline that makes an existing worktree ready. It is safe to repeat and to kill."""

from collections.abc import Callable, Sequence

from worktree_tools.ecosystems.base import Project
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.fs import acquire_lock
from worktree_tools.git.index import start_ignored_listing
from worktree_tools.git.runner import PendingResult
from worktree_tools.git.worktrees import Worktree
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.provision import readiness
from worktree_tools.provision.allocation import claim_allocation
from worktree_tools.provision.commit_trust import is_trusted_commit
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.context import SetupResult as SetupResult
from worktree_tools.provision.dependencies.activation import (
    activate_projects,
    report_skipped_projects,
)
from worktree_tools.provision.dependencies.dependency_sources import provision_paths
from worktree_tools.provision.dependencies.installing import (
    has_applied_outdated_patch,
    inspect_checkout,
    run_installs_and_commands,
)
from worktree_tools.provision.dependencies.lifecycle_state import has_incoming_changes
from worktree_tools.provision.files import copy_plan, env_setup
from worktree_tools.provision.files.copying import is_dependency_copy
from worktree_tools.provision.files.path_dependencies import link_path_dependencies
from worktree_tools.provision.files.restored_files import find_restored_files
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.prebuilt import spares
from worktree_tools.provision.prebuilt.source_comparison import start_source_comparisons
from worktree_tools.provision.prebuilt.spare_policy import MIN_SPARE_ENTRY_COUNT
from worktree_tools.provision.worker_control import hold_foreground_lock
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import STAGING_DIRECTORY_NAME, WorktreePaths
lazy from worktree_tools.provision.files.refresh import refresh_copied_files


def set_up_worktree(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    *,
    allow_untrusted: bool = True,
    rerun: bool = False,
    refresh: bool = False,
    progress: ProgressReporter = NULL_REPORTER,
    check_cancelled: Callable[[], None] | None = None,
    ignored_listing: PendingResult[list[str]] | None = None,
    uses_spare_checkouts: bool = False,
) -> SetupResult:
    """Copy ignored files, update dependencies and run the pending setup commands.

    Without `allow_untrusted`, an untrusted commit receives no secrets and nothing runs in it.
    `rerun` repeats the commands and lifecycle scripts, and `refresh` the copies of unedited files.
    `ignored_listing` lists the source's ignored paths, if the caller has started that already.
    With `uses_spare_checkouts`, spares are requested even if no large directory was copied.
    """
    if worktree.is_missing:
        message = f"The directory {worktree.path} is missing."
        raise WttError(ErrorCode.DIRECTORY_MISSING, message, "Mount its disk, or move it back.")
    if (
        worktree.is_main
        or worktree == snapshot.source
        or readiness.find_incomplete_checkout(worktree)
    ):
        findings = readiness.find_readiness_problems(snapshot, worktree)
        return SetupResult(worktree.path, worktree.branch, not findings, (), findings)
    setup_lock = WorktreePaths(worktree.git_directory).setup_lock
    with start_source_comparisons(snapshot), acquire_lock(setup_lock):
        restored_files = find_restored_files(worktree.path)
        context = SetupContext(snapshot, worktree, progress, check_cancelled)
        context.findings += readiness.find_unapproved_settings(snapshot)
        with context.mark_unfinished(), hold_foreground_lock(snapshot.paths):
            if rerun:
                installs = {
                    k: v._replace(lifecycle_commit=None) for k, v in context.record.installs.items()
                }
                context.save_record(context.record._replace(passed_commands=(), installs=installs))
            problems = _run_setup_steps(
                context, ignored_listing, allow_untrusted=allow_untrusted, refresh=refresh
            )
        result = context.build_result(problems)
        if restored_files:
            restored_files.move_into_place(is_ready=result.is_ready)
    if uses_spare_checkouts or context.largest_copy_entry_count >= MIN_SPARE_ENTRY_COUNT:
        spares.request_spares(snapshot)
    return result


def update_dependencies(
    snapshot: RepositorySnapshot, worktree: Worktree, *, progress: ProgressReporter = NULL_REPORTER
) -> SetupResult | None:
    """Run the installs and lifecycle scripts that a merge, a rebase or a switch has made due.

    Return None if there is nothing to do. Nothing runs for an untrusted commit.
    """
    paths = WorktreePaths(worktree.git_directory)
    is_exempt = (
        worktree.is_main or worktree == snapshot.source or snapshot.is_check_worktree(worktree)
    )
    if is_exempt or not paths.setup_record.exists():
        return None
    # A git command that setup itself runs must not wait for that setup.
    with acquire_lock(paths.setup_lock, wait=False) as is_acquired:
        if not is_acquired:
            return None
        context = SetupContext(snapshot, worktree, progress)
        projects = [p for p in activate_projects(context) if _needs_update(context, p)]
        if not projects:
            return None
        # An install may fix the failure of an earlier one, but none of the other failures.
        roots = {project.root for project in projects}
        other_failures = [f for f in context.record.failures if f.key or f.path not in roots]
        if other_failures:
            return context.build_result([*other_failures, *inspect_checkout(context)])
        if worktree.head and not is_trusted_commit(snapshot, worktree.head):
            untrusted = _build_untrusted_finding(context, "its dependencies were not installed")
            return context.build_result([untrusted])
        with context.mark_unfinished(), hold_foreground_lock(snapshot.paths):
            link_path_dependencies(context)
            problems = run_installs_and_commands(context, projects, ())
        return context.build_result(problems)._replace(provisioned_paths=())


def _run_setup_steps(
    context: SetupContext,
    ignored_listing: PendingResult[list[str]] | None,
    *,
    allow_untrusted: bool,
    refresh: bool,
) -> Sequence[Finding]:
    """Run every step, and return the problems that the last inspection finds."""
    snapshot, worktree, source = context.snapshot, context.worktree, context.snapshot.source_path
    if source and not ignored_listing:
        ignored_listing = start_ignored_listing(snapshot.source_git)
    claim_allocation(snapshot, worktree)
    is_trusted = allow_untrusted or not worktree.head or is_trusted_commit(snapshot, worktree.head)
    projects = activate_projects(context)
    report_skipped_projects(context)
    if source and ignored_listing:
        all_projects, tracked_paths = context.projects.installable, context.tracked_paths
        ignored_paths = ignored_listing.wait()
        entries = copy_plan.build_copy_plan(snapshot, ignored_paths, all_projects)
        entries = [entry for entry in entries if is_trusted or is_dependency_copy(source, entry)]
        entries, findings = copy_plan.validate_copy_plan(snapshot, worktree, tracked_paths, entries)
        context.findings += findings
        context.findings += copy_plan.find_skipped_env_files(
            snapshot, worktree, ignored_paths, entries
        )
        remove_tree(context.checkout / STAGING_DIRECTORY_NAME)
        if refresh:
            refresh_copied_files(context, entries)
        provision_paths(context, entries, projects)
    if not is_trusted:
        consequence = "no secrets were copied and nothing was run"
        context.failures.append(_build_untrusted_finding(context, consequence))
        return inspect_checkout(context)
    env_setup.apply_env_templates(context)
    link_path_dependencies(context)
    commands = readiness.list_pending_commands(snapshot, context.record)
    problems = run_installs_and_commands(context, projects, commands)
    env_setup.report_absent_env_paths(context)
    return problems


def _needs_update(context: SetupContext, project: Project) -> bool:
    if not project.has_install_step:
        return False
    if not (install := context.get_install(project)):
        return project.find_stale_reason() is not None
    if install.input_digest != project.compute_input_digest():
        return True
    if project.build_lifecycle_command():
        return not install.lifecycle_commit or has_incoming_changes(
            context.worktree, install, is_after_operation=True
        )
    if install.has_lifecycle_scripts:
        context.save_install(project, install._replace(has_lifecycle_scripts=False))
    return has_applied_outdated_patch(context, project)


def _build_untrusted_finding(context: SetupContext, consequence: str) -> Finding:
    message = (
        f"This commit is untrusted, so {consequence}. Review it, then run {context.retry_command}."
    )
    return Finding(FindingCode.UNTRUSTED, None, None, message)
