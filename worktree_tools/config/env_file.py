"""Reading and editing `.env` files without disturbing their other content."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

lazy from dotenv.parser import Binding, parse_stream

from worktree_tools.fs import MAX_USER_FILE_BYTES

ENV_FILE_NAME = ".env"

_BOM = "\ufeff"
_HOME_PATTERN = r"~|\$HOME|\$\{HOME\}"
_VARIABLE_PATTERN = r"\$\{(\w+)(?:(:?[-?])([^}]*))?\}|\$(\w+)"
# What python-dotenv misreads: `KEY: value` and backquotes (Node.js, Ruby), and `declare -x`.
_DIALECT_PATTERN = r"""\s*(?:declare -x )?(\w+)(?:: +|=)(["'`]?)(\S*?)\2(?:\s+#.*)?\s*"""
# Group 1 is the text up to the end of the key. The match ends before any trailing comment.
_ASSIGNMENT_PATTERN = r"""(?sx)
    (\s* (?:export[ \t]+)? (?:'[^']+' | [^=\#\s]+))
    (?: [ \t]*= (?: [ \t]*'(?:\\'|[^'])*' | [ \t]*"(?:\\.|[^"\\])*" | .*?(?=[ \t]+\#|[\r\n]|$) ) )?
"""


class ValueEdit(NamedTuple):
    value: str  # The expanded value after the edit.
    old_part: str
    new_part: str


def parse_env_values(content: bytes) -> dict[str, str]:
    """Return the assignments, without expanding the variables in them."""
    return {b.key: b.value for b in _parse_bindings(content) if b.key and b.value is not None}


def expand_assignments(content: bytes, defaults: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return each assignment in order, with `$NAME` and `${NAME:-default}` expanded.

    A variable's value is that of an earlier assignment, or else the one in `defaults`.
    """
    scope, assignments = dict(defaults), []
    for binding in map(_reparse_dialect, _parse_bindings(content)):
        if binding.key and binding.value is not None:
            scope[binding.key] = _expand_binding(binding, scope)
            assignments.append((binding.key, scope[binding.key]))
    return assignments


def edit_assignments(
    content: bytes, edits: Mapping[int, ValueEdit], defaults: Mapping[str, str]
) -> bytes:
    """Change a part of some values, and keep all other bytes, quotes and variables.

    The keys of `edits` are indexes into the result of `expand_assignments`.
    """
    scope, lines, index = dict(defaults), [], 0
    for binding in map(_reparse_dialect, _parse_bindings(content)):
        line = binding.original.string
        if binding.key and binding.value is not None:
            if edit := edits.get(index):
                line = _edit_line(line, binding.key, edit, scope)
            scope[binding.key] = edit.value if edit else _expand_binding(binding, scope)
            index += 1
        lines.append(line)
    return os.fsencode(_BOM * content.startswith(_BOM.encode()) + "".join(lines))


def set_env_values(content: bytes, values: Mapping[str, str]) -> bytes:
    """Return `content` with `values` assigned and every other byte unchanged."""
    text = os.fsdecode(content)
    newline = "\r\n" if "\r\n" in text else "\n"
    missing_values = dict(values)
    body = ""
    for binding in _parse_bindings(content):
        line = binding.original.string
        if binding.key and binding.key in values and (match := re.match(_ASSIGNMENT_PATTERN, line)):
            line = f"{match[1]}={_quote_value(values[binding.key])}{line[match.end() :]}"
            missing_values.pop(binding.key, None)
        body += line
    if missing_values and body and not body.endswith("\n"):
        body += newline
    body += "".join(f"{k}={_quote_value(value)}{newline}" for k, value in missing_values.items())
    return os.fsencode(_BOM * text.startswith(_BOM) + body)


def append_missing_assignments(content: bytes, template: bytes) -> bytes:
    """Return `content` followed by the assignments of `template` whose keys it lacks."""
    keys = {binding.key for binding in _parse_bindings(content)}
    newline = b"\r\n" if b"\r\n" in content else b"\n"
    additions = b"".join(
        os.fsencode(binding.original.string.strip()) + newline
        for binding in _parse_bindings(template)
        if binding.key and binding.key not in keys
    )
    is_terminated = content.removeprefix(_BOM.encode())[-1:] in (b"", b"\n")
    return content + (additions if is_terminated or not additions else newline + additions)


def read_env_file(path: Path) -> bytes:
    """Return the content of `path`, or nothing unless it is a regular file of at most 1 MB."""
    is_readable = path.is_file() and path.stat().st_size <= MAX_USER_FILE_BYTES
    return path.read_bytes() if is_readable else b""


class SourceReferences:
    """Finds and relocates the paths into the checkout `source` in `.env` content."""

    def __init__(self, content: bytes, source: Path, checkouts: Iterable[Path]) -> None:
        self._content, self._source = content, source
        self._pattern = self._build_pattern(checkouts)
        bindings = _parse_bindings(content) if self._pattern else ()
        self.values = {  # The assignments that name a path in the source.
            binding.key: binding.value
            for binding in bindings
            if binding.key and binding.value and re.search(self._pattern, binding.value)
        }

    def list_relative_paths(self, key: str) -> list[str]:
        return re.findall(rf"{self._pattern}/([^:;,?]+)", self.values[key])

    def relocate(self, checkout: Path) -> bytes:
        """Return the content with `checkout` in place of the source."""

        def replace_paths(text: str) -> str:
            return re.sub(self._pattern, lambda _: str(checkout), text)

        if not self.values:
            return self._content
        new_characters = "".join(set(str(checkout)).difference(str(self._source)))
        if _quote_value(new_characters) == new_characters:  # The existing quoting suffices.
            return os.fsencode(replace_paths(os.fsdecode(self._content)))
        return set_env_values(self._content, {k: replace_paths(v) for k, v in self.values.items()})

    def _build_pattern(self, checkouts: Iterable[Path]) -> str:
        """Return a pattern for each spelling of the source in the content, or "" if it has none."""
        text, source = os.fsdecode(self._content), self._source
        if f"/{source.name}" not in text:
            return ""
        # The path may start at the home directory, or pass through a symlink as /tmp does on macOS.
        start = r"(?:(?<![\w.~}-])|(?<=:-))"
        prefix = rf"(?:{_HOME_PATTERN}|(?=/[^/]))[\w./@+-]*?"
        alias = rf"{start}(?=({prefix}/{re.escape(source.name)})(?![\w.-]))"
        spellings = {str(source)} | {
            spelling
            for spelling in re.findall(alias, text)
            if os.path.realpath(os.path.expanduser(re.sub(_HOME_PATTERN, "~", spelling)))
            == str(source)
        }
        # A worktree may be inside the source.
        nested = (str(path.relative_to(source)) for path in checkouts if source in path.parents)
        exclusions = "".join(rf"(?!/{re.escape(path)}(?![\w.-]))" for path in nested)
        return rf"{start}(?:{'|'.join(map(re.escape, spellings))})(?![\w.-]){exclusions}"


def _parse_bindings(content: bytes) -> Iterator[Binding]:
    return parse_stream(io.StringIO(os.fsdecode(content).removeprefix(_BOM), newline=""))


def _reparse_dialect(binding: Binding) -> Binding:
    is_misread = binding.error or (binding.value or "").startswith("`")
    match = is_misread and re.fullmatch(_DIALECT_PATTERN, binding.original.string)
    return binding._replace(key=match[1], value=match[3]) if match else binding


def _expand_binding(binding: Binding, scope: Mapping[str, str]) -> str:
    def expand_variable(match: re.Match[str]) -> str:
        if match[4]:  # An undefined `$word` is more likely a part of a password.
            return match[0] if is_single_quoted else scope.get(match[4], match[0])
        return scope.get(match[1]) or (match[3] if match[2] in ("-", ":-") else "")

    if "$" not in (value := binding.value or ""):
        return value
    is_single_quoted = binding.original.string.partition("=")[2].lstrip().startswith("'")
    return re.sub(_VARIABLE_PATTERN, expand_variable, value)


def _edit_line(line: str, key: str, edit: ValueEdit, scope: Mapping[str, str]) -> str:
    """Return the smallest change of the assignment `line` that expands to `edit.value`."""
    start = len(re.split("[=:]", line)[0]) + 1
    is_quoted = line[start:].lstrip().startswith(("'", '"'))
    candidates = [line]
    if is_quoted or _quote_value(edit.new_part) == edit.new_part:
        # The old part is literal text or the value of a variable. If empty, it matches everywhere.
        for pattern in (re.escape(edit.old_part), _VARIABLE_PATTERN):
            matches = reversed(list(re.compile(pattern).finditer(line, start)))
            candidates += [line[: m.start()] + edit.new_part + line[m.end() :] for m in matches]
    for candidate in candidates:
        if expand_assignments(os.fsencode(candidate), scope) == [(key, edit.value)]:
            return candidate
    return os.fsdecode(set_env_values(os.fsencode(line), {key: edit.value}))


def _quote_value(value: str) -> str:
    if re.fullmatch(r"[\w@%+=:,./-]*", value):
        return value
    if "'" not in value and "\n" not in value:
        return f"'{value}'"
    # A shell that sources the file must not run a command substitution in a branch name.
    return '"' + re.sub(r'(["\\`]|\$(?=\())', r"\\\1", value).replace("\n", "\\n") + '"'
