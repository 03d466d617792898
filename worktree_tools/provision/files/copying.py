"""The setup step that copies and links the planned paths."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from worktree_tools.ecosystems.directories import is_dependency_name, is_dependency_path
from worktree_tools.errors import ErrorCode, WttError, convert_exception
from worktree_tools.provision.files.copy_plan import CopyPlanEntry
from worktree_tools.provision.files.env_file import ENV_FILE_NAME
from worktree_tools.provision.findings import FindingCode
from worktree_tools.provision.metadata import ProvisionedPath, ProvisionMethod
from worktree_tools.relative_paths import list_parent_paths
lazy from worktree_tools.filetree.removal import remove_tree
lazy from worktree_tools.provision.context import SetupContext
lazy from worktree_tools.provision.files.links import create_ignored_link
lazy from worktree_tools.provision.files.staging import CopyOrigin, copy_path, synchronize_path


def apply_copy_plan(context: SetupContext, entries: Sequence[CopyPlanEntry]) -> None:
    """Provision each entry that the worktree lacks. In the check worktree, replace the others."""
    planned_paths = {entry.path for entry in entries}
    for entry in entries:
        with _record_failure(context, entry):
            _provision_entry(context, entry, planned_paths)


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


def get_source_origin(context: SetupContext) -> CopyOrigin:
    return CopyOrigin(context.snapshot.source_directory, context.snapshot.source_directory)


def is_dependency_copy(source: Path, entry: CopyPlanEntry) -> bool:
    """Return whether `entry` copies installed dependencies, which untrusted code may receive."""
    return not entry.is_link and _resolves_to_dependencies(source / entry.path)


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


def _provision_entry(context: SetupContext, entry: CopyPlanEntry, planned_paths: set[str]) -> None:
    path, source = entry.path, context.snapshot.source_directory
    destination, link = context.checkout / path, ProvisionedPath(path, ProvisionMethod.LINK)
    is_shared = is_shared_entry(source, entry)
    local_target = None if is_shared else _find_local_link_target(context, path, planned_paths)
    is_own_link = link in context.record.provisioned_paths and destination.is_symlink()
    # The source may have moved, or the config may now ask for a copy.
    is_outdated_link = is_own_link and not (is_shared and destination.readlink() == source / path)
    if is_outdated_link or (context.is_disposable and (is_shared or local_target)):
        discard_copies(context, [path])
    if os.path.lexists(destination) and not context.is_disposable:
        if all(provisioned.path != path for provisioned in context.record.provisioned_paths):
            predicate = "already exists in the worktree and was not replaced."
            context.findings.append(entry.build_finding(FindingCode.ALREADY_PRESENT, predicate))
    elif is_shared:
        create_ignored_link(context.snapshot, context.worktree, path, source / path)
        context.save_provisioned_path(link, ())
    elif local_target:
        create_ignored_link(context.snapshot, context.worktree, path, local_target)
        context.save_provisioned_path(ProvisionedPath(path, ProvisionMethod.COPY), [path])
    else:
        if path == ENV_FILE_NAME:
            context.save_record(context.record._replace(env_values={}))
        copy = synchronize_path if context.is_disposable else copy_path
        copy(context, get_source_origin(context), path)
    if link in context.record.provisioned_paths:
        predicate = f"is a link to {source / path}: a change in one checkout affects the other."
        context.findings.append(entry.build_finding(FindingCode.SHARED_LINK, predicate))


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


@contextmanager
def _record_failure(context: SetupContext, entry: CopyPlanEntry) -> Iterator[None]:
    try:
        yield
    except (WttError, OSError) as error:
        if isinstance(error, WttError) and error.code is ErrorCode.POINTS_ELSEWHERE:
            code, cause = FindingCode.POINTS_ELSEWHERE, str(error)
        else:
            code, cause = FindingCode.SETUP_FAILED, convert_exception(error).message.rstrip(".")
            cause += f". Fix the cause, then run {context.retry_command}."
        context.failures.append(entry.build_finding(code, f"was not copied: {cause}"))


def _resolves_to_dependencies(origin: Path) -> bool:
    return is_dependency_name(origin.name) or is_dependency_path(origin.resolve())
