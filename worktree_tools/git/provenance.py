"""Evidence of where commits come from: reflogs, author stamps, and the lines that they change."""

import os
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.git.refs import list_refs
from worktree_tools.git.runner import Git, GitError, encode_lines
from worktree_tools.git.worktrees import Worktree

_LOG = ("log", "--no-show-signature", "--ignore-missing")
_AUTHOR_FORMAT, _COMMITTER_FORMAT = "%ae %at", "%ce %ct"
_PATCH_OPTIONS = (
    *("--patch", "--unified=0", "--full-index", "--no-renames", "--no-color", "--no-ext-diff"),
    *("--no-textconv", "--no-prefix", "--no-relative", "--submodule=short"),
)

# Reflog messages of the commands that create a commit from the user's own changes.
_ORIGINAL_MESSAGE = (
    r"commit( \((initial|merge)\))?:|revert:|(merge|pull)[^:]*: Merge made by |[^:]* \(merge\):"
)
# These create one commit, and give it the author stamp of another.
_COPY_MESSAGE = (
    r"(commit \(\S+\)|cherry-pick|am|[^:]* \((pick|reword|edit|squash|fixup|continue)\)):"
    r"(?! fast-forward$)"
)
# These create a series of copies with one entry: `git rebase`, `git history` and `git replay`.
_REWRITE_MESSAGE = r"[^:]* \(finish\):|(reword|fixup|split|drop): updating |replay |.*: wtt sync"
_MAX_REWRITE_SECONDS = 60
# Fewer bytes, such as one import statement, are equal in unrelated commits too.
_MIN_DISTINCTIVE_BYTES = 24


class Stamp(NamedTuple):
    email: str
    time: int


class Commit(NamedTuple):
    first_parent: str
    author: Stamp
    committer: Stamp


class ReflogEvidence(NamedTuple):
    created_commits: set[str]
    original_stamps: set[Stamp]  # The author stamps of the commits that are not copies.
    rewrites: list[tuple[str, str]]  # The new tip and the message of each.

    def list_created_commits(self, commits: Mapping[str, Commit]) -> set[str]:
        """Return the commits created here, including those of `commits` that a rewrite made."""
        created_commits = set(self.created_commits)
        for tip, message in self.rewrites:
            current = tip
            # The message names the commit that the series was rebased onto.
            while current in commits and current not in message:
                email, time = commits[current].committer
                tip_email, tip_time = commits[tip].committer
                if email != tip_email or not 0 <= tip_time - time <= _MAX_REWRITE_SECONDS:
                    break
                created_commits.add(current)
                current = commits[current].first_parent
        return created_commits


class _FileChange(NamedTuple):
    commit: str
    header: bytes  # Identifies the path.
    new_blob: bytes
    added_lines: set[bytes]
    removed_lines: set[bytes]

    def contains_change(self, other: _FileChange) -> bool:
        """Return whether this change includes `other`, which is a change of the same path."""
        lines, own_lines = other.added_lines, self.added_lines
        if not lines:
            lines, own_lines = other.removed_lines, self.removed_lines
        if self.new_blob == other.new_blob:
            return bool(lines and self.new_blob.strip(b"0"))
        return lines <= own_lines and sum(map(len, lines)) >= _MIN_DISTINCTIVE_BYTES


def read_commits(git: Git, tips: Iterable[str], excluded: Iterable[str]) -> dict[str, Commit]:
    """Return the commits that `tips` have beyond `excluded`. Missing objects are ignored."""
    log_format = f"--format=%H%x00%P%x00{_AUTHOR_FORMAT}%x00{_COMMITTER_FORMAT}"
    revisions = encode_lines([*tips, *(f"^{commit}" for commit in excluded)])
    lines = git.run(*_LOG, log_format, "--stdin", stdin=revisions).lines
    return {
        commit: Commit(parents.partition(" ")[0], _parse_stamp(author), _parse_stamp(committer))
        for commit, parents, author, committer in (line.split("\0") for line in lines)
    }


def read_reflog_evidence(git: Git, worktrees: Iterable[Worktree]) -> ReflogEvidence:
    """Read the reflogs of every branch and of every worktree's HEAD."""
    heads = [
        "main-worktree/HEAD" if tree.is_main else f"worktrees/{tree.git_directory.name}/HEAD"
        for tree in worktrees
        if tree.head
    ]
    log_format = f"--format=%H%x00{_AUTHOR_FORMAT}%x00{_COMMITTER_FORMAT}%x00%gs"
    args = (*_LOG, "--walk-reflogs", log_format, "--branches", *heads, "--")
    evidence = ReflogEvidence(set(), set(), [])
    for line in git.run(*args, allowed_statuses=None).lines:
        commit, author, committer, message = line.split("\0", 3)
        has_reset_author = message.startswith("commit (amend):") and author == committer
        if has_reset_author or re.match(_ORIGINAL_MESSAGE, message):
            evidence.created_commits.add(commit)
            evidence.original_stamps.add(_parse_stamp(author))
        elif re.match(_REWRITE_MESSAGE, message):
            evidence.rewrites.append((commit, message))
        elif re.match(_COPY_MESSAGE, message):
            evidence.created_commits.add(commit)
    return evidence


def find_author_stamps(git: Git, tips: Collection[str], stamps: Collection[Stamp]) -> set[Stamp]:
    """Return the `stamps` that a commit in the history of `tips` has."""
    if not (tips and stamps):
        return set()
    since = f"--max-age={min(stamp.time for stamp in stamps)}"
    args = (*_LOG, since, f"--format={_AUTHOR_FORMAT}", "--stdin")
    return set(stamps).intersection(
        map(_parse_stamp, git.run(*args, stdin=encode_lines(tips)).lines)
    )


def list_fetched_tips(git: Git, worktrees: Iterable[Worktree]) -> list[str]:
    """Return the fetched commits that may be on no branch: in FETCH_HEAD or a pull request ref."""
    tips = list_refs(git, "%(objectname)", "refs/pull", "refs/merge-requests", "refs/changes")
    for directory in {git.git_directory, *(worktree.git_directory for worktree in worktrees)}:
        content = os.fsdecode(read_bytes_if_exists(directory / "FETCH_HEAD") or b"")
        tips += re.findall(r"(?m)^[0-9a-f]{40,64}(?=\t)", content)
    return tips


def find_copied_commits(
    git: Git, sources: Collection[str], commits: Collection[str], work_tree_git: Git | None
) -> set[str]:
    """Return the `sources` whose change of some file is contained in one of `commits`.

    With `work_tree_git`, the uncommitted changes there count as one more commit.
    """
    if not sources:
        return set()
    log = (*_LOG, "--no-walk", "--stdin", "--root", "--format=commit %H")
    queries: list[tuple[Git, tuple[str, ...], Collection[str]]] = []
    if commits:
        queries.append((git, log, commits))
    if work_tree_git:
        queries.append((work_tree_git, ("diff-index", "HEAD"), ()))
    changes: dict[bytes, list[_FileChange]] = {}
    paths: set[str] = set()
    for query_git, args, revisions in queries:
        name_options = ("--format=", "--name-only", "--no-renames", "-z")
        paths.update(query_git.run(*args, *name_options, stdin=encode_lines(revisions)).fields)
        for change in _iterate_changes(query_git, args, revisions):
            changes.setdefault(change.header, []).append(change)
    if not changes:
        return set()
    # Each line of the input is one pathspec, so a path with a newline needs a wildcard.
    pathspecs = ["*" if "\n" in path else f":(literal){path}" for path in paths]
    return {
        source.commit
        for source in _iterate_changes(git, log, [*sources, "--", *pathspecs])
        if any(change.contains_change(source) for change in changes.get(source.header, ()))
    }


def _iterate_changes(
    git: Git, args: tuple[str, ...], input_lines: Iterable[str]
) -> Iterator[_FileChange]:
    """Parse the patches as a stream, because a repository may have thousands of pull requests."""
    with git.start(*args, *_PATCH_OPTIONS, stdin=subprocess.PIPE).process as process:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        with process.stdin:  # Git reads all of its input before it writes.
            process.stdin.write(encode_lines(input_lines))
        commit, change, is_in_hunk = "", None, False
        for line in process.stdout:
            if line.startswith(b"commit "):
                commit = line.split()[1].decode()
            elif line.startswith(b"diff --git "):
                if change:
                    yield change
                change, is_in_hunk = _FileChange(commit, line, b"", set(), set()), False
            elif change and line.startswith(b"index "):
                change = change._replace(new_blob=line.split()[1].partition(b"..")[2])
            elif change and line.startswith(b"Binary files "):
                change.added_lines.add(change.new_blob)
            elif line.startswith(b"@@"):
                is_in_hunk = True
            elif change and is_in_hunk and line[:1] in b"+-":
                # A merge may add a comma to the last element of a list.
                lines = change.added_lines if line[:1] == b"+" else change.removed_lines
                lines.add(line[1:].strip(b", \t\r\n"))
        if change:
            yield change
        if process.wait():
            raise GitError(args, process.stderr.read().decode(errors="replace").strip())


def _parse_stamp(text: str) -> Stamp:
    email, _, time = text.rpartition(" ")
    return Stamp(email, int(time) if time.isdecimal() else 0)
