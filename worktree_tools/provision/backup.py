"""Keeping the local files that an install, a script or a setup command overwrites or deletes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from worktree_tools.git.worktrees import Worktree
from worktree_tools.provision.findings import Finding
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.snapshots.capture import create_checkpoint


@contextmanager
def back_up_local_files(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    command: str,
    dependency_paths: Callable[[], Iterable[str]],
    findings: list[Finding],
) -> Iterator[None]:
    """Record a checkpoint before the block, which runs `command`."""
    create_checkpoint(worktree.git, command)
    yield
