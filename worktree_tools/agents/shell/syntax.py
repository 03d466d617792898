"""Access to the bash grammar."""

import re

lazy import tree_sitter
lazy import tree_sitter_bash


def split_plain_command(command: str) -> list[str] | None:
    """Return the words of a command that has no shell syntax, which spares importing the parser."""
    is_plain = re.fullmatch(r" *(?!export |declare )[\w./-]+( [\w ./=:,@%+-]*)?", command)
    return command.split() if is_plain else None


def parse_syntax_tree(command: str) -> tree_sitter.Node:
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
    return parser.parse(command.encode(errors="replace")).root_node


def get_node_text(node: tree_sitter.Node) -> str:
    return (node.text or b"").decode()
