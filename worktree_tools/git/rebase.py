"""Rebase in the object database, where a conflict leaves nothing to clean up.

All jobs advance together, so the number of processes depends only on the longest one.
"""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from worktree_tools.git.graph import parse_parents
from worktree_tools.git.merge import (
    TreeMerge,
    create_commit,
    list_conflict_paths,
    merge_commit_pairs,
    merge_commits,
    read_identity,
)
from worktree_tools.git.objects import (
    format_temporary_commit,
    read_object_info,
    read_objects,
    write_commits,
)
from worktree_tools.git.runner import Git

# The headers that a rebase replaces or invalidates, with their continuation lines.
_REPLACED_HEADERS = rb"(?m)^(tree|parent|author|committer|gpgsig\S*|mergetag) .*\n( .*\n)*"


class RebaseJob(NamedTuple):
    commits: Sequence[str]  # Oldest first, and without merge commits.
    onto: str


class RebaseResult(NamedTuple):
    tip: str | None  # None if a commit conflicts.
    conflicts: list[str]


class _Commit(NamedTuple):
    parents: list[str]
    author: bytes
    other_headers: bytes
    message: bytes


def rebase_commits(
    git: Git,
    jobs: Sequence[RebaseJob],
    *,
    identity: Mapping[str, str] | None = None,
    sign: bool = False,
    resolve_conflict: Callable[[str, str, TreeMerge], str | None] | None = None,
) -> list[RebaseResult]:
    """Replay each job with its authors and messages, and drop the commits that become empty.

    `identity` supplies the committer, and defaults to the user. `resolve_conflict` receives
    the two commits of an unclean merge and its result, and returns the resolved tree or None.
    """
    contents = read_objects(git, (*job.commits for job in jobs))
    commits = {commit: _parse_commit(content) for commit, content in contents.items()}
    revisions = [*(job.onto for job in jobs), *commits, *(*c.parents for c in commits.values())]
    tree_info = read_object_info(git, (f"{revision}^{{tree}}" for revision in revisions))
    trees = {name.partition("^")[0]: info.object_id for name, info in tree_info.items()}
    identity = identity or (read_identity(git) if commits else {})
    tips = {index: job.onto for index, job in enumerate(jobs)}
    conflicts: dict[int, list[str]] = {}
    for step in range(max((len(job.commits) for job in jobs), default=0)):
        picks = {i: jobs[i].commits[step] for i in tips if step < len(jobs[i].commits)}
        for index, commit in list(picks.items()):
            if commits[commit].parents == [tips[index]]:
                tips[index] = picks.pop(index)
        # With the picked commit's parent as its parent, "ours" has the merge base of a cherry-pick.
        ours = write_commits(
            git,
            {i: format_temporary_commit(trees[tips[i]], commits[picks[i]].parents) for i in picks},
        )
        pairs = [(ours[index], commit) for index, commit in picks.items()]
        new_trees = {}
        for index, pair, merge in zip(picks, pairs, merge_commit_pairs(git, pairs), strict=True):
            merge = merge or merge_commits(git, *pair)  # This raises with git's explanation.
            if not merge.is_clean and resolve_conflict and (tree := resolve_conflict(*pair, merge)):
                merge = TreeMerge(tree, True, [])
            commit = picks[index]
            was_empty = [trees[commit]] == [trees.get(p) for p in commits[commit].parents]
            if not merge.is_clean:
                conflicts[index] = list_conflict_paths(merge)
                del tips[index]
            elif was_empty or merge.tree != trees[tips[index]]:
                new_trees[index] = merge.tree
        copies = {i: (commits[picks[i]], tree, tips[i]) for i, tree in new_trees.items()}
        if sign:
            tips |= {i: _create_signed_copy(git, *copy, identity) for i, copy in copies.items()}
        else:
            tips |= write_commits(git, {i: _format_copy(*c, identity) for i, c in copies.items()})
        trees |= {tips[index]: tree for index, tree in new_trees.items()}
    return [RebaseResult(tips.get(index), conflicts.get(index, [])) for index in range(len(jobs))]


def read_commit_range(git: Git, tip: str, excluded: Sequence[str]) -> dict[str, list[str]]:
    """Return the parents of each commit of `tip` that none of `excluded` has, oldest first."""
    args = ("rev-list", "--topo-order", "--reverse", "--parents", tip, "--not", *excluded, "--")
    return parse_parents(git.run(*args))


def list_unapplied_commits(git: Git, tip: str, onto: str) -> list[str]:
    """Return the commits of `tip` for which `onto` has no commit with the same patch."""
    return git.run("rev-list", "--cherry-pick", "--right-only", f"{onto}...{tip}", "--").lines


def move_head(git: Git, commit: str, reflog_action: str) -> None:
    """Move the branch and the files to `commit`, or raise if that would lose a tracked change."""
    args = ("reset", "--quiet", "--keep", "--no-recurse-submodules", commit, "--")
    env = {"GIT_REFLOG_ACTION": reflog_action}
    if git.run(*args, env=env, allowed_statuses=None, detached=True).status:
        # Git takes a file for modified if only its timestamps have changed.
        git.run("update-index", "-q", "--refresh", allowed_statuses=(0, 1))
        git.run(*args, env=env, detached=True)


def _parse_commit(content: bytes) -> _Commit:
    headers, _, message = content.partition(b"\n\n")
    return _Commit(
        [parent.decode() for parent in re.findall(rb"(?m)^parent (.*)", headers)],
        re.findall(rb"(?m)^author (.*)", headers)[0],
        re.sub(_REPLACED_HEADERS, b"", headers + b"\n"),
        message,
    )


def _format_copy(commit: _Commit, tree: str, parent: str, identity: Mapping[str, str]) -> bytes:
    committer = "{GIT_COMMITTER_NAME} <{GIT_COMMITTER_EMAIL}>".format_map(identity)
    headers = (
        f"tree {tree}\nparent {parent}\nauthor {os.fsdecode(commit.author)}\n"
        f"committer {committer} {int(time.time())} {time.strftime('%z')}\n"
    )
    return os.fsencode(headers) + commit.other_headers + b"\n" + commit.message


def _create_signed_copy(
    git: Git, commit: _Commit, tree: str, parent: str, identity: Mapping[str, str]
) -> str:
    name, email, date = re.split(" ?<|> ", os.fsdecode(commit.author), maxsplit=2)
    author = {"GIT_AUTHOR_NAME": name, "GIT_AUTHOR_EMAIL": email, "GIT_AUTHOR_DATE": f"@{date}"}
    message = os.fsdecode(commit.message)
    return create_commit(git, tree, [parent], message, identity={**identity, **author}, sign=True)
