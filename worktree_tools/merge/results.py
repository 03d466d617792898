"""The options and outcomes of checks and merges, with their stored and JSON forms."""

from enum import StrEnum
from typing import NamedTuple

from worktree_tools.config.settings import MergeStrategy
from worktree_tools.storage.records import (
    BOOLEAN,
    STRING,
    define_enum,
    define_optional,
    define_record,
)


class MergeReason(StrEnum):
    """The cause of a refusal."""

    CONFLICT = "conflict"
    CHECKS_FAILED = "checks-failed"
    TARGET_DIRTY = "target-dirty"
    BRANCH_DIRTY = "branch-dirty"
    UNTRUSTED = "untrusted"
    NOT_READY = "not-ready"
    OPERATION_IN_PROGRESS = "operation-in-progress"
    NOTHING_TO_MERGE = "nothing-to-merge"
    BASE_UNMERGED = "base-unmerged"


class MergeOptions(NamedTuple):
    dry_run: bool = False
    leaves_worktree: bool = False  # Change to the main checkout before the cleanup.
    strategy: MergeStrategy | None = None  # None means `merge.strategy`.
    message: str | None = None  # Replaces the generated commit message.
    keeps_worktree: bool = False
    is_detached: bool = False


DEFAULT_OPTIONS = MergeOptions()


class MergeResult(NamedTuple):
    branch: str
    merged: bool = False
    reason: MergeReason | None = None  # Also None for a dry run that passed.
    commit: str | None = None
    cached: bool = False  # The tree had passed before, so no check ran.
    message: str = ""
    pushed: bool | None = None  # None if no push was configured.
    target_failing: bool = False  # The target fails in the same way without the branch.
    log_path: str | None = None  # The full output of the check that failed.


class CheckFailure(NamedTuple):
    reason: MergeReason
    cause: str  # A clause that "on SUBJECT" can follow.
    detail: str  # The end of the output, or the remedy.
    log_path: str | None = None
    command: str | None = None  # The check that failed. None if the setup did.

    @property
    def step(self) -> tuple[MergeReason, str | None]:
        return self.reason, self.command

    def format_message(self, subject: str) -> str:
        log_line = self.log_path and f"Full output: {self.log_path}"
        return "\n".join(filter(None, (f"{self.cause} on {subject}.", self.detail, log_line)))


MERGE_RESULT_CODEC = define_record(
    MergeResult,
    branch=("branch", STRING),
    merged=("merged", BOOLEAN),
    reason=("reason", define_optional(define_enum(MergeReason))),
    commit=("commit", define_optional(STRING)),
    cached=("cached", BOOLEAN),
    message=("message", STRING),
    pushed=("pushed", define_optional(BOOLEAN)),
    target_failing=("target_failing", BOOLEAN),
    log_path=("log", define_optional(STRING)),
)
CHECK_FAILURE_CODEC = define_record(
    CheckFailure,
    reason=("reason", define_enum(MergeReason)),
    cause=("cause", STRING),
    detail=("detail", STRING),
    log_path=("log", define_optional(STRING)),
    command=("command", define_optional(STRING)),
)


def serialize_merge_result(result: MergeResult) -> dict[str, object]:
    """Return the object that represents `result` in `--json` output and in the journal."""
    return dict(MERGE_RESULT_CODEC.encode(result))
