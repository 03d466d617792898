"""Explicit, versioned schemas for stored JSON.

A schema names every stored key, so renaming or reordering Python fields never changes a file:

    COUNTER_CODEC = define_record(
        FailureCounter, target_commit=("commit", STRING), failure_count=("count", INTEGER)
    )
    COUNTER_FORMAT = RecordFormat(COUNTER_CODEC, version=2)
"""

import json
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from worktree_tools.errors import ErrorCode, ParseError, WttError
from worktree_tools.fs import read_bytes_if_exists, write_atomically

_VERSION_KEY = "format"


class Codec[T](NamedTuple):
    """Converts between a value and its JSON form. `decode` raises `ParseError`."""

    encode: Callable[[T], Any]
    decode: Callable[[object], T]


class RecordFormat[T](NamedTuple):
    """The format of one kind of file. A file without a version key has version 1."""

    codec: Codec[T]  # Encodes to a JSON object.
    version: int
    # Converts the JSON of an earlier version, if `codec` cannot decode that as it is.
    migrate: Callable[[Any, int], object] | None = None


def require_type[T](value: object, expected_type: type[T]) -> T:
    """Return `value`, which was parsed from JSON or TOML, if it has `expected_type`."""
    if not isinstance(value, expected_type):
        raise ParseError(f"Expected {expected_type.__name__}, found {value!r:.60}.")
    return value


def _define_scalar[T](scalar_type: type[T]) -> Codec[T]:
    return Codec(lambda value: value, lambda data: require_type(data, scalar_type))


STRING = _define_scalar(str)
INTEGER = _define_scalar(int)
BOOLEAN = _define_scalar(bool)
ANY_JSON = _define_scalar(object)
NUMBER = Codec[float](float, lambda data: data if type(data) is int else require_type(data, float))
PATH = Codec[Path](str, lambda data: Path(require_type(data, str)))


def define_optional[T](codec: Codec[T]) -> Codec[T | None]:
    return Codec(
        lambda value: None if value is None else codec.encode(value),
        lambda data: None if data is None else codec.decode(data),
    )


def define_sequence[T](codec: Codec[T]) -> Codec[Sequence[T]]:
    """Return a codec for a JSON array, which decodes to a tuple."""
    return Codec(
        lambda values: list(map(codec.encode, values)),
        lambda data: tuple(map(codec.decode, require_type(data, list))),
    )


def define_mapping[T](codec: Codec[T]) -> Codec[Mapping[str, T]]:
    return Codec(
        lambda values: {key: codec.encode(value) for key, value in values.items()},
        lambda data: {key: codec.decode(item) for key, item in require_type(data, dict).items()},
    )


def define_enum[T: StrEnum](enum_type: type[T]) -> Codec[T]:
    def decode(data: object) -> T:
        if (text := require_type(data, str)) not in enum_type:
            raise ParseError(f"{text!r:.60} is not a value of {enum_type.__name__}.")
        return enum_type(text)

    return Codec(str, decode)


def define_record[T](record_type: type[T], /, **fields: tuple[str, Codec[Any]]) -> Codec[T]:
    """Return a codec for a NamedTuple. Each argument maps an attribute to its key and codec.

    Unknown keys are ignored, and a missing key takes the attribute's default. Format 1 stored some
    records as arrays: those decode in the order of `fields`, so add new fields at the end.
    """
    keys = [key for key, _ in fields.values()]
    defaults = getattr(record_type, "_field_defaults", {})

    def encode(record: T) -> dict[str, object]:
        return {key: codec.encode(getattr(record, name)) for name, (key, codec) in fields.items()}

    def decode(data: object) -> T:
        if isinstance(data, list):
            data = dict(zip(keys, data, strict=False))
        items = require_type(data, dict)
        values = {}
        for name, (key, codec) in fields.items():
            if key in items:
                values[name] = codec.decode(items[key])
            elif name not in defaults:
                raise ParseError(f"The key {key!r} of {record_type.__name__} is missing.")
        return record_type(**values)

    return Codec(encode, decode)


def parse_json(data: bytes | str) -> object:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ParseError(f"Invalid JSON: {error}.") from error


def encode_record[T](record_format: RecordFormat[T], record: T) -> bytes:
    document = {_VERSION_KEY: record_format.version, **record_format.codec.encode(record)}
    return json.dumps(document).encode()


def save_record[T](record_format: RecordFormat[T], path: Path, record: T) -> None:
    write_atomically(path, encode_record(record_format, record))


def load_record[T](record_format: RecordFormat[T], path: Path) -> T | None:
    """Return the record at `path`, or None if the file is absent or damaged.

    Raise `WttError` for a later format version, so that the caller does not overwrite the file.
    """
    if (data := read_bytes_if_exists(path)) is None:
        return None
    try:
        document = parse_json(data)
        version = INTEGER.decode(document.get(_VERSION_KEY, 1)) if type(document) is dict else 1
        require_supported_version(path, version, record_format.version)
        if record_format.migrate and version < record_format.version:
            document = record_format.migrate(document, version)
        return record_format.codec.decode(document)
    except ParseError:
        return None


def require_supported_version(path: Path, version: int, supported_version: int) -> None:
    if version > supported_version:
        message = f"{path} was written by a newer worktree-tools (format {version})."
        raise WttError(ErrorCode.STATE_NEWER, message, "Upgrade worktree-tools.")
