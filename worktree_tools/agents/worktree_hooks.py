"""Creating and removing worktrees for Claude Code, with the settings that its own code honours."""

import os
import re
from contextlib import suppress
from pathlib import Path

from worktree_tools.agents.adapters.base import AgentEvent, Payload
from worktree_tools.agents.sandbox import is_sandboxed_commit
from worktree_tools.agents.sessions import find_scope, resolve_path
from worktree_tools.agents.settings import read_settings_layers
from worktree_tools.agents.worktree_release import release_worktree
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.refs import resolve_commit
from worktree_tools.git.runner import Git
from worktree_tools.lifecycle import create_and_set_up_worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.provision.branch_selection import fetch_pull_request_head
from worktree_tools.provision.create import WorktreeRequest, add_branch_worktree
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
from worktree_tools.storage.sessions import open_store

_PULL_REQUEST_PATTERN = r"(#|pr-|https?://\S+/(?:pull|merge_requests)/)(\d{1,9})(?:[/?#]\S*)?"


def handle_worktree_event(event: AgentEvent, payload: Payload, working_directory: Path) -> str:
    """Return the hook's output: the path of a created worktree, or "" after a removal."""
    session_id = os.environ.get("WTT_SESSION") or payload.get_string("session_id")
    if event is AgentEvent.WORKTREE_CREATE:
        name = payload.require_path("name", "worktree_name")
        path = _find_or_create_worktree(_locate_project(working_directory), name, session_id)
        return str(path.resolve())  # Claude Code refuses a path through a symlink in the project.
    path = resolve_path(working_directory / payload.require_path("worktree_path"))
    if path.exists():  # Otherwise cleanup has removed it after a merge.
        _remove_agent_worktree(path, session_id)
    return ""


def _locate_project(working_directory: Path) -> RepositorySnapshot:
    """Return the session's repository, although its shell may have changed to any directory."""
    scope = find_scope(working_directory)
    if project_directory := os.environ.get("CLAUDE_PROJECT_DIR"):
        project_scope = find_scope(Path(project_directory))
        if project_scope.git_directory and project_scope.store is not scope.store:
            scope = project_scope
    return read_repository_snapshot(scope.directory)


def _find_or_create_worktree(snapshot: RepositorySnapshot, name: str, session_id: str) -> Path:
    pull_request = re.fullmatch(_PULL_REQUEST_PATTERN, name)
    branch = f"pr-{pull_request[2]}" if pull_request else name
    existing_branch = snapshot.find_branch(branch)
    branch = existing_branch.name if existing_branch else branch
    store = open_store(snapshot.paths.state_directory)
    # A user returns to a worktree by requesting the same name.
    worktree = snapshot.find_worktree_on_branch(branch)
    if worktree and worktree != snapshot.source and not worktree.is_missing:
        store.record_worktree_creator(worktree.path, session_id)
        return worktree.path
    settings = _read_worktree_settings(snapshot)
    start_point = None
    if not existing_branch:
        if settings.get_string("baseRef") == "head":
            start_point = resolve_commit(snapshot.current_git, "HEAD")
        if pull_request:
            # `pr-12` may be an ordinary name, but `#12` is not.
            with suppress(*([WttError] if pull_request[1] == "pr-" else [])):
                start_point = fetch_pull_request_head(snapshot, int(pull_request[2]))
    directories = _get_relative_paths(settings, "sparsePaths")
    directories = [path for path in directories if (snapshot.source_directory / path).is_dir()]
    if is_sandboxed_commit(snapshot, existing_branch.tip if existing_branch else start_point):
        request = WorktreeRequest(branch, start_point, sparse_directories=directories)
        path = add_branch_worktree(snapshot, request).worktree.path
    else:
        path = create_and_set_up_worktree(
            snapshot, branch, start_point=start_point, sparse_directories=directories
        ).path
    git = Git.for_work_tree(path)
    for relative_path in _get_relative_paths(settings, "symlinkDirectories"):
        source, link = snapshot.source_directory / relative_path, path / relative_path
        if source.is_dir() and link.parent.is_dir() and not os.path.lexists(link):  # Not copied.
            link.symlink_to(source)
    store.record_worktree_creator(
        path, session_id, None if existing_branch else resolve_commit(git, "HEAD")
    )
    return path


def _read_worktree_settings(snapshot: RepositorySnapshot) -> Payload:
    settings: dict[str, object] = {}
    for directory in (snapshot.source_directory, snapshot.current_git.directory):
        layers = read_settings_layers("claude", directory)
        for _, values in reversed(layers.list_values("worktree")):
            settings |= values if isinstance(values, dict) else {}
    return Payload(settings)


def _get_relative_paths(settings: Payload, key: str) -> list[str]:
    paths = (path for path in settings.get_value(key, list) or () if isinstance(path, str))
    return [path for path in paths if not os.path.isabs(path) and ".." not in path.split("/")]


def _remove_agent_worktree(path: Path, session_id: str) -> None:
    snapshot = read_repository_snapshot(path)
    worktree = snapshot.resolve_worktree(str(path))
    remedy = f"To remove it later, run `{format_wtt_command('remove', path)}`."
    if snapshot.config.teardown_commands and is_sandboxed_commit(snapshot, worktree.head):
        message = f"Kept {path}: `worktree.teardown` would run its code outside the sandbox."
        raise WttError(ErrorCode.UNTRUSTED, message, remedy)
    for skipped in release_worktree(snapshot, worktree, session_id).skipped:
        raise WttError(skipped.reason, skipped.message, remedy)
