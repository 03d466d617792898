"""Converting the exception that ends a command or a git hook into the error to print."""

from pathlib import Path

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.storage.logs import diagnose_exception
lazy from worktree_tools.agents.sandbox import format_sandbox_remedy

# The codes under which a denied write is reported, also when git or a package manager met it.
_WRITE_FAILURE_CODES = (
    ErrorCode.PERMISSION,
    ErrorCode.STATE_UNUSABLE,
    ErrorCode.GIT_FAILED,
    ErrorCode.NOT_READY,
)


def explain_failure(exception: Exception) -> WttError:
    """Return `exception` as a `WttError`, with an agent's sandbox setting if that is the remedy."""
    error = diagnose_exception(exception)
    if error.code not in _WRITE_FAILURE_CODES:
        return error
    filename = exception.filename if isinstance(exception, OSError) else None
    remedy = format_sandbox_remedy(Path(filename) if isinstance(filename, str | Path) else None)
    return WttError(error.code, error.message, remedy) if remedy else error
