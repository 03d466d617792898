"""A cache for results that are determined by git object ids."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress

from worktree_tools.errors import WttError
from worktree_tools.storage.database import Database
from worktree_tools.storage.records import ANY_JSON, Codec, parse_json

_EXPIRY_SECONDS = 30 * 86400


class ResultCache[T]:
    """The entries of one `namespace`. An unusable database or entry is a cache miss."""

    def __init__(self, database: Database, namespace: str, codec: Codec[T]) -> None:
        self._database, self._namespace, self._codec = database, namespace, codec

    def get(self, key: str) -> T | None:
        return self._select_entries("AND key = ?", key).get(key)

    def get_all(self) -> dict[str, T]:
        return self._select_entries("")

    def put(self, key: str, value: T) -> None:
        self.put_all({key: value})

    def put_all(self, entries: Mapping[str, T]) -> None:
        if not entries:
            return
        database, now = self._database, time.time()
        with suppress(WttError), database.begin_transaction():
            database.execute("DELETE FROM cached_results WHERE time < ?", (now - _EXPIRY_SECONDS,))
            for key, value in entries.items():
                row = (self._namespace, key, json.dumps(self._codec.encode(value)), now)
                database.execute("REPLACE INTO cached_results VALUES (?, ?, ?, ?)", row)

    def _select_entries(self, condition: str, *parameters: str) -> dict[str, T]:
        query = f"SELECT key, value FROM cached_results WHERE namespace = ? {condition}"
        entries = {}
        with suppress(WttError):
            for key, text in self._database.execute(query, (self._namespace, *parameters)):
                with suppress(WttError):
                    entries[key] = self._codec.decode(parse_json(text))
        return entries


class FingerprintCache[T]:
    """One entry for each subject, which is valid while the fingerprint of its inputs is equal."""

    def __init__(self, database: Database, namespace: str, codec: Codec[T]) -> None:
        self._cache, self._codec = ResultCache(database, namespace, ANY_JSON), codec

    def get_all(self, fingerprints: Mapping[str, str]) -> dict[str, T]:
        """Return the valid entries. `fingerprints` has the present one of each subject."""
        entries, values = self._cache.get_all(), {}
        for subject, fingerprint in fingerprints.items():
            entry = entries.get(ascii(subject))
            if isinstance(entry, dict) and entry.get("fingerprint") == fingerprint:
                with suppress(WttError):
                    values[subject] = self._codec.decode(entry.get("value"))
        return values

    def put_all(self, fingerprints: Mapping[str, str], values: Mapping[str, T]) -> None:
        self._cache.put_all(
            {
                ascii(subject): {
                    "fingerprint": fingerprints[subject],
                    "value": self._codec.encode(value),
                }
                for subject, value in values.items()
            }
        )
