"""Observations that setup and the readiness check report about a worktree."""

from enum import StrEnum
from typing import NamedTuple


class FindingCode(StrEnum):
    ABSENT = "absent"
    ALREADY_PRESENT = "already-present"
    BACKED_UP = "backed-up"
    DATABASE_NOT_COPIED = "database-not-copied"
    EXPORTED = "exported"
    NOT_IGNORED = "not-ignored"
    SHARED_DATABASE = "shared-database"
    SHARED_LINK = "shared-link"
    SKIPPED = "skipped"
    TRACKED = "tracked"
    POINTS_ELSEWHERE = "points-elsewhere"
    SETUP_FAILED = "setup-failed"
    STALE = "stale"
    UNTRUSTED = "untrusted"


_BLOCKING_CODES = frozenset(
    {
        FindingCode.POINTS_ELSEWHERE,
        FindingCode.SETUP_FAILED,
        FindingCode.STALE,
        FindingCode.UNTRUSTED,
    }
)


class Finding(NamedTuple):
    code: FindingCode
    path: str | None
    key: str | None  # The config key that caused it, if any.
    message: str

    @property
    def blocks_readiness(self) -> bool:
        return self.code in _BLOCKING_CODES
