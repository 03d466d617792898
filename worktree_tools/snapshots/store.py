"""The checkpoints of one worktree, stored in its git directory so that they follow it.

File content is stored byte for byte under its SHA-256, without git's filters. Commits and staged
blobs stay in the object database, where refs named after the day of creation protect them from gc.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
lazy import hashlib

from worktree_tools.fs import list_directory, path_exists, write_atomically
from worktree_tools.git.index_state import StagedEntry, write_blob_tree
from worktree_tools.git.refs import HeadState, delete_ref, list_refs, update_ref
from worktree_tools.git.runner import Git
from worktree_tools.storage.paths import CHECKPOINT_REF_PREFIX, WorktreePaths
from worktree_tools.storage.records import (
    INTEGER,
    NUMBER,
    STRING,
    RecordFormat,
    define_mapping,
    define_optional,
    define_record,
    define_sequence,
    load_record,
    save_record,
)

MAX_AGE_DAYS = 14
MAX_CHECKPOINT_COUNT = 100
_PRUNE_BATCH_SIZE = 20  # Pruning reads every checkpoint, so it waits until this many are surplus.
_DAY_SECONDS = 86400


class FileVersion(NamedTuple):
    mode: int  # `st_mode` of a regular file or a symlink.
    digest: str


class WorkState(NamedTuple):
    """Everything that a checkpoint restores. Equal values mean that nothing has changed."""

    head: HeadState
    staged_entries: Sequence[StagedEntry]
    intent_to_add_paths: Sequence[str]
    files: Mapping[str, FileVersion]  # The modified and the untracked files.
    deleted_paths: Sequence[str]
    omitted_paths: Sequence[str]  # Modified or untracked, but unreadable or over a limit.
    operation_files: Mapping[str, FileVersion]  # MERGE_HEAD and the like, in the git directory.
    # Branches other than HEAD's: one that is being rebased, or that an undo is about to move.
    branch_tips: Mapping[str, str]


class Checkpoint(NamedTuple):
    id: int
    time: float
    command: str  # What ran next.
    state: WorkState
    # Ignored files that an undo overwrote.
    displaced_files: Mapping[str, FileVersion] = frozendict()


_PATHS = define_sequence(STRING)
_FILES = define_mapping(
    define_record(FileVersion, mode=("mode", INTEGER), digest=("sha256", STRING))
)
_HEAD = define_record(
    HeadState,
    branch=("branch", define_optional(STRING)),
    commit=("commit", define_optional(STRING)),
)
_STAGED_ENTRY = define_record(
    StagedEntry,
    path=("path", STRING),
    mode=("mode", STRING),
    object_id=("object", STRING),
    stage=("stage", INTEGER),
)
_STATE = define_record(
    WorkState,
    head=("head", _HEAD),
    staged_entries=("staged", define_sequence(_STAGED_ENTRY)),
    intent_to_add_paths=("intent_to_add", _PATHS),
    files=("files", _FILES),
    deleted_paths=("deleted", _PATHS),
    omitted_paths=("omitted", _PATHS),
    operation_files=("operation", _FILES),
    branch_tips=("branches", define_mapping(STRING)),
)
_CHECKPOINT_FORMAT = RecordFormat(
    define_record(
        Checkpoint,
        id=("id", INTEGER),
        time=("time", NUMBER),
        command=("command", STRING),
        state=("state", _STATE),
        displaced_files=("displaced", _FILES),
    ),
    version=1,
)


class CheckpointStore:
    """A caller that writes must hold the lock at `lock_path`."""

    def __init__(self, git: Git) -> None:
        self._git = git
        self._directory = WorktreePaths(git.git_directory).checkpoint_directory
        self._content_directory = self._directory / "content"
        self.lock_path = self._directory / "lock"

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints within the age and count limits, newest first."""
        checkpoints = filter(None, map(self._load, self._list_ids()[:MAX_CHECKPOINT_COUNT]))
        return [checkpoint for checkpoint in checkpoints if not _is_expired(checkpoint.time)]

    def load_latest(self) -> Checkpoint | None:
        return next(map(self._load, self._list_ids()), None)

    def add_checkpoint(
        self,
        command: str,
        state: WorkState,
        displaced_files: Mapping[str, FileVersion] = frozendict(),
    ) -> Checkpoint:
        """Return a new checkpoint, or the latest if that is equal and from today."""
        latest, now = self.load_latest(), time.time()
        if latest and latest.time // _DAY_SECONDS != now // _DAY_SECONDS:
            latest = None  # Its refs expire before those of a checkpoint from today.
        if latest and latest.state == state and not displaced_files:
            return latest
        self._protect_objects(state, latest and latest.state, now)
        ids = self._list_ids()
        checkpoint = Checkpoint(max(ids, default=0) + 1, now, command, state, displaced_files)
        save_record(_CHECKPOINT_FORMAT, self._directory / f"{checkpoint.id}.json", checkpoint)
        if (ids and latest is None) or len(ids) >= MAX_CHECKPOINT_COUNT + _PRUNE_BATCH_SIZE:
            self._prune_checkpoints()
        return checkpoint

    def write_content(self, content: bytes) -> str:
        digest = compute_digest(content)
        if not path_exists(path := self._content_directory / digest):
            write_atomically(path, content, 0o600)
        return digest

    def read_content(self, digest: str) -> bytes:
        return (self._content_directory / digest).read_bytes()

    def _list_ids(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in list_directory(self._directory))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    def _load(self, checkpoint_id: int) -> Checkpoint | None:
        return load_record(_CHECKPOINT_FORMAT, self._directory / f"{checkpoint_id}.json")

    def _protect_objects(self, state: WorkState, protected: WorkState | None, now: float) -> None:
        object_ids = _list_commits(state) - (_list_commits(protected) if protected else set())
        if not protected or protected.staged_entries != state.staged_entries:
            object_ids.add(write_blob_tree(self._git, state.staged_entries))
        for object_id in filter(None, object_ids):
            ref = f"{CHECKPOINT_REF_PREFIX}{int(now // _DAY_SECONDS)}/{object_id}"
            update_ref(self._git, ref, object_id)

    def _prune_checkpoints(self) -> None:
        retained = self.list_checkpoints()
        for checkpoint_id in set(self._list_ids()) - {checkpoint.id for checkpoint in retained}:
            (self._directory / f"{checkpoint_id}.json").unlink()
        digests = {version.digest for c in retained for version in list_file_versions(c)}
        for digest in set(list_directory(self._content_directory)) - digests:
            (self._content_directory / digest).unlink()
        delete_expired_checkpoint_refs(self._git)


def delete_expired_checkpoint_refs(git: Git) -> None:
    for ref in list_refs(git, "%(refname)", CHECKPOINT_REF_PREFIX):
        day = ref.removeprefix(CHECKPOINT_REF_PREFIX).partition("/")[0]
        if day.isdecimal() and _is_expired((int(day) + 1) * _DAY_SECONDS):
            delete_ref(git, ref, check=False)


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def list_file_versions(checkpoint: Checkpoint) -> Iterable[FileVersion]:
    state = checkpoint.state
    for files in (state.files, state.operation_files, checkpoint.displaced_files):
        yield from files.values()


def _list_commits(state: WorkState) -> set[str | None]:
    return {state.head.commit, *state.branch_tips.values()}


def _is_expired(timestamp: float) -> bool:
    return time.time() - timestamp > MAX_AGE_DAYS * _DAY_SECONDS
