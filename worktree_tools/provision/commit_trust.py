"""The rule that decides whether a checkout may receive secrets and run code without consent.

A commit is trusted if every commit that it has beyond the trusted refs was created here from local
work. A fetched commit arrives either as itself, which no reflog shows as created here, or as a
copy. A rebased or cherry-picked copy has the author stamp of the original, and a squashed one has
its changes.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from worktree_tools.fs import read_bytes_if_exists, write_atomically
from worktree_tools.git.worktrees import Worktree
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.git import provenance
lazy from worktree_tools.git.config import read_config_values
lazy from worktree_tools.git.remotes import list_fetched_branches, list_remotes

# Git leaves one of these while the changes of another commit are staged.
_PENDING_COMMIT_FILES = ("MERGE_HEAD", "MERGE_MSG", "SQUASH_MSG", "CHERRY_PICK_HEAD")
# Users commonly fetch pull requests to these names, which are not branches of the remote.
_PULL_REQUEST_NAME = r"(pr|pull|mr|merge-requests)/\d+(/\w+)?"
_MAX_RECORD_COUNT = 2000
_MAX_RECORD_FILE_BYTES = 1 << 20


class _TrustLevel(StrEnum):
    """What is remembered about a commit, because reflogs and FETCH_HEAD do not last."""

    TRUSTED = "trusted"  # With its ancestors.
    FOREIGN = "foreign"  # Local commits must not contain its changes.
    REVIEWED = "reviewed"  # Foreign, but the user has approved a copy of its changes.


def is_trusted_commit(snapshot: RepositorySnapshot, commit: str) -> bool:
    """Return whether `commit` contains no untrusted code, and remember the result."""
    return commit in snapshot.target_tips or _TrustAnalysis(snapshot, commit).decide_trust()


def is_trusted_worktree(snapshot: RepositorySnapshot, worktree: Worktree) -> bool:
    """Like `is_trusted_commit` for HEAD, and for a merge or squash that is not committed yet."""
    if not worktree.head:
        return True
    if any((worktree.git_directory / name).exists() for name in _PENDING_COMMIT_FILES):
        return _TrustAnalysis(snapshot, worktree.head, worktree).decide_trust()
    return is_trusted_commit(snapshot, worktree.head)


def approve_worktree(snapshot: RepositorySnapshot, worktree: Worktree) -> None:
    """Remember the user's consent to the commits that `worktree` has now."""
    if worktree.head and not is_trusted_worktree(snapshot, worktree):
        sources = _TrustAnalysis(snapshot, worktree.head, worktree).copied_commits
        levels = dict.fromkeys(sources, _TrustLevel.REVIEWED) | {worktree.head: _TrustLevel.TRUSTED}
        _save_levels(snapshot.paths.commit_trust, levels)


def list_trusted_remotes(snapshot: RepositorySnapshot) -> list[str]:
    """Return the target's remote, `upstream`, and the only remote of a bare repository."""
    remotes = list_remotes(snapshot.git)
    if snapshot.main_worktree is None and len(remotes) == 1:
        return remotes
    return [remote for remote in remotes if remote in (snapshot.remote, "upstream")]


class _TrustAnalysis:
    """The provenance of `tip`, and of the uncommitted changes in `pending_worktree`."""

    def __init__(
        self, snapshot: RepositorySnapshot, tip: str, pending_worktree: Worktree | None = None
    ) -> None:
        self._snapshot, self._tip, self._pending_worktree = snapshot, tip, pending_worktree
        self._git = snapshot.git
        self._levels = _load_levels(snapshot.paths.commit_trust)

    def decide_trust(self) -> bool:
        if self._levels.get(self._tip) == _TrustLevel.TRUSTED and not self._pending_worktree:
            return True
        if any(commit in self._foreign_commits for commit in self._incoming_commits):
            return False
        levels = dict.fromkeys(self.copied_commits, _TrustLevel.FOREIGN)
        is_trusted = not levels
        if is_trusted and self._incoming_commits:
            levels[self._tip] = _TrustLevel.TRUSTED
        with suppress(OSError):  # A sandbox may deny it, and the next call decides again.
            _save_levels(self._snapshot.paths.commit_trust, levels)
        return is_trusted

    @cached_property
    def copied_commits(self) -> set[str]:
        """The foreign commits whose changes the tip or the uncommitted files contain."""
        if not (self._incoming_commits or self._pending_worktree):
            return set()
        sources = self._foreign_commits.difference(self._select_commits(_TrustLevel.REVIEWED))
        pending_git = self._pending_worktree.git if self._pending_worktree else None
        return provenance.find_copied_commits(
            self._git, sources, self._incoming_commits, pending_git
        )

    @cached_property
    def _incoming_commits(self) -> Mapping[str, provenance.Commit]:
        return provenance.read_commits(self._git, [self._tip], self._trusted_tips)

    @cached_property
    def _foreign_commits(self) -> set[str]:
        """The commits beyond the trusted refs, on any branch, that do not come from local work."""
        git, snapshot = self._git, self._snapshot
        tips = [
            self._tip,
            *snapshot.branch_tips.values(),
            *self._select_commits(_TrustLevel.FOREIGN),
        ]
        tips += provenance.list_fetched_tips(git, snapshot.worktrees)
        commits = provenance.read_commits(git, tips, self._trusted_tips)
        reflog = provenance.read_reflog_evidence(git, snapshot.worktrees)
        created = reflog.list_created_commits(commits) & commits.keys()
        # A copy counts as local work if its original is local work or is trusted.
        unknown_stamps = {commits[commit].author for commit in created} - reflog.original_stamps
        unknown_stamps -= provenance.find_author_stamps(git, self._trusted_tips, unknown_stamps)
        return {c for c in commits if c not in created or commits[c].author in unknown_stamps}

    @cached_property
    def _trusted_tips(self) -> list[str]:
        snapshot, remotes = self._snapshot, list_trusted_remotes(self._snapshot)
        tips = [*snapshot.target_tips, *self._select_commits(_TrustLevel.TRUSTED)]
        for remote in remotes:
            tips += _list_remote_branch_tips(snapshot, remote)
        # A bare clone has no remote-tracking branches, so FETCH_HEAD is the only evidence there.
        if remotes and not snapshot.main_worktree:
            for git in {snapshot.current_git, self._git}:
                tips += list_fetched_branches(git, remotes).values()
        return tips

    def _select_commits(self, level: _TrustLevel) -> list[str]:
        return [commit for commit, value in self._levels.items() if value == level]


def _list_remote_branch_tips(snapshot: RepositorySnapshot, remote: str) -> Collection[str]:
    """Return the tips of the branches of `remote`. Pull request refs do not count."""
    prefix = f"refs/remotes/{remote}/"
    non_branch_prefixes = tuple(
        refspec.partition(":")[2].partition("*")[0]
        for refspec in read_config_values(snapshot.git, f"remote.{remote}.fetch")
        if ":" in refspec and re.match(r"\+?refs/", refspec) and "refs/heads/" not in refspec
    )
    return [
        tip
        for ref, tip in snapshot.branch_tips.items()
        if ref.startswith(prefix)
        and not ref.startswith(non_branch_prefixes)
        and not re.fullmatch(_PULL_REQUEST_NAME, ref.removeprefix(prefix))
    ]


def _load_levels(path: Path) -> dict[str, str]:
    """Read the lines `COMMIT LEVEL`, of which the last for a commit applies."""
    text = (read_bytes_if_exists(path) or b"").decode(errors="replace")
    return dict(re.findall(r"(?m)^([0-9a-f]{40,64}) (\w+)$", text)[-_MAX_RECORD_COUNT:])


def _save_levels(path: Path, levels: Mapping[str, _TrustLevel]) -> None:
    """Append `levels`. An append needs no lock, and a lost level is only decided again."""
    if not levels:
        return
    path.parent.mkdir(exist_ok=True)
    with path.open("ab", buffering=0) as file:
        file.write(_encode_levels(levels))
        if file.tell() > _MAX_RECORD_FILE_BYTES:
            write_atomically(path, _encode_levels(_load_levels(path)))


def _encode_levels(levels: Mapping[str, str]) -> bytes:
    return "".join(f"{commit} {level}\n" for commit, level in levels.items()).encode()
