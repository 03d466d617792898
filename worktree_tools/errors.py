"""The error types that the command line reports, and their codes."""

import errno
from enum import StrEnum


class ErrorCode(StrEnum):
    """Values of `error.code` in JSON output. Packages define further codes of their own."""

    AGENT_HOOKS = "agent-hooks"
    AGENT_NO_WTT = "agent-no-wtt"
    AGENT_UNCOMMITTED = "agent-uncommitted"
    ALREADY_CHECKED_OUT = "already-checked-out"
    AMBIGUOUS_SESSION = "ambiguous-session"
    BAD_CONFIG = "bad-config"
    BAD_FORMAT = "bad-format"
    BAD_NAME = "bad-name"
    BAD_PATH = "bad-path"
    BAD_PAYLOAD = "bad-payload"
    BAD_SESSION = "bad-session"
    BAD_SETTINGS = "bad-settings"
    BAD_TITLE = "bad-title"
    BRANCH_DIRTY = "branch-dirty"
    BRANCH_EXISTS = "branch-exists"
    BRANCH_TAKEN = "branch-taken"
    CANNOT_BIND = "cannot-bind"
    CHANGED = "changed"
    CONFLICT = "conflict"
    DIRECTORY_MISSING = "folder-missing"
    DISK_FULL = "disk-full"
    FILE_HANDLES = "file-handles"
    GATE_LATE = "gate-late"
    GIT_FAILED = "git-failed"
    HOOKS_SILENT = "hooks-silent"
    INPLACE_REFUSED = "inplace-refused"
    INTERNAL = "internal"
    INTERRUPTED = "interrupted"
    NESTED_MERGE = "nested-merge"
    NO_COMMITS = "no-commits"
    NO_GIT = "no-git"
    NO_MERGE_BASE = "no-merge-base"
    NO_PORTS = "no-ports"
    NO_REPOSITORY = "no-repository"
    NO_TARGET = "no-target"
    NO_WORKTREE = "no-worktree"
    NOT_APPLICABLE = "not-applicable"
    NOT_IN_TRASH = "not-in-trash"
    NOT_READY = "not-ready"
    NOT_UTF_8 = "not-utf-8"
    NOTHING_TO_MERGE = "nothing-to-merge"
    OPERATION_IN_PROGRESS = "operation-in-progress"
    PATH_TAKEN = "path-taken"
    PERMISSION = "permission"
    POINTS_ELSEWHERE = "points-elsewhere"
    PROGRAM_MISSING = "program-missing"
    SAME_WORKTREE = "same-worktree"
    SESSION_RUNNING = "session-running"
    STATE_DAMAGED = "state-damaged"
    STATE_LOCKED = "state-locked"
    STATE_NEWER = "state-newer"
    STATE_UNUSABLE = "state-unusable"
    SYSTEM = "system"
    TARGET_DIRTY = "target-dirty"
    TARGET_MOVED = "target-moved"
    TEARDOWN_FAILED = "teardown-failed"
    TOO_LARGE = "too-large"
    TRASH_MISSING = "trash-missing"
    TRASH_UNREADABLE = "trash-unreadable"
    UNKNOWN_AGENT = "unknown-agent"
    UNKNOWN_BRANCH = "unknown-branch"
    UNKNOWN_PULL_REQUEST = "unknown-pull-request"
    UNKNOWN_SESSION = "unknown-session"
    UNKNOWN_WORKTREE = "unknown-worktree"
    UNTRUSTED = "untrusted"
    USAGE = "usage"


class WttError(Exception):
    """A refusal or failure. `message` gives the cause, and `remedy` the user's next step."""

    def __init__(self, code: StrEnum, message: str, remedy: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.remedy = remedy

    def __reduce__(self) -> tuple[type[WttError], tuple[StrEnum, str, str]]:
        return WttError, (self.code, self.message, self.remedy)  # For a worker process's result.

    def __str__(self) -> str:
        return f"{self.message}\n{self.remedy}"


class ParseError(WttError):
    """Input from a file or another program does not have the expected structure."""

    def __init__(self, message: str, remedy: str = "Correct or regenerate it.") -> None:
        super().__init__(ErrorCode.BAD_FORMAT, message, remedy)


_OS_ERRORS = {
    errno.ENOSPC: (ErrorCode.DISK_FULL, "Free some disk space"),
    errno.EDQUOT: (ErrorCode.DISK_FULL, "Free some of your disk quota"),
    errno.EMFILE: (ErrorCode.FILE_HANDLES, "Raise the limit with `ulimit -n`"),
    errno.EACCES: (ErrorCode.PERMISSION, "Check its owner and permissions"),
    errno.EPERM: (ErrorCode.PERMISSION, "Check its owner and permissions"),
    errno.EROFS: (ErrorCode.PERMISSION, "Make that path writable"),
}


def convert_exception(error: WttError | OSError) -> WttError:
    """Return an expected failure as a `WttError`. For any other, see `storage.logs`."""
    if isinstance(error, WttError):
        return error
    code, remedy = _OS_ERRORS.get(error.errno or 0, (ErrorCode.SYSTEM, "Fix the cause"))
    location = f": {error.filename}" if error.filename else ""
    message = f"{error.strerror or error}{location}"
    return WttError(code, message, f"{remedy}, then run the command again.")
