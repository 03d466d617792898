"""Reading a hook's JSON payload. Every access validates the type and raises `PayloadError`."""

import json
lazy from typing import Any, BinaryIO

from worktree_tools.errors import ErrorCode, WttError

MAX_PAYLOAD_BYTES = 64 << 20

type JsonObject = dict[str, Any]


class PayloadError(WttError):
    def __init__(self, reason: str) -> None:
        message = f"A hook's payload is invalid: {reason}."
        super().__init__(ErrorCode.BAD_PAYLOAD, message, "The agent continued without the hook.")


class Payload:
    """A JSON object from an agent. A key whose value is null counts as absent."""

    def __init__(self, data: object, name: str = "the payload") -> None:
        if not isinstance(data, dict):
            raise PayloadError(f"{name} is not a JSON object")
        self._data = data

    def get_value(self, key: str, value_type: type) -> Any:
        """Return the value or None. A type parameter here would import `typing`."""
        value = self._data.get(key)
        if value is None or isinstance(value, value_type):
            return value
        raise PayloadError(f"`{key}` has type {type(value).__name__}, not {value_type.__name__}")

    def replace(self, **values: object) -> Payload:
        return Payload(self._data | values)

    def is_truthy(self, key: str) -> bool:
        return bool(self._data.get(key))

    def get_string(self, *keys: str) -> str:
        """Return the first non-empty value among `keys`, or ""."""
        return next(filter(None, (self.get_value(key, str) for key in keys)), "")

    def require_string(self, *keys: str) -> str:
        if all(self._data.get(key) is None for key in keys):
            raise PayloadError(f"`{keys[0]}` is missing")
        return self.get_string(*keys)

    def require_path(self, *keys: str) -> str:
        return validate_path(self.require_string(*keys))

    def require_object(self, key: str) -> Payload:
        return Payload(self._data.get(key), f"`{key}`")


def validate_path(path: object) -> str:
    if not isinstance(path, str) or "\0" in path:
        raise PayloadError(f"{path!r:.60} is not a path")
    return path


def read_payload_data(stream: BinaryIO) -> bytes:
    """Return the input, truncated to one byte more than the limit."""
    data = stream.read(MAX_PAYLOAD_BYTES + 1)
    while stream.read(1 << 20):  # Draining the input spares the agent a broken pipe.
        pass
    return data


def parse_payload(data: bytes) -> Payload:
    if len(data) > MAX_PAYLOAD_BYTES:
        raise PayloadError("it is larger than the limit of 64 MB")
    try:
        return Payload(json.loads(data.decode(errors="surrogateescape").removeprefix("\ufeff")))
    except (ValueError, RecursionError) as error:
        raise PayloadError(f"it is not JSON ({error})") from error
