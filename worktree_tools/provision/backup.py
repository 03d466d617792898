"""Keeping the local files that an install, a script or a setup command overwrites or deletes."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import StrEnum
from typing import NamedTuple

from worktree_tools.errors import WttError, convert_exception
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.formatting import format_truncated_list
from worktree_tools.fs import (
    acquire_lock,
    create_ignored_directory,
    is_directory,
    read_ctime_ns,
    remove_empty_parents,
)
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.metadata import SetupRecord, load_setup_record
from worktree_tools.provision.reproducibility import DependencyComparer, is_reproducible
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.capture import capture_work_state
from worktree_tools.snapshots.store import (
    Checkpoint,
    CheckpointStore,
    WorkState,
    open_store,
)
from worktree_tools.storage import records
from worktree_tools.storage.paths import BACKUP_DIRECTORY_NAME, WorktreePaths


class BackupErrorCode(StrEnum):
    BACKUP_FAILED = "backup-failed"


class _WrittenFiles(NamedTuple):
    digests: Mapping[str, str]  # The content with which earlier commands left their output.


_WRITTEN_FILES_FORMAT = records.RecordFormat(
    records.define_record(_WrittenFiles, digests=("files", records.define_mapping(records.STRING))),
    version=1,
)


@contextmanager
def back_up_local_files(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    command: str,
    dependency_paths: Callable[[], Iterable[str]],
    findings: list[Finding],
) -> Iterator[None]:
    """Record a checkpoint before the block, and afterwards reduce it to the files that were lost.

    It includes the modified files of dependency directories, such as `dependency_paths`. A finding
    that names the lost files is appended to `findings`. Raise `WttError` before the block if no
    checkpoint can be recorded.
    """
    git, root, paths = worktree.git, worktree.path, WorktreePaths(worktree.git_directory)
    comparer, edited_paths = DependencyComparer(snapshot, root, root, paths), set[str]()
    try:
        store = open_store(git)
        with acquire_lock(store.lock_path):
            before = capture_work_state(git, store)
            directories = {*before.dependency_paths, *dependency_paths()}
            for directory in directories:
                if is_directory(root / directory, follow_symlinks=False):
                    with suppress(PermissionError):
                        changes = comparer.compare_directory(directory, verify_source=False)
                        edited_paths.update(f"{directory}/{p}" for p in changes.modified_files)
            if edited_paths:
                before = capture_work_state(git, store, extra_paths=edited_paths)
            backup = Checkpoint(0, time.time(), command, before, path=root, is_backup=True)
            backup = store.add_checkpoint(backup)
    except (WttError, OSError) as error:
        cause = convert_exception(error).message
        message = f"{command} was not run, because local files could not be backed up: {cause}"
        remedy = f"Fix the cause, then run `{format_wtt_command('setup', root)}`."
        raise WttError(BackupErrorCode.BACKUP_FAILED, message, remedy) from error
    record = records.load_record(_WRITTEN_FILES_FORMAT, paths.written_files_record)
    output_digests = record.digests if record else {}
    local_paths = {
        path
        for path in _select_local_paths(snapshot, worktree, before, output_digests)
        if path in edited_paths or directories.isdisjoint([path, *list_parent_paths(path)])
    }
    omitted_ctimes = {p: read_ctime_ns(root / p) for p in before.omitted_paths if p[-1] != "/"}
    try:
        yield
    finally:
        # If this fails, the checkpoint only keeps more files than it needs.
        with suppress(WttError, OSError), acquire_lock(store.lock_path):
            after = capture_work_state(git, store, extra_paths=before.files).files
            lost_files = {
                p: before.files[p] for p in local_paths if after.get(p) != before.files[p]
            }
            unsaved_paths = [
                p for p in omitted_ctimes if read_ctime_ns(root / p) != omitted_ctimes[p]
            ]
            if lost_files or unsaved_paths:
                backup = backup._replace(
                    state=before._replace(files=lost_files, omitted_paths=unsaved_paths)
                )
                store.update_checkpoint(backup)
                generated_paths = set(lost_files).intersection(output_digests, before.ignored_paths)
                findings.append(_export_backup(worktree, store, backup, generated_paths))
            else:
                store.delete_checkpoint(backup)
            digests = {
                path: file.digest
                for path, file in after.items()
                if file != before.files.get(path) or file.digest == output_digests.get(path)
            }
            records.save_record(
                _WRITTEN_FILES_FORMAT, paths.written_files_record, _WrittenFiles(digests)
            )


def _select_local_paths(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    state: WorkState,
    output_digests: Mapping[str, str],
) -> set[str]:
    """Return the files of `state` that are neither our commands' output nor unedited copies."""
    paths = WorktreePaths(worktree.git_directory)
    record = load_setup_record(paths) or SetupRecord()
    provisioned_paths = {entry.path for entry in record.provisioned_paths}.union(
        record.file_digests
    )
    provisioned_paths &= {*(path, *list_parent_paths(path)) for path in state.ignored_paths}
    copies = {
        path
        for path in provisioned_paths.difference(state.dependency_paths)
        if is_reproducible(snapshot, worktree.path, paths, path)
    }
    return {
        path
        for path, file in state.files.items()
        if file.digest != output_digests.get(path)
        and copies.isdisjoint([path, *list_parent_paths(path)])
    }


def _export_backup(
    worktree: Worktree, store: CheckpointStore, backup: Checkpoint, generated_paths: set[str]
) -> Finding:
    """Copy the lost files into the worktree, where they do not expire, and describe them.

    Of `generated_paths`, such as build output, only this version stays there.
    """
    root, sentences = worktree.path / BACKUP_DIRECTORY_NAME, []
    directory = root / f"{time.strftime('%Y%m%d-%H%M%S')}-checkpoint-{backup.id}"
    if files := backup.state.files:
        names = format_truncated_list(sorted(files))
        command = format_wtt_command("undo", "--to", str(backup.id), worktree.path)
        sentences.append(f"Setup replaced or deleted files that had local changes: {names}.")
        with suppress(OSError):
            for earlier, path in itertools.product(root.glob("*-checkpoint-*"), generated_paths):
                remove_tree(earlier / path)
                remove_empty_parents(root, f"{earlier.name}/{path}")
            create_ignored_directory(root)
            for path, version in files.items():
                store.export_file(version, directory / path)
            sentences.append(f"Their previous content is in {directory}.")
        sentences.append(f"`{command}` restores them.")
    if unsaved_paths := backup.state.omitted_paths:
        names = format_truncated_list(unsaved_paths)
        sentences.append(f"Setup changed files that a checkpoint cannot hold: {names}.")
    location = str(directory.relative_to(worktree.path)) if files else None
    return Finding(FindingCode.BACKED_UP, location, None, " ".join(sentences))
