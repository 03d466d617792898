"""Running the setup and the check commands of one worktree under `merge.timeout`."""

import textwrap
import time
from collections.abc import Sequence
from functools import cached_property

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.worktrees import Worktree
from worktree_tools.merge.checking.python_imports import monitor_python_imports
from worktree_tools.merge.results import CheckFailure, MergeReason
from worktree_tools.process.shell import CancellationCheck, run_shell_command
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.environment import build_command_environment
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.logs import create_log_file

MAX_DETAIL_LINE_COUNT = 30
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
        output = textwrap.indent(result.read_output_tail(MAX_DETAIL_LINE_COUNT), "  ")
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
