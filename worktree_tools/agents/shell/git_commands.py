"""Interpreting the `git` and `wtt` command lines that an agent runs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from worktree_tools.agents.shell.parser import SimpleCommand, resolve_operand

_VALUE_OPTIONS = ("-C", "-c", "--git-dir", "--work-tree", "--config-env", "--namespace")


class GitInvocation(NamedTuple):
    directory: Path  # After every `-C`.
    repository_paths: Sequence[Path]  # The directories that select the work tree and the index.
    config_assignments: Sequence[str]  # `KEY=VALUE`
    subcommand: str
    args: Sequence[str]


def parse_git_invocation(command: SimpleCommand) -> GitInvocation | None:
    if command.program != "git":
        return None
    directory, args, config_assignments = command.directory, list(command.words[1:]), []
    locations = {
        "--git-dir": command.variables.get("GIT_DIR"),
        "--work-tree": command.variables.get("GIT_WORK_TREE"),
    }
    while args and args[0].startswith("-"):
        option, has_value, value = args.pop(0).partition("=")
        if option in _VALUE_OPTIONS and not has_value and args:
            value = args.pop(0)
        if option == "-C":
            directory = resolve_operand(directory, value) or directory
        elif option in ("-c", "--config-env"):
            config_assignments.append(value)
        elif option in locations:
            locations[option] = value
    paths = [resolve_operand(directory, path) if path else None for path in locations.values()]
    repository_paths = list(dict.fromkeys(path or directory for path in paths))
    return GitInvocation(
        directory, repository_paths, config_assignments, "".join(args[:1]), args[1:]
    )


def parse_wtt_args(command: SimpleCommand) -> Sequence[str]:
    """Return the arguments of `wtt`, which a launcher such as `uvx` or `python -m` may start."""
    is_launcher = re.fullmatch(r"wtt|uvx?|pipx|poetry|python[\d.]*", command.program)
    for index, word in enumerate(command.words if is_launcher else ()):
        if os.path.basename(word) in ("wtt", "worktree_tools"):
            return command.words[index + 1 :]
    return ()


def may_create_worktree(command: SimpleCommand) -> bool:
    git = parse_git_invocation(command)
    is_git_add = git is not None and [git.subcommand, *git.args[:1]] == ["worktree", "add"]
    return is_git_add or "".join(parse_wtt_args(command)[:1]) in ("new", "restore", "run")


def may_switch_to(command: SimpleCommand, branch: str | None) -> bool:
    """Return whether `command` can leave HEAD on `branch`, or detached if that is None."""
    if not (git := parse_git_invocation(command)):
        is_pull_request_checkout = command.program in ("gh", "glab") and "checkout" in command.words
        return is_pull_request_checkout or command.program in ("gt", "jj")
    if git.subcommand in ("rebase", "bisect", "pull"):  # These detach HEAD, and later restore it.
        return branch is None or git.subcommand != "pull"
    is_rename = git.subcommand == "branch" and not {"-m", "-M", "--move"}.isdisjoint(git.args)
    if not (git.subcommand in ("switch", "checkout", "symbolic-ref", "stash") or is_rename):
        return False
    if branch is None:
        return git.subcommand in ("switch", "checkout") and "--" not in git.args[:-1]
    pattern = rf"(.*[/=]|-[bBcC])?{re.escape(branch)}|-|@\{{-\d+\}}|.*\x00.*"
    return any(re.fullmatch(pattern, arg) for arg in git.args)
