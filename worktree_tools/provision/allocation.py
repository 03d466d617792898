"""Allocation of a port range and a slug to each worktree.

Slugs are unique in a repository, and ports among all of a user's repositories.
"""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
lazy import unicodedata

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import acquire_lock, is_same_path
from worktree_tools.git.worktrees import Worktree
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
from worktree_tools.storage.paths import Lock, WorktreePaths, get_port_registry_directory

# Below the ephemeral ports of Linux and macOS.
BASE_PORTS = range(20000, 32000, 10)
# PostgreSQL and DNS truncate a name at 63 bytes, and users put a prefix before the slug.
_DISTINCT_SLUG_LENGTH = 24


class WorktreeAllocation(NamedTuple):
    port: int
    slug: str


_ALLOCATION_CODEC = records.define_record(
    WorktreeAllocation, port=("port", records.INTEGER), slug=("slug", records.STRING)
)
_ALLOCATION_FORMAT = records.RecordFormat(_ALLOCATION_CODEC, version=2)


def slugify(text: str, max_length: int = 40) -> str:
    """Reduce `text` to lowercase ASCII letters, digits and dashes."""
    if not text.isascii():
        decomposed = unicodedata.normalize("NFKD", text)
        text = "".join(char for char in decomposed if not unicodedata.combining(char))
    return re.sub("[^a-z0-9]+", "-", text.lower())[:max_length].strip("-")


def load_allocation(paths: WorktreePaths) -> WorktreeAllocation | None:
    return records.load_record(_ALLOCATION_FORMAT, paths.allocation)


def get_allocation(snapshot: RepositorySnapshot, worktree: Worktree) -> WorktreeAllocation:
    """Return the stored allocation of `worktree`, claiming one if there is none."""
    if stored := load_allocation(WorktreePaths(worktree.git_directory)):
        return stored
    try:
        return claim_allocation(snapshot, worktree)
    except OSError:  # The git directory is read-only. A later claim selects the same values.
        return _select_allocation(worktree, _load_other_allocations(snapshot, worktree))


def claim_allocation(snapshot: RepositorySnapshot, worktree: Worktree) -> WorktreeAllocation:
    """Keep the stored allocation unless another worktree took it while this one was trashed."""
    paths = WorktreePaths(worktree.git_directory)
    with acquire_lock(snapshot.paths.get_lock(Lock.ALLOCATION)), ExitStack() as registry_lock:
        with suppress(OSError):  # A sandbox may deny access to the user's state directory.
            registry_lock.enter_context(acquire_lock(get_port_registry_directory() / "lock"))
        others = _load_other_allocations(snapshot, worktree)
        allocation = _select_allocation(worktree, others)
        if allocation != load_allocation(paths):
            records.save_record(_ALLOCATION_FORMAT, paths.allocation, allocation)
        with suppress(OSError):
            entry = _get_registry_entry(allocation.port)
            entry.unlink(missing_ok=True)
            entry.symlink_to(worktree.git_directory)
            for git_directory, other in others.items():  # They may predate the registry.
                if not (entry := _get_registry_entry(other.port)).is_symlink():
                    entry.symlink_to(git_directory)
    return allocation


def _load_other_allocations(
    snapshot: RepositorySnapshot, worktree: Worktree
) -> dict[Path, WorktreeAllocation]:
    git_directories = {snapshot.common_directory, *snapshot.common_directory.glob("worktrees/*")}
    return {
        git_directory: allocation
        for git_directory in git_directories - {worktree.git_directory}
        if (allocation := load_allocation(WorktreePaths(git_directory)))
    }


def _select_allocation(
    worktree: Worktree, others: Mapping[Path, WorktreeAllocation]
) -> WorktreeAllocation:
    used_ports = {other.port for other in others.values()}
    base_slug = slugify(worktree.branch or worktree.path.name) or "worktree"
    # A worktree that is created again at the same path usually gets the same ports.
    start_index = zlib.crc32(os.fsencode(worktree.path)) % len(BASE_PORTS)
    stored = load_allocation(WorktreePaths(worktree.git_directory))
    used_slugs = {other.slug for other in others.values()}
    is_slug_kept = stored and stored.slug not in used_slugs
    slug = stored.slug if stored and is_slug_kept else _select_slug(base_slug, used_slugs)
    preferred_port = stored.port if stored else BASE_PORTS[start_index]
    for port in (preferred_port, *BASE_PORTS[start_index:], *BASE_PORTS[:start_index]):
        if port not in used_ports and not _is_registered_elsewhere(port, worktree):
            return WorktreeAllocation(port, slug)
    message = f"All {len(BASE_PORTS)} port ranges are held by other worktrees."
    remedy = f"Remove some with `{format_wtt_command('clean')}`."
    raise WttError(ErrorCode.NO_PORTS, message, remedy)


def _select_slug(base_slug: str, used_slugs: set[str]) -> str:
    """Return `base_slug`, or a numbered form if another slug starts with the same characters."""
    used_prefixes = {slug[:_DISTINCT_SLUG_LENGTH] for slug in used_slugs}
    slug, number = base_slug, 1
    while slug[:_DISTINCT_SLUG_LENGTH] in used_prefixes:
        number += 1
        suffix = f"-{number}"
        slug = base_slug[: _DISTINCT_SLUG_LENGTH - len(suffix)].rstrip("-") + suffix
    return slug


def _get_registry_entry(port: int) -> Path:
    """Return the path of the symlink to the git directory that last claimed `port`."""
    return get_port_registry_directory() / str(port)


def _is_registered_elsewhere(port: int, worktree: Worktree) -> bool:
    # An entry counts only while its worktree still stores the port, so removal needs no cleanup.
    with suppress(OSError):
        entry = _get_registry_entry(port)
        if not is_same_path(entry, worktree.git_directory):
            allocation = load_allocation(WorktreePaths(entry))
            return allocation is not None and allocation.port == port
    return False
