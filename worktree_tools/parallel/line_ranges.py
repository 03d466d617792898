"""Find the lines of a file that two sides have changed. pygit2 needs no repository for this."""

import os
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

# Importing pygit2 raises unless OpenSSL finds a location for CA certificates. None is read here.
_user_directory, os.environ["SSL_CERT_DIR"] = os.environ.get("SSL_CERT_DIR"), os.sep
try:
    import pygit2
finally:
    del os.environ["SSL_CERT_DIR"]
    if _user_directory is not None:
        os.environ["SSL_CERT_DIR"] = _user_directory

type LineRange = tuple[int, int]  # The first and the last line, counted from 1.


class _Hunk(NamedTuple):
    start: int  # The index of the first replaced line, or of the line after an insertion.
    end: int
    new_lines: tuple[bytes, ...]


def find_changed_lines(
    base: bytes, ours: bytes, theirs: bytes, *, conflicting: bool
) -> list[LineRange]:
    """Return the lines of `base` that either side changes, or only those where they conflict."""
    our_hunks, their_hunks = _compute_hunks(base, ours), _compute_hunks(base, theirs)
    hunks = our_hunks | their_hunks
    if conflicting:
        # Git also treats changes to adjacent lines as a conflict, but not identical changes.
        hunks = {
            *(first, second)
            for first in our_hunks - their_hunks
            for second in their_hunks - our_hunks
            if first.start <= second.end and second.start <= first.end
        } or hunks
    return _join_ranges((max(1, min(hunk.start + 1, hunk.end)), max(1, hunk.end)) for hunk in hunks)


@lru_cache(maxsize=16)
def _compute_hunks(old: bytes, new: bytes) -> set[_Hunk]:
    hunks, new_lines = set(), new.split(b"\n")
    for hunk in pygit2.Patch.create_from(old, new, context_lines=0).hunks:
        start = hunk.old_start - 1 if hunk.old_lines else hunk.old_start
        replacement = new_lines[hunk.new_start - 1 : hunk.new_start - 1 + hunk.new_lines]
        hunks.add(_Hunk(start, start + hunk.old_lines, tuple(replacement)))
    return hunks


def _join_ranges(ranges: Iterable[LineRange]) -> list[LineRange]:
    joined: list[LineRange] = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(last, joined[-1][1]))
        else:
            joined.append((first, last))
    return joined
