"""What the check worktree receives from the source, and its digest for the pass cache."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from worktree_tools.config.settings import DependencyMethod
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.signature import pack_signature
from worktree_tools.fs import stat_if_exists
from worktree_tools.provision.dependencies.projects import select_active_projects
from worktree_tools.provision.files.copy_plan import CopyPlanEntry, build_source_plan
from worktree_tools.provision.files.copying import is_shared_entry
from worktree_tools.provision.files.path_dependencies import list_external_dependencies
from worktree_tools.provision.metadata import compute_file_digest
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import AGENT_SETTINGS_PATHS


def list_check_entries(snapshot: RepositorySnapshot) -> list[CopyPlanEntry]:
    """Return the source's paths that the checks see: by default, those that no manager owns."""
    entries, projects = build_source_plan(snapshot)
    excluded_paths = set(AGENT_SETTINGS_PATHS.values())
    if snapshot.config.check_method is DependencyMethod.INSTALL:
        excluded_paths.update(
            path for project in projects for path in project.list_installed_paths()
        )
    return [entry for entry in entries if entry.path not in excluded_paths]


def compute_provisioning_key(snapshot: RepositorySnapshot, environment: Mapping[str, str]) -> str:
    """Return a digest of everything besides the tree that `set_up_like_fresh_clone` depends on."""
    config, source = snapshot.config, snapshot.source_directory
    toolchains = [
        (project.identifier, project.describe_toolchain(environment))
        for project in select_active_projects(build_source_plan(snapshot).projects, None)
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
