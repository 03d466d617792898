"""Protects the objects of checkpoints and trash entries from `git gc`, without publishing them.

Commits get a ref directly below `refs/`. As with `refs/stash`, git matches no such ref for
`push --mirror` or for a wildcard refspec. Uncommitted content gets no ref: it is copied to a pack
outside the object database.
"""

import os
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
lazy import shutil

from worktree_tools.git.index_state import EMPTY_BLOB_IDS
from worktree_tools.git.refs import is_null_id, list_refs
from worktree_tools.git.runner import NO_LAZY_FETCH, Git, encode_fields, encode_lines
lazy from worktree_tools.git.reflog import read_head_reflog

REF_PREFIX = "refs/worktree-tools-"
PACK_NAME = "objects.pack"
_OBJECT_ID_PATTERN = r"\b[0-9a-f]{40}(?:[0-9a-f]{24})?\b"
_PSEUDO_REFS = ("HEAD", "ORIG_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD")
_STATE_FILE_GLOBS = ("MERGE_*", "BISECT_*", "rebase-*/*", "sequencer/*")
_MAX_REF_COUNT = 10


class UsedObjects(NamedTuple):
    commits: Sequence[str]  # Every commit in use is reachable from these. HEAD is the first.
    content_ids: Sequence[str]  # Trees, blobs and autostashes.


def find_keep_alive_commits(git: Git, extra_ids: Iterable[str], *, is_clean: bool) -> UsedObjects:
    """Return the objects that the git directory of `git` and `extra_ids` use.

    The commits are existing ones where possible, so that `git log --all` shows nothing new.
    `is_clean` states that the index equals HEAD and that no operation is in progress.
    """
    names = [*_PSEUDO_REFS, "BISECT_HEAD", *extra_ids]
    names += _list_index_objects(git, is_clean)
    names += [*(entry.new_id, entry.old_id or "") for entry in read_head_reflog(git)]
    for path in filter(Path.is_file, (*git.git_directory.glob(g) for g in _STATE_FILE_GLOBS)):
        names += re.findall(_OBJECT_ID_PATTERN, os.fsdecode(path.read_bytes()))
    stash_ids = []
    if not is_clean:  # `git add -N` stages the empty blob, which no tree contains.
        names += ["AUTO_MERGE", "MERGE_AUTOSTASH", *EMPTY_BLOB_IDS]
        stashes = [p.read_text().strip() for p in git.git_directory.glob("rebase-*/autostash")]
        stash_ids = [row[0] for row in _describe_objects(git, ["MERGE_AUTOSTASH", *stashes])]
    objects = _describe_objects(git, (f"{name}^{{}}" for name in names if not is_null_id(name)))
    commits = [oid for oid, kind, _ in objects if kind == "commit" and oid not in stash_ids]
    content_ids = [*stash_ids, *(oid for oid, kind, _ in objects if kind != "commit")]
    tips = _select_tips(git, commits) if len(commits) > 1 else commits
    if len(tips) > _MAX_REF_COUNT:
        tips = [tips[0], _join_commits(git, tips)]
    return UsedObjects(tips, content_ids)


def protect_objects(git: Git, name: str, objects: UsedObjects, directory: Path) -> None:
    """Create refs that start with `name`, and a pack in `directory` of what they do not reach."""
    if objects.content_ids:
        exclusions = [*(f"^{commit}", f"^{commit}^{{tree}}") for commit in objects.commits]
        save_pack(git, [*objects.content_ids, *exclusions], directory / PACK_NAME)
    commits = enumerate(objects.commits)
    update_refs(git, [f"update {REF_PREFIX}{name}-{index} {commit}" for index, commit in commits])


def delete_keep_alive_refs(git: Git, name: str) -> None:
    update_refs(git, list_refs(git, "delete %(refname)", f"{REF_PREFIX}{name}-*"))


def update_refs(git: Git, commands: list[str]) -> None:
    if commands:  # Detached, so that killing us leaves no lock file behind.
        git.run("update-ref", "--stdin", stdin=encode_lines(commands), detached=True)


def select_blobs(git: Git, object_ids: Iterable[str], max_total_bytes: int) -> list[str]:
    """Return the existing blobs among `object_ids`, the smallest first, up to a total size."""
    blob_ids = []
    for object_id, kind, size in sorted(_describe_objects(git, object_ids), key=lambda o: o[2]):
        if kind == "blob" and (max_total_bytes := max_total_bytes - size) >= 0:
            blob_ids.append(object_id)
    return blob_ids


def save_pack(git: Git, revisions: Iterable[str], path: Path) -> None:
    """Write the objects that are reachable from `revisions` to the file `path`."""
    args = ("pack-objects", "-q", "--revs", "--stdout", "--window=0", "--missing=allow-any")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path, git_process = path.with_suffix(".tmp"), git.start(*args, env=NO_LAZY_FETCH)
    with git_process.process as process, temporary_path.open("wb") as file:
        assert process.stdin
        assert process.stdout
        with process.stdin as stdin:
            stdin.write(encode_lines(revisions))
        process.stdin = None
        shutil.copyfileobj(process.stdout, file)
        git_process.wait()
    temporary_path.rename(path)


def restore_pack(git: Git, path: Path) -> None:
    """Add the objects in the file `path`, if it exists, to the object database."""
    if path.exists():
        with path.open("rb") as file:
            git.start("unpack-objects", "-q", stdin=file).wait()


def migrate_refs(git: Git, trash_index: Path) -> None:
    """Replace the refs that earlier versions kept in a namespace that `push --mirror` sends."""
    old_prefix, commands = "refs/worktree-tools/", []
    ref_format = "%(refname) %(objectname) %(objecttype) %(authoremail) %(tree) %(parent)"
    for line in list_refs(git, ref_format, f"{old_prefix}checkpoints", f"{old_prefix}trash"):
        ref, object_id, kind, email, tree, *parents = line.split(" ")
        name = ref.removeprefix(old_prefix).replace("checkpoints/", "checkpoint-").replace("/", "-")
        if ref.startswith(f"{old_prefix}trash/"):
            if email == "<worktree-tools@localhost>":  # Its tree has the staged content.
                exclusions = [f"^{parent}^{{tree}}" for parent in parents[:1] if parent]
                save_pack(git, [tree, *exclusions], trash_index / ref.split("/")[3] / PACK_NAME)
                object_id = _join_commits(git, filter(None, parents))
            name += "-0"
        commands += [f"update {REF_PREFIX}{name} {object_id}"] if kind == "commit" else []
        commands.append(f"delete {ref}")
    update_refs(git, commands)


def _describe_objects(git: Git, names: Iterable[str]) -> list[tuple[str, str, int]]:
    """Return the id, the type and the size of each distinct object of `names` that exists."""
    query = encode_lines(dict.fromkeys(names))
    lines = git.run("cat-file", "--batch-check", stdin=query, env=NO_LAZY_FETCH).lines
    rows = (line.split(" ") for line in dict.fromkeys(lines))
    return [(row[0], row[1], int(row[2])) for row in rows if len(row) == 3]


def _join_commits(git: Git, parents: Iterable[str]) -> str:
    """Write an empty commit. `git commit-tree` would take the `parents` as limited arguments."""
    signature = f"worktree-tools <worktree-tools@localhost> {int(time.time())} +0000"
    lines = [f"tree {git.run('mktree', stdin=b'').text}", *(f"parent {p}" for p in parents)]
    lines.append(f"author {signature}\ncommitter {signature}\n\nKeep a removed worktree's commits")
    return git.run("hash-object", "-t", "commit", "-w", "--stdin", stdin=encode_lines(lines)).text


def _select_tips(git: Git, commits: list[str]) -> list[str]:
    """Return the first of `commits`, and those that are not ancestors of another."""
    first, *others = commits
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
