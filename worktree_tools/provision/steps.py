"""The steps that make a worktree ready, for a new worktree, an update and a merge check alike.

The setup record maps each step to the key with which it last succeeded. A step is due while its
key differs, and a worktree is ready when no step is due.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from worktree_tools.config.settings import Check
from worktree_tools.databases.isolation import is_active_env_file
from worktree_tools.ecosystems.base import Project
from worktree_tools.ecosystems.parsing import read_bytes
from worktree_tools.ecosystems.relocation.directories import find_external_reference, relocate_copy
from worktree_tools.errors import WttError, convert_exception
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.formatting import format_truncated_list
from worktree_tools.git.index import list_index_entries
from worktree_tools.hashing import hash_values
from worktree_tools.provision import installs, metadata
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.environment import expand_env_templates
from worktree_tools.provision.files import copy_plan, copying, env_setup
from worktree_tools.provision.files.links import link_path_dependencies
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.projects import get_install_directory, is_locked_project
from worktree_tools.storage.paths import STAGING_DIRECTORY_NAME
lazy from worktree_tools.git.submodules import list_submodules, update_submodules
lazy from worktree_tools.provision.commands import run_setup_command


class Step(NamedTuple):
    name: str
    # Returns the step's findings. One that blocks readiness means that the step has failed.
    run: Callable[[SetupContext], Iterable[Finding]]
    key: str = ""  # Changes whenever the step has to run again.
    stale_reason: str = ""  # A sentence for the user while the step is due.
    is_repeated: bool = False  # Whether it runs in every setup and check, whatever its key.
    reads_source: bool = False  # Whether it also runs when HEAD is not the commit of the record.
    is_damaged: bool = False  # Whether its result was changed or deleted since it succeeded.
    defers_failure: bool = False  # Whether the next step runs even if this one fails.
    project: Project | None = None
    # Returns True if the user has done the step's work. Only the readiness check calls it.
    verify: Callable[[], bool | None] | None = None

    def is_due(self, record: metadata.SetupRecord) -> bool:
        return self.is_damaged or record.step_keys.get(self.name, "") != self.key


def iterate_steps(context: SetupContext) -> Iterator[Step]:
    """Yield the steps in order. Each key is computed after the earlier steps have run."""
    snapshot, worktree = context.snapshot, context.worktree
    if not context.is_check and (modules := read_bytes(context.checkout / ".gitmodules")):
        reason, verify = "The submodules are not checked out.", partial(_has_submodules, context)
        yield Step("submodules", _populate_submodules, hash_values(modules), reason, verify=verify)
    # Until the next step has run, a copied env file names the developer's database.
    yield Step("copy", _copy_ignored_paths, is_repeated=True, defers_failure=True)
    env_key = metadata.compute_env_key(expand_env_templates(snapshot, worktree))
    reason = "The values of `worktree.env` are not set." if env_key else ""
    env_key += "\0".join(filter(is_active_env_file, context.tracked_paths.paths))
    yield Step("env", env_setup.configure_environment, env_key, reason, is_repeated=True)
    yield Step("path-dependencies", link_path_dependencies, is_repeated=True)
    for project in context.active_projects:
        if project.has_install_step:
            yield _build_install_step(context, project)
            if project.has_build_scripts():
                yield _build_scripts_step(context, project)
    if context.parked_caches:
        yield Step("caches", _restore_parked_caches, is_repeated=True)
    commands = snapshot.config.setup_commands
    for index, command in enumerate(commands):
        yield _build_command_step(context, command, commands[:index])


def run_steps(context: SetupContext, should_run: Callable[[Step], bool]) -> None:
    """Run the steps that `should_run` accepts, up to the first failure, and save the record."""
    message = f"Setup has not finished. If it is not running, run {context.retry_command}."
    unfinished = Finding(FindingCode.SETUP_FAILED, None, None, message)
    # Recording the projects keeps one active, and so stale, after its installation is deleted.
    project_keys = tuple(project.identifier for project in context.active_projects)
    context.save_record(context.record._replace(failures=(unfinished,), project_keys=project_keys))
    failures: list[Finding] = []
    has_unlisted_inputs = any(c.path_patterns for c in context.snapshot.config.setup_commands)
    try:
        for step in iterate_steps(context):
            if should_run(step):
                failures += _run_step(context, step)
            if failures and not step.defers_failure:
                break
    finally:
        if context.backup:
            context.backup.close()
    commit = context.record.commit if failures else context.worktree.head
    context.save_record(context.record._replace(failures=tuple(failures), commit=commit))
    # Without the marker, a hook or a sync looks for changes only in files with well-known names.
    has_unlisted_inputs |= bool(failures) or any(
        project.has_build_scripts() or project.list_referenced_paths()
        for project in context.active_projects
    )
    if has_unlisted_inputs:
        context.paths.lifecycle_marker.touch()
    else:
        context.paths.lifecycle_marker.unlink(missing_ok=True)


def list_dependency_directories(context: SetupContext) -> list[str]:
    """Return the installed and the copied directories, which must lead to no other checkout."""
    provisioned = context.record.provisioned_paths
    paths = {path for project in context.active_projects for path in project.list_installed_paths()}
    paths.update(entry.path for entry in provisioned if (context.checkout / entry.path).is_dir())
    return sorted(paths.difference(entry.path for entry in provisioned if entry.is_link))


def _run_step(context: SetupContext, step: Step) -> list[Finding]:
    """Return the findings that make `step` fail, and add the others to `context`."""
    if not step.is_due(context.record):  # Otherwise a kill would leave it looking complete.
        context.save_step_key(step.name, "")
    try:
        findings = list(step.run(context))
    except (WttError, OSError) as error:
        if context.check_cancelled:  # A timeout or a cancellation ends the whole run.
            context.check_cancelled()
        message = (
            f"{convert_exception(error).message}\nFix the cause, then run {context.retry_command}."
        )
        findings = [Finding(FindingCode.SETUP_FAILED, None, None, message)]
    failures = [finding for finding in findings if finding.blocks_readiness]
    context.findings += (finding for finding in findings if not finding.blocks_readiness)
    context.save_step_key(step.name, "" if failures else step.key)
    return failures


def _build_install_step(context: SetupContext, project: Project) -> Step:
    return Step(
        f"install:{project.identifier}",
        partial(installs.install_dependencies, project=project),
        project.compute_input_digest(),
        installs.describe_stale_install(project),
        is_damaged=installs.has_changed_packages(context, project),
        project=project,
        verify=partial(installs.is_install_current, context.snapshot, context.worktree, project),
    )


def _build_scripts_step(context: SetupContext, project: Project) -> Step:
    """Any file may be an input of a script, so every change that git brings in counts.

    The user's own commits do not, because their author regenerates as in any other checkout.
    """
    key = installs.identify_incoming_change(context)
    if paths := [*project.list_patch_paths(), *project.list_copied_files()]:
        key += project.compute_digest(paths)
    return Step(
        f"scripts:{project.identifier}",
        partial(_run_scripts, project=project),
        key,
        f"Files have changed since {project.manager} ran the project's build scripts.",
        reads_source=True,
        project=project,
    )


def _build_command_step(context: SetupContext, command: Check, earlier: Sequence[Check]) -> Step:
    name = metadata.format_command_step_name(command.command, [c.command for c in earlier])
    key, reason = metadata.PASSED_KEY, "The setup commands have not run."
    if command.path_patterns and not context.is_check:
        patterns = (pattern.strip("/") for pattern in command.path_patterns)
        pathspecs = [f":(glob){pattern}{suffix}" for pattern in patterns for suffix in ("", "/**")]
        entries = list_index_entries(context.worktree.git, *pathspecs)
        key = hash_values([(entry.path, entry.object_id) for entry in entries])
        reason = f"`{command.command}` has not run since its `paths` changed."
    return Step(name, partial(_run_command, command=command.command), key, reason)


def _has_submodules(context: SetupContext) -> bool:
    submodules = list_submodules(context.worktree.git)
    return all((context.checkout / submodule.path / ".git").exists() for submodule in submodules)


def _populate_submodules(context: SetupContext) -> Iterator[Finding]:
    if error := update_submodules(context.worktree.git, context.snapshot.source_path):
        yield Finding(FindingCode.SETUP_FAILED, None, None, error)


def _copy_ignored_paths(context: SetupContext) -> Iterator[Finding]:
    """Apply the copy plan. A project that receives nothing is installed by a later step."""
    snapshot, worktree, entries = context.snapshot, context.worktree, context.copy_plan
    if not context.is_check:
        yield from _report_skipped_projects(context)
        _relocate_existing_directories(context)
    if not snapshot.source_path:
        return
    if entries is None:
        projects, ignored_paths = context.projects.installable, context.source_ignored_paths
        entries = copy_plan.build_copy_plan(snapshot, ignored_paths, projects)
        entries, findings = copy_plan.validate_copy_plan(
            snapshot, worktree, context.tracked_paths, entries
        )
        yield from findings
        yield from copy_plan.find_skipped_env_files(snapshot, worktree, ignored_paths, entries)
    remove_tree(context.checkout / STAGING_DIRECTORY_NAME)
    if context.refreshes_copies:
        copying.refresh_copied_files(context, entries)
    projects = [p for p in context.active_projects if p.has_install_step]
    for project in [*projects, *context.unneeded_projects]:
        if project in context.unneeded_projects or not installs.can_use_source_install(
            context, project
        ):
            paths = project.for_checkout(project.source).list_installed_paths()
            excluded_paths = {e.path for e in entries if e.path in paths and not e.is_link}
            entries = [entry for entry in entries if entry.path not in excluded_paths]
            if context.is_check:  # It still has the copies of the previous run.
                copying.discard_copies(context, excluded_paths)
    yield from copying.apply_copy_plan(context, entries)
    for project in projects:
        if copies := context.fresh_copies.intersection(project.list_installed_paths()):
            context.save_step_key(f"install:{project.identifier}", "")
            # An install that began in the source meanwhile leaves packages with missing files.
            if not all(
                p.has_complete_install() for p in (project, project.for_checkout(project.source))
            ):
                copying.discard_copies(context, copies)


def _relocate_existing_directories(context: SetupContext) -> None:
    """Repair the directories that were copied by hand, or that moved with their worktree."""
    checkout, source = context.checkout, context.snapshot.source_path or context.checkout
    for path in list_dependency_directories(context):
        is_link = os.path.islink(checkout / path)
        if not is_link and find_external_reference(checkout, path, context.checkouts):
            relocate_copy(checkout / path, path, source, checkout, context.checkouts)


def _report_skipped_projects(context: SetupContext) -> Iterator[Finding]:
    if paths := list(filter(None, map(get_install_directory, context.projects.vendored))):
        message = f"Git tracks {format_truncated_list(paths)}, so no package manager ran there."
        yield Finding(FindingCode.TRACKED, paths[0], None, message)
    locked_projects = filter(is_locked_project, context.projects.installable)
    if roots := [
        p.root
        for p in locked_projects
        if p not in (*context.active_projects, *context.unneeded_projects)
    ]:
        message = (
            f"The dependencies of {format_truncated_list(roots)} were skipped, because the main "
            "checkout has not installed them. Install them there to get them in every worktree."
        )
        yield Finding(FindingCode.ABSENT, roots[0], None, message)


def _run_scripts(context: SetupContext, project: Project) -> Iterator[Finding]:
    yield from installs.install_dependencies(context, project)
    yield from env_setup.isolate_recreated_env_files(context)


def _run_command(context: SetupContext, command: str) -> Iterator[Finding]:
    yield from run_setup_command(context, command)
    yield from env_setup.isolate_recreated_env_files(context)


def _restore_parked_caches(context: SetupContext) -> Iterable[Finding]:
    for index, path in enumerate(context.parked_caches):
        remove_tree(destination := copying.prepare_destination(context, path))
        (context.snapshot.root_paths.parked_caches_directory / str(index)).rename(destination)
    return ()
