"""The action for each hook event."""

import os
import sys
from collections.abc import Collection

from worktree_tools.git.refs import is_null_id, resolve_commit
from worktree_tools.git.worktrees import get_effective_branch, get_operation_in_progress
from worktree_tools.git_hooks.events import HookEvent, HookEventType, HookFeature
from worktree_tools.git_hooks.repair import InstallationKind, load_installation, repair_hooks
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.cleanup.selection import run_automatic_cleanup
lazy from worktree_tools.git.reflog import read_last_switch
lazy from worktree_tools.git.submodules import update_submodules
lazy from worktree_tools.git_hooks.gating import record_merge, run_gate
lazy from worktree_tools.git_hooks.installer import install_hooks, refresh_hooks
lazy from worktree_tools.git_hooks.pre_commit import list_configured_ids
lazy from worktree_tools.provision.commit_trust import is_trusted_worktree
lazy from worktree_tools.provision.readiness import describe_outdated_dependencies
lazy from worktree_tools.provision.setup import SetupResult, set_up_worktree, update_dependencies
lazy from worktree_tools.storage.switch_spool import BranchSwitch, record_switch


def handle_git_event(
    snapshot: RepositorySnapshot, event: HookEvent, progress: ProgressReporter
) -> SetupResult | None:
    """Handle an event from a shim. The gate refuses a command by raising `WttError`."""
    if event.type is HookEventType.REFRESH_REQUESTED:
        refresh_hooks(snapshot)
        return None
    # A pull can bring a hook manager in a file that is not watched.
    is_merge = event.type in (HookEventType.MERGED, HookEventType.REBASED)
    is_forced = is_merge and not _is_in_linked_worktree(snapshot)
    repair_hooks(snapshot.repository, force=is_forced, snapshot=snapshot)
    return _dispatch_event(snapshot, event, set(HookFeature), progress)


def handle_pre_commit_event(
    snapshot: RepositorySnapshot, event: HookEvent, feature: HookFeature, progress: ProgressReporter
) -> SetupResult | None:
    repair_hooks(snapshot.repository)
    if _has_all_shims(snapshot):  # They handle the same event.
        return None
    hook_ids = list_configured_ids(snapshot.current_git.directory)
    # pre-commit lacks the gate's hooks. A manual `pre-commit run` installs nothing.
    if HookFeature.MERGE_CHECKS in hook_ids and "GIT_EXEC_PATH" in os.environ:
        _install_gate(snapshot, event, progress)
    features = {feature}
    # `worktree-setup` has no stage after a merge or a rebase.
    if feature is HookFeature.CLEANUP and HookFeature.SETUP in hook_ids:
        features.add(HookFeature.SETUP)
    return _dispatch_event(snapshot, event, features, progress)


def install_from_pre_commit(snapshot: RepositorySnapshot) -> None:
    """Install every git hook, to run the program in pre-commit's environment."""
    if os.environ.get("CI") and "GIT_EXEC_PATH" not in os.environ:
        return
    installation = load_installation(snapshot.paths)
    kind = installation and installation.kind
    # pre-commit creates another environment for each `rev`.
    is_same_program = installation and installation.python_path == sys.executable
    if kind is InstallationKind.DIRECT or (kind is InstallationKind.PRE_COMMIT and is_same_program):
        repair_hooks(snapshot.repository)
    else:
        install_hooks(snapshot, InstallationKind.PRE_COMMIT)


def handle_skipped_event(
    snapshot: RepositorySnapshot, event: HookEvent, feature: HookFeature | None
) -> None:
    """Record a merge for which the user has disabled the hooks with WTT_SKIP."""
    if feature and (feature is not HookFeature.MERGE_CHECKS or _has_all_shims(snapshot)):
        return
    if event.type not in (HookEventType.MERGE_STARTING, HookEventType.REBASE_STARTING):
        record_merge(snapshot, event, is_unchecked=True)


def _has_all_shims(snapshot: RepositorySnapshot) -> bool:
    installation = load_installation(snapshot.paths)
    return installation is not None and installation.kind is not InstallationKind.GATE_ONLY


def _install_gate(
    snapshot: RepositorySnapshot, event: HookEvent, progress: ProgressReporter
) -> None:
    previous = load_installation(snapshot.paths)
    if previous and previous.python_path == sys.executable:
        return
    installation = install_hooks(snapshot, InstallationKind.GATE_ONLY)
    if not previous:
        progress.report_message(
            "worktree-tools: added a reference-transaction hook and two others, so that the checks "
            "also run before a fast-forward or a rebase."
        )
        if event.type is HookEventType.MERGED and installation.gated_branch:
            progress.report_message(
                "This merge started without them. If it was a fast-forward, it is unchecked: "
                f"run `{format_wtt_command('check')}`."
            )


def _dispatch_event(
    snapshot: RepositorySnapshot,
    event: HookEvent,
    features: Collection[HookFeature],
    progress: ProgressReporter,
) -> SetupResult | None:
    if event.is_refusable:
        run_gate(snapshot, event, progress)
        return None
    if not snapshot.work_tree:
        return None
    if event.type is HookEventType.CHECKED_OUT:
        return _handle_checkout(snapshot, event, features, progress)
    setup_result = None
    if event.type is HookEventType.SQUASH_STAGED:
        # It is handled at its commit, which no longer names its source, so that is remembered now.
        is_trusted_worktree(snapshot, snapshot.current_worktree)
    else:
        if HookFeature.MERGE_CHECKS in features:
            _complete_merge(snapshot, event, progress)
        if HookFeature.SETUP in features and _is_in_linked_worktree(snapshot):
            worktree = snapshot.current_worktree
            setup_result = update_dependencies(snapshot, worktree, progress=progress)
    needs_cleanup = HookFeature.CLEANUP in features and event.type is not HookEventType.COMMITTED
    if needs_cleanup and (snapshot.common_directory / "worktrees").exists():
        for removed in run_automatic_cleanup(snapshot, progress=progress).removed:
            progress.report_message(removed.message)
    return setup_result


def _handle_checkout(
    snapshot: RepositorySnapshot,
    event: HookEvent,
    features: Collection[HookFeature],
    progress: ProgressReporter,
) -> SetupResult | None:
    is_linked = _is_in_linked_worktree(snapshot)
    needs_setup = is_linked and HookFeature.SETUP in features
    if is_linked and is_null_id(event.old_commit):
        if not needs_setup:
            return None
        worktree = snapshot.current_worktree
        return set_up_worktree(snapshot, worktree, allow_untrusted=False, progress=progress)
    # A rebase or bisect detaches HEAD only temporarily.
    operation = get_operation_in_progress(snapshot.git_directory)
    if HookFeature.SWITCH_RECORDING in features and operation not in ("rebase", "bisect"):
        _record_switch(snapshot, event)
    if needs_setup and operation != "rebase" and event.old_commit != event.new_commit:
        return update_dependencies(snapshot, snapshot.current_worktree, progress=progress)
    return None


def _record_switch(snapshot: RepositorySnapshot, event: HookEvent) -> None:
    git = snapshot.current_git
    old_branch, new_branch = read_last_switch(git, event.old_commit)
    if old_branch or not is_null_id(event.old_commit):  # Otherwise this is a clone.
        commits = event.old_commit, event.new_commit
        record_switch(
            snapshot.database, BranchSwitch(git.directory, old_branch, new_branch, *commits)
        )


def _complete_merge(
    snapshot: RepositorySnapshot, event: HookEvent, progress: ProgressReporter
) -> None:
    """Record a merge into the target, move its submodules, and report stale dependencies."""
    if event.type is HookEventType.MERGED:
        record_merge(snapshot, event, is_unchecked=False)
    worktree = snapshot.current_worktree
    if get_effective_branch(worktree) != snapshot.target:
        return
    revision = "HEAD^" if event.type is HookEventType.COMMITTED else "ORIG_HEAD"
    if not (worktree.head and (old_commit := resolve_commit(worktree.git, revision))):
        return
    timeout = snapshot.config.timeout_seconds
    messages = [update_submodules(worktree.git, snapshot.source_path, old_commit, timeout=timeout)]
    if worktree == snapshot.source:
        messages.append(describe_outdated_dependencies(snapshot, old_commit, worktree.head))
    for message in filter(None, messages):
        progress.report_message(message)


def _is_in_linked_worktree(snapshot: RepositorySnapshot) -> bool:
    return snapshot.git_directory != snapshot.common_directory
