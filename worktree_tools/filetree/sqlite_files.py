"""Recognizes SQLite files, which only SQLite can copy consistently while they are in use."""

from pathlib import Path

from worktree_tools.fs import is_file, read_bytes_if_exists

SIDECAR_SUFFIXES = ("-wal", "-shm", "-journal")

_HEADER = b"SQLite format 3\0"


def is_sqlite_file(path: Path) -> bool:
    return is_file(path) and read_bytes_if_exists(path, len(_HEADER)) == _HEADER


def find_sqlite_file(directory: Path, path: str) -> str | None:
    """Return `path`, or the file whose log it is, if its name and its header are SQLite's."""
    if path.endswith(SIDECAR_SUFFIXES):
        path = path.rpartition("-")[0]
    elif not path.endswith((".db", ".db3", ".sqlite", ".sqlite3")):
        return None
    return path if is_sqlite_file(directory / path) else None
