"""Moving the submodules of a checkout to the pins that a merge has landed."""

from worktree_tools.fs import path_exists
from worktree_tools.git.checkout import update_submodule
from worktree_tools.git.diff import GITLINK_MODE, diff_trees
from worktree_tools.git.forced_checkout import read_submodule_names
from worktree_tools.git.refs import resolve_commit
from worktree_tools.git.runner import Git, GitError
from worktree_tools.git.worktrees import Worktree
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot


def update_submodules_to_pins(
    snapshot: RepositorySnapshot, worktree: Worktree, old_commit: str, *, progress: ProgressReporter
) -> str | None:
    """Update the submodules whose pin changed since `old_commit`, and return any error message.

    A submodule is skipped if it is not populated, or if the user has checked out another commit.
    """
    git = worktree.git
    if not path_exists(worktree.path / ".gitmodules"):
        return None
    try:
        changes = [c for c in diff_trees(git, old_commit, "HEAD") if c.mode == GITLINK_MODE]
        declared_paths = read_submodule_names(git) if changes else {}
        for change in changes:
            directory = worktree.path / change.path
            if path_exists(directory / ".git"):
                old_pins = {c.path: c.object_id for c in diff_trees(git, "HEAD", old_commit)}
                head = resolve_commit(Git.for_work_tree(directory), "HEAD")
                should_update = head == old_pins.get(change.path)
            else:
                should_update = change.code != "M"  # The merge has added it.
            if should_update and change.path in declared_paths:
                progress.report_message(f"Updating the submodule {change.path}")
                update_submodule(git, change.path, timeout=snapshot.config.timeout_seconds)
    except GitError as error:
        return (
            f"A submodule of {worktree.path} was not updated: {error.stderr}\n"
            "Fix the cause, then run `git submodule update --init` there."
        )
    return None
