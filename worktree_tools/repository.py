"""A repository's location and storage, and a snapshot of its worktrees, branches and settings."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import acquire_lock, decode_user_text, read_bytes_if_exists, write_atomically
from worktree_tools.git.discovery import read_repository_paths
from worktree_tools.git.names import (
    fold_name,
    get_stored_branch_name,
    get_stored_path,
    is_equivalent_path,
    is_inside_directory,
)
from worktree_tools.git.refs import (
    Branch,
    BranchListing,
    is_ancestor,
    read_blob,
    read_branch_listing,
    read_head_branch,
)
from worktree_tools.git.runner import Git
from worktree_tools.git.worktrees import Worktree, get_effective_branch, list_worktrees
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.storage.paths import (
    CHECK_WORKTREE_NAME,
    PROJECT_CONFIG_NAME,
    Lock,
    RepositoryPaths,
    RootPaths,
    WorktreePaths,
)
lazy from worktree_tools.config.layers import approve_layer, combine_layers
lazy from worktree_tools.config.schema import ConfigLayer, parse_layer, read_layer
lazy from worktree_tools.config.settings import Config, DependencyMethod, Workflow
lazy from worktree_tools.formatting import format_truncated_list
lazy from worktree_tools.git import excludes
lazy from worktree_tools.git.config import read_config_value
lazy from worktree_tools.git.index import is_path_staged
lazy from worktree_tools.git.merge import is_merge_in_progress
lazy from worktree_tools.storage import records
lazy from worktree_tools.storage.database import Database


class _MainCheckout(NamedTuple):
    path: Path


class Repository:
    """The parts of a repository that do not change. `work_tree` is where the command started."""

    def __init__(self, common_directory: Path, git_directory: Path, work_tree: Path | None) -> None:
        self.common_directory = common_directory
        self.git_directory = git_directory
        self.work_tree = work_tree
        self.git = Git(common_directory)
        self.paths = RepositoryPaths(common_directory)

    @cached_property
    def database(self) -> Database:
        return Database(self.paths)

    def read_snapshot(self) -> RepositorySnapshot:
        return RepositorySnapshot(self)

    def list_worktrees(self) -> list[Worktree]:
        """Return every worktree as it is now, including the check worktree."""
        return [
            worktree._replace(path=self._get_actual_path(worktree))
            for worktree in list_worktrees(self.git)
        ]

    def add_exclude_rule(self, reason: str, relative_path: str) -> None:
        self._edit_excludes(lambda content: excludes.add_rule(content, reason, relative_path))

    def remove_exclude_rules(self, reason: str, keep: Iterable[str] = ()) -> None:
        """Remove the rules that were added for `reason`, except those for the paths in `keep`."""
        self._edit_excludes(lambda content: excludes.remove_rules(content, reason, keep))

    def _edit_excludes(self, edit: Callable[[bytes], bytes]) -> None:
        path = (self.common_directory / "info" / "exclude").resolve()
        with acquire_lock(self.paths.get_lock(Lock.EXCLUDE)):
            content = read_bytes_if_exists(path) or b""
            if (edited_content := edit(content)) != content:
                write_atomically(path, edited_content)

    def _get_actual_path(self, worktree: Worktree) -> Path:
        path = get_stored_path(self.common_directory, worktree.path)
        if path == self.common_directory:  # Git lists a separate git directory as the work tree.
            path = self._find_separate_work_tree()
        # After a plain `mv`, git lists the old path until `git worktree repair` is run.
        return (worktree.git_directory == self.git_directory and self.work_tree) or path

    def _find_separate_work_tree(self) -> Path:
        if work_tree := read_config_value(self.git, "core.worktree"):  # Set in a submodule.
            return (self.common_directory / work_tree).resolve()
        # Otherwise git stores no link to the work tree, so it is recorded when we run there.
        codec = records.define_record(_MainCheckout, path=("path", records.PATH))
        record_format = records.RecordFormat(codec, 2, migrate=lambda path, _: {"path": path})
        record_path = self.paths.main_checkout_record
        record = records.load_record(record_format, record_path)
        is_current = self.git_directory == self.common_directory
        if is_current and self.work_tree and record != _MainCheckout(self.work_tree):
            with suppress(OSError):
                records.save_record(record_format, record_path, _MainCheckout(self.work_tree))
        return record.path if record else self.common_directory


class RepositorySnapshot:
    """Each property is read on first use and then never changes. Call `reload` after locking."""

    def __init__(self, repository: Repository, config: Config | None = None) -> None:
        self.repository = repository
        self._fixed_config = config
        self.common_directory = repository.common_directory
        self.git_directory = repository.git_directory
        self.work_tree = repository.work_tree
        self.git = repository.git
        self.current_git = Git(self.git_directory, self.work_tree) if self.work_tree else self.git
        self.paths = repository.paths

    def reload(self, config: Config | None = None) -> RepositorySnapshot:
        """Return a new snapshot. With `config`, it and its reloads parse no config file."""
        return RepositorySnapshot(self.repository, config or self._fixed_config)

    @property
    def database(self) -> Database:
        return self.repository.database

    @cached_property
    def worktrees(self) -> tuple[Worktree, ...]:
        return tuple(self.repository.list_worktrees())

    @property
    def user_worktrees(self) -> list[Worktree]:
        return [worktree for worktree in self.worktrees if not self.is_check_worktree(worktree)]

    @cached_property
    def current_worktree(self) -> Worktree:
        if self.work_tree and (worktree := self.find_worktree_at(self.work_tree)):
            return worktree
        remedy = f"Change to one of the worktrees that `{format_wtt_command('list')}` shows."
        raise WttError(ErrorCode.NO_WORKTREE, "This directory is not in a worktree.", remedy)

    @property
    def main_worktree(self) -> Worktree | None:
        """The main checkout. A bare repository has none."""
        return next((worktree for worktree in self.worktrees if worktree.is_main), None)

    @cached_property
    def source(self) -> Worktree | None:
        """The origin of settings and copied files: the main checkout, or else the target's."""
        # A rebase of the target detaches its worktree's HEAD.
        on_target = (w for w in self.worktrees if get_effective_branch(w) == self._bare_target)
        return self.main_worktree or next(on_target, None)

    @property
    def source_path(self) -> Path | None:
        return self.source.path if self.source and not self.source.is_missing else None

    @property
    def source_git(self) -> Git:
        return self.source.git if self.source and self.source_path else self.git

    @property
    def source_directory(self) -> Path:
        return self.source_git.directory

    @cached_property
    def project_layer(self) -> ConfigLayer:
        """The project's config file, but never a version that a merge in progress has staged."""
        source = self.source
        if source is None:
            return _read_committed_layer(self.git, f"refs/heads/{self._bare_target}")
        is_merging = is_merge_in_progress(source.git_directory)
        if is_merging and is_path_staged(source.git, PROJECT_CONFIG_NAME):
            return _read_committed_layer(source.git, "HEAD")
        return read_layer(source.path / PROJECT_CONFIG_NAME)

    @cached_property
    def config(self) -> Config:
        return self._fixed_config or combine_layers(self.project_layer, self.paths)

    @cached_property
    def branch_listing(self) -> BranchListing:
        return read_branch_listing(self.git)

    @property
    def branches(self) -> Mapping[str, Branch]:
        return self.branch_listing.branches

    @property
    def branch_tips(self) -> Mapping[str, str]:
        """The commit of every local and remote-tracking branch, by full ref name."""
        return self.branch_listing.tips

    @cached_property
    def target(self) -> str:
        """The name of the branch that work is merged into."""
        return self._select_target(self.config.target_branch)

    @property
    def target_ref(self) -> str:
        return f"refs/heads/{self.target}"

    @property
    def target_upstream(self) -> str:
        return self.get_upstream_ref(self.target)

    @cached_property
    def target_tips(self) -> tuple[str, ...]:
        """The distinct commits of the target and of its upstream, as far as they exist."""
        tips = (self.branch_tips.get(ref) for ref in (self.target_ref, self.target_upstream))
        return tuple(dict.fromkeys(filter(None, tips)))

    @cached_property
    def latest_target_commit(self) -> str | None:
        """Where work starts: the target, or its upstream if the target is merely behind that."""
        tips = self.target_tips
        if tips and self.config.workflow is Workflow.PULL_REQUEST:
            return tips[-1]  # Pull requests are merged on the remote.
        return (
            tips[-1] if len(tips) == 2 and is_ancestor(self.git, *tips) else next(iter(tips), None)
        )

    @property
    def remote(self) -> str:
        """The name of the target's remote."""
        target = self.branches.get(self.target)
        return target.remote if target and target.remote and target.remote != "." else "origin"

    @cached_property
    def worktree_root(self) -> Path:
        """The directory in which new worktrees are created."""
        if self.main_worktree:
            base, project = self.main_worktree.path, self.main_worktree.path.name
        else:
            is_hidden = self.common_directory.name.startswith(".")  # As in `project/.bare`.
            base = self.common_directory.parent if is_hidden else self.common_directory
            project = base.name.removesuffix(".git")
        root = os.path.expanduser(self.config.root_template.replace("{project}", project))
        return self.resolve_path(base / root)

    @cached_property
    def root_paths(self) -> RootPaths:
        return RootPaths(self.worktree_root)

    @cached_property
    def check_worktree_path(self) -> Path:
        """In the worktree root, unless Node would resolve the main checkout's packages there."""
        main, path = self.main_worktree, self.root_paths.check_worktree
        if main and self.config.check_method is DependencyMethod.INSTALL:
            parents = (parent for parent in path.parents if parent.is_relative_to(main.path))
            names = ("package.json", "node_modules")
            if any(os.path.lexists(parent / name) for parent in parents for name in names):
                sibling_root = self.resolve_path(f"{main.path}-worktrees")
                return RootPaths(sibling_root).check_worktree
        return path

    def is_check_worktree(self, worktree: Worktree) -> bool:
        # Only the name is compared, because `worktree.root` may have changed since.
        if worktree.is_main or worktree.path.name != CHECK_WORKTREE_NAME:
            return False
        return not worktree.branch or WorktreePaths(worktree.git_directory).check_record.exists()

    def approve_config(self) -> ConfigLayer:
        """Approve the project's config file as it is now, and return the approved values."""
        return approve_layer(self.reload().project_layer, self.paths)

    def get_upstream_ref(self, name: str) -> str:
        """Return the branch's upstream, by default its namesake on `origin`. It may not exist."""
        branch = self.branches.get(name)
        return (branch and branch.upstream) or f"refs/remotes/origin/{name}"

    def find_branch(self, name: str) -> Branch | None:
        """Return the branch `name`, or else the one that has `worktree.branch_prefix` before it."""
        return self._find_exact_branch(name) or self._find_exact_branch(self.prefix_name(name))

    def prefix_name(self, name: str) -> str:
        """Return `name` with `worktree.branch_prefix` once before it."""
        return self.config.branch_prefix + name.removeprefix(self.config.branch_prefix)

    def _find_exact_branch(self, name: str) -> Branch | None:
        branches = self.branches
        return branches.get(name) or branches.get(get_stored_branch_name(self.git_directory, name))

    def find_colliding_branch(self, name: str) -> str | None:
        """Return another branch that some file system would store in the same file as `name`."""
        collisions = (other for other in self.branches if fold_name(other) == fold_name(name))
        return next((other for other in collisions if other != name), None)

    def resolve_path(self, path: str | Path) -> Path:
        """Return `path` without symlinks and in the spelling that `Worktree.path` has."""
        return get_stored_path(self.common_directory, Path(os.path.realpath(path)))

    def find_worktree_at(self, path: Path) -> Worktree | None:
        return next((tree for tree in self.worktrees if is_equivalent_path(tree.path, path)), None)

    def find_worktree_on_branch(self, branch: str) -> Worktree | None:
        return next((tree for tree in self.worktrees if tree.branch == branch), None)

    def find_containing_worktree(self, path: Path) -> Worktree | None:
        """Return the innermost worktree that contains `path`."""
        containers = (tree for tree in self.worktrees if is_inside_directory(path, tree.path))
        return max(containers, key=lambda worktree: len(worktree.path.parts), default=None)

    def find_worktree(self, name: str) -> Worktree | None:
        """Return the worktree that a NAME argument means: a branch, a path or a directory name."""
        branch = get_stored_branch_name(self.git_directory, name)
        matches = select_by_name(name, self.worktrees) or [
            worktree for worktree in self.worktrees if get_effective_branch(worktree) == branch
        ]
        return matches[0] if matches else self.find_worktree_on_branch(self.prefix_name(name))

    def resolve_worktree(self, name: str, *, allow_prefix: bool = False) -> Worktree:
        """Return the worktree for `name`, which with `allow_prefix` may be a unique prefix."""
        if worktree := self.find_worktree(name):
            return worktree
        matches = [
            worktree
            for worktree in (self.user_worktrees if allow_prefix and name else ())
            if (worktree.branch or "").startswith(name) or worktree.path.name.startswith(name)
        ]
        if len(matches) == 1:
            return matches[0]
        if matches:
            names = format_truncated_list([worktree.name for worktree in matches])
            message, remedy = f"{name!r} matches several worktrees: {names}.", "Type more of one."
        else:
            message = f"No worktree has the name {name!r}."
            list_command, new_command = format_wtt_command("list"), format_wtt_command("new", name)
            remedy = f"`{list_command}` shows the worktrees, and `{new_command}` creates one."
        raise WttError(ErrorCode.UNKNOWN_WORKTREE, message, remedy)

    @cached_property
    def _bare_target(self) -> str:
        """The target according to the layers that can be read before the project's is located."""
        config = self._fixed_config or combine_layers(None, self.paths)
        return self._select_target(config.target_branch)

    def _select_target(self, configured_name: str | None) -> str:
        if configured_name:
            return get_stored_branch_name(self.git_directory, configured_name)
        remote_default = self.branch_listing.remote_default_branch
        for name in (remote_default, "main", "master"):
            if name and (branch := self._find_exact_branch(name)):
                return branch.name
        return remote_default or read_head_branch(self.git) or "main"


class _Named(Protocol):
    @property
    def branch(self) -> str | None: ...
    @property
    def path(self) -> Path: ...


def select_by_name[T: _Named](name: str, candidates: Iterable[T]) -> list[T]:
    """Return the candidates that match NAME by branch or path, or else by directory name."""
    candidates, path = list(candidates), Path(os.path.realpath(name))
    matches = [candidate for candidate in candidates if candidate.branch == name]
    matches += [item for item in candidates if name and is_equivalent_path(item.path, path)]
    return matches or [candidate for candidate in candidates if candidate.path.name == name]


def find_repository(start: Path | None = None) -> Repository:
    """Return the repository that contains `start`, by default the working directory."""
    try:
        start = start or Path.cwd()
    except FileNotFoundError as error:
        message, remedy = "The working directory was deleted.", "Change to one that exists."
        raise WttError(ErrorCode.DIRECTORY_MISSING, message, remedy) from error
    paths = read_repository_paths(start)
    common_directory, git_directory, *work_tree = (get_stored_path(paths[0], p) for p in paths)
    return Repository(common_directory, git_directory, work_tree[0] if work_tree else None)


def read_repository_snapshot(start: Path | None = None) -> RepositorySnapshot:
    return find_repository(start).read_snapshot()


def _read_committed_layer(git: Git, revision: str) -> ConfigLayer:
    path = git.directory / PROJECT_CONFIG_NAME
    content = read_blob(git, revision, PROJECT_CONFIG_NAME) or b""
    return parse_layer(decode_user_text(content, path), path)
