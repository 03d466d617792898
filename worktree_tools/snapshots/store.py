"""The checkpoints of each worktree. They are outside its git directory, so that they outlive it.

    COMMON-GIT-DIR/worktree-tools-snapshots/KEY/ID.json        one checkpoint
    COMMON-GIT-DIR/worktree-tools-snapshots/KEY/content/       files by SHA-256, and staged blobs
    COMMON-GIT-DIR/worktree-tools-snapshots/KEY/replaced/ID/   the files that undo ID moved away

Each checkpoint touches the content that it uses, so a file's ctime is the time of its last use, and
expiry reads no checkpoint.
"""

import hashlib
import itertools
import os
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from worktree_tools import fs
from worktree_tools.git import keep_alive
from worktree_tools.git.gitfile import get_common_directory
from worktree_tools.git.index_state import StagedEntry
from worktree_tools.git.refs import HeadState, list_refs
from worktree_tools.git.runner import Git
from worktree_tools.storage import records
from worktree_tools.storage.paths import RepositoryPaths, WorktreePaths

MAX_AGE_DAYS = 14
MAX_STORE_BYTES = 5 * 10**8  # For all worktrees together.
MAX_CHECKPOINT_BYTES = 10**8
_DAY_SECONDS = 86400
_GROWTH_UNIT_BYTES = 10**4
_MARKER_NAME = "migrated"  # Its mtime is the time of the last expiry.
_REF_PREFIX = f"{keep_alive.REF_PREFIX}checkpoint-"


class FileVersion(NamedTuple):
    mode: int  # `st_mode` of a regular file or a symlink.
    digest: str


class WorkState(NamedTuple):
    """How a worktree differs from HEAD. Equal values mean that nothing has changed."""

    head: HeadState
    staged_entries: Sequence[StagedEntry]
    intent_to_add_paths: Sequence[str]
    files: Mapping[str, FileVersion]  # Modified, untracked and ignored.
    deleted_paths: Sequence[str]
    omitted_paths: Sequence[str]  # Unreadable or over a limit. A directory ends with a slash.
    operation_files: Mapping[str, FileVersion]  # MERGE_HEAD and the like, in the git directory.
    branch_tips: Mapping[str, str]  # Other branches that a command may move, such as a rebased one.
    ignored_paths: Sequence[str] = ()  # Those of `files` that are ignored.
    dependency_paths: Sequence[str] = ()  # Directories that setup recreates.
    submodule_commits: Mapping[str, str] = frozendict()  # Only those that differ from their pin.
    private_directories: Sequence[str] = ()  # The parents of `files` that have the mode 0700.
    sparse_directories: Sequence[str] = ()  # The cone of a sparse checkout.

    def get_all_tips(self) -> dict[str, str]:
        branch, commit = self.head
        return {**self.branch_tips, **({branch: commit} if branch and commit else {})}


class Checkpoint(NamedTuple):
    id: int
    time: float
    command: str
    state: WorkState  # Before the command.
    end_state: WorkState | None = None  # None if the end of the command was not reported.
    session_id: str | None = None  # None for our own commands.
    path: Path | None = None  # Of the worktree.
    is_backup: bool = False  # Restoring it writes `state.files` and changes nothing else.
    # The checkpoint that an unfinished undo restores. `end_state` is then the state that it writes.
    restoring_id: int | None = None


def _migrate_checkpoint(document: Any, version: int) -> object:
    """Format 1 had the ignored files that an undo overwrote in a separate mapping."""
    state, displaced = document["state"], document.get("displaced", {})
    state = {**state, "files": {**state["files"], **displaced}, "ignored": [*displaced]}
    return {**document, "state": state}


_STRING, _OPTIONAL_STRING = records.STRING, records.define_optional(records.STRING)
_PATHS, _STRING_MAP = records.define_sequence(_STRING), records.define_mapping(_STRING)
_FILES = records.define_mapping(
    records.define_record(FileVersion, mode=("mode", records.INTEGER), digest=("sha256", _STRING))
)
_HEAD = records.define_record(
    HeadState, branch=("branch", _OPTIONAL_STRING), commit=("commit", _OPTIONAL_STRING)
)
_STAGED_ENTRY = records.define_record(
    StagedEntry,
    path=("path", _STRING),
    mode=("mode", _STRING),
    object_id=("object", _STRING),
    stage=("stage", records.INTEGER),
)
_STATE = records.define_record(
    WorkState,
    head=("head", _HEAD),
    staged_entries=("staged", records.define_sequence(_STAGED_ENTRY)),
    intent_to_add_paths=("intent_to_add", _PATHS),
    files=("files", _FILES),
    deleted_paths=("deleted", _PATHS),
    omitted_paths=("omitted", _PATHS),
    operation_files=("operation", _FILES),
    branch_tips=("branches", _STRING_MAP),
    ignored_paths=("ignored", _PATHS),
    dependency_paths=("dependencies", _PATHS),
    submodule_commits=("submodules", _STRING_MAP),
    private_directories=("private_directories", _PATHS),
    sparse_directories=("sparse", _PATHS),
)
_CHECKPOINT = records.define_record(
    Checkpoint,
    id=("id", records.INTEGER),
    time=("time", records.NUMBER),
    command=("command", _STRING),
    state=("state", _STATE),
    end_state=("end", records.define_optional(_STATE)),
    session_id=("session", _OPTIONAL_STRING),
    path=("path", records.define_optional(records.PATH)),
    is_backup=("backup", records.BOOLEAN),
    restoring_id=("restoring", records.define_optional(records.INTEGER)),
)
_CHECKPOINT_FORMAT = records.RecordFormat(_CHECKPOINT, version=2, migrate=_migrate_checkpoint)


class CheckpointStore:
    """The checkpoints of one worktree. A caller that writes must hold the lock at `lock_path`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.lock_path = directory / "lock"
        self._git = Git(directory.parents[1])

    def iterate_checkpoints(self) -> Iterator[Checkpoint]:
        """Yield the checkpoints that have not expired, newest first."""
        paths = map(self._get_record_path, self._list_ids())
        checkpoints = filter(None, (records.load_record(_CHECKPOINT_FORMAT, p) for p in paths))
        return itertools.takewhile(lambda c: not _is_expired(c.time), checkpoints)

    def add_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """Store `checkpoint`, under the next id if its own is 0, and protect its git objects."""
        self.save_staged_blobs(checkpoint.state)
        latest, prefix = next(self.iterate_checkpoints(), None), _get_ref_prefix(checkpoint.time)
        commits = {checkpoint.state.head.commit, *checkpoint.state.branch_tips.values()}
        if latest and _get_ref_prefix(latest.time) == prefix:
            commits.discard(latest.state.head.commit)
        keep_alive.update_refs(self._git, [f"update {prefix}{c} {c}" for c in commits if c])
        checkpoint = checkpoint._replace(id=checkpoint.id or max(self._list_ids(), default=0) + 1)
        return self.update_checkpoint(checkpoint)

    def update_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        data = records.encode_record(_CHECKPOINT_FORMAT, checkpoint)
        self._write_file(self._get_record_path(checkpoint.id), data)
        return checkpoint

    def delete_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._get_record_path(checkpoint.id).unlink(missing_ok=True)

    def write_content(self, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()
        if not self.touch_content(digest, len(content)):
            self._write_file(self.directory / "content" / digest, content)
        return digest

    def touch_content(self, digest: str, size_bytes: int) -> bool:
        """Mark content as used. Return False if it has expired or a power loss truncated it."""
        path = f"{self.directory}/content/{digest}"
        with suppress(FileNotFoundError):
            os.utime(path)
            return os.stat(path).st_size == size_bytes
        return False

    def read_content(self, digest: str) -> bytes | None:
        """Return None if the content has expired or is damaged."""
        content = fs.read_bytes_if_exists(self.directory / "content" / digest)
        is_intact = content is not None and hashlib.sha256(content).hexdigest() == digest
        return content if is_intact else None

    def export_file(self, version: FileVersion, path: Path) -> bool:
        """Create `path`, or return False if the content has expired or is damaged."""
        if (content := self.read_content(version.digest)) is None:
            return False
        if stat.S_ISLNK(version.mode):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(os.fsdecode(content))
        else:
            fs.write_atomically(path, content, stat.S_IMODE(version.mode))
        return True

    def get_replaced_directory(self, checkpoint_id: int | str) -> Path:
        return self.directory / "replaced" / str(checkpoint_id)

    def get_pack_path(self, state: WorkState) -> Path:
        """Return the file that has the staged blobs of `state`, which no ref may expose."""
        object_ids = sorted(entry.object_id for entry in state.staged_entries)
        digest = hashlib.sha256(" ".join(object_ids).encode()).hexdigest()
        return self.directory / "content" / f"{digest}.pack"

    def save_staged_blobs(self, state: WorkState) -> None:
        if fs.path_exists(path := self.get_pack_path(state)):
            path.touch()
        elif object_ids := {entry.object_id for entry in state.staged_entries}:
            blob_ids = keep_alive.select_blobs(self._git, object_ids, MAX_CHECKPOINT_BYTES)
            keep_alive.save_pack(self._git, blob_ids, path)
            self._add_growth(path.stat().st_size)

    def _write_file(self, path: Path, data: bytes) -> None:
        fs.write_atomically(path, data, 0o600)
        self._add_growth(len(data))

    def _add_growth(self, size_bytes: int) -> None:
        """Count what was written since the last expiry, by appending, which needs no lock."""
        with (self.directory.parent / "growth").open("ab") as file:
            file.write(bytes(size_bytes // _GROWTH_UNIT_BYTES))

    def _list_ids(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in fs.list_directory(self.directory))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    def _get_record_path(self, checkpoint_id: int) -> Path:
        return self.directory / f"{checkpoint_id}.json"


def open_store(git: Git) -> CheckpointStore:
    """Return the store of the worktree of `git`, which is created on first use."""
    common_directory = get_common_directory(git.git_directory)
    migrate_stores(common_directory)
    return find_store(common_directory, git.git_directory) or _create_store(
        common_directory, git.git_directory
    )


def find_store(common_directory: Path, git_directory: Path) -> CheckpointStore | None:
    """Return the store whose key is in `git_directory`, which may be in the trash."""
    key = fs.read_bytes_if_exists(WorktreePaths(git_directory).checkpoint_key) or b""
    root = RepositoryPaths(common_directory).snapshot_directory
    return CheckpointStore(root / key.decode()) if key.isalnum() else None


def list_stores(common_directory: Path) -> list[CheckpointStore]:
    root = RepositoryPaths(common_directory).snapshot_directory
    return [CheckpointStore(directory) for directory in root.glob("*/")]


def is_expiry_due(common_directory: Path) -> bool:
    """Return whether the last expiry was a day, or a tenth of the budget, ago."""
    root = RepositoryPaths(common_directory).snapshot_directory
    growth, marker = fs.stat_if_exists(root / "growth"), fs.stat_if_exists(root / _MARKER_NAME)
    has_grown = growth is not None and growth.st_size * _GROWTH_UNIT_BYTES > MAX_STORE_BYTES // 10
    return has_grown or (marker is not None and time.time() - marker.st_mtime > _DAY_SECONDS)


def expire_checkpoints(common_directory: Path) -> None:
    """Delete what is too old, and then the largest and oldest files that exceed the budget."""
    migrate_stores(common_directory)
    root = RepositoryPaths(common_directory).snapshot_directory
    (root / "growth").unlink(missing_ok=True)
    (root / _MARKER_NAME).touch()
    stores, files = list_stores(common_directory), []
    for store in stores:
        for directory, _, names in os.walk(store.directory):
            for path in (f"{directory}/{name}" for name in names):
                if path != str(store.lock_path) and (status := fs.stat_if_exists(path)):
                    size_bytes, age = status.st_blocks * 512, abs(time.time() - status.st_ctime)
                    score = size_bytes * (age + 1) ** 0.5
                    files.append((score, path, size_bytes, status.st_ctime, store))
    total_bytes = 0
    for _, path, size_bytes, ctime, store in sorted(files):
        total_bytes += 0 if _is_expired(ctime) else size_bytes
        if _is_expired(ctime) or total_bytes > MAX_STORE_BYTES:
            with fs.acquire_lock(store.lock_path), suppress(FileNotFoundError):
                if os.lstat(path).st_ctime == ctime:  # No checkpoint has used it meanwhile.
                    os.unlink(path)
                    fs.remove_empty_parents(store.directory, os.path.relpath(path, store.directory))
    git, oldest_time = Git(common_directory), time.time() - MAX_AGE_DAYS * _DAY_SECONDS
    refs = list_refs(git, "%(refname)", f"{_REF_PREFIX}*")
    keep_alive.update_refs(git, [f"delete {r}" for r in refs if r < _get_ref_prefix(oldest_time)])


def migrate_stores(common_directory: Path) -> None:
    """Move format 1 checkpoints out of the git directories, and replace the refs of that format."""
    paths, git = RepositoryPaths(common_directory), Git(common_directory)
    if fs.path_exists(marker := paths.snapshot_directory / _MARKER_NAME):
        return
    paths.snapshot_directory.mkdir(0o700, exist_ok=True)
    with fs.acquire_lock(paths.snapshot_directory / "migration-lock"):
        git_directories = [
            *common_directory.glob("worktrees/*"),
            *paths.trash_index.glob("*/admin"),
        ]
        for git_directory in (common_directory, *git_directories):
            old_directory = WorktreePaths(git_directory).metadata_directory / "checkpoints"
            if fs.is_directory(old_directory):
                for path in old_directory.glob("content/*"):
                    path.touch()
                old_directory.rename(_create_store(common_directory, git_directory).directory)
        for store in list_stores(common_directory):
            for checkpoint in store.iterate_checkpoints():
                store.save_staged_blobs(checkpoint.state)
        keep_alive.migrate_refs(git, paths.trash_index)
        marker.touch()


def _create_store(common_directory: Path, git_directory: Path) -> CheckpointStore:
    root = RepositoryPaths(common_directory).snapshot_directory
    with fs.acquire_lock(root / "lock"):
        if store := find_store(common_directory, git_directory):
            return store
        key = os.urandom(6).hex()
        fs.write_atomically(WorktreePaths(git_directory).checkpoint_key, key.encode())
    return CheckpointStore(root / key)


def _get_ref_prefix(timestamp: float) -> str:
    """Refs are named after the day of their creation, and expire by that name."""
    return f"{_REF_PREFIX}{int(timestamp // _DAY_SECONDS)}-"


def _is_expired(timestamp: float) -> bool:
    return time.time() - timestamp > MAX_AGE_DAYS * _DAY_SECONDS
