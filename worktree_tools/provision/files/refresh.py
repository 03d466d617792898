"""`wtt setup --refresh`: bringing a worktree's copied files up to date with the source."""

from collections.abc import Iterable

from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.manifest import Side, load_manifest
from worktree_tools.filetree.scan import ChangeKind, diff_tree
from worktree_tools.fs import is_file, path_exists, write_atomically
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.files import env_file
from worktree_tools.provision.files.copy_plan import CopyPlanEntry
from worktree_tools.provision.files.copying import (
    is_dependency_copy,
    is_shared_entry,
    replace_file,
)
from worktree_tools.provision.findings import FindingCode
from worktree_tools.provision.metadata import compute_file_digest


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
        elif destination.is_dir() and not is_dependency_copy(source, entry):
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
                replace_file(context, path)


def _refresh_file(context: SetupContext, entry: CopyPlanEntry, *, is_unedited: bool) -> None:
    source, destination = context.snapshot.source_directory, context.checkout / entry.path
    if is_unedited:
        if env_file.is_env_file(entry.path):  # `worktree.env` has to be written again.
            _forget_env_values(context, entry.path)
        replace_file(context, entry.path)
    elif env_file.is_env_file(entry.path) and is_file(destination, follow_symlinks=False):
        template = env_file.read_env_file(source / entry.path)
        template = env_file.SourceReferences(template, source, context.checkouts).relocate(
            context.checkout
        )
        content = destination.read_bytes()
        if (extended_content := env_file.append_missing_assignments(content, template)) != content:
            write_atomically(destination, extended_content)
    elif compute_file_digest(destination) != compute_file_digest((source / entry.path).resolve()):
        predicate = "was edited in the worktree, so it was not refreshed."
        context.findings.append(entry.build_finding(FindingCode.ALREADY_PRESENT, predicate))


def _forget_env_values(context: SetupContext, replaced_path: str) -> None:
    if (context.checkout / env_file.ENV_FILE_NAME).resolve() == context.checkout / replaced_path:
        context.save_record(context.record._replace(env_values={}))
