"""Running the steps in the check worktree, from the state of a fresh clone.

An install of the previous run is reused only if it has nothing but third-party packages, its
files are unchanged, and no tracked file has changed other than source, documentation and assets.
"""

import hashlib
import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from worktree_tools.config.settings import DependencyMethod
from worktree_tools.ecosystems.base import Project, has_source_suffix
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.manifest import load_manifest
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.filetree.scan import ChangeKind, diff_tree
from worktree_tools.filetree.signature import pack_signature
from worktree_tools.fs import acquire_lock, is_directory, list_directory, stat_if_exists
from worktree_tools.git.index import IndexEntry, TrackedPathSet, list_index_entries
from worktree_tools.git.worktrees import Worktree
from worktree_tools.hashing import hash_values
from worktree_tools.progress import NULL_REPORTER, ProgressReporter
from worktree_tools.provision import readiness
from worktree_tools.provision.context import SetupContext, SetupResult
from worktree_tools.provision.environment import build_caller_environment
from worktree_tools.provision.files.copy_plan import (
    CopyPlanEntry,
    build_source_plan,
    validate_copy_plan,
)
from worktree_tools.provision.files.copying import is_shared_entry
from worktree_tools.provision.files.links import list_external_dependencies
from worktree_tools.provision.installs import find_install_options
from worktree_tools.provision.metadata import InstallRecord, SetupRecord, compute_file_digest
from worktree_tools.provision.projects import (
    record_checked_project,
    select_active_projects,
)
from worktree_tools.provision.steps import run_steps
from worktree_tools.provision.worker_control import request_worker_run
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import AGENT_SETTINGS_PATHS, WorktreePaths

_MIN_BACKGROUND_PACKAGE_COUNT = 50


def set_up_check_worktree(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    untracked_paths: Iterable[str],
    environment_key: str,
    *,
    cached_paths: Collection[str] = (),
    progress: ProgressReporter = NULL_REPORTER,
    check_cancelled: Callable[[], None] | None = None,
) -> SetupResult:
    """Delete `untracked_paths`, except `cached_paths` and reusable installs, and run every step."""
    with acquire_lock(WorktreePaths(worktree.git_directory).setup_lock):
        index = list_index_entries(worktree.git)
        tracked_paths = TrackedPathSet(entry.path for entry in index)
        context = SetupContext(snapshot, worktree, progress, check_cancelled, tracked_paths)
        context.is_check, context.retry_command = True, "the merge again"
        context.source_ignored_paths = list(build_source_plan(snapshot).ignored_paths)
        context.findings += readiness.find_unapproved_settings(snapshot)
        projects = [project for project in context.active_projects if project.has_install_step]
        reuse_keys = {p: _compute_reuse_key(snapshot, p, index, environment_key) for p in projects}
        _discard_previous_run(context, untracked_paths, cached_paths, reuse_keys)
        run_steps(context, lambda step: True)
        if list_directory(snapshot.root_paths.discarded_installs_directory):
            request_worker_run(snapshot)  # Only now, so that it does not slow the install.
        for project in context.installed_projects:
            record_checked_project(snapshot, project)
            install = context.get_install(project)._replace(reuse_key=reuse_keys[project])
            context.save_install(project, install)
        return context.build_result(readiness.find_external_references(context))


def delete_discarded_installs(snapshot: RepositorySnapshot) -> None:
    """Delete the installs that checks have replaced, and those that release 0.1 stored."""
    with suppress(OSError):  # A check and the worker may both be deleting them.
        remove_tree(snapshot.root_paths.discarded_installs_directory)


def _discard_previous_run(
    context: SetupContext,
    untracked_paths: Iterable[str],
    cached_paths: Collection[str],
    reuse_keys: Mapping[Project, str],
) -> None:
    """Leave only what the steps may start from, and a record that describes it."""
    snapshot, previous = context.snapshot, context.record
    install_directories = [path for p in reuse_keys for path in p.list_install_directories()]
    kept_paths = _park_nested_caches(context, cached_paths, install_directories)
    excluded_paths = set(kept_paths)
    if snapshot.config.check_method is DependencyMethod.INSTALL:
        excluded_paths.update(install_directories)  # The source may not have this project.
    entries = [entry for entry in list_check_entries(snapshot) if entry.path not in excluded_paths]
    context.copy_plan = validate_copy_plan(
        snapshot, context.worktree, context.tracked_paths, entries
    )[0]
    # The copy step synchronizes these in place.
    kept_paths |= {e.path for e in context.copy_plan} & {p.path for p in previous.provisioned_paths}
    installs, file_digests = {}, dict[str, str]()
    for project, key in reuse_keys.items():
        install = context.get_install(project)
        if set(cached_paths).intersection(project.list_installed_paths()):
            installs[project.identifier] = InstallRecord(patch_digests=install.patch_digests)
        elif (
            install.output_paths and install.reuse_key == key and _restore_install(context, install)
        ):
            installs[project.identifier] = install
            context.installed_projects.add(project)
            kept_paths.update(install.output_paths)
            file_digests |= {
                p: d for p, d in previous.file_digests.items() if p in install.output_paths
            }
    context.save_record(
        SetupRecord(commit=previous.commit, installs=installs, file_digests=file_digests)
    )
    if len(list_directory(snapshot.root_paths.discarded_installs_directory)) > len(reuse_keys):
        delete_discarded_installs(snapshot)  # The worker cannot run, or has fallen behind.
    _remove_paths(context, untracked_paths, kept_paths, install_directories)


def _compute_reuse_key(
    snapshot: RepositorySnapshot,
    project: Project,
    index: Sequence[IndexEntry],
    environment_key: str,
) -> str:
    manifests = set(project.list_manifest_paths())
    manifest_directories = {"" if project.root == "." else project.root}
    tracked_manifests = manifests.intersection(entry.path for entry in index)
    manifest_directories.update(map(posixpath.dirname, tracked_manifests))
    inputs = [
        entry[1:]
        for entry in index
        if not has_source_suffix(entry.path)
        or entry.path.rpartition("/")[0] in manifest_directories
        or "/." in f"/{entry.path}"
    ]
    # The ignored settings files, which the copy step takes from the source.
    settings = project.for_checkout(project.source).compute_digest(manifests - tracked_manifests)
    return hash_values(
        inputs,
        settings,
        environment_key,
        dict(snapshot.config.env_templates),
        snapshot.config.custom_dependencies,
        snapshot.config.check_method,
        project.describe_toolchain(build_caller_environment()),
        find_install_options(snapshot, project),
    )


def _restore_install(context: SetupContext, install: InstallRecord) -> bool:
    """Delete what was added to the outputs of `install`. Return False after any other change."""
    for path in install.output_paths:
        location = context.checkout / path
        if path in context.tracked_paths or location.resolve() != location:
            return False
        if not location.is_dir():
            if not context.is_unedited_file(path):
                return False
            continue
        if not (manifest := load_manifest(context.paths.get_manifest(path))):
            return False
        changes = diff_tree(location, manifest)
        if any(c.kind not in (ChangeKind.ADDED, ChangeKind.DIRECTORY_ADDED) for c in changes):
            return False
        for change in changes:
            remove_tree(location / change.path)
    return True


def _park_nested_caches(
    context: SetupContext, cached_paths: Iterable[str], install_directories: Collection[str]
) -> set[str]:
    """Move aside each cache whose parent a copy or an install may replace. Return the others."""
    root_paths, parked_paths, other_paths = context.snapshot.root_paths, list[str](), set[str]()
    remove_tree(directory := root_paths.parked_caches_directory)
    for path in sorted(cached_paths):
        location, parents = context.checkout / path, list_parent_paths(path)
        if not os.path.lexists(location) or other_paths.intersection(parents):
            continue
        is_nested = parents and parents[-1] not in context.tracked_paths
        if not is_nested or path in install_directories:
            other_paths.add(path)
        elif location.resolve() == location:
            location.rename(
                root_paths.create_private_subdirectory(directory) / str(len(parked_paths))
            )
            parked_paths.append(path)
    context.parked_caches = parked_paths
    return other_paths


def _remove_paths(
    context: SetupContext,
    paths: Iterable[str],
    kept_paths: Collection[str],
    install_directories: Collection[str],
) -> None:
    """Delete `paths` without following symlinks, except for the `kept_paths` among or in them."""
    ancestors = {parent for path in kept_paths for parent in list_parent_paths(path)}
    pending_paths = [path.rstrip("/") for path in paths]
    for path in pending_paths:
        location = context.checkout / path
        if path in kept_paths or location.parent.resolve() != location.parent:
            continue
        is_real_directory = is_directory(location, follow_symlinks=False)
        if path in ancestors and is_real_directory:
            pending_paths += [f"{path}/{name}" for name in list_directory(location)]
        elif path in install_directories and is_real_directory and _is_large_install(location):
            # Deleting it can take longer than the install that follows, so the worker does that.
            root_paths = context.snapshot.root_paths
            directory = root_paths.create_private_subdirectory(
                root_paths.discarded_installs_directory
            )
            location.rename(directory / os.urandom(8).hex())
        else:
            remove_tree(location)


def _is_large_install(directory: Path) -> bool:
    listings = (directory, directory / ".pnpm", *directory.glob("lib/*/site-packages"))
    return sum(len(list_directory(path)) for path in listings) >= _MIN_BACKGROUND_PACKAGE_COUNT


def list_check_entries(snapshot: RepositorySnapshot) -> list[CopyPlanEntry]:
    """Return the source's paths that the checks see: by default, those that no manager owns."""
    entries, projects, _ = build_source_plan(snapshot)
    excluded_paths = set(AGENT_SETTINGS_PATHS.values())
    if snapshot.config.check_method is DependencyMethod.INSTALL:
        excluded_paths.update(
            path for project in projects for path in project.list_installed_paths()
        )
    return [entry for entry in entries if entry.path not in excluded_paths]


def compute_provisioning_key(snapshot: RepositorySnapshot, environment: Mapping[str, str]) -> str:
    """Return a digest of everything besides the tree that `set_up_check_worktree` depends on."""
    config, source = snapshot.config, snapshot.source_directory
    toolchains = [
        (
            project.identifier,
            project.describe_toolchain(environment),
            find_install_options(snapshot, project),
        )
        for project in select_active_projects(snapshot, build_source_plan(snapshot).projects, None)
        if project.has_install_step
    ]
    settings = (config.check_method, config.custom_dependencies, dict(config.env_templates))
    digest = hashlib.sha256(ascii((settings, toolchains)).encode())
    for entry in list_check_entries(snapshot):
        if is_cache_path(entry.path):
            continue
        path, is_shared = (source / entry.path).resolve(), is_shared_entry(source, entry)
        digest.update(ascii((entry.path, is_shared)).encode())
        if path.is_file() or not is_shared:
            digest.update(_hash_content(path))
    for path in list_external_dependencies(snapshot):
        digest.update(os.fsencode(path) + _hash_content(path.resolve(), skips_build_output=True))
    return digest.hexdigest()


def list_undeclared_packages(snapshot: RepositorySnapshot) -> list[str]:
    """Return the packages that the source has installed but that no manifest declares."""
    projects = (
        project for project in build_source_plan(snapshot).projects if project.is_installed()
    )
    return sorted({name for project in projects for name in project.list_undeclared_packages()})


def _hash_content(path: Path, *, skips_build_output: bool = False) -> bytes:
    """Hash a file's content, or the name and signature of each file in a directory but caches."""
    if path.is_file():
        content_digest = compute_file_digest(path)
        return content_digest.encode() if content_digest else pack_signature(path.stat())
    digest = hashlib.sha256()
    for parent, subdirectories, names in path.walk():
        prefix = os.path.relpath(parent, path)
        if skips_build_output and (parent.name == ".git" or "CACHEDIR.TAG" in names):
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(n for n in subdirectories if not is_cache_path(f"{prefix}/{n}"))
        for name in sorted(names):
            if status := stat_if_exists(f"{parent}/{name}"):
                digest.update(os.fsencode(f"{prefix}/{name}\0") + pack_signature(status))
    return digest.digest()
