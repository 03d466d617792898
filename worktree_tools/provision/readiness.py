"""Deciding from its files whether a worktree is ready now."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.filetree.signature import read_file_signature
from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.caller import format_approval_remedy
from worktree_tools.process.spawning import format_wtt_command, quote_shell_word
from worktree_tools.provision.environment import expand_env_templates
from worktree_tools.provision.files import env_file
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.metadata import FINDING_CODEC, SetupRecord, load_setup_record
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
from worktree_tools.storage.paths import WorktreePaths
lazy from worktree_tools.ecosystems.base import Project
lazy from worktree_tools.ecosystems.directories import find_external_reference, is_dependency_name
lazy from worktree_tools.git.index import start_tracked_listing
lazy from worktree_tools.provision.dependencies.lifecycle_state import has_incoming_changes
lazy from worktree_tools.provision.dependencies.projects import (
    detect_checkout_projects,
    find_stale_reason,
    select_active_projects,
)
lazy from worktree_tools.provision.files.copy_plan import build_source_plan


class _Inspection(NamedTuple):
    """The result of `inspect_worktree`, valid while the other fields are unchanged."""

    checkout: Path
    head: str | None
    signatures: Mapping[str, str | None]  # None marks a file that was too recent to trust.
    problems: Sequence[Finding]


_INSPECTION_CODEC = records.define_record(
    _Inspection,
    checkout=("checkout", records.PATH),
    head=("head", records.define_optional(records.STRING)),
    signatures=("signatures", records.define_mapping(records.define_optional(records.STRING))),
    problems=("problems", records.define_sequence(FINDING_CODEC)),
)
_INSPECTION_FORMAT = records.RecordFormat(_INSPECTION_CODEC, version=2)


def find_readiness_problems(
    snapshot: RepositorySnapshot, worktree: Worktree
) -> tuple[Finding, ...]:
    """Return the reasons why `worktree` is not ready, or an empty tuple if it is."""
    if worktree.is_missing:
        return (Finding(FindingCode.STALE, None, None, f"{worktree.path} is missing."),)
    if incomplete_checkout := find_incomplete_checkout(worktree):
        return (incomplete_checkout,)
    record = load_setup_record(WorktreePaths(worktree.git_directory))
    if (problems := _load_cached_problems(worktree)) is None:
        tracked_paths = start_tracked_listing(worktree.git).wait()
        projects = detect_checkout_projects(snapshot, worktree.path, tracked_paths).installable
        problems = inspect_worktree(snapshot, worktree, projects, record or SetupRecord())
    if worktree == snapshot.source:
        return problems
    problems = (*(record.failures if record else ()), *problems)
    return problems or tuple(_find_pending_work(snapshot, worktree, record))


def find_incomplete_checkout(worktree: Worktree) -> Finding | None:
    """Return a finding if `git worktree add` is running, was killed, or skipped the checkout."""
    git_directory = worktree.git_directory
    lock_reason = read_bytes_if_exists(git_directory / "locked") if worktree.is_locked else None
    is_initializing = lock_reason == b"initializing\n"
    if not is_initializing and (not worktree.head or (git_directory / "index").exists()):
        return None
    remedy = f"git -C {quote_shell_word(worktree.path)} reset --hard"
    if (git_directory / "index.lock").exists():
        remedy = f"rm {quote_shell_word(git_directory / 'index.lock')} && {remedy}"
    if is_initializing:
        remedy += f" && git worktree unlock {quote_shell_word(worktree.path)}"
    message = (
        f"Git has not finished checking out {worktree.path}. If it is not running, run `{remedy}`, "
        f"which overwrites tracked files. {_format_remedy(worktree.path)}"
    )
    return Finding(FindingCode.SETUP_FAILED, None, None, message)


def find_unapproved_settings(snapshot: RepositorySnapshot) -> Iterator[Finding]:
    setup_keys = {"worktree.dependencies", "worktree.link", "worktree.setup"}
    for key in sorted(snapshot.config.unapproved_keys & setup_keys):
        message = f"`{key}` is not approved. {format_approval_remedy()}"
        yield Finding(FindingCode.UNTRUSTED, None, key, message)


def list_pending_commands(snapshot: RepositorySnapshot, record: SetupRecord) -> list[str]:
    """Return the setup commands that have not passed. A repeated command must pass each time."""
    commands = snapshot.config.setup_commands
    return [
        command
        for index, command in enumerate(commands)
        if commands[:index].count(command) >= record.passed_commands.count(command)
    ]


def inspect_worktree(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    projects: Sequence[Project],
    record: SetupRecord,
) -> tuple[Finding, ...]:
    """Return findings for stale dependencies and for references to other checkouts."""
    checkout, is_source = worktree.path, worktree == snapshot.source
    active_projects = select_active_projects(projects, record)
    copied_paths = [entry.path for entry in record.provisioned_paths if not entry.is_link]
    directories = {path for project in active_projects for path in project.list_installed_paths()}
    directories.update(path for path in copied_paths if (checkout / path).is_dir())
    directories.difference_update(entry.path for entry in record.provisioned_paths if entry.is_link)
    env_files = {env_file.ENV_FILE_NAME, *filter(env_file.is_env_file, copied_paths)}
    watched_paths = directories.union(env_files, *(p.list_input_paths() for p in projects))
    signatures = {path: read_file_signature(checkout / path) for path in watched_paths}
    problems = []
    for project in active_projects:
        if reason := find_stale_reason(project, record.installs.get(project.identifier)):
            location = "" if project.root == "." else f" in {project.root}"
            # `wtt setup` never installs in the source.
            remedy = (
                f"Install them with {project.manager}." if is_source else _format_remedy(checkout)
            )
            message = f"The {project.manager} dependencies{location} are stale: {reason}. {remedy}"
            problems.append(Finding(FindingCode.STALE, project.root, None, message))
    if not is_source:
        problems += _find_directory_references(snapshot, checkout, sorted(directories))
        problems += _find_env_references(snapshot, checkout, sorted(env_files))
    with suppress(OSError):
        inspection = _Inspection(checkout, worktree.head, signatures, problems)
        cache_path = WorktreePaths(worktree.git_directory).readiness_cache
        records.save_record(_INSPECTION_FORMAT, cache_path, inspection)
    return tuple(problems)


def _load_cached_problems(worktree: Worktree) -> tuple[Finding, ...] | None:
    cache_path = WorktreePaths(worktree.git_directory).readiness_cache
    cached = records.load_record(_INSPECTION_FORMAT, cache_path)
    if cached is None or (cached.checkout, cached.head) != (worktree.path, worktree.head):
        return None
    for path, signature in cached.signatures.items():
        if signature is None or read_file_signature(worktree.path / path) != signature:
            return None
    return tuple(cached.problems)


def _find_pending_work(
    snapshot: RepositorySnapshot, worktree: Worktree, record: SetupRecord | None
) -> Iterator[Finding]:
    """Yield findings for what `wtt setup` has yet to do, apart from installing."""
    yield from find_unapproved_settings(snapshot)
    checkout = worktree.path
    if record:
        entries = record.provisioned_paths
        paths = [e.path for e in entries if e.is_link or is_dependency_name(Path(e.path).name)]
    else:
        plan = build_source_plan(snapshot).entries
        paths = [entry.path for entry in plan if (checkout / entry.path).parent.is_dir()]
    record = record or SetupRecord()
    if absent_path := next((path for path in paths if not (checkout / path).exists()), None):
        reason = f"{absent_path} is missing"
    elif list_pending_commands(snapshot, record):
        reason = "The setup commands have not run"
    elif any(
        install.has_lifecycle_scripts and has_incoming_changes(worktree, install)
        for install in record.installs.values()
    ):
        reason = "Git has changed files since the lifecycle scripts ran"
    elif (values := expand_env_templates(snapshot, worktree)) and values != record.env_values:
        reason = "The values of `worktree.env` are not set"
    else:
        return
    yield Finding(FindingCode.STALE, absent_path, None, f"{reason}. {_format_remedy(checkout)}")


def _find_directory_references(
    snapshot: RepositorySnapshot, checkout: Path, directories: Iterable[str]
) -> Iterator[Finding]:
    for path in directories:
        if not (checkout / path).is_symlink():
            reason = find_external_reference(checkout, path, [w.path for w in snapshot.worktrees])
        else:
            target = (checkout / path).resolve()
            reason = None if target.is_relative_to(checkout) else f"it links to {target}; remove it"
        if reason:
            message = f"{path} is not isolated: {reason}. {_format_remedy(checkout)}"
            yield Finding(FindingCode.POINTS_ELSEWHERE, path, None, message)


def _find_env_references(
    snapshot: RepositorySnapshot, checkout: Path, env_files: Iterable[str]
) -> Iterator[Finding]:
    if source := snapshot.source_path:
        for path in env_files:
            content = env_file.read_env_file(checkout / path)
            if keys := env_file.SourceReferences(content, source, [checkout]).values:
                message = (
                    f"{path} sets {', '.join(keys)} to a path in {source}. "
                    "Make the path relative, or set it with `{path}` in `worktree.env`."
                )
                yield Finding(FindingCode.POINTS_ELSEWHERE, path, "worktree.env", message)


def _format_remedy(checkout: Path) -> str:
    return f"Run `{format_wtt_command('setup', checkout)}`."
