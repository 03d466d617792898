"""Stat signatures: packed bytes that change whenever a file does."""

import os
import struct
import time
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

SIGNATURE_FORMAT = struct.Struct("<QIqdq")
UNKNOWN_SIGNATURE = bytes(SIGNATURE_FORMAT.size)  # Differs from every real signature.

_get_stat_fields = attrgetter("st_ino", "st_mode", "st_size", "st_mtime", "st_ctime_ns")
_CLOCK_LAG_NS = 12_000_000  # File timestamps come from a clock that may lag by 10 ms.
_SECOND_NS = 1_000_000_000


class SignatureFields(NamedTuple):
    inode: int
    mode: int
    size: int
    mtime: float
    ctime_ns: int


def pack_signature(status: os.stat_result) -> bytes:
    return SIGNATURE_FORMAT.pack(*_get_stat_fields(status))


def unpack_signature(signature: bytes) -> SignatureFields:
    inode, mode, size, mtime, ctime_ns = SIGNATURE_FORMAT.unpack(signature)
    return SignatureFields(inode=inode, mode=mode, size=size, mtime=mtime, ctime_ns=ctime_ns)


def pack_stable_signature(status: os.stat_result, read_time_ns: int) -> bytes:
    """Pack a status read after `read_time_ns`, with ctime 0 if a later write could keep it."""
    has_subsecond_timestamps = status.st_ctime_ns % _SECOND_NS != 0
    margin_ns = _CLOCK_LAG_NS if has_subsecond_timestamps else 2 * _SECOND_NS
    if read_time_ns - margin_ns <= status.st_ctime_ns <= time.time_ns() + margin_ns:
        return SIGNATURE_FORMAT.pack(*_get_stat_fields(status)[:-1], 0)
    return pack_signature(status)


def read_file_signature(path: Path) -> str | None:
    """Return a hex signature: "" if `path` is absent, None if its last change is too recent."""
    read_time_ns = time.time_ns()
    try:
        status = path.stat()
    except OSError:
        return ""
    signature = pack_signature(status)
    return signature.hex() if pack_stable_signature(status, read_time_ns) == signature else None


def read_signatures(names: Iterable[str | bytes], directory_fd: int) -> bytes | None:
    """Return the concatenated signatures of the entries, or None if one is absent."""
    lstat, pack = os.lstat, SIGNATURE_FORMAT.pack
    try:
        return b"".join([pack(*_get_stat_fields(lstat(n, dir_fd=directory_fd))) for n in names])
    except FileNotFoundError:
        return None
