"""What the clients of all database servers have in common."""

from abc import ABC, abstractmethod

CONNECT_TIMEOUT_SECONDS = 5
# How long a statement waits for a lock that another session holds, such as a migration's.
LOCK_TIMEOUT_SECONDS = 30


class DatabaseError(Exception):
    """An operation on a server failed. The message gives the cause, and has no password."""


class Client(ABC):
    """A connection to a server. `marker` is the text that identifies a copy as ours."""

    driver_error: type[Exception]

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def measure_size(self, name: str) -> int | None:
        """Return the size of the database `name` in bytes, or None if it does not exist."""

    @abstractmethod
    def prepare_copy(self, name: str, marker: str) -> bool:
        """Lock `name` until `close`, and drop what an interrupted copy left.

        Return whether the database `name` exists.
        """

    @abstractmethod
    def create_copy(self, source_name: str | None, name: str, marker: str) -> None:
        """Create and mark the database `name`. Without `source_name` it is empty."""

    @abstractmethod
    def has_marker(self, name: str, marker: str) -> bool: ...

    @abstractmethod
    def drop_database(self, name: str) -> None:
        """Drop the database `name`. Raise rather than disconnect a session that uses it."""
