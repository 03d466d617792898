"""Read and write many objects with one git process."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from worktree_tools.git.runner import NO_LAZY_FETCH, Git, encode_fields, encode_lines

_TEMPORARY_SIGNATURE = "worktree-tools <worktree-tools@localhost> 0 +0000"


class ObjectInfo(NamedTuple):
    object_id: str
    object_type: str
    size: int


def read_object_info(
    git: Git, names: Iterable[str], *, allow_fetch: bool = True
) -> dict[str, ObjectInfo]:
    """Describe those of `names`, such as `commit:path`, that exist."""
    if not (names := list(dict.fromkeys(names))):
        return {}
    env = None if allow_fetch else NO_LAZY_FETCH
    args = ("cat-file", "--batch-check", "-z")
    lines = iter(git.run(*args, stdin=encode_fields(names), env=env).lines)
    objects = {}
    for name in names:
        line = next(lines)
        if match := re.fullmatch(r"([0-9a-f]+) (\w+) (\d+)", line):
            objects[name] = ObjectInfo(match[1], match[2], int(match[3]))
        elif "\n" in name and line == name.partition("\n")[0]:  # Git repeats a missing name.
            for _ in range(name.count("\n")):
                next(lines)
    return objects


def read_objects(git: Git, object_ids: Iterable[str]) -> dict[str, bytes]:
    """Return the content of objects that are known to exist."""
    if not (object_ids := list(dict.fromkeys(object_ids))):
        return {}
    output = git.run("cat-file", "--batch=%(objectsize)", stdin=encode_lines(object_ids)).stdout
    contents, offset = {}, 0
    for object_id in object_ids:
        start = output.index(b"\n", offset) + 1
        end = start + int(output[offset:start])
        contents[object_id], offset = output[start:end], end + 1
    return contents


def format_temporary_commit(tree: str, parents: Iterable[str]) -> bytes:
    signatures = (f"{role} {_TEMPORARY_SIGNATURE}" for role in ("author", "committer"))
    return encode_lines([f"tree {tree}", *(f"parent {id_}" for id_ in parents), *signatures, ""])


def write_commits[K](git: Git, contents: Mapping[K, bytes]) -> dict[K, str]:
    """Write raw commit objects, and return their ids under the same keys."""
    if not contents:
        return {}
    with tempfile.TemporaryDirectory() as directory:
        paths = [os.path.join(directory, str(n)) for n in range(len(contents))]
        for path, content in zip(paths, contents.values(), strict=True):
            Path(path).write_bytes(content)
        args = ("hash-object", "-t", "commit", "-w", "--no-filters", "--stdin-paths")
        return dict(zip(contents, git.run(*args, stdin=encode_lines(paths)).lines, strict=True))
