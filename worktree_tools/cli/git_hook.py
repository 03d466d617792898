"""`wtt hook`. It does not import click, because git waits for it."""

import os
import sys
from collections.abc import Sequence

from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.git_hooks.events import (
    INSTALL_ID,
    REFRESH_HOOK_NAME,
    GitHook,
    HookEvent,
    HookEventType,
    HookFeature,
    parse_git_event,
    parse_pre_commit_event,
)
lazy from worktree_tools.cli.failures import explain_failure
lazy from worktree_tools.cli.views.setup import report_setup_result
lazy from worktree_tools.git.runner import INTERNAL_SKIP_VALUE
lazy from worktree_tools.git_hooks.handlers import (
    handle_git_event,
    handle_pre_commit_event,
    handle_skipped_event,
    install_from_pre_commit,
)
lazy from worktree_tools.process.caller import is_called_by_agent
lazy from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
lazy from worktree_tools.storage.logs import log_failure

HOOK_NAMES = (*map(str, GitHook), REFRESH_HOOK_NAME, INSTALL_ID, *map(str, HookFeature))


def run_git_hook(hook_name: str, args: Sequence[str]) -> int:
    """Handle a git hook or a pre-commit id, and return its exit status. Only the gate fails."""
    feature = HookFeature(hook_name) if hook_name in HookFeature else None
    event = parse_pre_commit_event(feature) if feature else parse_git_event(hook_name, args)
    skip_value = os.environ.get("WTT_SKIP") or "0"
    if not event or skip_value == INTERNAL_SKIP_VALUE:
        return 0
    is_skipped = skip_value != "0" and event.type is not HookEventType.REFRESH_REQUESTED
    # pre-commit sets this for a hook that it has displaced, and fails if a nested run inherits it.
    os.environ.pop("PRE_COMMIT_RUNNING_LEGACY", None)
    snapshot = None
    try:
        snapshot = read_repository_snapshot()
        if is_skipped:
            handle_skipped_event(snapshot, event, feature)
        else:
            _handle_event(snapshot, event, feature)
    except Exception as exception:
        error = explain_failure(exception)
        if is_skipped:
            return 0
        if event.is_refusable:
            print_message(str(error))
            if sys.stderr.isatty() and not is_called_by_agent():
                print_message("To merge without checks, put WTT_SKIP=1 before the git command.")
            return 1
        print_message(f"worktree-tools ({hook_name}): {error}")
        if snapshot:  # The application that ran git may not show stderr.
            log_failure(snapshot.paths, hook_name, error)
    return 0


def _handle_event(
    snapshot: RepositorySnapshot, event: HookEvent, feature: HookFeature | None
) -> None:
    if event.type is HookEventType.INSTALL_REQUESTED:
        install_from_pre_commit(snapshot)
        return
    if feature:
        setup_result = handle_pre_commit_event(snapshot, event, feature, ConsoleReporter())
    else:
        setup_result = handle_git_event(snapshot, event, ConsoleReporter())
    if setup_result:
        report_setup_result(setup_result)
