"""Keeping the local files that an install, a script or a setup command overwrites or deletes.

Before the first command, each file that neither git nor a proof can reproduce is copied into the
worktree's backup directory. After the last one, only the copies of lost content remain there.
"""

import os
import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.errors import convert_exception
from worktree_tools.filetree.copy import copy_file
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.formatting import format_truncated_list
from worktree_tools.fs import (
    create_ignored_directory,
    is_directory,
    is_file,
    is_symlink,
    list_directory,
    path_exists,
    read_bytes_if_exists,
    remove_empty_parents,
)
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.storage import records
from worktree_tools.storage.paths import BACKUP_DIRECTORY_NAME
lazy from worktree_tools.provision.dependencies.local_files import (
    LocalFiles,
    iterate_unproven_paths,
    scan_local_files,
    scan_path,
)
lazy from worktree_tools.provision.reproducibility import has_same_content


class _WrittenFiles(NamedTuple):
    """What earlier commands wrote. No other proof covers the output of a script."""

    signatures: Mapping[str, str]


_RECORD_CODEC = records.define_record(
    _WrittenFiles, signatures=("files", records.define_mapping(records.STRING))
)
_RECORD_FORMAT = records.RecordFormat(_RECORD_CODEC, version=1)
# Group 1 is the innermost package that contains a path.
_PACKAGE_PATTERN = r"((?:.*/)?node_modules/(?:@[^/]+/)?[^./@][^/]*)(?:/.*)?"


class EditBackup:
    """Call `save_edits` before each command of one setup, and `finish` after the last."""

    def __init__(self, context: SetupContext) -> None:
        self._context, self._checkout = context, context.checkout
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self._directory = self._checkout / BACKUP_DIRECTORY_NAME / name
        self.is_used = False  # Whether any command was due.
        self._files: LocalFiles | None = None  # None until they have been saved.
        self._written_files: Mapping[str, str] = {}
        self._saved_paths: set[str] = set()
        self._added_packages: set[str] = set()
        self._command_links: dict[Path, Path] = {}
        self._package_manifests: dict[str, bytes | None] = {}

    def save_edits(self, command: str, project_root: str | None) -> bool:
        """Return whether `command` may run. If not, add a failure and leave no backup."""
        context, self.is_used = self._context, True
        try:
            if not (self._files or context.is_disposable):
                self._files = self._save_local_files()
        except OSError as error:
            self._remove_copies(self._saved_paths)
            message = (
                f"{command} was not run, because local files could not be backed up: "
                f"{convert_exception(error).message} "
                f"Fix the cause, then run {context.retry_command}."
            )
            context.failures.append(Finding(FindingCode.SETUP_FAILED, project_root, None, message))
            return False
        return True

    def restore_package_edits(self, excluded_files: set[Path]) -> None:
        """After a new install, apply the edits again to each package that has the same release."""
        packages = {
            package
            for package, manifest in self._package_manifests.items()
            if manifest and manifest == self._read_package_manifest(package)
        }
        real_paths = {path.resolve() for path in excluded_files}  # pnpm links to its packages.
        for path in self._saved_paths:
            if _find_package(path) in packages and self._checkout / path not in real_paths:
                self._restore_file(path)

    def restore_added_packages(self) -> None:
        """Restore the packages that were added by hand and that a manager has pruned."""
        packages = {
            package
            for package in self._added_packages
            if package.count("node_modules/") == 1
            and not path_exists(self._checkout / package)
            and is_directory(
                self._checkout / package.partition("node_modules/")[0] / "node_modules"
            )
        }
        for path in self._saved_paths:
            if not packages.isdisjoint([path, *list_parent_paths(path)]):
                self._restore_file(path)
        for link, target in self._command_links.items():
            target_path = os.path.relpath(link.parent / target, self._checkout)
            if not packages.isdisjoint(list_parent_paths(target_path)):
                with suppress(OSError):  # A declared package may provide the command now.
                    link.parent.mkdir(exist_ok=True)
                    link.symlink_to(target)

    def finish(self) -> None:
        """Report the files that the commands replaced or deleted, and remove the other copies."""
        if not self._files:
            return
        intact_paths = set(filter(self._is_intact, self._saved_paths))
        self._remove_copies(intact_paths)
        if lost_paths := sorted(self._saved_paths - intact_paths):
            message = (
                "Setup replaced or deleted files that had local changes: "
                f"{format_truncated_list(lost_paths)}. "
                f"Their previous content is in {self._directory}."
            )
            path = os.path.relpath(self._directory, self._checkout)
            self._context.findings.append(Finding(FindingCode.BACKED_UP, path, None, message))
        with suppress(OSError):  # Without the record, the next backup only has more files.
            self._record_written_files(self._files, intact_paths)

    def _save_local_files(self) -> LocalFiles:
        record = records.load_record(_RECORD_FORMAT, self._context.paths.written_files_record)
        self._written_files = record.signatures if record else {}
        files = scan_local_files(self._context)
        for path in set(iterate_unproven_paths(self._context, files, self._written_files)):
            self._save_file(path)
        for signatures in files.dependency_files.values():
            for path in signatures:
                if "/.bin/" in path and is_symlink(link := self._checkout / path):
                    self._command_links[link] = link.readlink()
        for package in set(filter(None, map(_find_package, self._saved_paths))):
            self._package_manifests[package] = self._read_package_manifest(package)
            if self._saved_paths.issuperset(scan_path(self._context, package)):
                self._added_packages.add(package)
        return files

    def _save_file(self, path: str) -> None:
        original = self._checkout / path
        if is_symlink(original) or (is_file(original) and os.access(original, os.R_OK)):
            create_ignored_directory(self._directory.parent)
            self._saved_paths.add(path)  # First, so that a partial copy is removed too.
            try:
                _copy_entry(original, self._directory / path)
            except FileNotFoundError:  # A running program has deleted it since the scan.
                self._saved_paths.remove(path)
                self._remove_copies([path])

    def _restore_file(self, path: str) -> None:
        destination = self._checkout / path
        is_real_path = destination.parent.resolve() == destination.parent
        if is_real_path and not is_directory(destination, follow_symlinks=False):
            with suppress(OSError):  # The copy then stays in the backup.
                destination.unlink(missing_ok=True)  # It may be a hard link into a package store.
                _copy_entry(self._directory / path, destination)

    def _read_package_manifest(self, package: str) -> bytes | None:
        return read_bytes_if_exists(self._checkout / package / "package.json")

    def _is_intact(self, path: str) -> bool:
        with suppress(OSError):
            return has_same_content(self._directory / path, self._checkout / path)
        return False

    def _remove_copies(self, paths: Collection[str]) -> None:
        root = self._directory.parent
        for path in paths:
            remove_tree(self._directory / path)
            remove_empty_parents(root, f"{self._directory.name}/{path}")
        if list_directory(root) == [".gitignore"]:
            remove_tree(root)

    def _record_written_files(self, previous_files: LocalFiles, edited_paths: set[str]) -> None:
        files = scan_local_files(self._context)
        previous = {p: s for group in previous_files.other_files.values() for p, s in group.items()}
        written_files = {
            path: signature
            for signatures in (*files.other_files.values(), *files.dependency_files.values())
            for path, signature in signatures.items()
            if path not in edited_paths
            and (signature != previous.get(path) or signature == self._written_files.get(path))
        }
        record_path = self._context.paths.written_files_record
        records.save_record(_RECORD_FORMAT, record_path, _WrittenFiles(written_files))


def _find_package(path: str) -> str | None:
    match = re.fullmatch(_PACKAGE_PATTERN, path)
    return match[1] if match else None


def _copy_entry(source: Path, destination: Path) -> None:
    """Copy a file or a symlink to a `destination` with the same name."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if is_symlink(source):
        destination.symlink_to(source.readlink())
    else:
        copy_file(source, destination.parent)
