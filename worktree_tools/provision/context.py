"""The state that the steps of one setup share, and the result that they produce."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from worktree_tools.ecosystems.base import Project
from worktree_tools.git.index import TrackedPathSet, start_ignored_listing, start_tracked_listing
from worktree_tools.git.sparse import list_sparse_directories
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.provision import metadata
from worktree_tools.provision.files.copy_plan import CopyPlanEntry
from worktree_tools.provision.findings import Finding
from worktree_tools.provision.metadata import InstallRecord, ProvisionedPath, SetupRecord
from worktree_tools.provision.prebuilt.source_comparison import SourceScan
from worktree_tools.provision.projects import (
    ProjectListing,
    detect_checkout_projects,
    list_projects_above_cone,
    select_active_projects,
)
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths


class SetupResult(NamedTuple):
    path: Path
    branch: str | None
    is_ready: bool
    provisioned_paths: Sequence[ProvisionedPath]
    findings: Sequence[Finding]


class SetupContext:
    """One run of the steps in one worktree. A run that writes needs the worktree's setup lock."""

    def __init__(
        self,
        snapshot: RepositorySnapshot,
        worktree: Worktree,
        progress: ProgressReporter = NULL_REPORTER,
        check_cancelled: Callable[[], None] | None = None,
        tracked_paths: TrackedPathSet | None = None,
    ) -> None:
        if tracked_paths is None:
            self._tracked_listing = start_tracked_listing(worktree.git)
        else:
            self.tracked_paths = tracked_paths
        self.snapshot = snapshot
        self.worktree = worktree
        self.progress = progress
        self.check_cancelled = check_cancelled
        self.checkout = worktree.path
        self.checkouts = [other.path for other in snapshot.worktrees]
        self.paths = WorktreePaths(worktree.git_directory)
        self.record = metadata.load_setup_record(self.paths) or SetupRecord()
        self.retry_command = f"`{format_wtt_command('setup', worktree.path)}`"
        self.findings: list[Finding] = []

        # Set by the caller before the steps run.
        self.is_check = False  # True for the check worktree, which holds no user's files.
        self.refreshes_copies = False
        self.source_scan = SourceScan()
        self.copy_plan: Sequence[CopyPlanEntry] | None = None  # None means the default plan.
        self.parked_caches: Sequence[str] = ()  # The `merge.cache` paths that were moved aside.

        # Set by the steps.
        self.fresh_copies: set[str] = set()  # The paths that this run took from the source.
        self.installed_projects: set[Project] = set()  # Those whose manager need not run again.
        self.largest_copy_entry_count = 0
        self.backup: ExitStack | None = None  # Entered before the first command.

    @cached_property
    def tracked_paths(self) -> TrackedPathSet:
        return self._tracked_listing.wait()

    @cached_property
    def source_ignored_paths(self) -> list[str]:
        if not self.snapshot.source_path:
            return []
        listing = self.source_scan.ignored_listing
        return (listing or start_ignored_listing(self.snapshot.source_git)).wait()

    @cached_property
    def projects(self) -> ProjectListing:
        return detect_checkout_projects(self.snapshot, self.checkout, self.tracked_paths)

    @cached_property
    def sparse_directories(self) -> list[str] | None:
        return None if self.is_check else list_sparse_directories(self.worktree.git)

    @cached_property
    def unneeded_projects(self) -> list[Project]:
        return list_projects_above_cone(self.projects.installable, self.sparse_directories or ())

    @cached_property
    def active_projects(self) -> list[Project]:
        record = None if self.is_check else self.record
        projects = select_active_projects(self.snapshot, self.projects.installable, record)
        return [project for project in projects if project not in self.unneeded_projects]

    def save_record(self, record: SetupRecord) -> None:
        if record != self.record:
            self.record = record
            metadata.save_setup_record(self.paths, record)

    def save_step_key(self, name: str, key: str) -> None:
        keys = {**self.record.step_keys, name: key}
        self.save_record(self.record._replace(step_keys={k: v for k, v in keys.items() if v}))

    def get_install(self, project: Project) -> InstallRecord:
        return self.record.installs.get(project.identifier, InstallRecord())

    def save_install(self, project: Project, install: InstallRecord) -> None:
        installs = {**self.record.installs, project.identifier: install}
        self.save_record(self.record._replace(installs=installs))

    def save_provisioned_path(self, entry: ProvisionedPath, written_files: Iterable[str]) -> None:
        others = (other for other in self.record.provisioned_paths if other.path != entry.path)
        record = self._add_file_digests(written_files)
        self.save_record(record._replace(provisioned_paths=(*others, entry)))

    def save_file_digests(self, paths: Iterable[str]) -> None:
        self.save_record(self._add_file_digests(paths))

    def is_unedited_file(self, path: str) -> bool:
        """Return whether `path` has the content with which setup left it."""
        digest = self.record.file_digests.get(path)
        return digest is not None and digest == metadata.compute_file_digest(self.checkout / path)

    def build_result(self, problems: Iterable[Finding]) -> SetupResult:
        findings = tuple(dict.fromkeys([*self.findings, *self.record.failures, *problems]))
        is_ready = not any(finding.blocks_readiness for finding in findings)
        paths = self.record.provisioned_paths
        return SetupResult(self.checkout, self.worktree.branch, is_ready, paths, findings)

    def _add_file_digests(self, paths: Iterable[str]) -> SetupRecord:
        digests = {path: metadata.compute_file_digest(self.checkout / path) for path in paths}
        digests = {**self.record.file_digests, **digests}
        return self.record._replace(file_digests={k: v for k, v in digests.items() if v})
