"""Refs that keep every object reachable that a worktree's git directory uses.

Garbage collection deletes objects that only an unregistered worktree uses, such as staged content.
"""

import os
import re
import time
from collections.abc import Iterable

from worktree_tools.git.index_state import EMPTY_BLOB_IDS
from worktree_tools.git.reflog import read_head_reflog
from worktree_tools.git.refs import is_null_id, list_refs
from worktree_tools.git.runner import NO_LAZY_FETCH, Git, encode_fields, encode_lines

_OBJECT_ID = re.compile(r"\b[0-9a-f]{40}(?:[0-9a-f]{24})?\b")
_PSEUDO_REFS = (
    *("HEAD", "ORIG_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "BISECT_HEAD"),
    *("AUTO_MERGE", "MERGE_AUTOSTASH"),
)
_STATE_FILE_GLOBS = ("MERGE_*", "AUTO_MERGE", "BISECT_*", "rebase-*/*", "sequencer/*")
_MODE_BY_OBJECT_TYPE = frozendict(blob="100644", tree="040000")
_MAX_REF_COUNT = 10


def find_keep_alive_commits(git: Git, extra_ids: Iterable[str], *, is_clean: bool) -> list[str]:
    """Return commits from which the objects of `git` and `extra_ids` are all reachable.

    They are existing commits where possible, so that `git log --all` shows nothing new. `is_clean`
    states that the index equals HEAD and that no operation is in progress.
    """
    names = [*_PSEUDO_REFS, *extra_ids, *_list_index_objects(git, is_clean)]
    names += [*(entry.new_id, entry.old_id or "") for entry in read_head_reflog(git)]
    for path in (*git.git_directory.glob(glob) for glob in _STATE_FILE_GLOBS):
        if path.is_file() and not (is_clean and path.name == "AUTO_MERGE"):
            names += _OBJECT_ID.findall(os.fsdecode(path.read_bytes()))
    if is_clean:
        names.remove("AUTO_MERGE")  # Git leaves it behind after a successful merge.
    else:
        names += EMPTY_BLOB_IDS  # `git add -N` stages the empty blob, which no tree contains.
    query = encode_lines(f"{name}^{{}}" for name in dict.fromkeys(names) if not is_null_id(name))
    args = ("cat-file", "--batch-check=%(objecttype) %(objectname)")
    lines = git.run(*args, stdin=query, env=NO_LAZY_FETCH).lines
    objects = [line.split(" ", 1) for line in dict.fromkeys(lines)]
    commits = [object_id for object_type, object_id in objects if object_type == "commit"]
    tree_entries = [
        f"{_MODE_BY_OBJECT_TYPE[object_type]} {object_type} {object_id}\t{object_id}"
        for object_type, object_id in objects
        if object_type in _MODE_BY_OBJECT_TYPE
    ]
    if commits and not tree_entries and len(tips := _select_tips(git, commits)) <= _MAX_REF_COUNT:
        return tips
    # `git commit-tree` takes its parents as arguments, and a reflog can exceed that limit.
    signature = f"worktree-tools <worktree-tools@localhost> {int(time.time())} +0000"
    commit_lines = [
        f"tree {git.run('mktree', stdin=encode_lines(tree_entries)).text}",
        *(f"parent {commit}" for commit in commits),
        f"author {signature}\ncommitter {signature}\n\nKeep a removed worktree's objects",
    ]
    args_to_write = ("hash-object", "-t", "commit", "-w", "--stdin")
    return [git.run(*args_to_write, stdin=encode_lines(commit_lines)).text]


def create_keep_alive_refs(git: Git, ref: str, commits: list[str]) -> None:
    """Point `ref` at the first of `commits`, and `ref-N` at each other one."""
    names = [ref, *(f"{ref}-{number}" for number in range(1, len(commits)))]
    _update_refs(
        git, [f"update {name} {commit}" for name, commit in zip(names, commits, strict=True)]
    )


def delete_keep_alive_refs(git: Git, ref: str) -> None:
    if commands := list_refs(git, "delete %(refname)", ref, f"{ref}-*"):
        _update_refs(git, commands)


def _update_refs(git: Git, commands: list[str]) -> None:
    # Detached, so that killing us leaves no lock file behind.
    git.run("update-ref", "--stdin", stdin=encode_lines(commands), detached=True)


def _select_tips(git: Git, commits: list[str]) -> list[str]:
    """Return the first of `commits`, and those that are not ancestors of another."""
    first, *others = commits
    if not others:
        return [first]
    query = encode_lines([*others, f"^{first}"])
    rows = [line.split() for line in git.run("rev-list", "--parents", "--stdin", stdin=query).lines]
    parents = {*row[1:] for row in rows}
    return [first, *(row[0] for row in rows if row[0] not in parents)]


def _list_index_objects(git: Git, is_clean: bool) -> list[str]:
    """Return a tree of the staged content, and each side of every conflict, resolved or not."""
    # These commands need a work tree but never read it.
    git = git._replace(work_tree=git.git_directory)
    no_monitor = ("-c", "core.fsmonitor=false")
    list_unmerged = (*no_monitor, "ls-files", "-z", "--unmerged")
    conflict_sides = git.run(*list_unmerged, "--resolve-undo").fields
    object_ids = [side.split(" ")[1] for side in conflict_sides]
    if is_clean:
        return object_ids
    with git.temporary_index(copy_from=git.git_directory / "index") as indexed_git:
        if conflict_sides and (unmerged := indexed_git.run(*list_unmerged).fields):
            paths = encode_fields(field.split("\t", 1)[1] for field in unmerged)
            args = ("update-index", "--force-remove", "-z", "--stdin")
            indexed_git.run(*no_monitor, *args, stdin=paths)
        return [indexed_git.run(*no_monitor, "write-tree", "--missing-ok").text, *object_ids]
