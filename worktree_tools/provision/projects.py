"""Selection of the projects whose dependencies a worktree needs, and of their inputs."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from worktree_tools.config.settings import Config
from worktree_tools.ecosystems.base import Project
from worktree_tools.ecosystems.registry import MARKER_PATTERNS, detect_projects
from worktree_tools.git.index import TrackedPathSet
from worktree_tools.provision.metadata import AnswerCache, SetupRecord
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.ecosystems.build_tools import CustomProject

# A project below one of these is sample data, unless somebody has installed it.
_SAMPLE_DIRECTORY_NAMES = frozenset(
    {
        *("__fixtures__", "__tests__", "fixture", "fixtures", "test", "testdata", "tests"),
        *("example", "examples", "sample", "samples", "template", "templates"),
        *("demo", "demos", "third_party", "vendor"),
    }
)
_OTHER_INPUT_PATTERNS = (
    *(".lock", ".patch", ".env*", "requirements/*", "constraints*.txt"),
    *(".npmrc", ".yarnrc*", "pnpm-workspace.yaml", "bunfig.toml", "uv.toml", ".python-version"),
)


class ProjectListing(NamedTuple):
    installable: list[Project]
    vendored: list[Project]  # Git tracks their dependencies, which an install would change.


def detect_checkout_projects(
    snapshot: RepositorySnapshot, checkout: Path, tracked_paths: TrackedPathSet
) -> ProjectListing:
    """Return the detected projects and those of `worktree.dependencies`, which take precedence."""
    source, custom_dependencies = snapshot.source_path, snapshot.config.custom_dependencies
    custom_paths = {os.path.normpath(custom.path) for custom in custom_dependencies}
    projects = [
        project
        for project in detect_projects(checkout, tracked_paths.paths, source)
        if get_install_directory(project) not in custom_paths
    ]
    for path, inputs, command in custom_dependencies:
        origin = source or checkout
        projects.append(CustomProject(checkout, origin, path=path, inputs=inputs, command=command))
    listing = ProjectListing([], [])
    for project in projects:
        directory = get_install_directory(project)
        is_vendored = directory is not None and directory in tracked_paths
        # A top-level project that is complete in the source has to be complete here too.
        if is_vendored and project.root == ".":
            is_vendored = not project.for_checkout(project.source).has_complete_install()
        (listing.vendored if is_vendored else listing.installable).append(project)
    return listing


def get_install_directory(project: Project) -> str | None:
    """Return the outermost directory that an install of `project` writes to."""
    return next(iter(project.list_install_directories()), None)


def is_sample_project(project: Project) -> bool:
    return not _SAMPLE_DIRECTORY_NAMES.isdisjoint(project.root.split("/"))


def is_locked_project(project: Project) -> bool:
    """Return whether `project` has a lockfile and is not an example or a test fixture."""
    return bool(project.lockfile) and not is_sample_project(project)


def select_active_projects(
    snapshot: RepositorySnapshot, projects: Sequence[Project], record: SetupRecord | None
) -> list[Project]:
    """Return those that need an install, unlike examples and fixtures that nobody installs.

    Without a `record`, what the checkout itself has installed is disregarded.
    """
    installed_projects = [
        project
        for project in projects
        if project.for_checkout(project.source).is_installed()
        or (record is not None and project.list_installed_paths())
    ]

    def is_active(project: Project) -> bool:
        if project in installed_projects or (record and project.identifier in record.project_keys):
            return True
        if project.root == ".":
            return bool(project.lockfile) or project.declares_dependencies()
        if not (project.lockfile and is_locked_project(project)):
            return False
        # Nobody has had the chance to install a project that only this branch has.
        is_new = not os.path.lexists(project.source / project.lockfile)
        if is_new or (not installed_projects and project.root.count("/") <= 1):
            return True
        answers = get_source_answers(snapshot)
        return answers.load_answer(f"added {project.identifier}", "") is not None

    return list(filter(is_active, projects))


def list_projects_above_cone(projects: Sequence[Project], cone: Sequence[str]) -> list[Project]:
    """Return those that no directory of a sparse checkout needs, since each has its own project."""

    def is_needed_by(project: Project, directory: str) -> bool:
        paths = project.list_manifest_paths() or [project.join_path(project.lockfile_name)]
        if any(path.startswith(f"{directory}/") for path in paths):
            return True
        # The innermost projects that contain the directory, or any inside it, are its own.
        roots = [
            p.root for p in projects if is_inside(directory, p.root) or is_inside(p.root, directory)
        ]
        return project.root == max(roots, key=lambda root: (root != ".", len(root)), default=None)

    def is_inside(path: str, directory: str) -> bool:
        return PurePosixPath(path).is_relative_to(directory)

    directories = [directory for directory in cone if not directory.startswith(".")]
    return [p for p in projects if directories and not any(is_needed_by(p, d) for d in directories)]


def record_checked_project(snapshot: RepositorySnapshot, project: Project) -> None:
    """Keep `project` active after the merge that adds it, which does not install the source."""
    if is_locked_project(project) and not os.path.lexists(project.source / str(project.lockfile)):
        get_source_answers(snapshot).save_answer(f"added {project.identifier}", "")


def get_source_answers(snapshot: RepositorySnapshot) -> AnswerCache:
    return AnswerCache(snapshot.source_git.git_directory)


def list_install_input_pathspecs(config: Config) -> list[str]:
    """Return git pathspecs that match at least every tracked file that determines an install."""
    pathspecs = [
        f"*{pattern.lstrip('*')}" for pattern in (*MARKER_PATTERNS, *_OTHER_INPUT_PATTERNS)
    ]
    patterns = (p for custom in config.custom_dependencies for p in custom.input_patterns)
    return [*pathspecs, *(f":(glob){pattern}" for pattern in patterns)]
