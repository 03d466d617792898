"""The parse boundary for other tools' files. A wrong syntax or type raises `ParseError`."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
lazy import tomllib

from worktree_tools.errors import ParseError
from worktree_tools.fs import StrPath, is_file, read_bytes_if_exists

READ_ERRORS = (ParseError, OSError)


class Table:
    """A JSON object or TOML table. An absent or null value reads as the empty value of its type."""

    __slots__ = ("values",)

    def __init__(self, values: object = None, key: str = "the document") -> None:
        self.values: dict[str, object] = _require_type(values, dict, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str) -> object:
        return self.values.get(key)

    def get_string(self, key: str) -> str:
        return _require_type(self.values.get(key), str, key)

    def get_list(self, key: str) -> list[object]:
        return _require_type(self.values.get(key), list, key)

    def get_strings(self, key: str) -> list[str]:
        return [_require_type(item, str, key) for item in self.get_list(key)]

    def get_table(self, key: str, *nested_keys: str) -> Table:
        table = Table(self.values.get(key), key)
        return table.get_table(*nested_keys) if nested_keys else table

    def get_string_map(self, key: str) -> dict[str, str]:
        table = self.get_table(key)
        return {name: table.get_string(name) for name in table}


def read_bytes(path: StrPath, max_bytes: int = -1) -> bytes:
    """Return the content of `path`, which is empty unless it is a readable regular file.

    Reading a named pipe would block. The manager reports an unreadable manifest.
    """
    with suppress(PermissionError):
        if is_file(path):
            return read_bytes_if_exists(path, max_bytes) or b""
    return b""


def read_text(path: StrPath) -> str:
    """Return the text of `path` without a byte-order mark or carriage returns."""
    return read_bytes(path).decode("utf-8-sig", "replace").replace("\r\n", "\n")


@lru_cache(maxsize=16)
def parse_json(text: str) -> Table:
    return _parse_document(json.loads, text) if text else Table()


@lru_cache(maxsize=16)  # A manifest is read for several questions in one process.
def parse_toml(text: str) -> Table:
    return _parse_document(tomllib.loads, text) if text else Table()


def call_or_default[T](read: Callable[[], T], create_default: Callable[[], T]) -> T:
    """Return `read()`, or a default for a damaged file, which its manager reports."""
    try:
        return read()
    except READ_ERRORS:
        return create_default()


def _parse_document(parse: Callable[[str], object], text: str) -> Table:
    try:
        return Table(parse(text))
    except (ValueError, RecursionError) as error:
        raise ParseError(str(error)) from error


def _require_type[T](value: object, expected_type: type[T], key: str) -> T:
    if isinstance(value, expected_type):
        return value
    if value is None:
        return expected_type()
    raise ParseError(f"{key} has type {type(value).__name__}, expected {expected_type.__name__}")
