"""Listing the simple commands in a command line, each with the directory that it runs in.

The analysis follows `cd`, variables, wrappers and `sh -c`. It runs nothing, and assumes that every
branch of a conditional is taken.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

lazy import tree_sitter

from worktree_tools.agents.shell.syntax import (
    get_node_text,
    parse_syntax_tree,
    split_plain_command,
)
from worktree_tools.errors import WttError
lazy from worktree_tools.repository import read_repository_snapshot

UNKNOWN = "\0"  # Replaces each expansion whose value is not known.

_MAX_NESTING_DEPTH = 8
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_SUBSHELL_NODE_TYPES = ("subshell", "command_substitution", "process_substitution")
# Programs that run their operands as a command, with their options that take a value.
_WRAPPERS = frozendict(
    builtin=(),
    command=(),
    env=("-u", "--unset", "-C", "--chdir"),
    exec=("-a",),
    nice=("-n",),
    nohup=(),
    sudo=("-u", "-g"),
    time=(),
    timeout=("-k", "-s"),
    xargs=("-I", "-n", "-P", "-L", "-d"),
)


class SimpleCommand(NamedTuple):
    """A program with its arguments, or an assignment or an output redirection alone."""

    directory: Path
    words: Sequence[str] = ()
    variables: Mapping[str, str] = frozendict()  # Those that the command line has assigned.
    redirect_target: str | None = None

    @property
    def program(self) -> str:
        return os.path.basename(self.words[0]) if self.words else ""


class _Shell:
    """The state of one shell process."""

    def __init__(self, directory: Path, variables: Mapping[str, str], depth: int = 0) -> None:
        self.directory = self.previous_directory = directory
        self.variables = dict(variables)
        self.depth = depth


def list_simple_commands(command: str, directory: Path) -> list[SimpleCommand]:
    """Return the simple commands in order. The last is empty, and has the shell's final state."""
    shell = _Shell(directory, {})
    commands = list(_iterate_commands(command, shell))
    return [*commands, SimpleCommand(shell.directory, variables=shell.variables)]


def resolve_operand(directory: Path, operand: str) -> Path | None:
    """Return the path that `operand` names, or its nearest known ancestor, or None."""
    if UNKNOWN in operand and not (operand := os.path.dirname(operand.partition(UNKNOWN)[0])):
        return None
    return Path(os.path.realpath(directory / operand))


def _iterate_commands(command: str, initial_shell: _Shell) -> Iterator[SimpleCommand]:
    if words := split_plain_command(command):
        yield from _evaluate_command(words, {}, initial_shell)
        return
    # A long `&&` list nests too deeply for recursion.
    stack = [(parse_syntax_tree(command), initial_shell)]
    while stack:
        node, shell = stack.pop()
        children = node.named_children
        if node.type in _SUBSHELL_NODE_TYPES:
            shell = _Shell(shell.directory, shell.variables, shell.depth)
        elif node.type == "variable_assignment":
            shell.variables |= _expand_assignments([node], shell)
        elif node.type == "for_statement" and children:
            shell.variables[get_node_text(children[0])] = UNKNOWN
        elif node.type == "file_redirect":
            target = node.child_by_field_name("destination")
            if target and re.match(r"[\d&]*>(?!&[\d-])", get_node_text(node)):
                yield SimpleCommand(shell.directory, redirect_target=_expand_word(target, shell))
        elif node.type == "command":
            assignments = [child for child in children if child.type == "variable_assignment"]
            word_nodes = [
                *node.children_by_field_name("name"),
                *node.children_by_field_name("argument"),
            ]
            words = [_expand_word(word_node, shell) for word_node in word_nodes]
            yield from _evaluate_command(words, _expand_assignments(assignments, shell), shell)
            children = [child for child in children if child not in assignments]
        stack += [(child, shell) for child in reversed(children)]


def _evaluate_command(
    words: list[str], assignments: Mapping[str, str], shell: _Shell
) -> Iterator[SimpleCommand]:
    variables = {**shell.variables, **assignments}
    command = _remove_wrappers(SimpleCommand(shell.directory, words, variables))
    args = command.words[1:]
    script_option = next((arg for arg in args[:-1] if re.fullmatch(r"-[a-z]*c", arg)), None)
    if command.program in _SHELLS and script_option and shell.depth < _MAX_NESTING_DEPTH:
        script = args[args.index(script_option) + 1].replace(UNKNOWN, "$(:)")
        yield from _iterate_commands(
            script, _Shell(command.directory, command.variables, shell.depth + 1)
        )
    elif command.program == "eval" and shell.depth < _MAX_NESTING_DEPTH:
        script = " ".join(args).replace(UNKNOWN, "$(:)")
        yield from _iterate_commands(
            script, _Shell(command.directory, command.variables, shell.depth + 1)
        )
    elif command.program in ("cd", "pushd", "popd"):
        _change_directory(command, shell)
    else:
        yield command


def _change_directory(command: SimpleCommand, shell: _Shell) -> None:
    operands = (arg for arg in command.words[1:] if not re.fullmatch(r"-[-LPe]+", arg))
    operand = next(operands, os.path.expanduser("~") if command.program == "cd" else "-")
    directory = resolve_operand(shell.directory, operand)
    directory = shell.previous_directory if operand == "-" else directory
    if directory and directory.is_dir():  # After a failed `cd`, the shell stays where it is.
        shell.previous_directory, shell.directory = shell.directory, directory


def _remove_wrappers(command: SimpleCommand) -> SimpleCommand:
    directory, words, variables = command.directory, list(command.words), dict(command.variables)
    while (
        len(words) > 1 and words[0] != "-" and (wrapper := os.path.basename(words[0])) in _WRAPPERS
    ):
        if words[:2] == ["command", "-v"]:
            return command._replace(words=["which", *words[2:]])
        del words[0]
        while words and re.match(r"-|\w+=|[\d.]+[smhd]?$", words[0]):
            name, has_value, value = words.pop(0).partition("=")
            if not has_value and name in _WRAPPERS[wrapper] and words:
                value = words.pop(0)
            if wrapper == "env" and name in ("-C", "--chdir"):
                directory = resolve_operand(directory, value) or directory
            elif has_value and name.isidentifier():
                variables[name] = value
        words += [UNKNOWN] if wrapper == "xargs" else []
    return SimpleCommand(directory, words, variables)


def _expand_assignments(nodes: Sequence[tree_sitter.Node], shell: _Shell) -> dict[str, str]:
    assignments = {}
    for node in nodes:
        value = node.child_by_field_name("value")
        assignments[get_node_text(node.children[0])] = _expand_word(value, shell) if value else ""
    return assignments


def _expand_word(node: tree_sitter.Node, shell: _Shell) -> str:
    text = get_node_text(node).replace(UNKNOWN, "")
    match node.type:
        case "word" | "number":
            text = re.sub(r"\\(.)", r"\1", text)
            is_word_start = not (
                node.parent and node.parent.type == "concatenation" and node.prev_sibling
            )
            return os.path.expanduser(text) if is_word_start else text
        case "raw_string":
            return text[1:-1]
        case "string_content":
            return re.sub(r'\\([$`"\\])', r"\1", text)
        case "string" | "concatenation" | "command_name":
            # The grammar leaves the line breaks in a string outside its content nodes.
            parts, row = [], node.start_point.row
            for child in node.named_children:
                parts += ["\n" * (child.start_point.row - row), _expand_word(child, shell)]
                row = child.end_point.row
            return "".join(parts)
        case "simple_expansion" | "expansion":
            variables = {**os.environ, "PWD": str(shell.directory), **shell.variables}
            return variables.get(text.strip("${} "), UNKNOWN)
        case "command_substitution":
            return _predict_output(re.sub("[\"']", "", text.strip("$()` ")).split(), shell)
    return UNKNOWN


def _predict_output(words: list[str], shell: _Shell) -> str:
    match words:
        case ["pwd"]:
            return str(shell.directory)
        case ["wtt", "path", name]:
            with suppress(WttError):
                return str(read_repository_snapshot(shell.directory).resolve_worktree(name).path)
    return UNKNOWN
