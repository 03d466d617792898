"""The setup step that copies and links ignored paths, and relocates the absolute paths in them."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from worktree_tools.config.env_file import (
    SourceReferences,
    append_missing_assignments,
    read_env_file,
)
from worktree_tools.ecosystems.relocation.directories import (
    is_dependency_name,
    is_dependency_path,
    relocate_copy,
)
from worktree_tools.errors import ErrorCode, WttError, convert_exception
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.manifest import Side, load_manifest, save_manifest
from worktree_tools.filetree.pool import ProgressCallback
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.filetree.sqlite_files import SIDECAR_SUFFIXES, is_sqlite_file
from worktree_tools.fs import (
    create_ignored_directory,
    is_directory,
    is_file,
    path_exists,
    write_atomically,
)
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.files.copy_plan import CopyPlanEntry
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.metadata import ProvisionedPath, ProvisionMethod, compute_file_digest
from worktree_tools.provision.prebuilt.spares import stage_directory_copy
from worktree_tools.relative_paths import is_env_file, list_parent_paths
from worktree_tools.storage.paths import STAGING_DIRECTORY_NAME
from worktree_tools.storage.task_directory import list_task_members
lazy from worktree_tools.databases.sqlite import copy_sqlite_file
lazy from worktree_tools.filetree.copy import copy_file
lazy from worktree_tools.filetree.scan import ChangeKind, diff_tree
lazy from worktree_tools.filetree.sync import sync_tree_until_stable
lazy from worktree_tools.provision.files.links import create_ignored_link


def apply_copy_plan(context: SetupContext, entries: Sequence[CopyPlanEntry]) -> Iterator[Finding]:
    """Provision each entry that the worktree lacks. In the check worktree, replace the others."""
    planned_paths = {entry.path for entry in entries}
    for entry in entries:
        if not entry.is_link and _is_sqlite_sidecar(context.snapshot.source_directory / entry.path):
            continue  # The copy of the database includes its content.
        try:
            yield from _provision_entry(context, entry, planned_paths)
        except (WttError, OSError) as error:
            if isinstance(error, WttError) and error.code is ErrorCode.POINTS_ELSEWHERE:
                code, cause = FindingCode.POINTS_ELSEWHERE, str(error)
            else:
                code, cause = FindingCode.SETUP_FAILED, convert_exception(error).message.rstrip(".")
                cause += f". Fix the cause, then run {context.retry_command}."
            yield entry.build_finding(code, f"was not copied: {cause}")
    order = {entry.path: index for index, entry in enumerate(entries)}
    provisioned = sorted(context.record.provisioned_paths, key=lambda p: order.get(p.path, -1))
    present = tuple(p for p in provisioned if os.path.lexists(context.checkout / p.path))
    context.save_record(context.record._replace(provisioned_paths=present))


def discard_copies(context: SetupContext, paths: Iterable[str]) -> None:
    """Delete `paths`, which must hold nothing but what setup itself has written."""
    paths = set(paths)
    for path in paths:
        remove_tree(context.checkout / path)
        context.paths.get_manifest(path).unlink(missing_ok=True)
    remaining = tuple(
        entry for entry in context.record.provisioned_paths if entry.path not in paths
    )
    context.save_record(context.record._replace(provisioned_paths=remaining))


def is_shared_entry(source: Path, entry: CopyPlanEntry) -> bool:
    """Return whether the worktree receives a link to the source's path instead of a copy."""
    origin = source / entry.path
    # A secret manager serves `.env` through a named pipe, which has no content to copy.
    if entry.is_link or origin.is_fifo():
        return True
    # The user shares a data directory outside the repository on purpose.
    is_directory_link = origin.is_symlink() and origin.is_dir()
    return is_directory_link and not (
        origin.resolve().is_relative_to(source) or _resolves_to_dependencies(origin)
    )


def prepare_destination(context: SetupContext, path: str) -> Path:
    """Create the parents of `path` in the worktree, but never through a symlink, and return it."""
    destination = context.checkout / path
    if os.path.realpath(destination.parent) != str(destination.parent):
        raise OSError(errno.ELOOP, "A parent directory is a symbolic link", str(destination))
    destination.parent.mkdir(parents=True, exist_ok=True)
    return destination


def _provision_entry(
    context: SetupContext, entry: CopyPlanEntry, planned_paths: set[str]
) -> Iterator[Finding]:
    path, source = entry.path, context.snapshot.source_directory
    destination, link = context.checkout / path, ProvisionedPath(path, ProvisionMethod.LINK)
    # Through a link, a check would read the name of the developer's database.
    needs_copy = context.is_check and is_env_file(path) and (source / path).is_file()
    is_shared = is_shared_entry(source, entry) and not needs_copy
    local_target = None if is_shared else _find_local_link_target(context, path, planned_paths)
    is_own_link = link in context.record.provisioned_paths and destination.is_symlink()
    # The source may have moved, or the config may now ask for a copy.
    is_outdated_link = is_own_link and not (is_shared and destination.readlink() == source / path)
    if is_outdated_link or (context.is_check and (is_shared or local_target)):
        discard_copies(context, [path])
    if os.path.lexists(destination) and not context.is_check:
        if all(provisioned.path != path for provisioned in context.record.provisioned_paths):
            predicate = "already exists in the worktree and was not replaced."
            yield entry.build_finding(FindingCode.ALREADY_PRESENT, predicate)
    elif is_shared:
        create_ignored_link(context.snapshot, context.worktree, path, source / path)
        context.save_provisioned_path(link, ())
    elif local_target:
        create_ignored_link(context.snapshot, context.worktree, path, local_target)
        context.save_provisioned_path(ProvisionedPath(path, ProvisionMethod.COPY), [path])
    else:
        if context.is_check:
            _synchronize_path(context, path)
        else:
            _copy_path(context, path)
        context.fresh_copies.add(path)
    if link in context.record.provisioned_paths:
        predicate = f"is a link to {source / path}: a change in one checkout affects the other."
        yield entry.build_finding(FindingCode.SHARED_LINK, predicate)


def _find_local_link_target(
    context: SetupContext, path: str, planned_paths: set[str]
) -> Path | None:
    """Return the relative target of the source's symlink `path`, if the worktree gets that too."""
    source = context.snapshot.source_directory
    if not (source / path).is_symlink():
        return None
    absolute_target = os.path.normpath((source / path).parent / (source / path).readlink())
    target = os.path.relpath(absolute_target, source)
    if target in context.tracked_paths or planned_paths & {target, *list_parent_paths(target)}:
        return Path(os.path.relpath(absolute_target, (source / path).parent))
    return None


def _copy_path(context: SetupContext, path: str) -> None:
    """Stage a copy of `path`, relocate it, and publish it with one rename."""
    with _open_staging_slot(context) as slot, _report_progress(context, path) as on_progress:
        source = (context.snapshot.source_directory / path).resolve()
        if source.is_dir():
            manifest_path = context.paths.get_manifest(path)
            staged, is_cloned, entry_count, symlinks, used_spare = stage_directory_copy(
                context.snapshot,
                context.source_scan,
                path,
                source,
                slot,
                manifest_path,
                on_progress,
            )
            context.largest_copy_entry_count = max(context.largest_copy_entry_count, entry_count)
            entry = ProvisionedPath(path, _get_method(is_cloned), used_spare)
            written_files = _relocate_copy(context, path, staged, symlinks)
        else:
            staged, is_cloned = _stage_file(context, path, slot)
            entry, written_files = ProvisionedPath(path, _get_method(is_cloned)), [path]
        _publish_staged_path(staged, prepare_destination(context, path))
    context.save_provisioned_path(entry, written_files)


def _synchronize_path(context: SetupContext, path: str) -> None:
    """Discard every difference of `path` from the source. A directory is updated in place."""
    source = (context.snapshot.source_directory / path).resolve()
    destination = prepare_destination(context, path)
    if not (source.is_dir() and is_directory(destination, follow_symlinks=False)):
        remove_tree(destination)
    if not source.is_dir():
        _copy_path(context, path)
        return
    previous = load_manifest(context.paths.get_manifest(path))
    with _report_progress(context, path) as on_progress:
        manifest = sync_tree_until_stable(
            source, destination, previous, is_volatile=is_cache_path, on_progress=on_progress
        )
    if manifest is not previous:
        save_manifest(manifest, context.paths.get_manifest(path))
    _relocate_copy(context, path, destination, manifest.list_external_symlinks())
    context.save_provisioned_path(ProvisionedPath(path, _get_method(manifest.is_cloned)), ())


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


def _stage_file(context: SetupContext, path: str, slot: Path) -> tuple[Path, bool]:
    """Return the relocated copy of the file `path` in `slot`, and whether it was cloned."""
    source = (context.snapshot.source_directory / path).resolve()
    slot.mkdir()
    staged = slot / source.name
    if is_sqlite_file(source):  # A program may be writing to it.
        copy_sqlite_file(source, staged)
        return staged, False
    is_cloned = copy_file(source, slot)
    _relocate_copy(context, path, staged, ())
    return staged, is_cloned


def _relocate_copy(
    context: SetupContext, path: str, copy: Path, links: Iterable[str]
) -> Sequence[str]:
    """Return the files that were rewritten. Raise if a reference to another checkout remains.

    `links` are the symlinks that lead out of `copy`.
    """
    source = context.snapshot.source_directory
    result = relocate_copy(
        copy,
        path,
        source,
        context.checkout,
        context.checkouts,
        links,
        list_task_members(context.checkout.parent),
    )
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


def _is_sqlite_sidecar(origin: Path) -> bool:
    database = origin.with_name(origin.name.rpartition("-")[0] or origin.name)
    return origin.name.endswith(SIDECAR_SUFFIXES) and is_sqlite_file(database)


def _resolves_to_dependencies(origin: Path) -> bool:
    return is_dependency_name(origin.name) or is_dependency_path(origin.resolve())


def refresh_copied_files(context: SetupContext, entries: Iterable[CopyPlanEntry]) -> None:
    """Copy again each file that the worktree has not edited, and add new keys to `.env` files."""
    source = context.snapshot.source_directory
    projects = (project.for_checkout(source) for project in context.projects.installable)
    installed_paths = {path for project in projects for path in project.list_installed_paths()}
    for entry in entries:
        destination = context.checkout / entry.path
        if (
            entry.path in installed_paths
            or destination.is_symlink()
            or is_shared_entry(source, entry)
        ):
            continue
        if destination.is_file() and (source / entry.path).is_file():
            _refresh_file(context, entry, is_unedited=context.is_unedited_file(entry.path))
        elif destination.is_dir() and not _resolves_to_dependencies(source / entry.path):
            _refresh_directory(context, entry)


def _refresh_directory(context: SetupContext, entry: CopyPlanEntry) -> None:
    source_directory = (context.snapshot.source_directory / entry.path).resolve()
    manifest = load_manifest(context.paths.get_manifest(entry.path))
    if not (manifest and source_directory.is_dir()):
        return
    edited_paths = {change.path for change in diff_tree(context.checkout / entry.path, manifest)}
    for change in diff_tree(source_directory, manifest, Side.SOURCE):
        path = f"{entry.path}/{change.path}"
        is_regular_file = is_file(source_directory / change.path, follow_symlinks=False)
        if is_regular_file and not is_cache_path(path):
            if path_exists(context.checkout / path):
                is_unedited = change.path not in edited_paths or context.is_unedited_file(path)
                _refresh_file(context, entry._replace(path=path), is_unedited=is_unedited)
            elif change.kind is ChangeKind.ADDED and path not in context.record.file_digests:
                _replace_file(context, path)


def _refresh_file(context: SetupContext, entry: CopyPlanEntry, *, is_unedited: bool) -> None:
    source, destination = context.snapshot.source_directory, context.checkout / entry.path
    if is_unedited:
        _replace_file(context, entry.path)
    elif is_env_file(entry.path) and is_file(destination, follow_symlinks=False):
        template = read_env_file(source / entry.path)
        template = SourceReferences(template, source, context.checkouts).relocate(context.checkout)
        content = destination.read_bytes()
        if (extended_content := append_missing_assignments(content, template)) != content:
            write_atomically(destination, extended_content)
    elif compute_file_digest(destination) != compute_file_digest((source / entry.path).resolve()):
        predicate = "was edited in the worktree, so it was not refreshed."
        context.findings.append(entry.build_finding(FindingCode.ALREADY_PRESENT, predicate))


def _replace_file(context: SetupContext, path: str) -> None:
    """Copy the source's file `path` over the worktree's version, if it has one."""
    with _open_staging_slot(context) as slot:
        _stage_file(context, path, slot)[0].replace(prepare_destination(context, path))
    context.save_file_digests([path])
