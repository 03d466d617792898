"""The record of the installed hooks, and a refresh that is cheap enough for every command."""

import os
import sys
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import WttError
from worktree_tools.fs import read_ctime_ns
from worktree_tools.storage import records
from worktree_tools.storage.paths import RepositoryPaths
lazy from worktree_tools.git_hooks.events import GitHook
lazy from worktree_tools.git_hooks.installer import refresh_hooks
lazy from worktree_tools.merge.plain_git import remove_abandoned_git_locks
lazy from worktree_tools.repository import Repository, RepositorySnapshot
lazy from worktree_tools.storage.logs import log_failure

PACKAGE_DIRECTORY = Path(__file__).parent.parent


class InstallationKind(StrEnum):
    DIRECT = "direct"  # By `wtt install`.
    PRE_COMMIT = "pre-commit"  # The same hooks, installed by our pre-commit id.
    GATE_ONLY = "gate-only"  # pre-commit runs our other ids, and only the gate needs shims.


class HookInstallation(NamedTuple):
    kind: InstallationKind
    gated_branch: str | None = None  # The target, if checks are configured.
    python_path: str = sys.executable
    package_directory: Path = PACKAGE_DIRECTORY
    watched_ctimes: Mapping[str, int] = frozendict()  # Empty in format 1.

    @property
    def hooks(self) -> tuple[GitHook, ...]:
        if self.kind is InstallationKind.GATE_ONLY:
            return (GitHook.REFERENCE_TRANSACTION, GitHook.PRE_REBASE, GitHook.UPDATE)
        return tuple(GitHook)

    @property
    def is_program_present(self) -> bool:
        has_package = (self.package_directory / "__main__.py").exists()
        return has_package and os.access(self.python_path, os.X_OK)


def _migrate_installation(document: object, version: int) -> object:
    values = records.require_type(document, dict)
    kind = InstallationKind.GATE_ONLY if values.get("pre_commit") else InstallationKind.DIRECT
    return values | {"kind": kind}


_INSTALLATION_FORMAT = records.RecordFormat(
    records.define_record(
        HookInstallation,
        kind=("kind", records.define_enum(InstallationKind)),
        gated_branch=("gated", records.define_optional(records.STRING)),
        python_path=("python", records.STRING),
        package_directory=("package", records.PATH),
        watched_ctimes=("watched", records.define_mapping(records.INTEGER)),
    ),
    version=2,
    migrate=_migrate_installation,
)


def load_installation(paths: RepositoryPaths) -> HookInstallation | None:
    return records.load_record(_INSTALLATION_FORMAT, paths.hooks_installation)


def save_installation(paths: RepositoryPaths, installation: HookInstallation) -> None:
    records.save_record(_INSTALLATION_FORMAT, paths.hooks_installation, installation)


def is_repair_needed(common_directory: Path) -> bool:
    """Return whether a file that affects the installed hooks has changed since their refresh."""
    paths = RepositoryPaths(common_directory)
    try:
        installation = load_installation(paths)
    except WttError, OSError:
        return False
    if not installation:
        return False
    ctimes = installation.watched_ctimes
    # The key is absent after an upgrade, and in a copy of the repository.
    is_current = str(common_directory / "config") in ctimes and all(
        read_ctime_ns(path) == ctime for path, ctime in ctimes.items()
    )
    return not is_current and os.access(paths.hooks_directory, os.W_OK)


def repair_hooks(
    repository: Repository, *, force: bool = False, snapshot: RepositorySnapshot | None = None
) -> None:
    """Refresh the hooks if that is needed, and remove the locks of a killed gate. Never raise.

    A caller that has a new `snapshot` passes it, so that the repository is read only once.
    """
    try:
        if os.path.exists(repository.paths.held_git_locks):
            remove_abandoned_git_locks(repository.paths)
        if force or is_repair_needed(repository.common_directory):
            refresh_hooks(snapshot or repository.read_snapshot())
    except (WttError, OSError) as error:
        log_failure(repository.paths, "hook repair", error)
