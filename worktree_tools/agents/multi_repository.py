"""One task in several repositories: a task directory with a worktree of each."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
lazy import multiprocessing
lazy from multiprocessing.connection import Connection

from worktree_tools.errors import ErrorCode, WttError, convert_exception
from worktree_tools.fs import write_atomically
from worktree_tools.git.gitfile import find_common_directory, read_gitfile
from worktree_tools.git.refs import delete_ref
from worktree_tools.lifecycle import add_requested_worktree, run_post_setup_steps
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.create import WorktreeRequest, prepare_worktree_path
from worktree_tools.provision.setup import SetupResult, set_up_worktree
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
from worktree_tools.storage.task_directory import (
    TASK_DIRECTORY_MARKER,
    remove_empty_task_directory,
)
lazy from worktree_tools.agents.settings import update_task_directory_hooks
lazy from worktree_tools.agents.worktree_release import combine_reports
lazy from worktree_tools.cleanup.policy import RemovalOptions, RemovalReport
lazy from worktree_tools.cleanup.removal import find_removal_refusal, remove_worktrees
lazy from worktree_tools.git.config import remove_branch_config
lazy from worktree_tools.git.prepared_checkout import remove_incomplete_worktree
lazy from worktree_tools.git.worktrees import Worktree
lazy from worktree_tools.git_hooks.repair import repair_hooks
lazy from worktree_tools.provision.branch_selection import select_unused_branch
lazy from worktree_tools.provision.files.links import list_external_dependencies

# In a member's git directory, which the trash keeps after the task directory is gone.
_MEMBER_MARKER = "wtt/task-member"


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
    member_progress = _MemberReporter(progress)

    def add_member(index: int) -> bool:
        return _add_member(snapshots[index], request._replace(path=paths[index]), member_progress)

    def set_up_member(index: int) -> SetupResult:
        return _set_up_member(paths[index], spare_checkout_flags[index], member_progress)

    try:
        spare_checkout_flags = _map_in_processes(add_member, len(paths))
    except BaseException:
        for snapshot, path, branches in zip(snapshots, paths, initial_branches, strict=True):
            _roll_back_member(snapshot.reload(), path, branches)
        remove_empty_task_directory(directory)
        raise
    # Every member exists by now, as a path dependency between them requires.
    results = _map_in_processes(set_up_member, len(paths))
    sources = [snapshot.source_directory for snapshot in snapshots]
    for index, snapshot in enumerate(snapshots):
        # Its install may need what the setup of another member had not yet built.
        if not results[index].is_ready and any(
            dependency.is_relative_to(source)
            for dependency in list_external_dependencies(snapshot)
            for source in sources
        ):
            results[index] = set_up_member(index)
    update_task_directory_hooks(directory)
    return TaskDirectory(directory, results)


def restore_task_directory(worktree_path: Path) -> None:
    """If the restored worktree was a member, make its parent a task directory again."""
    git_directory = read_gitfile(worktree_path)
    if git_directory and (git_directory / _MEMBER_MARKER).exists():
        (worktree_path.parent / TASK_DIRECTORY_MARKER).touch()
        update_task_directory_hooks(worktree_path.parent)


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


def _map_in_processes[T](function: Callable[[int], T], count: int) -> list[T]:
    """Call `function` with each index below `count`. Raise the first error after all have ended.

    Setup forks its copy workers, which is not safe among threads. The workers of a process pool
    would never exit if this process were killed.
    """

    def send_result(sender: Connection, index: int) -> None:
        with suppress(KeyboardInterrupt):
            try:
                sender.send(function(index))
            except (WttError, OSError) as error:
                sender.send(convert_exception(error))

    children = []
    try:
        for index in range(count):
            receiver, sender = multiprocessing.Pipe(duplex=False)
            process = multiprocessing.get_context("fork").Process(
                target=send_result, args=(sender, index)
            )
            with sender:
                process.start()
            children.append((process, receiver))
        results = [receiver.recv() for _, receiver in children]
    except EOFError:
        message = "The process for one of the repositories ended without a result."
        raise WttError(ErrorCode.SYSTEM, message, "Run the command again.") from None
    finally:
        for process, receiver in children:
            receiver.close()
            process.join()
    if errors := [result for result in results if isinstance(result, WttError)]:
        raise errors[0]
    return results


def _set_up_member(
    path: Path, uses_spare_checkouts: bool, progress: ProgressReporter
) -> SetupResult:
    snapshot = read_repository_snapshot(path)
    worktree = snapshot.current_worktree
    result = set_up_worktree(
        snapshot,
        worktree,
        allow_untrusted=False,
        progress=progress,
        uses_spare_checkouts=uses_spare_checkouts,
    )
    run_post_setup_steps(snapshot, path)
    return result


def _locate_repository(name: str) -> Path:
    """Resolve `name` from the current directory, one above it, or the main checkout's parent."""

    def iterate_bases() -> Iterator[Path]:
        yield from (Path.cwd(), *Path.cwd().parents)
        with suppress(WttError):
            yield read_repository_snapshot().source_directory.parent

    for candidate in (base / os.path.expanduser(name) for base in iterate_bases()):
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


def _add_member(
    snapshot: RepositorySnapshot, request: WorktreeRequest, progress: ProgressReporter
) -> bool:
    """Return whether the repository uses spare checkouts, which setup then replenishes."""
    try:
        added = add_requested_worktree(snapshot, request, progress)
    except WttError as error:
        message = f"In {snapshot.source_directory}: {error.message} No worktree was created."
        raise WttError(error.code, message, error.remedy) from None
    write_atomically(added.worktree.git_directory / _MEMBER_MARKER, b"")
    return added.uses_spare_checkouts


def _roll_back_member(snapshot: RepositorySnapshot, path: Path, initial_branches: set[str]) -> None:
    """Remove the new worktree at `path`, and its branch unless `initial_branches` has it."""
    if worktree := snapshot.find_worktree_at(path):
        remove_incomplete_worktree(snapshot.git, path)
        if (branch := worktree.branch) and branch not in initial_branches:
            delete_ref(snapshot.git, f"refs/heads/{branch}", expected_id=worktree.head, check=False)
            remove_branch_config(snapshot.git, branch)
