"""Classifying a shell command. A command that is not provably read-only may write."""

import re
from collections.abc import Sequence
from enum import Enum, auto

from worktree_tools.agents.shell import read_only_programs as programs
from worktree_tools.agents.shell.syntax import (
    get_node_text,
    parse_syntax_tree,
    split_plain_command,
)


class CommandEffect(Enum):
    READS = auto()
    LEAVES_FILES = auto()  # Changes only sessions, other worktrees or remote-tracking refs.
    WRITES = auto()


_MAX_COMMAND_LENGTH = 10_000
_COMPOUND_NODE_TYPES = frozenset({"program", "list", "pipeline", "redirected_statement"})
_OPERATORS = frozenset({"&&", "||", ";", "|"})
_NON_WRITING_REDIRECT = r"[12&]?> ?/dev/null|[12]?>&[12]"
# One word in which the shell expands only `~` and globs.
_WORD = r"""(?:[\w@%+=:,./~^*?-]|'[^']*'|"(?:[^"$`\\]|\\[^\n$`"\\])*")+"""


def classify_command(command: str, read_only_prefixes: Sequence[str] = ()) -> CommandEffect:
    """Classify `command`. One that starts with the words of a `read_only_prefixes` item reads."""
    # Importing the parser is a quarter of a hook's time, and the first word decides most commands.
    first_word = re.match(r"\s*(\w+)", command)
    is_known = read_only_prefixes or (first_word and first_word[1] in programs.KNOWN_PROGRAMS)
    simple_commands = is_known and len(command) <= _MAX_COMMAND_LENGTH and _parse_command(command)
    if not simple_commands:
        return CommandEffect.WRITES
    prefixes = list(filter(None, map(str.split, read_only_prefixes)))
    writers = [
        words
        for words in simple_commands
        if not (programs.is_read_only(words) or any(words[: len(p)] == p for p in prefixes))
    ]
    if not all(map(programs.leaves_files_unchanged, writers)):
        return CommandEffect.WRITES
    return CommandEffect.LEAVES_FILES if writers else CommandEffect.READS


def _parse_command(command: str) -> list[list[str]] | None:
    """Return the words of each simple command, or None if `command` has any other syntax."""
    parts = re.split(r"&&|\|\||[;|]", command)
    plain_commands = list(filter(None, map(split_plain_command, parts)))
    if len(plain_commands) == len(parts):
        return plain_commands
    # The grammar treats these as word separators, and bash does not.
    if re.search(r"\\\n|[^\S \t\n]|\0", command):
        return None
    root = parse_syntax_tree(command)
    if root.has_error:
        return None
    commands = []
    pending_nodes = [root]
    while pending_nodes:
        node = pending_nodes.pop()
        if node.type in _COMPOUND_NODE_TYPES:
            pending_nodes += node.children
        elif node.type == "command":
            words = [get_node_text(child) for child in node.children]
            if not all(re.fullmatch(_WORD, word) for word in words):
                return None
            if any(map(_has_glob, words)) and words[0] not in programs.ALWAYS_READ_ONLY:
                return None  # It could match a file named like an option, or an output file.
            if " ".join(words).split() != get_node_text(node).split():
                return None
            commands.append([_remove_quotes(word) for word in words])
        elif node.type == "file_redirect":
            if not re.fullmatch(_NON_WRITING_REDIRECT, get_node_text(node)):
                return None
        elif node.type not in _OPERATORS:
            return None
    return commands


def _has_glob(word: str) -> bool:
    return bool(re.search(r"[*?]", re.sub(r"""'[^']*'|"[^"]*\"""", "", word)))


def _remove_quotes(word: str) -> str:
    return re.sub(r"""'([^']*)'|"([^"]*)\"""", lambda match: match[1] or match[2] or "", word)
