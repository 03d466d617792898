"""Symbolic links to the source checkout, and to path dependencies such as `../library`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from worktree_tools.fs import is_same_path, list_directory
from worktree_tools.git.index import select_ignored_paths
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import quote_shell_word
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.files.copy_plan import build_source_plan
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.metadata import load_setup_record
from worktree_tools.provision.projects import is_sample_project
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths
from worktree_tools.storage.task_directory import is_task_directory, list_task_members

_EXCLUDE_REASON = "a link to the main checkout"  # Stored in `info/exclude`.


def create_ignored_link(
    snapshot: RepositorySnapshot, worktree: Worktree, relative_path: str, target: Path
) -> None:
    # A pattern such as `node_modules/` matches a directory, but not a link to one.
    if not select_ignored_paths(worktree.git, [relative_path]):
        snapshot.repository.add_exclude_rule(_EXCLUDE_REASON, relative_path)
    (worktree.path / relative_path).parent.mkdir(parents=True, exist_ok=True)
    (worktree.path / relative_path).symlink_to(target)


def remove_unused_link_excludes(snapshot: RepositorySnapshot) -> None:
    worktrees = snapshot.repository.list_worktrees()
    records = filter(None, (load_setup_record(WorktreePaths(w.git_directory)) for w in worktrees))
    used_paths = (p.path for record in records for p in record.provisioned_paths if p.is_link)
    snapshot.repository.remove_exclude_rules(_EXCLUDE_REASON, used_paths)


def link_path_dependencies(context: SetupContext) -> Iterator[Finding]:
    """Make each dependency outside the checkout resolve as it does from the source."""
    source = context.snapshot.source_directory
    projects = [
        project
        for project in context.projects.installable
        if project in context.active_projects
        or not (project.has_install_step or is_sample_project(project))
    ]
    for path in sorted(
        {p for project in projects for p in project.list_external_path_dependencies()}
    ):
        link, target = (Path(os.path.normpath(c / path)) for c in (context.checkout, source))
        if any(map(link.is_relative_to, list_task_members(context.checkout.parent))):
            continue  # The task has its own worktree of that repository.
        if not target.exists():
            continue  # The package manager reports it, as it would in the source.
        if _may_create_link(context, link) and not source.is_relative_to(target):
            if link.is_symlink() and not link.exists():  # The repository has moved.
                link.unlink(missing_ok=True)
            with suppress(FileExistsError):
                link.symlink_to(target)
        if is_same_path(link, target) and not source.is_relative_to(target):
            code = FindingCode.SHARED_LINK
            message = f"The path dependency {path} is in {target}, which all worktrees share."
            yield Finding(code, path, None, message)
        else:
            message = f"The path dependency {path} {_describe_obstacle(context, link, target)}"
            yield Finding(FindingCode.POINTS_ELSEWHERE, path, None, message)


def list_external_dependencies(snapshot: RepositorySnapshot) -> list[Path]:
    """Return the path dependencies outside the repository that the checks can read."""
    source, root = snapshot.source_directory, snapshot.worktree_root
    # A dependency that only a branch declares is known by the link that its setup created.
    paths = [
        f"../{name}"
        for name in list_directory(root)
        if (root / name).is_symlink() and (root / name).readlink() == source.parent / name
    ]
    for project in build_source_plan(snapshot).projects:
        paths += project.list_external_path_dependencies()
        paths += filter(os.path.isabs, project.list_path_dependencies())
    targets = {Path(os.path.normpath(source / path)) for path in paths}
    return sorted(t for t in targets if not (source.is_relative_to(t) or root.is_relative_to(t)))


def _may_create_link(context: SetupContext, link: Path) -> bool:
    """Allow the worktree root, and the worktree's parent unless that is inside a checkout."""
    if link.parent == context.snapshot.worktree_root:
        return True
    is_sibling = link.parent == context.checkout.parent
    is_in_checkout = context.snapshot.find_containing_worktree(link.parent)
    return is_sibling and (not is_in_checkout or is_task_directory(link.parent))


def _describe_obstacle(context: SetupContext, link: Path, target: Path) -> str:
    if context.snapshot.source_directory.is_relative_to(target):
        return "leads back into the main checkout. Write it as a path inside the repository."
    if os.path.lexists(link):
        return f"leads to {link}, not to {target}. Move that, then run {context.retry_command}."
    command = f"ln -s {quote_shell_word(target)} {quote_shell_word(link)}"
    return f"does not resolve from this worktree. Run `{command}`, then {context.retry_command}."
