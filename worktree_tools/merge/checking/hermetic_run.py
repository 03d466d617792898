"""One run in the check worktree: checkout, setup as in a fresh clone, and the checks."""

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from worktree_tools.config.settings import DependencyMethod
from worktree_tools.formatting import format_truncated_list
from worktree_tools.merge.checking.build_cache import claim_cached_paths, complete_build_cache
from worktree_tools.merge.checking.check_runner import (
    MAX_DETAIL_LINE_COUNT,
    CheckRunner,
    convert_setup_findings,
)
from worktree_tools.merge.checking.check_worktree import list_untracked_paths, reset_check_worktree
from worktree_tools.merge.results import CheckFailure, MergeReason
from worktree_tools.process.shell import CancellationCheck
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.dependencies.provisioning_key import list_undeclared_packages
from worktree_tools.provision.fresh_setup import set_up_like_fresh_clone
from worktree_tools.repository import RepositorySnapshot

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
    cache_patterns = snapshot.config.check_cache_paths
    worktree, checkout = reset_check_worktree(snapshot, commit, keeps_cache=bool(cache_patterns))
    kept_paths = claim_cached_paths(worktree, cache_patterns)
    untracked_paths = [
        path
        for path in list_untracked_paths(worktree)
        if not any(map(PurePosixPath(path).is_relative_to, kept_paths))
    ]
    with checkout.copy_index() as baseline:
        runner = CheckRunner(snapshot, worktree, base_commit, progress, check_cancelled)
        setup = set_up_like_fresh_clone(
            snapshot,
            worktree,
            untracked_paths,
            kept_paths=kept_paths,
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
                failure = _add_undeclared_packages(snapshot, failure)
                break
            if patch := checkout.diff_tracked_files(baseline):
                return _build_modification_failure(command, patch, runner.log_path)
    if not runner.was_interrupted:
        complete_build_cache(worktree)
    return failure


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


def _add_undeclared_packages(snapshot: RepositorySnapshot, failure: CheckFailure) -> CheckFailure:
    is_installed = snapshot.config.check_method == DependencyMethod.INSTALL
    if not (packages := list_undeclared_packages(snapshot) if is_installed else []):
        return failure
    # The list is truncated, so the packages that the output mentions come first.
    packages = sorted(packages, key=lambda name: name.lower() not in failure.detail.lower())
    note = (
        "The main checkout has packages that the project does not declare: "
        f"{format_truncated_list(packages)}. The checks have one only if a setup command installs "
        "it, so declare any other that they need."
    )
    return failure._replace(detail=f"{failure.detail}\n{note}")
