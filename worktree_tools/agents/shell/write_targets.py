"""Finding the paths that a simple command may write."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
lazy import glob

from worktree_tools.agents.shell.git_commands import (
    GitInvocation,
    parse_git_invocation,
    parse_wtt_args,
)
from worktree_tools.agents.shell.parser import UNKNOWN, SimpleCommand, resolve_operand
from worktree_tools.agents.shell.read_only_programs import is_read_only, leaves_files_unchanged
from worktree_tools.errors import WttError
lazy from worktree_tools.repository import read_repository_snapshot

_MAX_GLOB_MATCH_COUNT = 100
_SHELL_BUILTINS = (":", "[", "test", "set", "read", "exit", "wait", "break", "continue", "type")
_OPERAND_WRITERS = ("chmod", "mkdir", "mv", "rm", "rmdir", "tee", "touch", "truncate", "unlink")
_LAST_OPERAND_WRITERS = ("cp", "install", "ln", "rsync")
_OUTPUT_OPTIONS = ("-t", "--target-directory")
# The options that make a program work in another directory.
_DIRECTORY_OPTIONS = frozendict(
    bun=("--cwd",),
    cargo=("--manifest-path",),
    go=("-C",),
    make=("-C", "--directory"),
    npm=("--prefix", "-C"),
    patch=("-d", "--directory"),
    pnpm=("-C", "--dir"),
    poetry=("-C", "--directory"),
    unzip=("-d",),
    uv=("--directory", "--project"),
    yarn=("--cwd",),
)


class WriteTarget(NamedTuple):
    path: Path
    is_operand: bool  # Otherwise `path` is a directory in which the command may write anything.


def list_write_targets(command: SimpleCommand) -> list[WriteTarget]:
    program, args = command.program, command.words[1:]
    operands = _list_operands(args)
    if command.redirect_target is not None:
        is_device = command.redirect_target.startswith("/dev/")
        return [] if is_device else _resolve_operands(command.directory, [command.redirect_target])
    if not program or program in _SHELL_BUILTINS or is_read_only(command.words):
        return []
    if git := parse_git_invocation(command):
        return _list_git_targets(git)
    if wtt_args := parse_wtt_args(command):
        return _list_wtt_targets(command.directory, wtt_args)
    if program in _OPERAND_WRITERS:
        operands = operands[1:] if program == "chmod" else operands
        if program in ("mv", "rm", "unlink"):
            return _list_removed_paths(command.directory, operands)
        return _resolve_operands(command.directory, operands)
    if program in _LAST_OPERAND_WRITERS:
        output_directories = _list_option_values(
            args, () if program == "rsync" else _OUTPUT_OPTIONS
        )
        return _resolve_operands(command.directory, output_directories or operands[-1:])
    if program == "sed" or (program == "perl" and any(re.match(r"-[pn0]*i", arg) for arg in args)):
        is_in_place = any(re.match(r"-[A-Za-z0]*i|--in-place", arg) for arg in args)
        scripts = _list_option_values(args, ("-e", "-pe")) or operands[:1]
        paths = [operand for operand in operands if operand not in scripts]
        return _resolve_operands(command.directory, paths if is_in_place else [])
    directories = _list_option_values(args, _DIRECTORY_OPTIONS.get(program, ()))
    if program == "find":
        directories = [args[0]] if args and not args[0].startswith("-") else []
    targets = _resolve_operands(command.directory, directories or ["."])
    return [target._replace(is_operand=False) for target in targets]


def _list_removed_paths(directory: Path, operands: Sequence[str]) -> list[WriteTarget]:
    targets = _resolve_operands(directory, operands, follow_symlinks=False)
    # An ancestor of the working directory, such as the worktree root, may contain checkouts.
    ancestors = [
        target.path for target in targets if target.is_operand and target.path in directory.parents
    ]
    gitfiles = (
        path
        for ancestor in ancestors
        for pattern in ("*/.git", "*/*/.git")
        for path in ancestor.glob(pattern)
    )
    return targets + [WriteTarget(path.parent, is_operand=False) for path in gitfiles]


def _expand_glob(directory: Path, operand: str) -> list[str]:
    is_pattern = UNKNOWN not in operand and re.search(r"[*?]", operand)
    matches = glob.iglob(operand, root_dir=directory) if is_pattern else ()
    return list(itertools.islice(matches, _MAX_GLOB_MATCH_COUNT)) or [operand]


def _list_git_targets(git: GitInvocation) -> list[WriteTarget]:
    words = ["git", git.subcommand, *git.args]
    if is_read_only(words) or leaves_files_unchanged(words):
        return []
    targets = [
        WriteTarget(_find_work_tree(path), is_operand=False) for path in git.repository_paths
    ]
    operands = _list_operands(git.args)
    if git.subcommand in ("rm", "mv", "restore") or (
        git.subcommand == "checkout" and "--" in words
    ):
        targets += _resolve_operands(git.directory, operands)
    elif git.subcommand == "worktree" and operands[:1] in (["remove"], ["move"]):
        targets += _resolve_worktree_names(git.directory, operands[1:2])
    return targets


def _find_work_tree(path: Path) -> Path:
    """Return the work tree if `path` is the git directory of a linked worktree, or else `path`."""
    if path.parent.name == "worktrees" and (path / "gitdir").is_file():
        return (path / os.fsdecode((path / "gitdir").read_bytes().strip())).resolve().parent
    return path


def _list_wtt_targets(directory: Path, args: Sequence[str]) -> list[WriteTarget]:
    """Return the worktrees that `wtt ARGS` changes. A merge is checked, so it has no target."""
    separator_index = args.index("--") if "--" in args[1:] else len(args)
    subcommand, own_args, child_args = args[0], args[1:separator_index], args[separator_index + 1 :]
    if subcommand == "run" and "--read-only" not in own_args:
        return _resolve_worktree_names(directory, _list_option_values(own_args, ("--in",)))
    if subcommand not in ("apply", "exec", "remove", "setup", "sync", "undo"):
        return []
    if subcommand == "exec" and child_args and is_read_only(child_args):
        return []
    names = [] if subcommand == "apply" else _list_operands(own_args)
    if subcommand in ("exec", "sync") and "--all" in own_args:
        with suppress(WttError):
            names = [tree.name for tree in read_repository_snapshot(directory).user_worktrees]
    return _resolve_worktree_names(directory, names) or [WriteTarget(directory, is_operand=False)]


def _resolve_worktree_names(directory: Path, names: Sequence[str]) -> list[WriteTarget]:
    targets = []
    with suppress(WttError):
        for name in (name for name in names if UNKNOWN not in name):
            snapshot = read_repository_snapshot(directory)
            worktree = snapshot.find_worktree(str(directory / name)) or snapshot.find_worktree(name)
            targets += [WriteTarget(worktree.path, is_operand=False)] if worktree else []
    return targets


def _resolve_operands(
    directory: Path, operands: Iterable[str], *, follow_symlinks: bool = True
) -> list[WriteTarget]:
    """Resolve each operand. One whose value is unknown is assumed to be below `directory`."""
    targets = []
    for operand in (name for word in operands for name in _expand_glob(directory, word)):
        is_known = UNKNOWN not in operand
        is_link = (
            is_known and not follow_symlinks and os.path.islink(os.path.join(directory, operand))
        )
        parent, name = os.path.split(operand) if is_link else (operand, "")
        targets.append(
            WriteTarget((resolve_operand(directory, parent) or directory) / name, is_known)
        )
    return targets


def _list_operands(args: Sequence[str]) -> list[str]:
    return [arg for arg in args if arg and not arg.startswith("-")]


def _list_option_values(args: Sequence[str], options: Sequence[str]) -> list[str]:
    values = []
    for arg, next_arg in zip(args, [*args[1:], ""], strict=False):
        option, has_value, value = arg.partition("=")
        if option in options:
            values.append(value if has_value else next_arg)
    return values
