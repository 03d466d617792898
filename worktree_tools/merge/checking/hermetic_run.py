"""One run in the check worktree: checkout, setup as in a fresh clone, and the checks."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from worktree_tools.config.settings import DependencyMethod
from worktree_tools.databases.copies import load_copies
from worktree_tools.formatting import format_truncated_list
from worktree_tools.git.worktrees import Worktree
from worktree_tools.merge.checking.build_cache import claim_cached_paths, complete_build_cache
from worktree_tools.merge.checking.check_runner import (
    MAX_DETAIL_LINE_COUNT,
    CheckRunner,
    convert_setup_findings,
)
from worktree_tools.merge.checking.check_worktree import list_untracked_paths, reset_check_worktree
from worktree_tools.merge.pass_cache import compute_environment_key
from worktree_tools.merge.results import CheckFailure, MergeReason
from worktree_tools.process.shell import (
    CancellationCheck,
    run_shell_command,
    terminate_command_processes,
)
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.check_setup import list_undeclared_packages, set_up_check_worktree
from worktree_tools.provision.database_retention import drop_check_databases
from worktree_tools.provision.databases import explain_check_databases
from worktree_tools.provision.environment import build_command_environment
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.logs import create_log_file
from worktree_tools.storage.paths import WorktreePaths

_MAX_PATCH_LINE_LENGTH = 200


def run_hermetic_checks(
    snapshot: RepositorySnapshot,
    commit: str,
    base_commit: str,
    commands: Sequence[str],
    progress: ProgressReporter,
    check_cancelled: CancellationCheck,
) -> CheckFailure | None:
    """Run `commands` on `commit` up to the first failure. The caller holds the check lock."""
    _finish_killed_run(snapshot, progress)
    cache_patterns = snapshot.config.check_cache_paths
    worktree, checkout = reset_check_worktree(snapshot, commit, keeps_cache=bool(cache_patterns))
    cached_paths = claim_cached_paths(worktree, cache_patterns)
    untracked_paths = [
        path
        for path in list_untracked_paths(worktree)
        if not any(map(PurePosixPath(path).is_relative_to, cached_paths))
    ]
    with checkout.copy_index() as baseline, _tear_down_afterwards(snapshot, worktree, progress):
        runner = CheckRunner(snapshot, worktree, base_commit, progress, check_cancelled)
        setup = set_up_check_worktree(
            snapshot,
            worktree,
            untracked_paths,
            compute_environment_key(snapshot),
            cached_paths=cached_paths,
            progress=progress,
            check_cancelled=runner.check_setup_cancelled,
        )
        if failure := convert_setup_findings(setup.findings):
            return failure
        if checkout.diff_tracked_files(baseline):
            checkout.accept_files_with_equal_content(baseline)
            if patch := checkout.diff_tracked_files(baseline):
                return _build_modification_failure(None, patch, runner.log_path)
        for command in commands:
            if failure := runner.run_check(command):
                notes = (
                    _describe_undeclared_packages(snapshot, failure.detail),
                    explain_check_databases(setup.findings),
                )
                failure = failure._replace(detail="\n".join(filter(None, (failure.detail, *notes))))
                break
            if patch := checkout.diff_tracked_files(baseline):
                return _build_modification_failure(command, patch, runner.log_path)
    if not runner.was_interrupted:
        complete_build_cache(worktree)
    return failure


@contextmanager
def _tear_down_afterwards(
    snapshot: RepositorySnapshot, worktree: Worktree, progress: ProgressReporter
) -> Iterator[None]:
    if snapshot.config.teardown_commands:
        WorktreePaths(worktree.git_directory).teardown_marker.touch()
    try:
        yield
    finally:
        _run_pending_teardown(snapshot, worktree, progress)
        if load_copies(snapshot.common_directory):
            terminate_command_processes(worktree.path)  # A connection would prevent the drop.
            drop_check_databases(snapshot)


def _finish_killed_run(snapshot: RepositorySnapshot, progress: ProgressReporter) -> None:
    """Run a teardown that is still due, while the worktree has the files of its commit."""
    worktree = snapshot.find_worktree_at(snapshot.check_worktree_path)
    if worktree and not worktree.is_missing:
        _run_pending_teardown(snapshot, worktree, progress)


def _run_pending_teardown(
    snapshot: RepositorySnapshot, worktree: Worktree, progress: ProgressReporter
) -> None:
    """A failure is only reported, because it says nothing about the commit."""
    marker = WorktreePaths(worktree.git_directory).teardown_marker
    if not marker.exists():
        return
    environment = build_command_environment(snapshot, worktree)
    log_path = create_log_file(snapshot.paths, "teardown")
    for command in snapshot.config.teardown_commands:
        result = run_shell_command(
            command,
            cwd=worktree.path,
            env=environment,
            log_path=log_path,
            timeout=snapshot.config.timeout_seconds,
        )
        if not result.succeeded:
            status = result.format_status()
            progress.report_message(f"The teardown `{command}` failed ({status}). Log: {log_path}")
    marker.unlink()


def _build_modification_failure(command: str | None, patch: str, log_path: Path) -> CheckFailure:
    """Describe the `patch` that the check `command`, or else the setup, made to tracked files."""
    content = os.fsencode(f"{patch}\n")
    with log_path.open("ab") as log:
        log.write(content)
    lines = content.decode(errors="replace").splitlines()[:MAX_DETAIL_LINE_COUNT]
    excerpt = textwrap.indent("\n".join(line[:_MAX_PATCH_LINE_LENGTH] for line in lines), "  ")
    detail = f"{excerpt}\nCommit that change, or use a command that changes no tracked file."
    cause = f"{f'`{command}`' if command else 'Setup'} changed tracked files"
    reason = MergeReason.CHECKS_FAILED if command else MergeReason.NOT_READY
    return CheckFailure(reason, cause, detail, str(log_path), command)


def _describe_undeclared_packages(snapshot: RepositorySnapshot, output: str) -> str:
    is_installed = snapshot.config.check_method == DependencyMethod.INSTALL
    if not (packages := list_undeclared_packages(snapshot) if is_installed else []):
        return ""
    # The list is truncated, so the packages that the output mentions come first.
    packages = sorted(packages, key=lambda name: name.lower() not in output.lower())
    return (
        "The main checkout has packages that the project does not declare: "
        f"{format_truncated_list(packages)}. The checks have one only if a setup command installs "
        "it, so declare any other that they need."
    )
