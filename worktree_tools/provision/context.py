"""The state that the steps of one setup share, and the result that they produce."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from worktree_tools.ecosystems.base import Project
from worktree_tools.git.index import TrackedPathSet, start_tracked_listing
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision import metadata
from worktree_tools.provision.dependencies.projects import ProjectListing, detect_checkout_projects
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.metadata import InstallRecord, ProvisionedPath, SetupRecord
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths


class SetupResult(NamedTuple):
    path: Path
    branch: str | None
    is_ready: bool
    provisioned_paths: Sequence[ProvisionedPath]
    findings: Sequence[Finding]


class SetupContext:
    """Create it while holding the worktree's setup lock."""

    def __init__(
        self,
        snapshot: RepositorySnapshot,
        worktree: Worktree,
        progress: ProgressReporter,
        check_cancelled: Callable[[], None] | None = None,
    ) -> None:
        self._tracked_listing = start_tracked_listing(worktree.git)
        self.snapshot = snapshot
        self.worktree = worktree
        self.progress = progress
        self.check_cancelled = check_cancelled
        self.checkout = worktree.path
        self.checkouts = [other.path for other in snapshot.worktrees]
        self.paths = WorktreePaths(worktree.git_directory)
        self.record = metadata.load_setup_record(self.paths) or SetupRecord()
        self.findings: list[Finding] = []
        self.failures: list[Finding] = []  # Stored in the record, unlike `findings`.
        self.fresh_copies: dict[Project, list[str]] = {}  # What this setup took from the source.
        self.largest_copy_entry_count = 0
        self.is_disposable = False  # True for the check worktree, which holds no user's files.
        self.retry_command = f"`{format_wtt_command('setup', worktree.path)}`"

    @cached_property
    def tracked_paths(self) -> TrackedPathSet:
        return self._tracked_listing.wait()

    @cached_property
    def projects(self) -> ProjectListing:
        return detect_checkout_projects(self.snapshot, self.checkout, self.tracked_paths)

    def save_record(self, record: SetupRecord) -> None:
        if record != self.record:
            self.record = record
            metadata.save_setup_record(self.paths, record)

    def get_install(self, project: Project) -> InstallRecord | None:
        return self.record.installs.get(project.identifier)

    def save_install(self, project: Project, install: InstallRecord | None) -> None:
        installs = {**self.record.installs, project.identifier: install}
        self.save_record(self.record._replace(installs={k: v for k, v in installs.items() if v}))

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

    @contextmanager
    def mark_unfinished(self) -> Iterator[None]:
        """Keep the worktree from being ready until the block has completed, even after a kill."""
        message = f"Setup has not finished. If it is not running, run {self.retry_command}."
        unfinished = Finding(FindingCode.SETUP_FAILED, None, None, message)
        self.save_record(self.record._replace(failures=(unfinished,)))
        yield
        self.save_record(self.record._replace(failures=tuple(self.failures)))

    def build_result(self, problems: Iterable[Finding]) -> SetupResult:
        findings = tuple(dict.fromkeys([*self.findings, *self.failures, *problems]))
        is_ready = not any(finding.blocks_readiness for finding in findings)
        paths = self.record.provisioned_paths
        return SetupResult(self.checkout, self.worktree.branch, is_ready, paths, findings)

    def _add_file_digests(self, paths: Iterable[str]) -> SetupRecord:
        digests = {path: metadata.compute_file_digest(self.checkout / path) for path in paths}
        digests = {**self.record.file_digests, **digests}
        return self.record._replace(file_digests={k: v for k, v in digests.items() if v})
