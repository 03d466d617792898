"""Finding the files of a worktree that git cannot restore, and that a command could destroy."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from worktree_tools.ecosystems.directories import build_disposable_filter, is_dependency_path
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.manifest import Manifest, load_manifest
from worktree_tools.filetree.scan import ChangeKind, diff_tree
from worktree_tools.filetree.signature import pack_signature
from worktree_tools.fs import is_directory, list_directory, path_exists, stat_if_exists
from worktree_tools.git.index import list_hidden_edits, list_index_entries, start_untracked_listing
from worktree_tools.git.runner import Git
from worktree_tools.git.status import start_status
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.reproducibility import is_reproducible
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.storage.paths import BACKUP_DIRECTORY_NAME, RESTORE_DIRECTORY_NAME
lazy from worktree_tools.provision.proofs.dependency_proof import DependencyProver

type Signatures = Mapping[str, str]  # By path relative to the worktree.


class LocalFiles(NamedTuple):
    """The last two fields group untracked files by their outermost path, and omit caches."""

    modified_paths: list[str]  # Tracked, with uncommitted changes.
    dependency_files: dict[str, Signatures]  # Those that differ from the copy that setup made.
    other_files: dict[str, Signatures]


def scan_local_files(context: SetupContext) -> LocalFiles:
    checkout, files = context.checkout, LocalFiles([], {}, {})
    projects = context.projects.installable
    installed_paths = {p for project in projects for p in project.list_installed_paths()}
    excluded_paths = {BACKUP_DIRECTORY_NAME, RESTORE_DIRECTORY_NAME}
    excluded_paths.update(os.path.relpath(other, checkout) for other in context.checkouts)
    known_paths = [*installed_paths, *excluded_paths]
    known_paths += (provisioned.path for provisioned in context.record.provisioned_paths)
    parents = {parent for path in known_paths for parent in list_parent_paths(path)}
    paths = list(_iterate_untracked_paths(context.worktree.git, "", files.modified_paths))
    for path in paths:  # The list grows during the iteration.
        if path in excluded_paths or is_cache_path(path):
            continue
        try:
            if not is_directory(checkout / path, follow_symlinks=False):
                if path not in installed_paths:  # Every install regenerates .pnp.cjs.
                    files.other_files[path] = scan_path(context, path)
            elif path in installed_paths or is_dependency_path(checkout / path):
                files.dependency_files[path] = _scan_dependency_directory(context, path)
            elif path in parents:
                paths += (f"{path}/{name}" for name in list_directory(checkout / path))
            else:
                files.other_files[path] = scan_path(context, path)
        except PermissionError:  # Such as a container's volume. Its readable siblings still count.
            if os.access(checkout / path, os.R_OK | os.X_OK):
                paths += (f"{path}/{name}" for name in list_directory(checkout / path))
    return files


def iterate_unproven_paths(
    context: SetupContext, files: LocalFiles, generated_files: Signatures
) -> Iterator[str]:
    """Yield the `files` that are neither in `generated_files` nor proven reproducible."""
    snapshot, checkout = context.snapshot, context.checkout

    def select_ungenerated_paths(signatures: Signatures) -> list[str]:
        return [p for p, signature in signatures.items() if generated_files.get(p) != signature]

    yield from files.modified_paths
    provisioned_paths = {provisioned.path for provisioned in context.record.provisioned_paths}
    for root, signatures in files.other_files.items():
        if (paths := select_ungenerated_paths(signatures)) and not (
            root in provisioned_paths and is_reproducible(snapshot, checkout, context.paths, root)
        ):
            yield from paths
    fresh_copies = {path for paths in context.fresh_copies.values() for path in paths}
    for root, signatures in files.dependency_files.items():
        if root not in fresh_copies and (paths := select_ungenerated_paths(signatures)):
            projects = context.projects.installable
            prover = DependencyProver(snapshot, checkout, checkout, context.paths, projects, None)
            inner_paths = prover.prove_directory(root).unproven_paths
            unproven = {f"{root}/{path.rstrip('/')}" for path in inner_paths}
            yield from (p for p in paths if not unproven.isdisjoint([p, *list_parent_paths(p)]))


def scan_path(context: SetupContext, path: str, manifest: Manifest | None = None) -> Signatures:
    """Return the file `path`, or the files below it that differ from `manifest`."""
    paths = [path]
    if is_directory(context.checkout / path, follow_symlinks=False):
        paths = [
            f"{path}/{change.path}"
            for change in diff_tree(context.checkout / path, manifest)
            if change.kind not in (ChangeKind.DELETED, ChangeKind.DIRECTORY_ADDED)
            and not is_cache_path(change.path)
        ]
    statuses = ((p, stat_if_exists(f"{context.checkout}/{p}")) for p in paths)
    return {p: pack_signature(status).hex() for p, status in statuses if status}


def _scan_dependency_directory(context: SetupContext, directory: str) -> Signatures:
    is_disposable = build_disposable_filter(context.checkout / directory)
    manifest = load_manifest(context.paths.get_manifest(directory))
    signatures = scan_path(context, directory, manifest)
    return {p: s for p, s in signatures.items() if not is_disposable(p[len(directory) + 1 :])}


def _iterate_untracked_paths(git: Git, prefix: str, modified_paths: list[str]) -> Iterator[str]:
    """Yield ignored paths too, enter submodules, and append to `modified_paths`."""
    listing, status = start_untracked_listing(git), start_status(git, untracked="no")
    entries = list_index_entries(git)
    changed_paths = [*(entry.path for entry in status.wait()), *list_hidden_edits(git, entries)]
    modified_paths += (prefix + path for path in changed_paths)
    yield from (prefix + path.rstrip("/") for path in listing.wait())
    for path in {entry.path for entry in entries if entry.is_submodule}:
        if path_exists(git.directory / path / ".git"):
            submodule_git = Git.for_work_tree(git.directory / path)
            yield from _iterate_untracked_paths(submodule_git, f"{prefix}{path}/", modified_paths)
