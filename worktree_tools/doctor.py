"""Diagnosing what does not work in a repository, with the command that fixes it."""

import shutil
import time
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import NamedTuple

from worktree_tools.agents.sandbox import find_sandbox_problems
from worktree_tools.agents.settings import (
    find_agent_hook_problems,
    list_agent_hook_notes,
    list_installed_agents,
)
from worktree_tools.databases.retention import CopyState, list_databases
from worktree_tools.errors import WttError
from worktree_tools.filetree.scan import measure_tree
from worktree_tools.formatting import format_size
from worktree_tools.git.config import get_git_version
from worktree_tools.git.hooks import list_hook_programs
from worktree_tools.git_hooks import installer
from worktree_tools.git_hooks.pre_commit import list_required_stages
from worktree_tools.git_hooks.repair import InstallationKind, load_installation
from worktree_tools.merge.gate import has_merge_checks
from worktree_tools.process.caller import format_approval_remedy
from worktree_tools.process.spawning import format_wtt_command, quote_shell_word
from worktree_tools.proposals.config_file import can_clone_into_worktrees, list_linkable_projects
from worktree_tools.provision.files.copy_plan import describe_uncopied_paths
from worktree_tools.provision.prebuilt.spare_policy import measure_spares
from worktree_tools.provision.readiness import find_readiness_problems
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.logs import BACKGROUND_WORK_SOURCE, diagnose_exception, read_failures
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME, WorktreePaths
from worktree_tools.trash.entry import load_entries
from worktree_tools.trash.retention import measure_trash_size

_MAX_FAILURE_COUNT = 5
_MAX_FAILURE_AGE_SECONDS = 7 * 24 * 3600


class Severity(StrEnum):
    OK = "ok"
    NOTE = "note"
    FAULT = "fault"


class Diagnostic(NamedTuple):
    severity: Severity
    message: str
    remedy: str = ""


def collect_diagnostics(snapshot: RepositorySnapshot) -> list[tuple[str, Diagnostic]]:
    """Return each diagnostic with its topic. An exception in one topic does not hide the others."""
    topics: dict[Diagnostic, str] = {}  # An invalid config raises the same error in several topics.
    for topic, diagnose in _TOPICS.items():
        try:
            for diagnostic in diagnose(snapshot):
                topics.setdefault(diagnostic, topic)
        except Exception as error:
            topics.setdefault(_convert_error(diagnose_exception(error)), topic)
    return [(topic, diagnostic) for diagnostic, topic in topics.items()]


def _convert_error(error: WttError) -> Diagnostic:
    return Diagnostic(Severity.FAULT, error.message, error.remedy)


def _diagnose_git(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    version = get_git_version(snapshot.git)
    name = "git " + ".".join(map(str, version))
    if version < (2, 38):
        yield Diagnostic(Severity.FAULT, f"{name} is too old.", "Install git 2.38 or newer.")
    else:
        yield Diagnostic(Severity.OK, name)


def _diagnose_config(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    if keys := sorted(snapshot.config.unapproved_keys):
        message = f"{PROJECT_CONFIG_NAME} has values that are not approved: {', '.join(keys)}."
        yield Diagnostic(Severity.FAULT, message, format_approval_remedy())
    else:
        yield Diagnostic(Severity.OK, "Valid and approved.")
    if snapshot.branches and snapshot.target not in snapshot.branches:
        message = f"The target, {snapshot.target}, is not a local branch."
        remedy = f"Create it, or set `merge.target` in {PROJECT_CONFIG_NAME}."
        yield Diagnostic(Severity.FAULT, message, remedy)


def _diagnose_hooks(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    yield from _diagnose_hook_programs(snapshot)
    if installation := load_installation(snapshot.paths):
        gits = {snapshot.source_directory: snapshot.source_git}
        for worktree in snapshot.user_worktrees:
            # Apart from a relative `core.hooksPath`, only its own config makes a worktree differ.
            has_own_config = (worktree.git_directory / "config.worktree").exists()
            if (has_own_config or worktree.path == snapshot.work_tree) and not worktree.is_missing:
                gits[worktree.path] = worktree.git
        for git in gits.values():
            installer.verify_hooks_run(snapshot.repository, git, installation)
    if installation and installation.kind is not InstallationKind.GATE_ONLY:
        yield Diagnostic(Severity.OK, f"Git runs all {len(installation.hooks)} of our hooks.")
    elif stages := list_required_stages(snapshot.source_directory):
        installer.verify_pre_commit_stages(snapshot.source_git, stages)
        yield Diagnostic(Severity.OK, f"pre-commit runs {', '.join(stages)}.")
    else:
        remedy = f"Run `{format_wtt_command('install')}`."
        yield Diagnostic(Severity.FAULT, "Our hooks are not installed.", remedy)


def _diagnose_hook_programs(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    for hook_path, program in list_hook_programs(snapshot.common_directory).items():
        manager = "prek" if program.name == "prek" else "pre-commit"
        if not (program.exists() or shutil.which(manager)):
            message = f"The {hook_path.name} hook runs {program}, which no longer exists."
            remedy = (
                f"Run `{manager} install` from an environment that is not in a linked worktree."
            )
            yield Diagnostic(Severity.FAULT, message, remedy)


def _diagnose_checks(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    installation, target = load_installation(snapshot.paths), snapshot.target
    if not has_merge_checks(snapshot):
        remedy = f"`{format_wtt_command('init')}` proposes some, or set `merge.checks`."
        yield Diagnostic(Severity.NOTE, "No checks are configured, so every merge passes.", remedy)
    elif installation:
        installer.verify_gate_blocks_fast_forward(snapshot.repository)
        message = f"A merge into {target} is checked before git changes a file."
        yield Diagnostic(Severity.OK, message)
    else:
        message = f"No hook checks a fast-forward of {target}."
        yield Diagnostic(Severity.FAULT, message, f"Run `{format_wtt_command('install')}`.")


def _diagnose_agents(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    yield from map(_convert_error, find_sandbox_problems(snapshot))
    if snapshot.source or snapshot.work_tree:
        problems = find_agent_hook_problems(snapshot)
        yield from map(_convert_error, problems)
        for agent_name in list_installed_agents(snapshot):
            for note in list_agent_hook_notes(snapshot, agent_name):
                yield Diagnostic(Severity.NOTE, note)
        if not problems and (agent_names := list_installed_agents(snapshot)):
            yield Diagnostic(Severity.OK, f"Hooks are installed for {', '.join(agent_names)}.")


def _diagnose_state(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    with snapshot.database.begin_transaction():
        result = snapshot.database.execute("PRAGMA quick_check(1)")[0][0]
    if result == "ok":
        yield Diagnostic(Severity.OK, "The database is intact.")
    else:
        message = f"{snapshot.paths.database} is damaged: {result}"
        yield Diagnostic(Severity.FAULT, message, "Delete it.")


def _diagnose_databases(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    removal_times = {entry.git_directory: entry.removal_time for entry in load_entries(snapshot)}
    for status in list_databases(snapshot, removal_times):
        is_normal = status.state is not CopyState.ORPHAN and not status.problem
        yield Diagnostic(Severity.OK if is_normal else Severity.NOTE, status.describe())


def _diagnose_worktrees(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    ready_count = 0
    for worktree in snapshot.user_worktrees:
        if worktree == snapshot.source:
            continue
        if worktree.is_missing:
            remedy = (
                "If it or the repository has moved, run `git worktree repair NEW-PATH`. "
                f"If it was deleted, run `git worktree remove {quote_shell_word(worktree.path)}`."
            )
            yield Diagnostic(Severity.FAULT, f"{worktree.path} is missing.", remedy)
        elif findings := find_readiness_problems(snapshot, worktree):
            message = " ".join([f"{worktree.name} is not ready.", *(f.message for f in findings)])
            remedy = f"Run `{format_wtt_command('setup', worktree.path)}`."
            yield Diagnostic(Severity.FAULT, message, remedy)
        else:
            ready_count += 1
    if ready_count:
        yield Diagnostic(Severity.OK, f"{ready_count} ready, in addition to the main checkout.")


def _diagnose_ignored_paths(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    if message := describe_uncopied_paths(snapshot, limit=None):
        yield Diagnostic(Severity.NOTE, message)


def _diagnose_cloning(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    root = snapshot.worktree_root
    if can_clone_into_worktrees(snapshot):
        yield Diagnostic(Severity.OK, f"Copies in {root} share their blocks with the originals.")
    else:
        message = f"Files cannot be cloned into {root}, so each copy takes its full size."
        remedy = "APFS, Btrfs and XFS can clone within one disk."
        if managers := sorted({project.manager for project in list_linkable_projects(snapshot)}):
            remedy = (
                f'With `method = "install"` under [worktree], {" and ".join(managers)} would link '
                "packages from a shared store instead."
            )
        yield Diagnostic(Severity.NOTE, message, remedy)


def _diagnose_failures(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    latest_times = {
        (failure.source, failure.message.partition("\n")[0]): failure.time
        for failure in read_failures(snapshot.paths)
        if time.time() - failure.time < _MAX_FAILURE_AGE_SECONDS
    }
    for source, cause in sorted(latest_times, key=latest_times.__getitem__)[-_MAX_FAILURE_COUNT:]:
        timestamp = time.strftime("%Y-%m-%d %H:%M", time.localtime(latest_times[source, cause]))
        message = f"{timestamp}, {source}: {cause}"
        if source == BACKGROUND_WORK_SOURCE:
            remedy = f"Fix the cause, then run `{format_wtt_command('setup', '--wait')}`."
            yield Diagnostic(Severity.FAULT, message, remedy)
        else:
            yield Diagnostic(Severity.NOTE, message)
    if not latest_times:
        yield Diagnostic(Severity.OK, "None in hooks or background work in the last 7 days.")


def _diagnose_disk_usage(snapshot: RepositorySnapshot) -> Iterator[Diagnostic]:
    root = snapshot.root_paths
    # Every directory of ours is counted, whichever release or feature has created it.
    state_directories = [snapshot.paths.state_directory, *root.private_directory.glob("*")]
    state_directories.append(snapshot.paths.snapshot_directory)
    state_directories += (
        WorktreePaths(w.git_directory).metadata_directory for w in snapshot.worktrees
    )
    other_directories = set(state_directories) - {root.spares_directory, root.trash_directory}
    trash_bytes = measure_trash_size(snapshot)
    sizes = {
        "spares": measure_spares(snapshot),
        "the trash": trash_bytes,
        "the check worktree": measure_tree(snapshot.check_worktree_path).size_bytes,
        "snapshots and state": sum(measure_tree(d).size_bytes for d in other_directories),
    }
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items())
    message = f"At most {format_size(sum(sizes.values()))} in use: {parts}."
    remedy = f"`{format_wtt_command('trash')}` lists the trash." if trash_bytes else ""
    yield Diagnostic(Severity.OK, message, remedy)


_TOPICS: dict[str, Callable[[RepositorySnapshot], Iterator[Diagnostic]]] = {
    "git": _diagnose_git,
    "config": _diagnose_config,
    "hooks": _diagnose_hooks,
    "checks": _diagnose_checks,
    "agents": _diagnose_agents,
    "state": _diagnose_state,
    "databases": _diagnose_databases,
    "worktrees": _diagnose_worktrees,
    "ignored": _diagnose_ignored_paths,
    "cloning": _diagnose_cloning,
    "failures": _diagnose_failures,
    "disk": _diagnose_disk_usage,
}
