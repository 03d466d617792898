"""Detecting tool calls that would disable the merge gate or approve a change to it."""

import re
from collections.abc import Iterable
from pathlib import Path

from worktree_tools.agents.sessions import SessionScope
from worktree_tools.storage.paths import get_user_config_path
lazy from worktree_tools.agents.shell.git_commands import parse_git_invocation, parse_wtt_args
lazy from worktree_tools.agents.shell.parser import UNKNOWN, SimpleCommand
lazy from worktree_tools.agents.shell.read_only_programs import is_read_only

_DISABLES_CHECKS = "would turn off the project's merge checks"
_APPROVES_CONFIG = "would approve the project's configuration"
_HOOK_CONFIG_PATTERN = r"(?i)\b(core\.hookspath|hook\.|include\.path)"


def find_gate_bypass(command: SimpleCommand) -> str | None:
    """Return a clause that says how `command` affects the gate, or None if it does not."""
    # The final, empty command counts, because some agents keep exported variables.
    if command.words and is_read_only(command.words):
        return None
    variables = command.variables
    skipped_ids = variables.get("SKIP", "").replace(" ", "").split(",")
    is_git_skipped = command.program == "git" and UNKNOWN in variables.get("SKIP", "")
    if variables.get("WTT_SKIP") or "merge-checks" in skipped_ids or is_git_skipped:
        return _DISABLES_CHECKS
    config_texts = [value for name, value in variables.items() if name.startswith("GIT_CONFIG_")]
    if git := parse_git_invocation(command):
        config_texts += [assignment.partition("=")[0] for assignment in git.config_assignments]
        operands = [arg for arg in git.args if not arg.startswith("-")]
        is_query = len(operands) == 1 and not any(arg.startswith("--unset") for arg in git.args)
        config_texts += operands if git.subcommand == "config" and not is_query else []
    if any(re.search(_HOOK_CONFIG_PATTERN, text) for text in config_texts):
        return _DISABLES_CHECKS
    if command.program in ("pre-commit", "prek") and "uninstall" in command.words[1:2]:
        return _DISABLES_CHECKS
    wtt_args = parse_wtt_args(command)
    if not wtt_args or wtt_args[-1] in ("-h", "--help"):
        return None
    approvals = dict.fromkeys(("trust", "init", "install"), _APPROVES_CONFIG)
    return {**approvals, "uninstall": _DISABLES_CHECKS}.get(wtt_args[0])


def find_gate_bypass_in_text(command: str) -> str | None:
    """Apply the rules of `find_gate_bypass` roughly to a command that is not bash."""
    pattern = r"(?i)WTT_SKIP|SKIP\b.*merge-checks|core\.hookspath|\bwtt (trust|init|(un)?install)\b"
    return _DISABLES_CHECKS if re.search(pattern, command) else None


def list_gate_paths(scope: SessionScope | None) -> list[Path]:
    """Return the paths that store the gate's hooks, its approval, or config that needs none."""
    paths = [get_user_config_path().parent]
    if scope and scope.git_directory:
        hook_names = ("reference-transaction", "prepare-commit-msg", "pre-rebase", "update")
        names = ("config", *(f"hooks/{name}" for name in hook_names))
        paths += [scope.store.state_directory, *map(scope.common_directory.joinpath, names)]
    return paths


def find_gate_file_write(scope: SessionScope | None, paths: Iterable[Path]) -> str | None:
    """Return a clause that says how a write to `paths` affects the gate, or None."""
    gate_paths = list_gate_paths(scope)
    if any(path.is_relative_to(gate_path) for path in paths for gate_path in gate_paths):
        return "would change the files that control the project's merge checks"
    return None
