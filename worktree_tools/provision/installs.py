"""The steps that run a package manager, which decides what to install and runs the scripts."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from worktree_tools.config.settings import DependencyMethod
from worktree_tools.ecosystems.base import Project
from worktree_tools.ecosystems.relocation.directories import (
    build_disposable_filter,
    find_external_reference,
)
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.manifest import load_manifest
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.fs import create_ignored_directory
from worktree_tools.git.index import select_ignored_paths, start_untracked_listing
from worktree_tools.git.reflog import ReflogAction, ReflogEntry, classify_entry, read_head_reflog
from worktree_tools.git.refs import is_null_id, read_blob
from worktree_tools.git.worktrees import Worktree
from worktree_tools.hashing import hash_values
from worktree_tools.process.spawning import quote_shell_word
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.files.copy_plan import build_source_plan
from worktree_tools.provision.files.copying import discard_copies, prepare_destination
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.metadata import (
    PASSED_KEY,
    UNKNOWN_PATCH_DIGEST,
    AnswerCache,
    InstallRecord,
)
from worktree_tools.provision.projects import get_install_directory, get_source_answers
from worktree_tools.relative_paths import list_parent_paths
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import STAGING_DIRECTORY_NAME
lazy from worktree_tools.filetree.recording import TreeRecorder, record_new_tree
lazy from worktree_tools.provision import commands
lazy from worktree_tools.provision.commit_trust import is_trusted_worktree

_MANAGER_VARIABLE = r"(?i)NODE_ENV|(npm_config|pnpm|yarn|bun|uv|pip|poetry|composer|bundle)_.*"


def install_dependencies(context: SetupContext, project: Project) -> Iterator[Finding]:
    """Bring the installation of `project` up to date, unless its manager says that it is."""
    if project in context.installed_projects:
        return
    if obstacle := _find_install_obstacle(context, project):
        yield obstacle
        if not _is_usable_without_install(context, project):
            remedy = f"Fix the cause, then run {context.retry_command}."
            message = f"{describe_stale_install(project)} {remedy}"
            yield Finding(FindingCode.STALE, project.root, None, message)
            return
    elif project.has_build_scripts() or not _is_confirmed_current(context, project):
        yield from _run_install(context, project)
        return
    install = context.get_install(project)._replace(state_digest=project.compute_state_digest())
    context.save_install(project, install)
    context.installed_projects.add(project)


def can_use_source_install(context: SetupContext, project: Project) -> bool:
    """Return whether a copy of the source's installation is the best start for `project`."""
    method = context.snapshot.config.worktree_method
    if method is DependencyMethod.INSTALL and project.can_install_from_store:
        return context.is_check
    source_project = project.for_checkout(project.source)
    has_all_patches = {*list_patch_digests(source_project)} <= {*list_patch_digests(project)}
    return project.can_be_copied and has_all_patches and source_project.has_complete_install()


def is_install_current(
    snapshot: RepositorySnapshot, worktree: Worktree, project: Project
) -> bool | None:
    """Ask the manager about an installation that setup did not make. None means unknown."""
    if project.list_install_directories() and not project.is_installed():
        return not project.declares_dependencies()
    answers, question = AnswerCache(worktree.git_directory), f"verified {project.identifier}"
    key = hash_values(project.compute_input_digest(), project.compute_state_digest())
    if answers.load_answer(question, key) is not None:
        return True
    if not is_trusted_worktree(snapshot, worktree):  # Even a dry run loads the project's plugins.
        return None
    if is_current := _run_dry_run(snapshot, worktree, project):
        answers.save_answer(question, key)
    return is_current


def has_changed_packages(context: SetupContext, project: Project) -> bool:
    """Return whether something other than setup has added, replaced or deleted a package."""
    if state_digest := context.get_install(project).state_digest:
        return state_digest != project.compute_state_digest()
    return bool(project.list_install_directories()) and not project.is_installed()


def find_install_options(snapshot: RepositorySnapshot, project: Project) -> Sequence[str]:
    """Return the extras and groups that the source has installed, as its manager reports them."""
    if not (project.has_install_options and snapshot.source and snapshot.source_path):
        return ()
    source_project, answers = project.for_checkout(project.source), get_source_answers(snapshot)
    question, state = f"options {project.identifier}", source_project.compute_state_digest()
    inputs = source_project.compute_input_digest()
    answer = answers.load_answer(question, state)
    if answer and answer[0] == inputs:
        return answer[1:]
    outputs: list[str | None] = []
    run_query = commands.create_query_runner(snapshot, snapshot.source, source_project)

    def record_query(command: str) -> str | None:
        outputs.append(run_query(command))
        return outputs[-1]

    # A group stays selected when a merge adds a package to it that the source has yet to install.
    earlier_options = answer[1:] if answer and source_project.is_installed() else ()
    options = sorted({*earlier_options, *source_project.find_install_options(record_query)})
    if outputs[:1] != [None]:  # Later queries also fail for options that conflict.
        answers.save_answer(question, state, [inputs, *options])
    return options


def identify_incoming_change(context: SetupContext) -> str:
    """Return a key that changes whenever git, rather than the user, changes the files."""
    if not (entry := _find_last_incoming_change(context)):
        return PASSED_KEY
    # A switch can return to a commit for which the scripts ran before the user's own commits.
    is_switch = classify_entry(entry.message) is ReflogAction.SWITCH
    return f"{entry.old_id}..{entry.new_id}" if is_switch else entry.new_id


def list_patch_digests(project: Project) -> list[str]:
    return [project.compute_digest([path]) for path in sorted(project.list_patch_paths())]


def describe_stale_install(project: Project) -> str:
    location = "" if project.root == "." else f" in {project.root}"
    reason = "they are not installed"
    if project.is_installed() or not project.list_install_directories():
        reason = f"they may not match {project.lockfile or 'the manifest'}"
    return f"The {project.manager} dependencies{location} are stale: {reason}."


def format_manual_install(snapshot: RepositorySnapshot, project: Project) -> str:
    """Return the command, in backquotes, with which the user updates the source."""
    command = project.build_manual_command(find_install_options(snapshot, project))
    return (
        f"`{command}`"
        if project.root == "."
        else f"`(cd {quote_shell_word(project.root)} && {command})`"
    )


def _is_confirmed_current(context: SetupContext, project: Project) -> bool:
    """Return whether the packages were installed for these inputs, and the manager agrees."""
    if _has_irreversible_changes(context, project):
        return False
    if not _is_fresh_copy(context, project):
        # A dry run compares only the lockfile, so any other input needs the install.
        previous_key = context.record.step_keys.get(f"install:{project.identifier}")
        is_users_install = not previous_key and project.identifier not in context.record.installs
        has_same_inputs = is_users_install or previous_key == project.compute_input_digest()
        is_present = project.is_installed() or not project.list_install_directories()
        if context.is_check or not (has_same_inputs and is_present):
            return False
        return bool(_run_dry_run(context.snapshot, context.worktree, project))
    if not (key := _compute_copy_key(context, project)):
        return False
    answers, question = get_source_answers(context.snapshot), f"copy {project.identifier}"
    if answers.load_answer(question, key) is None:
        if not _run_dry_run(context.snapshot, context.worktree, project):
            return False
        answers.save_answer(question, key)
    return True


def _run_dry_run(snapshot: RepositorySnapshot, worktree: Worktree, project: Project) -> bool | None:
    if not (dry_run := project.build_dry_run(find_install_options(snapshot, project))):
        return None
    return dry_run.reports_no_changes(commands.create_query_runner(snapshot, worktree, project))


def _is_fresh_copy(context: SetupContext, project: Project) -> bool:
    paths = project.list_installed_paths()
    return bool(paths) and context.fresh_copies.issuperset(paths)


def _compute_copy_key(context: SetupContext, project: Project) -> str | None:
    """Identify a new copy and its inputs. Return None unless those are the source's inputs."""
    source_project = project.for_checkout(project.source)
    if source_project.compute_input_digest() != (input_digest := project.compute_input_digest()):
        return None
    manifests = (
        load_manifest(context.paths.get_manifest(p)) for p in project.list_installed_paths()
    )
    return hash_values(
        input_digest,
        source_project.compute_state_digest(),
        [manifest and manifest.compute_layout_digest() for manifest in manifests],
        sorted(item for item in os.environ.items() if re.fullmatch(_MANAGER_VARIABLE, item[0])),
    )


def _run_install(context: SetupContext, project: Project) -> Iterator[Finding]:
    commands.start_backup(context, f"{project.manager} install")
    if _has_irreversible_changes(context, project):
        _discard_install(context, project)
    is_copy, patch_digests = _is_fresh_copy(context, project), list_patch_digests(project)
    is_from_nothing = not project.list_installed_paths()
    copy_key = _compute_copy_key(context, project) if is_copy else None
    former_lockfile = "" if is_from_nothing else _read_former_lockfile(context, project)
    command = _build_command(context, project, former_lockfile)
    keeps_additions = is_copy or not context.is_check
    added_paths = project.list_added_package_paths(former_lockfile) if keeps_additions else []
    context.save_install(project, InstallRecord(patch_digests=[UNKNOWN_PATCH_DIGEST]))
    with (
        _keep_added_packages(context, added_paths),
        _observe_install(context, project) as changed_paths,
    ):
        result = commands.run_manager(context, project, command)
    if result.succeeded:
        is_reusable = context.is_check and is_from_nothing and _can_reuse(project, changed_paths)
        outputs = changed_paths if is_reusable else ()
        for path in outputs:
            _record_new_path(context, path)
        context.save_install(
            project, InstallRecord(project.compute_state_digest(), patch_digests, outputs)
        )
        context.installed_projects.add(project)
        if copy_key and not (changed_paths or context.is_check):
            get_source_answers(context.snapshot).save_answer(f"copy {project.identifier}", copy_key)
    elif is_copy and patch_digests:  # The source may have applied a patch that no commit contains.
        yield from _run_install(context, project)
    else:
        # A shell reports a signal as a status above 128. Otherwise the manager has cleaned up.
        if 0 < (result.exit_status or 0) <= 128 and not (is_from_nothing or patch_digests):
            context.save_install(project, InstallRecord())
        message = commands.describe_failure(context, result)
        yield Finding(FindingCode.SETUP_FAILED, project.root, None, message)


def _build_command(context: SetupContext, project: Project, former_lockfile: str) -> str:
    options = find_install_options(context.snapshot, project)
    if not context.is_check or _is_fresh_copy(context, project):
        command = project.build_update_command(options)
    elif project.list_installed_paths():  # `merge.cache` has kept them.
        command = project.build_exact_update_command(options)
    else:
        command = project.build_install_command(options)
    return " && ".join(filter(None, (project.build_removal_command(former_lockfile), command)))


def _read_former_lockfile(context: SetupContext, project: Project) -> str:
    """Return the text that names the packages which were declared when they were installed."""
    if _is_fresh_copy(context, project):
        return project.for_checkout(project.source).read_file(project.lockfile_name)
    path, commits = project.join_path(project.lockfile_name), _list_former_commits(context)
    blobs = (read_blob(context.worktree.git, commit, path) or b"" for commit in commits)
    return b"".join(blobs).decode(errors="replace")


def _find_last_incoming_change(context: SetupContext) -> ReflogEntry | None:
    """Return the last move of HEAD that was not the user making or taking back a commit."""
    if context.is_check:
        return None
    for entry in read_head_reflog(context.worktree.git):
        is_own = classify_entry(entry.message) is ReflogAction.COMMIT
        is_own &= not entry.message.startswith("commit (merge)")
        is_own |= entry.message.startswith("reset: moving to HEAD")
        if entry.old_id != entry.new_id and not is_own:
            return entry
    return None


def _list_former_commits(context: SetupContext) -> list[str]:
    """Return the commits for which setup, or the user since then, may have installed packages."""
    entry = _find_last_incoming_change(context)
    commits = (context.record.commit, entry.old_id if entry else None)
    return [commit for commit in commits if commit and not is_null_id(commit)]


def _has_irreversible_changes(context: SetupContext, project: Project) -> bool:
    """Return whether an install was killed, or a patch was applied that has since changed."""
    if not {*context.get_install(project).patch_digests} <= {*list_patch_digests(project)}:
        return True
    # The record does not know a patch that was made and applied in this worktree.
    scripts_key = context.record.step_keys.get(f"scripts:{project.identifier}")
    if not scripts_key or scripts_key.startswith(identify_incoming_change(context)):
        return False
    if not ((entry := _find_last_incoming_change(context)) and entry.old_id):
        return False
    query = ("diff-tree", "-r", "-M", "--diff-filter=DM", entry.old_id, "HEAD", "--", "*.patch")
    return bool(context.worktree.git.run(*query, allowed_statuses=None).text)


def _discard_install(context: SetupContext, project: Project) -> None:
    # This record makes the next setup delete the rest if the deletion is killed.
    context.save_install(project, InstallRecord(patch_digests=[UNKNOWN_PATCH_DIGEST]))
    discard_copies(context, project.list_installed_paths())


@contextmanager
def _observe_install(context: SetupContext, project: Project) -> Iterator[list[str]]:
    """Update the manifests with what the block writes, and then list the paths that it changed.

    The list has the new untracked paths, and the installed paths with a change other than in a
    cache or in a file that every install writes.
    """
    checkout, git, changed_paths = context.checkout, context.worktree.git, list[str]()
    listing, former_paths = start_untracked_listing(git), project.list_installed_paths()
    # The check worktree has no hand edits to distinguish, and records only what it can reuse.
    observed_paths = [] if context.is_check else former_paths
    recorders = {
        p: TreeRecorder(checkout / p, context.paths.get_manifest(p)) for p in observed_paths
    }
    untracked_paths = set(listing.wait())
    yield changed_paths
    new_paths = (
        p.rstrip("/") for p in start_untracked_listing(git).wait() if p not in untracked_paths
    )
    changed_paths += (path for path in new_paths if not is_cache_path(path))
    if context.is_check:
        return
    regenerated_files = set(project.list_regenerated_files())
    for path in project.list_installed_paths():
        if path not in recorders:
            _record_new_path(context, path)
            changed_paths.append(path)
            continue
        written_paths = recorders[path].record_changes()
        if written_paths and not (checkout / path).is_dir():
            context.save_file_digests([path])
        is_disposable = build_disposable_filter(checkout / path)
        relevant_paths = (f"{path}/{p}" for p in written_paths if not is_disposable(p))
        if not regenerated_files.issuperset(relevant_paths):
            changed_paths.append(path)


def _can_reuse(project: Project, output_paths: Sequence[str]) -> bool:
    """Return whether `output_paths` are the whole installation, and nothing else."""
    paths = project.list_installed_paths()
    outermost = [{path, *list_parent_paths(path)}.intersection(output_paths) for path in paths]
    is_exact = all(outermost) and set(output_paths) == set().union(*outermost)
    return is_exact and project.has_only_third_party_packages()


def _record_new_path(context: SetupContext, path: str) -> None:
    if (context.checkout / path).is_dir():
        record_new_tree(context.checkout / path, context.paths.get_manifest(path))
    else:
        context.save_file_digests([path])


@contextmanager
def _keep_added_packages(context: SetupContext, paths: Sequence[str]) -> Iterator[None]:
    """Put back the `paths` of hand-added packages that the manager deletes in the block."""
    if not paths:
        yield
        return
    staging_directory = create_ignored_directory(context.checkout / STAGING_DIRECTORY_NAME)
    try:
        for index, path in enumerate(paths):
            copy = staging_directory / str(index)
            (context.checkout / path).copy(copy, follow_symlinks=False, preserve_metadata=True)
        yield
        for index, path in enumerate(paths):
            if not os.path.lexists(context.checkout / path):
                (staging_directory / str(index)).rename(prepare_destination(context, path))
    finally:
        remove_tree(staging_directory)


def _is_usable_without_install(context: SetupContext, project: Project) -> bool:
    """Return whether packages that git tracks, or that are shared, match the inputs."""
    directory = get_install_directory(project)
    if not (
        directory and (context.checkout / directory).exists() and project.has_complete_install()
    ):
        return False
    paths = set(project.list_input_paths()) - set(_list_inputs_outside_cone(context, project))
    if project.compute_digest(paths) == project.for_checkout(project.source).compute_digest(paths):
        return True
    return bool(_run_dry_run(context.snapshot, context.worktree, project))


def _list_inputs_outside_cone(context: SetupContext, project: Project) -> list[str]:
    """Without these files a manager would fail, or drop their packages from the lockfile."""
    if context.sparse_directories is None:
        return []
    return [
        path
        for whole_project in build_source_plan(context.snapshot).projects
        if whole_project.identifier == project.identifier
        for path in whole_project.list_input_paths()
        if path in context.tracked_paths and not os.path.lexists(context.checkout / path)
    ]


def _find_install_obstacle(context: SetupContext, project: Project) -> Finding | None:
    """Return a finding if an install could change `git status` or another checkout."""
    checkout, own_paths = context.checkout, project.list_installed_paths()
    directories, top_directory = project.list_install_directories(), get_install_directory(project)

    def build_finding(code: FindingCode, path: str, predicate: str) -> Finding:
        message = f"{project.manager} was not run, because {path} {predicate}"
        return Finding(code, path, None, message)

    if absent_paths := _list_inputs_outside_cone(context, project):
        predicate = (
            "is outside the sparse checkout. To install, run `git sparse-checkout disable`, or "
            "add a directory with `git sparse-checkout add`."
        )
        return build_finding(FindingCode.SKIPPED, absent_paths[0], predicate)
    for path in directories[:1] if context.is_check else directories:
        if path in context.tracked_paths:
            command = project.build_update_command(())
            predicate = f"has tracked files. To install anyway, run `{command}`."
            return build_finding(FindingCode.TRACKED, path, predicate)
    for path in dict.fromkeys([*directories, *own_paths]):
        is_shared = (checkout / path).is_symlink() and (checkout / path).is_dir()
        is_unverified = path in own_paths and path not in context.fresh_copies
        if is_shared or (
            is_unverified and find_external_reference(checkout, path, context.checkouts)
        ):
            return build_finding(FindingCode.SHARED_LINK, path, "leads outside this worktree.")
    if not top_directory or own_paths or context.is_check or project.ignores_own_install:
        return None
    if select_ignored_paths(context.worktree.git, [top_directory, f"{top_directory}/"]):
        return None
    return build_finding(
        FindingCode.NOT_IGNORED, top_directory, "is not ignored. Add it to .gitignore."
    )
