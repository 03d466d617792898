"""The decisions about a tool call. Each `check_` function returns a reason to refuse it, or None.

Nothing here changes any state. The order of the checks, and their effects, are in `handler`.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from worktree_tools.agents.adapters.base import Permission, PermissionDecision, Prompting, ToolCall
from worktree_tools.agents.programs import Access, SimpleCommand, Target, is_read_only, list_targets
from worktree_tools.agents.sessions import (
    SessionContext,
    SessionScope,
    find_session_scope,
    is_scope_missing,
    list_checkouts,
    map_paths_to_scopes,
    resolve_path,
)
from worktree_tools.errors import WttError
from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME, RepositoryPaths, get_user_config_path
from worktree_tools.storage.sessions import Session, quote_text
from worktree_tools.storage.task_directory import list_task_members
lazy from worktree_tools.agents import messages, shared_state
lazy from worktree_tools.agents.shell import build_opaque_command, parse_command_line
lazy from worktree_tools.git.worktrees import map_linked_git_directories


class CallAnalysis(NamedTuple):
    commands: Sequence[SimpleCommand]  # Those that are not read-only, and the shell's final state.
    directories: Sequence[Path]  # Where all the commands run, in order.
    targets: Sequence[Target]
    targets_by_scope: Mapping[SessionScope, Sequence[Target]]

    def list_scopes(self, min_access: Access) -> list[SessionScope]:
        items = self.targets_by_scope.items()
        return [scope for scope, targets in items if any(t.access >= min_access for t in targets)]


def analyze_call(context: SessionContext, call: ToolCall) -> CallAnalysis:
    """Return what `call` may write, and in which scopes."""
    commands, directories = [], []
    targets = [Target(path, Access.WRITES) for path in call.paths]
    if call.command is not None:
        if call.is_bash:
            commands = parse_command_line(call.command, call.directory)
        else:
            commands = [build_opaque_command(call.command, call.directory)]
        directories = [command.directory for command in commands]
        commands = _select_writing_commands(context.caller_scope, commands)
        targets = list(dict.fromkeys(t for command in commands for t in list_targets(command)))
        targets += _list_contained_checkouts(context, targets)
    scopes_by_path = map_paths_to_scopes(context, (target.path for target in targets))
    targets_by_scope: dict[SessionScope, list[Target]] = {}
    for target in targets:
        for index, scope in enumerate(scopes_by_path[target.path]):
            # Leasing every enclosing scope would let one session in HOME serialize all the others.
            if index > 0 and scope.directory != context.session.path:
                continue
            # A mere mention does not make us store anything in a repository that does not use us.
            if target.access > Access.NAMES or scope.store.state_directory.exists():
                targets_by_scope.setdefault(scope, []).append(target)
    # A program that starts outside every scope may still write in the caller's.
    own = context.caller_scope
    is_outside = not targets_by_scope and any(t.access is Access.MAY_WRITE for t in targets)
    if is_outside and own and not find_confining_scope(context, own):
        targets_by_scope[own] = [Target(own.directory, Access.MAY_WRITE)]
    return CallAnalysis(commands, directories, targets, targets_by_scope)


def _select_writing_commands(
    scope: SessionScope | None, commands: list[SimpleCommand]
) -> list[SimpleCommand]:
    """Omit the known readers, and those that `policy.read_only_commands` lists."""
    commands = [c for c in commands if not is_read_only(c) or (c.variables and not c.words)]
    if not (commands and scope and scope.git_directory):
        return commands
    # Loading the config starts git, so search its text first.
    common_directory = scope.common_directory
    source = common_directory.parent if common_directory.name == ".git" else scope.directory
    local_config = RepositoryPaths(common_directory).local_config
    paths = (source / PROJECT_CONFIG_NAME, local_config, get_user_config_path())
    if not any(b"read_only_commands" in (read_bytes_if_exists(path) or b"") for path in paths):
        return commands
    texts = scope.repository.read_snapshot().config.read_only_commands
    prefixes = [tuple(text.split()) for text in texts if text.strip()]
    return [c for c in commands if not any(c.words[: len(words)] == words for words in prefixes)]


def _list_contained_checkouts(
    context: SessionContext, targets: Sequence[Target]
) -> Iterator[Target]:
    """Yield the checkouts inside each removed directory, task directory and worktree root."""
    directories = [target for target in targets if os.path.isdir(target.path)]
    worktrees: list[Path] = []
    main_checkouts = []
    for scope in _list_own_checkouts(context) if directories else ():
        worktrees += map_linked_git_directories(scope.common_directory)
        if scope.common_directory.name == ".git":
            main_checkouts.append(scope.common_directory.parent)
    for directory, access in directories:
        if access is Access.REMOVES:
            paths = (path for path in (*worktrees, *main_checkouts) if directory in path.parents)
            yield from (Target(path, access) for path in paths)
        elif access is not Access.WRITES:
            yield from (Target(path, access) for path in list_task_members(directory))
            if not os.path.lexists(directory / ".git"):
                yield from (Target(p, Access.NAMES) for p in worktrees if p.parent == directory)


def _list_own_checkouts(context: SessionContext) -> list[SessionScope]:
    scope = context.caller_scope
    # An isolated subagent shares its parent's session, but has its own worktree.
    if context.caller.is_isolated_subagent and scope and scope.is_linked_worktree():
        return [scope]
    return list_checkouts(find_session_scope(context.session, scope))


def check_directories_exist(context: SessionContext, analysis: CallAnalysis) -> str | None:
    session = context.session
    if analysis.commands and not analysis.targets:  # Such as `wtt session move`, the remedy.
        return None
    for directory in filter(None, (session.path, session.reported_directory)):
        paths = analysis.directories or [target.path for target in analysis.targets]
        if is_scope_missing(session.store, directory) and any(
            p.is_relative_to(directory) for p in paths
        ):
            return f"Not run. {messages.format_missing_directory(session, directory)}"
    return None


def decide_read_only_call(
    session: Session, call: ToolCall, analysis: CallAnalysis
) -> PermissionDecision | None:
    if call.command is None:
        action = "edit files"
    elif call.is_background:
        action = "run commands in the background"
    elif call.prompting is not Prompting.UNAVAILABLE:
        reason = "This session is read-only, so each command needs your approval."
        return PermissionDecision(Permission.ASK, reason)
    elif all(map(is_read_only, analysis.commands)):
        return None
    else:
        action = "run a command that may write"
    return PermissionDecision(Permission.DENY, messages.format_read_only_refusal(session, action))


def decide_approval(
    context: SessionContext, call: ToolCall, analysis: CallAnalysis
) -> PermissionDecision | None:
    """Ask about a call that only the user may make, or refuse it if the agent cannot ask."""
    if not (analysis.commands or analysis.targets):
        return None
    scopes = {*list_checkouts(context.caller_scope), *analysis.targets_by_scope}
    checkouts = [scope for scope in scopes if scope.git_directory]
    effect = shared_state.find_protected_effect(analysis.commands)
    effect = effect or shared_state.find_protected_path_effect(checkouts, analysis.targets)
    if effect and call.prompting is Prompting.AVAILABLE:
        return PermissionDecision(Permission.ASK, f"This {effect}, so it needs your approval.")
    reason = f"Not run: it {effect}, and only the user may do that."
    return PermissionDecision(Permission.DENY, reason) if effect else None


def find_confining_scope(context: SessionContext, scope: SessionScope) -> SessionScope | None:
    """Return the caller's own worktree if `scope` is another checkout of the same repository.

    A worktree that the session has created counts as its own.
    """
    session = context.session
    for own_scope in _list_own_checkouts(context):
        is_sibling = own_scope.store is scope.store and own_scope.directory != scope.directory
        if is_sibling and own_scope.is_linked_worktree():
            creator_id = scope.store.get_worktree_creator(scope.directory)
            is_creator = creator_id and creator_id in (session.id, session.conversation_id)
            return None if is_creator else own_scope
    return None


def check_confinement(
    context: SessionContext, analysis: CallAnalysis, min_access: Access
) -> str | None:
    """Apply confinement to the targets that have at least `min_access`."""
    for scope in analysis.list_scopes(min_access):
        if not (own_scope := find_confining_scope(context, scope)):
            continue
        for path, access in analysis.targets_by_scope[scope]:
            relative_path = path.relative_to(scope.directory)
            is_git_metadata = relative_path.parts[:1] == (".git",)
            own_path = own_scope.directory / ("" if is_git_metadata else relative_path)
            # `worktree.link` shares a path with the main checkout on purpose.
            is_shared = resolve_path(own_path) == path or path.is_relative_to(
                own_scope.git.git_directory
            )
            if access < min_access or is_shared:
                continue
            with suppress(WttError):  # The default applies while the config is invalid.
                if not own_scope.repository.read_snapshot().config.confine_agents:
                    break
            return (
                f"Not run: it {'would' if access >= Access.WRITES else 'may'} write to "
                f"{quote_text(path)}, which is in another checkout of this repository. "
                f"This session works in {quote_text(own_scope.directory)}, where the same path is "
                f"{quote_text(own_path)}. Reading other checkouts is allowed."
            )
    return None
