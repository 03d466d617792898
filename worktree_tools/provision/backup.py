"""Keeping the local files that an install, a script or a setup command overwrites or deletes."""

import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from worktree_tools.databases.sqlite import copy_sqlite_file
from worktree_tools.errors import WttError, convert_exception
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.filetree.signature import pack_signature
from worktree_tools.filetree.sqlite_files import is_sqlite_file
from worktree_tools.formatting import format_truncated_list
from worktree_tools.fs import (
    acquire_lock,
    create_ignored_directory,
    is_directory,
    list_directory,
    path_exists,
    remove_empty_parents,
)
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.metadata import SetupRecord, load_setup_record
from worktree_tools.provision.reproducibility import (
    DependencyComparer,
    has_same_content,
    is_reproducible,
)
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.capture import capture_files, capture_work_state, list_unsaved_paths
from worktree_tools.snapshots.store import Checkpoint, FileVersion, WorkState, open_store
from worktree_tools.storage import records
from worktree_tools.storage.paths import BACKUP_DIRECTORY_NAME, WorktreePaths


class BackupErrorCode(StrEnum):
    BACKUP_FAILED = "backup-failed"


class _WrittenFiles(NamedTuple):
    versions: Mapping[str, str]  # The digests or signatures of earlier commands' output.


_WRITTEN_FILES_FORMAT = records.RecordFormat(
    records.define_record(
        _WrittenFiles, versions=("files", records.define_mapping(records.STRING))
    ),
    version=1,
)


@contextmanager
def back_up_local_files(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    command: str,
    dependency_paths: Iterable[str],
    findings: list[Finding],
) -> Iterator[None]:
    """Record a checkpoint before the block, and afterwards reduce it to the files that were lost.

    It includes the modified files of dependency directories, such as `dependency_paths`. A finding
    that names the lost files is appended to `findings`. Raise `WttError` before the block if no
    checkpoint can be recorded.
    """
    try:
        backup = _Backup(snapshot, worktree, command, dependency_paths)
    except (WttError, OSError) as error:
        cause = convert_exception(error).message
        message = f"{command} was not run, because local files could not be backed up: {cause}"
        remedy = f"Fix the cause, then run `{format_wtt_command('setup', worktree.path)}`."
        raise WttError(BackupErrorCode.BACKUP_FAILED, message, remedy) from error
    try:
        yield
    finally:
        with suppress(WttError, OSError):  # The backup then only keeps more files than it needs.
            findings += backup.keep_lost_files()


class _Backup:
    """A checkpoint of the local files, and a plain copy of those that exceed its limits."""

    def __init__(
        self,
        snapshot: RepositorySnapshot,
        worktree: Worktree,
        command: str,
        dependency_paths: Iterable[str],
    ) -> None:
        self._snapshot, self._git, self._root = snapshot, worktree.git, worktree.path
        self._paths, self._store = WorktreePaths(worktree.git_directory), open_store(worktree.git)
        with acquire_lock(self._store.lock_path):
            state = capture_work_state(self._git, self._store)
            directories = {*state.dependency_paths, *dependency_paths}
            if edited_paths := self._list_edited_files(directories):
                state = capture_work_state(self._git, self._store, extra_paths=edited_paths)
            checkpoint = Checkpoint(0, time.time(), command, state, path=self._root, is_backup=True)
            self._checkpoint = self._store.add_checkpoint(checkpoint)
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-checkpoint-{self._checkpoint.id}"
        self._directory = self._root / BACKUP_DIRECTORY_NAME / name
        record = records.load_record(_WRITTEN_FILES_FORMAT, self._paths.written_files_record)
        self._output_versions = record.versions if record else {}
        self._versions = self._read_versions(state, edited_paths)
        excluded_paths = directories | self._list_unedited_copies(directories)
        self._local_paths = {
            path
            for path, version in self._versions.items()
            if version != self._output_versions.get(path)
            if path in edited_paths or excluded_paths.isdisjoint([path, *list_parent_paths(path)])
        }
        try:
            for path in self._local_paths.difference(state.files):
                with suppress(PermissionError, FileNotFoundError):
                    self._copy_file(path)
        except OSError:
            remove_tree(self._directory)  # Partial copies would keep a full disk full.
            raise

    def keep_lost_files(self) -> Iterator[Finding]:
        """Reduce the backup to the files that have changed, and record the command's output."""
        store, checkpoint, old_files = self._store, self._checkpoint, self._checkpoint.state.files
        with acquire_lock(store.lock_path):
            state = capture_work_state(self._git, store)
            files = capture_files(self._root, store, old_files.keys() - state.files)
            state = state._replace(files={**state.files, **files})
            versions = self._read_versions(state, self._versions)
            lost_paths = {p for p in self._local_paths if versions.get(p) != self._versions[p]}
            for path in self._local_paths.difference(old_files):
                copy = self._directory / path
                is_changed = path in lost_paths and path_exists(copy)
                if not is_changed or has_same_content(copy, self._root / path):
                    lost_paths.discard(path)
                    self._delete_copy(copy)
            files = {path: old_files[path] for path in lost_paths.intersection(old_files)}
            if files:
                state = checkpoint.state._replace(files=files, omitted_paths=())
                store.update_checkpoint(checkpoint._replace(state=state))
            else:
                store.delete_checkpoint(checkpoint)
            if lost_paths:
                yield self._export_files(lost_paths, files)
            elif list_directory(self._directory.parent) == [".gitignore"]:
                remove_tree(self._directory.parent)
        unchanged_paths = self._local_paths - lost_paths
        outputs = {
            path: version
            for path, version in versions.items()
            if path not in unchanged_paths
            and (version != self._versions.get(path) or version == self._output_versions.get(path))
        }
        record_path = self._paths.written_files_record
        records.save_record(_WRITTEN_FILES_FORMAT, record_path, _WrittenFiles(outputs))

    def _list_edited_files(self, directories: Iterable[str]) -> set[str]:
        comparer = DependencyComparer(self._snapshot, self._root, self._root, self._paths)
        edited_paths: set[str] = set()
        for directory in directories:
            if is_directory(self._root / directory, follow_symlinks=False):
                with suppress(PermissionError):
                    changes = comparer.compare_directory(directory, verify_source=False)
                    edited_paths.update(f"{directory}/{path}" for path in changes.modified_files)
        return edited_paths

    def _list_unedited_copies(self, dependency_paths: set[str]) -> set[str]:
        record = load_setup_record(self._paths) or SetupRecord()
        paths = {entry.path for entry in record.provisioned_paths}.union(record.file_digests)
        paths &= {*(path, *list_parent_paths(path)) for path in self._versions}
        return {
            path
            for path in paths - dependency_paths
            if is_reproducible(self._snapshot, self._root, self._paths, path)
        }

    def _read_versions(self, state: WorkState, extra_paths: Iterable[str]) -> dict[str, str]:
        """Return the digest of each file of `state`, and the signature of each that it omits."""
        versions = {path: file.digest for path, file in state.files.items()}
        paths = list_unsaved_paths(self._git) if state.omitted_paths else set()
        for path in paths.union(extra_paths).difference(versions):
            with suppress(OSError):
                status = os.lstat(self._root / path)
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    versions[path] = pack_signature(status).hex()
        return {p: v for p, v in versions.items() if not p.startswith(f"{BACKUP_DIRECTORY_NAME}/")}

    def _copy_file(self, path: str) -> None:
        source, destination = self._root / path, self._directory / path
        create_ignored_directory(self._directory.parent)
        destination.parent.mkdir(parents=True, exist_ok=True)
        if is_sqlite_file(source):
            copy_sqlite_file(source, destination)
        else:
            source.copy(destination, follow_symlinks=False, preserve_metadata=True)

    def _delete_copy(self, copy: Path) -> None:
        remove_tree(copy)
        remove_empty_parents(self._directory.parent, str(copy.relative_to(self._directory.parent)))

    def _export_files(self, lost_paths: set[str], files: Mapping[str, FileVersion]) -> Finding:
        """Copy `files` into the worktree, where they do not expire, and describe `lost_paths`."""
        names = format_truncated_list(sorted(lost_paths))
        message = f"Setup replaced or deleted files that had local changes: {names}."
        # Of ignored output, such as that of a build, only the latest version stays.
        generated_paths = lost_paths.intersection(self._output_versions)
        generated_paths -= files.keys() - self._checkpoint.state.ignored_paths
        with suppress(OSError):
            earlier_directories = set(self._directory.parent.glob("*-checkpoint-*"))
            for directory in earlier_directories - {self._directory}:
                for path in generated_paths:
                    self._delete_copy(directory / path)
            create_ignored_directory(self._directory.parent)
            for path, version in files.items():
                self._store.export_file(version, self._directory / path)
            message += f" Their previous content is in {self._directory}."
        if files:
            command = format_wtt_command("undo", "--to", str(self._checkpoint.id), self._root)
            restored = "them" if len(files) == len(lost_paths) else "those that fit in a checkpoint"
            message += f" `{command}` restores {restored}."
        location = str(self._directory.relative_to(self._root))
        return Finding(FindingCode.BACKED_UP, location, None, message)
