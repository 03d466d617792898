"""Symbolic links through which a worktree shares a path with the source checkout."""

from pathlib import Path

from worktree_tools.git.index import select_ignored_paths
from worktree_tools.git.worktrees import Worktree
from worktree_tools.provision.metadata import load_setup_record
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import WorktreePaths

_EXCLUDE_REASON = "a link to the main checkout"  # Stored in `info/exclude`.


def create_ignored_link(
    snapshot: RepositorySnapshot, worktree: Worktree, relative_path: str, target: Path
) -> None:
    # A pattern such as `node_modules/` matches a directory, but not a link to one.
    if not select_ignored_paths(worktree.git, [relative_path]):
        snapshot.repository.add_exclude_rule(_EXCLUDE_REASON, relative_path)
    (worktree.path / relative_path).parent.mkdir(parents=True, exist_ok=True)
    (worktree.path / relative_path).symlink_to(target)


def remove_unused_link_excludes(snapshot: RepositorySnapshot) -> None:
    worktrees = snapshot.repository.list_worktrees()
    records = filter(None, (load_setup_record(WorktreePaths(w.git_directory)) for w in worktrees))
    used_paths = (p.path for record in records for p in record.provisioned_paths if p.is_link)
    snapshot.repository.remove_exclude_rules(_EXCLUDE_REASON, used_paths)
