"""The merge queue on disk. A caller's ticket is valid while the caller holds a lock on it.

Tickets, results and states are plain files, so that merges work with a locked or damaged database.
"""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from worktree_tools.config.settings import MergeStrategy
from worktree_tools.errors import WttError
from worktree_tools.fs import acquire_lock, is_locked, list_directory, path_exists, try_lock
from worktree_tools.merge.results import (
    CHECK_FAILURE_CODEC,
    MERGE_RESULT_CODEC,
    CheckFailure,
    MergeReason,
    MergeResult,
    serialize_merge_result,
)
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
from worktree_tools.storage.journal import EventKind, record_event
from worktree_tools.storage.records import BOOLEAN, INTEGER, PATH, STRING, RecordFormat
lazy from worktree_tools.merge.refusals import build_refusal


class MergeRequest(NamedTuple):
    """One branch of a ticket."""

    number: int  # Its index in the ticket.
    branch: str
    tip: str
    caller_path: Path
    identity: Mapping[str, str]  # The caller's GIT_AUTHOR_* and GIT_COMMITTER_* variables.
    is_dry_run: bool
    is_detached: bool
    session_id: str | None
    ticket: str = ""  # Assigned by `QueueStore.enqueue_requests`.
    environment_key: str = ""  # Only requests with equal keys share a batch.
    strategy: MergeStrategy = MergeStrategy.MERGE
    message: str | None = None
    base_number: int | None = None  # The request in this ticket for the branch's unmerged base.
    fork_point: str | None = None  # The `excluded_commit` of its `ForkPoint`.
    keeps_worktree: bool = False

    @property
    def age_seconds(self) -> float:
        return time.time() - int(self.ticket.partition("-")[0]) / 1e9


class Predecessor(NamedTuple):
    """A branch that was merged while a request waited, as the range `parent`..`commit`."""

    branch: str
    parent: str
    commit: str
    replaced_tip: str | None = None  # Its tip, if it was squashed or rebased.


class RequestState(NamedTuple):
    """What the leader knows about a pending request, for its caller and for the next leader."""

    subject: str = ""  # The last merge that was checked with it.
    predecessors: Sequence[Predecessor] = ()
    failures: Mapping[str, CheckFailure] = frozendict()  # Of the batches that it was in.


class _Ticket(NamedTuple):
    requests: Sequence[MergeRequest]


_OPTIONAL_STRING = records.define_optional(STRING)
MERGE_REQUEST_CODEC = records.define_record(
    MergeRequest,
    number=("number", INTEGER),
    branch=("branch", STRING),
    tip=("tip", STRING),
    caller_path=("path", PATH),
    identity=("identity", records.define_mapping(STRING)),
    is_dry_run=("dry_run", BOOLEAN),
    is_detached=("detached", BOOLEAN),
    session_id=("session", _OPTIONAL_STRING),
    ticket=("ticket", STRING),
    environment_key=("environment", STRING),
    strategy=("strategy", records.define_enum(MergeStrategy)),
    message=("message", _OPTIONAL_STRING),
    base_number=("base", records.define_optional(INTEGER)),
    fork_point=("fork_point", _OPTIONAL_STRING),
    keeps_worktree=("keep", BOOLEAN),
)
_TICKET_CODEC = records.define_record(
    _Ticket, requests=("requests", records.define_sequence(MERGE_REQUEST_CODEC))
)
_PREDECESSOR_CODEC = records.define_record(
    Predecessor,
    branch=("branch", STRING),
    parent=("parent", STRING),
    commit=("commit", STRING),
    replaced_tip=("replaced_tip", _OPTIONAL_STRING),
)
_STATE_CODEC = records.define_record(
    RequestState,
    subject=("subject", STRING),
    predecessors=("predecessors", records.define_sequence(_PREDECESSOR_CODEC)),
    failures=("failures", records.define_mapping(CHECK_FAILURE_CODEC)),
)
_TICKET_FORMAT = RecordFormat(_TICKET_CODEC, version=2)
_RESULT_FORMAT = RecordFormat(MERGE_RESULT_CODEC, version=2)
_STATE_FORMAT = RecordFormat(_STATE_CODEC, version=2)


class QueueStore:
    def __init__(self, snapshot: RepositorySnapshot) -> None:
        self._repository, self._directory = snapshot.repository, snapshot.paths.queue_directory

    @contextmanager
    def enqueue_requests(self, requests: Sequence[MergeRequest]) -> Iterator[tuple[str, int]]:
        """Create a ticket. Yield its name and its locked descriptor, which a child may inherit."""
        with ExitStack() as stack:
            # Without this lock a ticket could appear ahead of a batch that is being checked.
            with acquire_lock(self._directory / ".joining"):
                ticket = f"{time.time_ns():020}-{os.urandom(3).hex()}"
                temporary_path = self._directory / ".draft"
                temporary_path.unlink(missing_ok=True)
                file = stack.enter_context(temporary_path.open("xb"))
                try_lock(file.fileno(), wait=True)
                queued = _Ticket([request._replace(ticket=ticket) for request in requests])
                file.write(records.encode_record(_TICKET_FORMAT, queued))
                file.flush()
                temporary_path.rename(self._directory / ticket)  # Never seen unlocked or partial.
            yield ticket, file.fileno()

    def announce_caller(self) -> AbstractContextManager[bool]:
        """Make a leader that is gathering a batch wait until the block ends."""
        return acquire_lock(self._directory / ".arriving", shared=True)

    def is_caller_arriving(self) -> bool:
        with acquire_lock(self._directory / ".arriving", wait=False) as is_acquired:
            return not is_acquired

    def delete_ticket(self, ticket: str) -> None:
        for path in (self._directory / ticket, *self._directory.glob(f"{ticket}.*")):
            path.unlink(missing_ok=True)

    def is_ticket_held(self, ticket: str) -> bool:
        return is_locked(self._directory / ticket)

    def get_modification_time_ns(self) -> int:
        """Return when a file of the queue was last created or deleted."""
        return self._directory.stat().st_mtime_ns

    def read_requests(self, ticket: str) -> Sequence[MergeRequest]:
        record = records.load_record(_TICKET_FORMAT, self._directory / ticket)
        return record.requests if record else ()

    def list_pending_requests(self, ticket: str) -> list[MergeRequest]:
        requests = self.read_requests(ticket)
        return [r for r in requests if not path_exists(self._get_path(r, "answer"))]

    def list_queued_requests(self, environment_key: str | None = None) -> list[MergeRequest]:
        """Return the pending requests of running callers in queue order, without dry runs."""
        queued = []
        for ticket in self._list_tickets():
            pending = self.list_pending_requests(ticket)
            # The lock is tested last, because a caller that exits deletes its results.
            if self.is_ticket_held(ticket):
                queued += [request for request in pending if not request.is_dry_run]
        return [request for request in queued if environment_key in (None, request.environment_key)]

    def delete_abandoned_tickets(self) -> list[MergeRequest]:
        """Delete the tickets of callers that have exited, and return their pending requests."""
        abandoned = []
        for ticket in self._list_tickets():
            if not self.is_ticket_held(ticket):
                abandoned += self.list_pending_requests(ticket)
                self.delete_ticket(ticket)
        return abandoned

    def find_unmerged_base(self, request: MergeRequest) -> MergeRequest | None:
        """Return the request that `request` is stacked on, if it is pending or was refused."""
        for base in self.read_requests(request.ticket):
            if base.number == request.base_number:
                result = self.read_result(base)
                if not result or result.reason not in (None, MergeReason.NOTHING_TO_MERGE):
                    return base
        return None

    def read_state(self, request: MergeRequest) -> RequestState:
        return (
            records.load_record(_STATE_FORMAT, self._get_path(request, "state")) or RequestState()
        )

    def update_state(self, request: MergeRequest, **fields: Any) -> None:
        state = self.read_state(request)._replace(**fields)
        records.save_record(_STATE_FORMAT, self._get_path(request, "state"), state)

    def read_result(self, request: MergeRequest) -> MergeResult | None:
        return records.load_record(_RESULT_FORMAT, self._get_path(request, "answer"))

    def publish_result(self, request: MergeRequest, result: MergeResult) -> None:
        """Pass `result` to the caller and to the journal, unless a killed leader has done so."""
        if not self.read_result(request):
            self.log_result(request, result)
            records.save_record(_RESULT_FORMAT, self._get_path(request, "answer"), result)

    def refuse_request(self, request: MergeRequest, cause: WttError | OSError) -> None:
        self.publish_result(request, build_refusal(request.branch, cause))

    def log_result(self, request: MergeRequest, result: MergeResult) -> None:
        details = serialize_merge_result(result)
        if request.is_detached:
            details |= {"detached": True, "session": request.session_id}
        elif request.is_dry_run:
            return
        kind = EventKind.REFUSAL if result.reason else EventKind.MERGE
        record_event(self._repository.database, kind, request.caller_path, details)

    def _get_path(self, request: MergeRequest, suffix: str) -> Path:
        return self._directory / f"{request.ticket}.{request.number}.{suffix}"

    def _list_tickets(self) -> list[str]:
        return sorted({name.partition(".")[0] for name in list_directory(self._directory)} - {""})


def get_queue_positions(snapshot: RepositorySnapshot) -> dict[str, int]:
    """Return the position of each queued branch, starting at 1."""
    numbered = list(enumerate(QueueStore(snapshot).list_queued_requests(), 1))
    return {request.branch: position for position, request in reversed(numbered)}
