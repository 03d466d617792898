"""One task in several repositories: a task directory with a worktree of each."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
lazy import multiprocessing
lazy from concurrent.futures import ProcessPoolExecutor

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.gitfile import find_common_directory
from worktree_tools.git.refs import delete_ref
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
from worktree_tools.storage.task_directory import (
    TASK_DIRECTORY_MARKER,
    remove_empty_task_directory,
)
lazy from worktree_tools.agents.settings import update_task_directory_hooks
lazy from worktree_tools.cleanup.policy import RemovalOptions, RemovalReport
lazy from worktree_tools.cleanup.removal import find_removal_refusal, remove_worktrees
lazy from worktree_tools.git.config import remove_branch_config
lazy from worktree_tools.git.prepared_checkout import remove_incomplete_worktree
lazy from worktree_tools.git.worktrees import Worktree
lazy from worktree_tools.git_hooks.repair import repair_hooks
lazy from worktree_tools.lifecycle import add_requested_worktree, run_post_setup_steps
lazy from worktree_tools.provision.branch_selection import select_unused_branch
lazy from worktree_tools.provision.create import WorktreeRequest, prepare_worktree_path
lazy from worktree_tools.provision.files.links import list_external_dependencies
lazy from worktree_tools.provision.setup import SetupResult, set_up_worktree


class TaskDirectory(NamedTuple):
    path: Path
    members: Sequence[SetupResult]  # In the order of the repositories.


class _MemberReporter(ProgressReporter):
    """Omits the progress bar, which concurrent processes would draw over each other."""

    def __init__(self, progress: ProgressReporter) -> None:
        self._progress = progress

    def report_message(self, text: str) -> None:
        self._progress.report_message(text)

    def report_output(self, chunk: bytes) -> None:
        self._progress.report_output(chunk)


def read_repositories(paths: Sequence[str]) -> list[RepositorySnapshot]:
    """Return the repositories that `--repo` names. Raise if two have the same directory name."""
    snapshots: dict[str, RepositorySnapshot] = {}
    for path in paths:
        snapshot = read_repository_snapshot(_locate_repository(path))
        other = snapshots.setdefault(_get_member_name(snapshot).casefold(), snapshot)
        if other.common_directory != snapshot.common_directory:
            message = (
                f"{other.source_directory} and {snapshot.source_directory} have the same name, so "
                "one directory cannot contain both. Nothing was changed."
            )
            raise WttError(ErrorCode.BAD_NAME, message, "Rename one of them.")
    return list(snapshots.values())


def create_task_directory(
    snapshots: Sequence[RepositorySnapshot], request: WorktreeRequest, progress: ProgressReporter
) -> TaskDirectory:
    """Add a worktree to every repository or to none, then set them up concurrently."""
    if request.always_new_branch:
        name = _select_common_branch_name(snapshots, request.name)
        request = request._replace(name=name, always_new_branch=False)
    for snapshot in snapshots:
        repair_hooks(snapshot.repository)
    initial_branches = [set(snapshot.branches) for snapshot in snapshots]
    directory = _create_marked_directory(snapshots[0], request.name)
    paths = [directory / _get_member_name(snapshot) for snapshot in snapshots]
    jobs = [
        functools.partial(_add_member, snapshot.source_directory, request._replace(path=path))
        for snapshot, path in zip(snapshots, paths, strict=True)
    ]
    # Processes, because setup forks its copy workers, which is not safe among threads.
    with ProcessPoolExecutor(len(paths), multiprocessing.get_context("fork")) as pool:

        def run_concurrently[T](functions: Sequence[Callable[[ProgressReporter], T]]) -> list[T]:
            futures = [pool.submit(function, _MemberReporter(progress)) for function in functions]
            return [future.result() for future in futures]

        try:
            run_concurrently(jobs)
        except BaseException:
            pool.shutdown()
            for snapshot, path, branches in zip(snapshots, paths, initial_branches, strict=True):
                _roll_back_member(snapshot.reload(), path, branches)
            remove_empty_task_directory(directory)
            raise
        # Every member exists by now, as a path dependency between them requires.
        results = run_concurrently([functools.partial(_set_up_member, path) for path in paths])
    sources = [snapshot.source_directory for snapshot in snapshots]
    for index, snapshot in enumerate(snapshots):
        # Its install may need what the setup of another member had not yet built.
        if not results[index].is_ready and any(
            dependency.is_relative_to(source)
            for dependency in list_external_dependencies(snapshot)
            for source in sources
        ):
            results[index] = _set_up_member(paths[index], progress)
    update_task_directory_hooks(directory)
    return TaskDirectory(directory, results)


def find_members(
    snapshots: Sequence[RepositorySnapshot], name: str
) -> list[tuple[RepositorySnapshot, Worktree]]:
    """Return the worktrees for `name`, a branch or a task directory. Raise if there is none."""
    members = []
    for snapshot in snapshots:
        paths = (
            parent / _get_member_name(snapshot)
            for parent in (snapshots[0].worktree_root / name, Path(name).absolute())
        )
        candidates = [snapshot.find_worktree(name), *map(snapshot.find_worktree_at, paths)]
        if worktree := next(filter(None, candidates), None):
            members.append((snapshot, worktree))
    return members or [(snapshots[0], snapshots[0].resolve_worktree(name))]


def remove_members(
    snapshots: Sequence[RepositorySnapshot],
    names: Sequence[str],
    options: RemovalOptions,
    progress: ProgressReporter,
) -> RemovalReport:
    """Remove the worktrees for `names` from every repository, unless one of them is refused."""
    members = [member for name in names for member in find_members(snapshots, name)]
    refusals = [find_removal_refusal(snapshot, worktree, options) for snapshot, worktree in members]
    if any(refusals):
        return RemovalReport(skipped=list(filter(None, refusals)))
    return combine_reports(
        [remove_worktrees(snapshot, [tree], options, progress) for snapshot, tree in members]
    )


def combine_reports(reports: Sequence[RemovalReport]) -> RemovalReport:
    return RemovalReport(
        [removed for report in reports for removed in report.removed],
        [skipped for report in reports for skipped in report.skipped],
    )


def _set_up_member(path: Path, progress: ProgressReporter) -> SetupResult:
    snapshot = read_repository_snapshot(path)
    worktree = snapshot.current_worktree
    result = set_up_worktree(snapshot, worktree, allow_untrusted=False, progress=progress)
    run_post_setup_steps(snapshot, path)
    return result


def _locate_repository(name: str) -> Path:
    """Resolve `name` from the current directory, one above it, or the main checkout's parent."""
    path = Path(name).expanduser()
    bases = [Path.cwd(), *Path.cwd().parents]
    with suppress(WttError):
        bases.append(read_repository_snapshot().source_directory.parent)
    for candidate in (base / path for base in bases):
        if name and (find_common_directory(candidate) or (candidate / "refs/heads").is_dir()):
            return candidate
    message = f"`--repo {name}` is not the top directory of a repository. Nothing was changed."
    raise WttError(ErrorCode.NO_REPOSITORY, message, "Give the path of a checkout.")


def _get_member_name(snapshot: RepositorySnapshot) -> str:
    """Return the repository's own name, which the other members' relative paths contain."""
    if snapshot.main_worktree:
        return snapshot.main_worktree.path.name
    directory = snapshot.common_directory
    is_hidden = directory.name.startswith(".")  # As in `project/.bare`.
    return (directory.parent if is_hidden else directory).name.removesuffix(".git")


def _select_common_branch_name(snapshots: Sequence[RepositorySnapshot], title: str) -> str:
    """Derive a name from `title` that is unused in every repository."""
    while True:
        names = {
            select_unused_branch(snapshot, title, None).name.removeprefix(
                snapshot.config.branch_prefix
            )
            for snapshot in snapshots
        }
        if names == {title}:
            return title
        title = max(names - {title})


def _create_marked_directory(snapshot: RepositorySnapshot, branch_name: str) -> Path:
    while True:
        directory = prepare_worktree_path(snapshot, branch_name)
        with suppress(FileExistsError):  # Another process has taken the name.
            directory.mkdir(parents=True)
            (directory / TASK_DIRECTORY_MARKER).touch()
            return directory


def _add_member(source: Path, request: WorktreeRequest, progress: ProgressReporter) -> None:
    try:
        add_requested_worktree(read_repository_snapshot(source), request, progress)
    except WttError as error:
        message = f"In {source}: {error.message} No worktree was created in any repository."
        raise WttError(error.code, message, error.remedy) from None


def _roll_back_member(snapshot: RepositorySnapshot, path: Path, initial_branches: set[str]) -> None:
    """Remove the new worktree at `path`, and its branch unless `initial_branches` has it."""
    if worktree := snapshot.find_worktree_at(path):
        remove_incomplete_worktree(snapshot.git, path)
        if (branch := worktree.branch) and branch not in initial_branches:
            delete_ref(snapshot.git, f"refs/heads/{branch}", expected_id=worktree.head, check=False)
            remove_branch_config(snapshot.git, branch)
