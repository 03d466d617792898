"""Finds the files of a dependency directory that cannot be proven reproducible.

A file is reproducible if it is unchanged since the copy, is a declared cache, or has the content
that setup wrote, that the source or the reference install has, or that its manager recorded. No
proof compares a timestamp with the clock.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from worktree_tools.ecosystems.base import Project
from worktree_tools.ecosystems.directories import build_disposable_filter, find_reproducible_paths
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.manifest import load_manifest
from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.filetree.scan import ChangeKind, diff_tree
from worktree_tools.fs import is_file, is_symlink, path_exists
from worktree_tools.provision.dependencies.reference_installs import find_reference_checkout
from worktree_tools.provision.files.copy_plan import build_source_plan
from worktree_tools.provision.metadata import SetupRecord, load_setup_record
from worktree_tools.provision.reproducibility import has_recorded_digest, has_same_content
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths

_MAX_RELOCATED_FILE_BYTES = 1 << 20
_FILES_PER_PROGRESS_CALL = 500


class DependencyProof(NamedTuple):
    """Paths are relative to the dependency directory."""

    # Files, and directories that contain nothing reproducible, which end with a slash.
    unproven_paths: list[str]
    deleted_paths: list[str]  # What the copy had and the directory no longer has.


class DependencyProver(NamedTuple):
    snapshot: RepositorySnapshot
    work_tree: Path  # Where the worktree's files are now.
    original_path: Path  # The path that they were installed for.
    worktree_paths: WorktreePaths
    projects: Sequence[Project]
    on_progress: ProgressCallback | None

    def prove_directory(self, relative_path: str) -> DependencyProof:
        directory = self.work_tree / relative_path
        record = load_setup_record(self.worktree_paths) or SetupRecord()
        manifest = load_manifest(self.worktree_paths.get_manifest(relative_path))
        changed_files, deleted_paths, added_directories = [], [], set[str]()
        cache_parents, overwritten_files = set[str](), set[str]()
        is_disposable = build_disposable_filter(directory)
        for change in diff_tree(directory, manifest, on_progress=self.on_progress):
            if is_cache_path(change.path):
                continue
            if is_disposable(change.path):
                cache_parents.update(list_parent_paths(change.path))
            elif change.kind is ChangeKind.DIRECTORY_ADDED:
                added_directories.add(change.path)
            elif change.kind is not ChangeKind.DELETED:
                changed_files.append(change.path)
                if change.kind is ChangeKind.MODIFIED:
                    overwritten_files.add(change.path)
            elif not path_exists(directory / change.path):
                deleted_paths.append(change.path)
        if not changed_files:
            return DependencyProof([], [])
        projects = [p for p in self.projects if relative_path in p.list_installed_paths()]
        references = filter(None, (find_reference_checkout(self.snapshot, p) for p in projects))
        checkouts = [self.snapshot.source_directory, *references]
        unproven = set()
        for index, inner_path in enumerate(changed_files):
            if self.on_progress and index % _FILES_PER_PROGRESS_CALL == 0:
                self.on_progress(index)
            if not self._has_known_content(f"{relative_path}/{inner_path}", record, checkouts):
                unproven.add(inner_path)
        # Another version of a package, which the inputs did not ask for, would not be restored.
        has_replaced_package = deleted_paths and not overwritten_files.isdisjoint(unproven)
        if not (has_replaced_package and all(map(_is_satisfied_by_source, projects))):
            # Metadata that replaced a file of the copy does not show that a release is new.
            metadata = {path for path in overwritten_files if path.endswith(".dist-info/METADATA")}
            for paths in filter(None, (unproven & metadata, unproven - metadata)):
                unproven -= find_reproducible_paths(directory, paths)
        if unproven and not self._is_recreated_by_setup(relative_path, record, projects):
            unproven = set(changed_files)  # A restore would have nothing to add them to.
        proven_files = (path for path in changed_files if path not in unproven)
        proven_parents = {*list_parent_paths(path) for path in proven_files}
        whole_directories = added_directories - proven_parents - cache_parents
        return DependencyProof(_collapse_paths(unproven, whole_directories), deleted_paths)

    def _has_known_content(
        self, relative_path: str, record: SetupRecord, checkouts: list[Path]
    ) -> bool:
        path, source = self.work_tree / relative_path, self.snapshot.source_directory
        try:
            return (
                any(has_same_content(path, checkout / relative_path) for checkout in checkouts)
                or has_recorded_digest(path, record, relative_path)
                or self._is_relocated_copy(path, source / relative_path)
            )
        except OSError:
            return False

    def _is_relocated_copy(self, path: Path, source_path: Path) -> bool:
        """Return whether the two differ only in that each names its own checkout."""
        content, source_content = _read_small_content(path), _read_small_content(source_path)
        if content is None or source_content is None or is_symlink(path) != is_symlink(source_path):
            return False
        source_root = os.fsencode(self.snapshot.source_directory)
        return source_content.replace(source_root, os.fsencode(self.original_path)) == content

    def _is_recreated_by_setup(
        self, relative_path: str, record: SetupRecord, projects: list[Project]
    ) -> bool:
        if any(p.has_install_step and p.identifier in record.project_keys for p in projects):
            return True
        return any(
            entry.path == relative_path for entry in build_source_plan(self.snapshot).entries
        )


def _is_satisfied_by_source(project: Project) -> bool:
    """Return whether setup would copy the source's installation without running the manager."""
    source_project = project.for_checkout(project.source)
    has_same_inputs = source_project.compute_input_digest() == project.compute_input_digest()
    return has_same_inputs and source_project.find_stale_reason() is None


def _read_small_content(path: Path) -> bytes | None:
    if is_symlink(path):
        return os.fsencode(os.readlink(path))
    is_small = is_file(path) and path.stat().st_size <= _MAX_RELOCATED_FILE_BYTES
    return path.read_bytes() if is_small else None


def _collapse_paths(paths: Iterable[str], whole_directories: set[str]) -> list[str]:
    """Replace each path by the outermost of `whole_directories` that contains it, if any."""
    collapsed = set()
    for path in paths:
        parents = whole_directories.intersection(list_parent_paths(path))
        collapsed.add(f"{min(parents, key=len)}/" if parents else path)
    return sorted(collapsed)
