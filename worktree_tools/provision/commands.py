"""Running the programs of a setup: commands that write, and questions to package managers."""

import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from worktree_tools.ecosystems.base import Project, QueryRunner
from worktree_tools.ecosystems.environment import deactivate_environment
from worktree_tools.formatting import format_truncated_list
from worktree_tools.git.status import read_status
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.shell import ShellResult, run_shell_command
from worktree_tools.provision.backup import back_up_local_files
from worktree_tools.provision.context import SetupContext, SetupResult
from worktree_tools.provision.environment import build_command_environment
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.logs import create_log_file

_HEAD_LINE_COUNT, _TAIL_LINE_COUNT = 10, 15
_QUERY_TIMEOUT_SECONDS = 60
_COMMAND_NOT_FOUND_STATUS = 127


def start_backup(context: SetupContext, command: str) -> None:
    """Back up the user's local files once for all commands of a setup, or raise `WttError`."""
    if context.backup or context.is_check:
        return
    paths = (*project.list_installed_paths() for project in context.projects.installable)
    backup = back_up_local_files(
        context.snapshot, context.worktree, command, paths, context.findings
    )
    stack = ExitStack()
    stack.enter_context(backup)
    context.backup = stack


def run_setup_command(context: SetupContext, command: str) -> Iterator[Finding]:
    """Run a command of `worktree.setup`."""
    start_backup(context, command)
    environment = build_command_environment(context.snapshot, context.worktree)
    context.progress.report_message(f"Running `{command}` in {context.checkout}")
    result = _run_command(context, command, context.checkout, environment)
    if not result.succeeded:
        message = describe_failure(context, result)
        yield Finding(FindingCode.SETUP_FAILED, None, "worktree.setup", message)


def run_manager(context: SetupContext, project: Project, command: str) -> ShellResult:
    """Run `command` in the directory of `project`, and report the tracked files that change."""
    message = f"Installing the {project.manager} dependencies in {project.directory}"
    context.progress.report_message(message)
    environment = build_command_environment(context.snapshot, context.worktree)
    uncommitted_paths = _list_uncommitted_paths(context)
    result = _run_command(context, command, project.directory, deactivate_environment(environment))
    if paths := sorted(_list_uncommitted_paths(context) - uncommitted_paths):
        # They are not reverted, because the user may have edited them meanwhile.
        names = format_truncated_list(paths)
        message = f"These tracked files changed while `{command}` ran: {names}."
        context.findings.append(Finding(FindingCode.TRACKED, paths[0], None, message))
    return result


def install_deleted_dependencies(context: SetupContext, paths: Collection[str]) -> SetupResult:
    """Install the projects that own `paths` in the source checkout, which has no setup."""
    context.retry_command, failures = "that command yourself", []
    try:
        for project in context.projects.installable:
            if any(path in paths for path in project.list_install_directories()):
                start_backup(context, f"{project.manager} install")
                result = run_manager(context, project, project.build_update_command(()))
                if not result.succeeded:
                    message = describe_failure(context, result)
                    failures.append(Finding(FindingCode.SETUP_FAILED, project.root, None, message))
    finally:
        if context.backup:
            context.backup.close()
    return context.build_result(failures)


def describe_failure(context: SetupContext, result: ShellResult) -> str:
    output = result.read_output_tail(sys.maxsize).removeprefix(f"$ {result.command}")
    lines = [line for line in output.splitlines() if line.strip()]
    if len(lines) > _HEAD_LINE_COUNT + _TAIL_LINE_COUNT:  # npm prints its usage after the cause.
        lines[_HEAD_LINE_COUNT:-_TAIL_LINE_COUNT] = ["..."]
    is_missing = result.exit_status == _COMMAND_NOT_FOUND_STATUS
    remedy = "Install the missing program, or add it to PATH" if is_missing else "Fix the cause"
    return "\n".join(
        [
            f"`{result.command}` failed ({result.format_status()}). Output: {result.log_path}",
            *(f"  {line}" for line in lines),
            f"{remedy}, then run {context.retry_command}.",
        ]
    )


def create_query_runner(
    snapshot: RepositorySnapshot, worktree: Worktree, project: Project
) -> QueryRunner:
    environment = deactivate_environment(build_command_environment(snapshot, worktree))
    return partial(_run_query, directory=project.directory, environment=environment)


def _run_query(command: str, *, directory: Path, environment: Mapping[str, str]) -> str | None:
    try:
        result = subprocess.run(
            ["/bin/sh", "-c", command],
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_QUERY_TIMEOUT_SECONDS,
            check=True,
        )
    except subprocess.SubprocessError, OSError:
        return None
    return result.stdout.decode(errors="replace")


def _list_uncommitted_paths(context: SetupContext) -> set[str]:
    if context.is_check:  # A check run compares the tracked files itself.
        return set()
    return {entry.path for entry in read_status(context.worktree.git, untracked="no")}


def _run_command(
    context: SetupContext, command: str, directory: Path, environment: Mapping[str, str]
) -> ShellResult:
    return run_shell_command(
        command,
        cwd=directory,
        env=environment,
        log_path=create_log_file(context.snapshot.paths, "setup"),
        progress=context.progress,
        check_cancelled=context.check_cancelled,
        keep_background_processes=True,
    )
