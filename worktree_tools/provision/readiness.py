"""Deciding whether a worktree is ready now: no step is due, and nothing leads elsewhere."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.config import env_file
from worktree_tools.filetree.signature import read_file_signature
from worktree_tools.git.prepared_checkout import is_initializing
from worktree_tools.git.worktrees import Worktree
from worktree_tools.hashing import hash_values
from worktree_tools.process.caller import format_approval_remedy
from worktree_tools.process.spawning import format_wtt_command, quote_shell_word
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.metadata import FINDING_CODEC, SetupRecord, load_setup_record
from worktree_tools.relative_paths import is_env_file
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
from worktree_tools.storage.paths import WorktreePaths
lazy from worktree_tools.ecosystems.relocation.directories import (
    find_external_reference,
    is_dependency_name,
)
lazy from worktree_tools.git.diff import list_changed_paths
lazy from worktree_tools.git.index import start_tracked_listing
lazy from worktree_tools.provision import installs, steps
lazy from worktree_tools.provision.context import SetupContext
lazy from worktree_tools.provision.files.copy_plan import build_source_plan
lazy from worktree_tools.provision.projects import detect_checkout_projects


class _Inspection(NamedTuple):
    """The result of `inspect_worktree`, valid while the other fields are unchanged."""

    key: str  # From `_compute_inspection_key`.
    signatures: Mapping[str, str | None]  # None marks a file that was too recent to trust.
    problems: Sequence[Finding]


_INSPECTION_CODEC = records.define_record(
    _Inspection,
    key=("key", records.STRING),
    signatures=("signatures", records.define_mapping(records.define_optional(records.STRING))),
    problems=("problems", records.define_sequence(FINDING_CODEC)),
)
_INSPECTION_FORMAT = records.RecordFormat(_INSPECTION_CODEC, version=3)


def find_readiness_problems(
    snapshot: RepositorySnapshot, worktree: Worktree
) -> tuple[Finding, ...]:
    """Return the reasons why `worktree` is not ready, or an empty tuple if it is."""
    if worktree.is_missing:
        return (Finding(FindingCode.STALE, None, None, f"{worktree.path} is missing."),)
    if incomplete_checkout := find_incomplete_checkout(worktree):
        return (incomplete_checkout,)
    record = load_setup_record(WorktreePaths(worktree.git_directory))
    if (problems := _load_cached_problems(snapshot, worktree, record or SetupRecord())) is None:
        problems = inspect_worktree(SetupContext(snapshot, worktree))
    if worktree == snapshot.source:
        return problems
    problems = (*(record.failures if record else ()), *problems)
    return (
        problems
        or tuple(_find_missing_paths(snapshot, worktree, record))
        or tuple(find_unapproved_settings(snapshot))
    )


def find_incomplete_checkout(worktree: Worktree) -> Finding | None:
    """Return a finding if `git worktree add` is running, was killed, or skipped the checkout."""
    path = worktree.path
    if is_initializing(worktree):
        message = f"Git has not finished checking out {path}. {_format_remedy(path)}"
    elif worktree.head and not (worktree.git_directory / "index").exists():
        message = (
            f"Git has not checked out {path}. Run `git -C {quote_shell_word(path)} reset --hard`, "
            f"which overwrites tracked files. {_format_remedy(path)}"
        )
    else:
        return None
    return Finding(FindingCode.SETUP_FAILED, None, None, message)


def find_unapproved_settings(snapshot: RepositorySnapshot) -> Iterator[Finding]:
    setup_keys = {"worktree.dependencies", "worktree.link", "worktree.setup"}
    for key in sorted(snapshot.config.unapproved_keys & setup_keys):
        message = f"`{key}` is not approved. {format_approval_remedy()}"
        yield Finding(FindingCode.UNTRUSTED, None, key, message)


def inspect_worktree(context: SetupContext) -> tuple[Finding, ...]:
    """Return findings for the steps that are due and for references to other checkouts."""
    snapshot, worktree, record = context.snapshot, context.worktree, context.record
    watched_paths = {*steps.list_dependency_directories(context), *_list_env_files(record)}
    for project in context.projects.installable:
        watched_paths.update(project.list_input_paths(), project.list_install_directories())
    for project in context.active_projects:
        watched_paths.update(project.list_state_paths(), project.list_copied_files())
    signatures = {path: read_file_signature(context.checkout / path) for path in watched_paths}
    if worktree == snapshot.source:
        problems = tuple(_find_stale_source_installs(context))
    else:
        # A failure already names the remedy for the steps that did not run after it.
        due_steps = () if record.failures else _find_due_steps(context)
        problems = (*due_steps, *find_external_references(context))
    with suppress(OSError):
        key = _compute_inspection_key(snapshot, worktree, record)
        inspection = _Inspection(key, signatures, problems)
        records.save_record(_INSPECTION_FORMAT, context.paths.readiness_cache, inspection)
    return problems


def find_external_references(context: SetupContext) -> Iterator[Finding]:
    snapshot, checkout = context.snapshot, context.checkout
    yield from _find_directory_references(
        snapshot, checkout, steps.list_dependency_directories(context)
    )
    yield from _find_env_references(snapshot, checkout, _list_env_files(context.record))


def describe_outdated_dependencies(
    snapshot: RepositorySnapshot, old_commit: str, new_commit: str
) -> str | None:
    """Return a line with the command to run, if the source's packages predate `new_commit`."""
    if not (source := snapshot.source) or source.is_missing:
        return None
    tracked_paths = start_tracked_listing(source.git).wait()
    projects = [
        project
        for project in detect_checkout_projects(snapshot, source.path, tracked_paths).installable
        if project.has_install_step
        and (project.is_installed() or not project.list_install_directories())
    ]
    paths = set(list_changed_paths(snapshot.git, old_commit, new_commit) if projects else ())
    commands = [
        installs.format_manual_install(snapshot, project)
        for project in projects
        if not paths.isdisjoint(project.list_input_paths())
        and not (
            paths.isdisjoint(project.list_patch_paths())
            and installs.is_install_current(snapshot, source, project)
        )
    ]
    if not commands:
        return None
    return f"The dependencies in {source.path} are now stale. Run {' and '.join(commands)}."


def _find_due_steps(context: SetupContext) -> Iterator[Finding]:
    reported_paths = set()
    for step in steps.iterate_steps(context):
        path = step.project.root if step.project else None
        if path in reported_paths or not (step.stale_reason and step.is_due(context.record)):
            continue
        if not (step.verify and step.verify()):
            reported_paths.add(path)
            message = f"{step.stale_reason} {_format_remedy(context.checkout)}"
            yield Finding(FindingCode.STALE, path, None, message)


def _find_stale_source_installs(context: SetupContext) -> Iterator[Finding]:
    """Setup never installs in the source, so only a manager's dry run can show staleness."""
    snapshot = context.snapshot
    for project in context.active_projects:
        if (
            project.has_install_step
            and installs.is_install_current(snapshot, context.worktree, project) is False
        ):
            command = installs.format_manual_install(snapshot, project)
            message = f"{installs.describe_stale_install(project)} Run {command}."
            yield Finding(FindingCode.STALE, project.root, None, message)


def _list_env_files(record: SetupRecord) -> list[str]:
    copied_paths = (entry.path for entry in record.provisioned_paths if not entry.is_link)
    return sorted({env_file.ENV_FILE_NAME, *filter(is_env_file, copied_paths)})


def _compute_inspection_key(
    snapshot: RepositorySnapshot, worktree: Worktree, record: SetupRecord
) -> str:
    config = snapshot.config
    settings = (config.setup_commands, dict(config.env_templates), config.custom_dependencies)
    states = [install.state_digest for install in record.installs.values()]
    results = (dict(record.step_keys), states, bool(record.failures))
    return hash_values(str(worktree.path), worktree.head, settings, results)


def _load_cached_problems(
    snapshot: RepositorySnapshot, worktree: Worktree, record: SetupRecord
) -> tuple[Finding, ...] | None:
    cache_path = WorktreePaths(worktree.git_directory).readiness_cache
    cached = records.load_record(_INSPECTION_FORMAT, cache_path)
    if cached is None or cached.key != _compute_inspection_key(snapshot, worktree, record):
        return None
    for path, signature in cached.signatures.items():
        if signature is None or read_file_signature(worktree.path / path) != signature:
            return None
    return tuple(cached.problems)


def _find_missing_paths(
    snapshot: RepositorySnapshot, worktree: Worktree, record: SetupRecord | None
) -> Iterator[Finding]:
    """Yield a finding if the copy step would provide a link or a dependency directory."""
    checkout = worktree.path
    if record:
        entries = record.provisioned_paths
        paths = [e.path for e in entries if e.is_link or is_dependency_name(Path(e.path).name)]
    else:
        plan = build_source_plan(snapshot).entries
        paths = [entry.path for entry in plan if (checkout / entry.path).parent.is_dir()]
    if path := next((path for path in paths if not (checkout / path).exists()), None):
        yield Finding(
            FindingCode.STALE, path, None, f"{path} is missing. {_format_remedy(checkout)}"
        )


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
