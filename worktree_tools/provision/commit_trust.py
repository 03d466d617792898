"""The rule that decides whether a commit may receive secrets and run code without consent."""

from worktree_tools.git.refs import is_ancestor
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.git.fetch_head import list_fetched_branches
lazy from worktree_tools.git.reflog import is_commit_created_locally
lazy from worktree_tools.git.remotes import is_commit_on_remote_branch, list_remotes


def is_trusted_commit(snapshot: RepositorySnapshot, commit: str) -> bool:
    """Return whether `commit` is in the target, was created here, or is on a trusted remote."""
    git, target = snapshot.git, snapshot.branches.get(snapshot.target)
    if target and (commit == target.tip or is_ancestor(git, commit, target.tip)):
        return True
    if is_commit_created_locally(git, commit, snapshot.worktrees):
        return True
    remotes = list_trusted_remotes(snapshot)
    # A bare clone has no remote-tracking branches, so FETCH_HEAD is the only evidence there.
    return any(is_commit_on_remote_branch(git, commit, remote) for remote in remotes) or any(
        commit in list_fetched_branches(fetching_git, remotes).values()
        for fetching_git in (snapshot.current_git, git)
    )


def list_trusted_remotes(snapshot: RepositorySnapshot) -> list[str]:
    """Return the target's remote, `upstream`, and the only remote of a bare repository."""
    remotes = list_remotes(snapshot.git)
    if snapshot.main_worktree is None and len(remotes) == 1:
        return remotes
    return [remote for remote in remotes if remote in (snapshot.remote, "upstream")]
