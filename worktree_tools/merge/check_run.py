"""One run of the checks: the checkout, the setup as in a fresh clone, and the commands."""

import os
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath

from worktree_tools.config.settings import DependencyMethod
from worktree_tools.databases.copies import load_copies
from worktree_tools.databases.isolation import load_owner
from worktree_tools.databases.retention import drop_check_databases
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.formatting import format_truncated_list
from worktree_tools.git.worktrees import Worktree
from worktree_tools.merge.check_worktree import (
    claim_cached_paths,
    complete_build_cache,
    list_untracked_paths,
    reset_check_worktree,
)
from worktree_tools.merge.pass_cache import compute_environment_key
from worktree_tools.merge.python_imports import monitor_python_imports
from worktree_tools.merge.results import CheckFailure, MergeReason
from worktree_tools.process.shell import (
    CancellationCheck,
    run_shell_command,
    terminate_command_processes,
)
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.check_setup import list_undeclared_packages, set_up_check_worktree
from worktree_tools.provision.environment import build_command_environment
from worktree_tools.provision.files.env_setup import explain_check_databases
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.logs import create_log_file
from worktree_tools.storage.paths import WorktreePaths
lazy from worktree_tools.cleanup.removal import iterate_teardown_failures

_MAX_PATCH_LINE_LENGTH = 200
_MAX_DETAIL_LINE_COUNT = 30
_IMPORT_REMEDY = (
    "Its Python has an editable install of that checkout, and the command replaces PYTHONPATH. "
    'Keep the inherited value, as in `PYTHONPATH="tests:$PYTHONPATH"`.'
)


class CheckRunner:
    """Runs checks with one log. Create it immediately before the setup, whose timeout it starts."""

    def __init__(
        self,
        snapshot: RepositorySnapshot,
        worktree: Worktree,
        base_commit: str,
        progress: ProgressReporter,
        check_cancelled: CancellationCheck = lambda: None,
    ) -> None:
        self._snapshot, self._worktree, self._base_commit = snapshot, worktree, base_commit
        self._progress, self._check_cancelled = progress, check_cancelled
        self._timeout = snapshot.config.timeout_seconds
        self._setup_deadline = time.monotonic() + self._timeout
        self.log_path = create_log_file(snapshot.paths, "check")
        self.was_interrupted = False  # Whether a timeout or a signal ended a check.

    def check_setup_cancelled(self) -> None:
        self._check_cancelled()
        if time.monotonic() > self._setup_deadline:
            message = f"Setup timed out after {self._timeout:g} s."
            remedy = "Fix the command that hangs, or raise `merge.timeout`."
            raise WttError(ErrorCode.NOT_READY, message, remedy)

    def run_check(self, command: str) -> CheckFailure | None:
        self._progress.report_message(f"$ {command}")
        with monitor_python_imports(self._snapshot, self._worktree) as monitor:
            result = run_shell_command(
                command,
                cwd=self._worktree.path,
                env=monitor.extend_environment(self._environment),
                log_path=self.log_path,
                timeout=self._timeout,
                progress=self._progress,
                check_cancelled=self._check_cancelled,
            )
            if path := monitor.find_foreign_import():
                cause = f"`{command}` imported {path}, which is in another checkout"
                return CheckFailure(
                    MergeReason.CHECKS_FAILED, cause, _IMPORT_REMEDY, str(self.log_path), command
                )
        if result.succeeded:
            return None
        # A shell reports a command that a signal ended with a status above 128.
        self.was_interrupted = result.exit_status is None or not 0 < result.exit_status <= 128
        cause = f"`{command}` failed ({result.format_status()})"
        if result.exit_status is None:
            cause = f"`{command}` timed out after {self._timeout:g} s"
        output = textwrap.indent(result.read_output_tail(_MAX_DETAIL_LINE_COUNT), "  ")
        return CheckFailure(MergeReason.CHECKS_FAILED, cause, output, str(self.log_path), command)

    @cached_property
    def _environment(self) -> dict[str, str]:
        """Read on first use, because it activates the virtualenv that the setup creates."""
        environment = build_command_environment(self._snapshot, self._worktree)
        return environment | {"WTT_BASE": self._base_commit}


def convert_setup_findings(findings: Sequence[Finding]) -> CheckFailure | None:
    if not (problems := [finding for finding in findings if finding.blocks_readiness]):
        return None
    is_untrusted = any(problem.code == FindingCode.UNTRUSTED for problem in problems)
    reason = MergeReason.UNTRUSTED if is_untrusted else MergeReason.NOT_READY
    return CheckFailure(reason, "Setup failed", "\n".join(problem.message for problem in problems))


def run_hermetic_checks(
    snapshot: RepositorySnapshot,
    commit: str,
    base_commit: str,
    commands: Sequence[str],
    progress: ProgressReporter,
    check_cancelled: CancellationCheck,
) -> CheckFailure | None:
    """Run `commands` on `commit` up to the first failure. The caller holds the check lock."""
    previous = snapshot.find_worktree_at(snapshot.check_worktree_path)
    if previous and not previous.is_missing:  # It still has the files of a killed run's commit.
        _run_pending_teardown(snapshot, previous, progress)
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
        database_note = explain_check_databases(setup.findings)
        if failure := convert_setup_findings(setup.findings):
            return failure._replace(detail="\n".join(filter(None, (failure.detail, database_note))))
        if checkout.diff_tracked_files(baseline):
            owner = load_owner(worktree.git_directory)
            checkout.accept_expected_changes(baseline, owner.written_files if owner else ())
            if patch := checkout.diff_tracked_files(baseline):
                return _build_modification_failure(None, patch, runner.log_path)
        for command in commands:
            if failure := runner.run_check(command):
                notes = (_describe_undeclared_packages(snapshot, failure.detail), database_note)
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


def _run_pending_teardown(
    snapshot: RepositorySnapshot, worktree: Worktree, progress: ProgressReporter
) -> None:
    """A failure is only reported, because it says nothing about the commit."""
    marker = WorktreePaths(worktree.git_directory).teardown_marker
    if marker.exists():
        for failure in iterate_teardown_failures(snapshot, worktree):
            progress.report_message(f"The teardown failed: {failure}")
        marker.unlink()


def _build_modification_failure(command: str | None, patch: str, log_path: Path) -> CheckFailure:
    """Describe the `patch` that the check `command`, or else the setup, made to tracked files."""
    content = os.fsencode(f"{patch}\n")
    with log_path.open("ab") as log:
        log.write(content)
    lines = content.decode(errors="replace").splitlines()[:_MAX_DETAIL_LINE_COUNT]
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
