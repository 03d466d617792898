"""Copying one path into a worktree and relocating the absolute paths in it."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from worktree_tools.ecosystems.directories import relocate_copy
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.manifest import load_manifest, save_manifest
from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.fs import create_ignored_directory, is_directory, write_atomically
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.files.env_file import SourceReferences, is_env_file, read_env_file
from worktree_tools.provision.metadata import ProvisionedPath, ProvisionMethod
from worktree_tools.provision.prebuilt.spares import stage_directory_copy
from worktree_tools.storage.paths import STAGING_DIRECTORY_NAME
lazy from worktree_tools.filetree.copy import copy_file
lazy from worktree_tools.filetree.sync import sync_tree_until_stable


class CopyOrigin(NamedTuple):
    directory: Path  # Files are read from here.
    checkout: Path  # Absolute paths in them name this. It differs for a reference install.


def copy_path(context: SetupContext, origin: CopyOrigin, path: str) -> None:
    """Stage a copy of `path`, relocate it, and publish it with one rename."""
    with _open_staging_slot(context) as slot, _report_progress(context, path) as on_progress:
        source = (origin.directory / path).resolve()
        manifest_path = context.paths.get_manifest(path)
        if not source.is_dir():
            staged, is_cloned = _stage_file(context, origin, path, slot)
            entry, written_files = ProvisionedPath(path, _get_method(is_cloned)), [path]
        else:
            if origin.directory == context.snapshot.source_path:
                staged, is_cloned, entry_count, symlinks, used_spare = stage_directory_copy(
                    context.snapshot, path, source, slot, manifest_path, on_progress
                )
                entry_count = max(context.largest_copy_entry_count, entry_count)
                context.largest_copy_entry_count = entry_count
            else:
                staged, used_spare = slot, False
                manifest = sync_tree_until_stable(source, staged, on_progress=on_progress)
                save_manifest(manifest, manifest_path)
                is_cloned, symlinks = manifest.is_cloned, manifest.list_external_symlinks()
            entry = ProvisionedPath(path, _get_method(is_cloned), used_spare)
            written_files = [*_relocate_copy(context, origin, path, staged, symlinks)]
        _publish_staged_path(staged, prepare_destination(context, path))
    context.save_provisioned_path(entry, written_files)


def replace_file(context: SetupContext, origin: CopyOrigin, path: str) -> None:
    """Copy the file `path` over the worktree's version, if it has one."""
    with _open_staging_slot(context) as slot:
        _stage_file(context, origin, path, slot)[0].replace(prepare_destination(context, path))
    context.save_file_digests([path])


def synchronize_path(context: SetupContext, origin: CopyOrigin, path: str) -> bool:
    """Discard every difference of `path` from `origin`, and return whether there may have been one.

    A directory is updated in place, so this is only for the check worktree.
    """
    source, destination = (origin.directory / path).resolve(), prepare_destination(context, path)
    if not (source.is_dir() and is_directory(destination, follow_symlinks=False)):
        remove_tree(destination)
    if not source.is_dir():
        copy_path(context, origin, path)
        return True
    previous = load_manifest(context.paths.get_manifest(path))
    with _report_progress(context, path) as on_progress:
        manifest = sync_tree_until_stable(
            source, destination, previous, is_volatile=is_cache_path, on_progress=on_progress
        )
    if manifest is not previous:
        save_manifest(manifest, context.paths.get_manifest(path))
    _relocate_copy(context, origin, path, destination, manifest.list_external_symlinks())
    context.save_provisioned_path(ProvisionedPath(path, _get_method(manifest.is_cloned)), ())
    return manifest is not previous


def prepare_destination(context: SetupContext, path: str) -> Path:
    """Create the parents of `path` in the worktree, but never through a symlink, and return it."""
    destination = context.checkout / path
    if os.path.realpath(destination.parent) != str(destination.parent):
        raise OSError(errno.ELOOP, "A parent directory is a symbolic link", str(destination))
    destination.parent.mkdir(parents=True, exist_ok=True)
    return destination


@contextmanager
def _open_staging_slot(context: SetupContext) -> Iterator[Path]:
    # Inside the worktree, so that the final rename never crosses file systems.
    staging_directory = create_ignored_directory(context.checkout / STAGING_DIRECTORY_NAME)
    try:
        yield staging_directory / "slot"
    finally:
        remove_tree(staging_directory)


@contextmanager
def _report_progress(context: SetupContext, path: str) -> Iterator[ProgressCallback]:
    try:
        yield lambda entry_count: context.progress.report_copy_progress(path, entry_count)
    finally:
        context.progress.report_copy_end()


def _stage_file(
    context: SetupContext, origin: CopyOrigin, path: str, slot: Path
) -> tuple[Path, bool]:
    """Return the relocated copy of the file `path` in `slot`, and whether it was cloned."""
    source = (origin.directory / path).resolve()
    slot.mkdir()
    is_cloned, staged = copy_file(source, slot), slot / source.name
    _relocate_copy(context, origin, path, staged, ())
    if is_env_file(path):
        references = SourceReferences(read_env_file(staged), origin.checkout, context.checkouts)
        if references.values:
            write_atomically(staged, references.relocate(context.checkout))
    return staged, is_cloned


def _relocate_copy(
    context: SetupContext, origin: CopyOrigin, path: str, copy: Path, links: Iterable[str]
) -> Sequence[str]:
    """Return the files that were rewritten. Raise if a reference to another checkout remains.

    `links` are the symlinks that lead out of `copy`.
    """
    if origin.checkout == context.checkout:
        return ()
    result = relocate_copy(copy, path, origin.checkout, context.checkout, context.checkouts, links)
    if result.external_reference:
        remedy = "Leave it out of `worktree.copy`, and have `worktree.setup` create it."
        raise WttError(ErrorCode.POINTS_ELSEWHERE, f"{result.external_reference}.", remedy)
    return result.rewritten_paths


def _publish_staged_path(staged: Path, destination: Path) -> None:
    status = staged.stat()
    staged.chmod(status.st_mode | stat.S_IWUSR)  # Renaming a directory rewrites its `..` entry.
    if os.path.lexists(destination):
        raise FileExistsError(f"{destination} was created during the copy")
    staged.rename(destination)
    os.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))
    destination.chmod(stat.S_IMODE(status.st_mode))


def _get_method(is_cloned: bool) -> ProvisionMethod:
    return ProvisionMethod.REFLINK if is_cloned else ProvisionMethod.COPY
