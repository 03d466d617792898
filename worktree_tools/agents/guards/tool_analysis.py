"""Determining what a tool call may write, and in which scopes."""

from collections.abc import Sequence
from pathlib import Path

from worktree_tools.agents.adapters.base import ToolCall
from worktree_tools.agents.guards.confinement import find_confining_scope
from worktree_tools.agents.session_context import SessionContext
from worktree_tools.agents.sessions import SessionScope, list_containing_scopes
from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME, RepositoryPaths, get_user_config_path
lazy from worktree_tools.agents.shell.effect import CommandEffect, classify_command
lazy from worktree_tools.agents.shell.parser import SimpleCommand, list_simple_commands
lazy from worktree_tools.agents.shell.write_targets import list_write_targets


def classify_shell_call(context: SessionContext, call: ToolCall) -> CommandEffect:
    if not (call.command and call.is_bash):
        return CommandEffect.WRITES
    effect = classify_command(call.command)
    if effect is CommandEffect.WRITES and (
        prefixes := _read_read_only_commands(context.caller_scope)
    ):
        return classify_command(call.command, prefixes)
    return effect


def _read_read_only_commands(scope: SessionScope | None) -> Sequence[str]:
    """Return `policy.read_only_commands`. Loading config starts git, so search its text first."""
    if not (scope and scope.git_directory):
        return ()
    common_directory = scope.common_directory
    source_directory = (
        common_directory.parent if common_directory.name == ".git" else scope.directory
    )
    local_config = RepositoryPaths(common_directory).local_config
    paths = (source_directory / PROJECT_CONFIG_NAME, local_config, get_user_config_path())
    if any(b"read_only_commands" in (read_bytes_if_exists(path) or b"") for path in paths):
        return scope.repository.read_snapshot().config.read_only_commands
    return ()


def parse_shell_call(call: ToolCall) -> list[SimpleCommand]:
    """Return the simple commands of `call`. One that is not bash counts as an unknown program."""
    return list_simple_commands(call.command or "" if call.is_bash else "pwsh", call.directory)


def list_written_paths(commands: Sequence[SimpleCommand]) -> list[Path]:
    targets = (target for command in commands for target in list_write_targets(command))
    return list(dict.fromkeys(target.path for target in targets))


def map_paths_to_scopes(
    context: SessionContext, paths: Sequence[Path]
) -> dict[SessionScope, list[Path]]:
    """Group `paths` by the scopes whose lease a write to them needs."""
    paths_by_scope: dict[SessionScope, list[Path]] = {}
    for path in paths:
        for index, scope in enumerate(list_containing_scopes(path, context.caller_scope)):
            # Leasing every enclosing scope would let one session in HOME serialize all the others.
            if index == 0 or scope.directory == context.session.path:
                paths_by_scope.setdefault(scope, []).append(path)
    return paths_by_scope


def list_command_scopes(
    context: SessionContext, commands: Sequence[SimpleCommand]
) -> list[SessionScope]:
    """Return the scopes that a command line may write in: by default, the one that it runs in."""
    targets = [target for command in commands for target in list_write_targets(command)]
    scopes = list(map_paths_to_scopes(context, [target.path for target in targets]))
    if scopes or (targets and all(target.is_operand for target in targets)):
        return scopes
    scope = context.caller_scope
    return [scope] if scope and not find_confining_scope(context, scope) else []
