"""Read the changes of many commits with one git process."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from worktree_tools.git.diff import TreeDiffEntry
from worktree_tools.git.refs import is_null_id
from worktree_tools.git.runner import Git, encode_lines

# The mode and object id of each changed path, before and after.
type ChangedFiles = dict[str, tuple[str, str]]

_DIFF_COMMITS = (
    *("diff-tree", "--stdin", "-r", "--root", "--always", "--no-renames"),
    *("--ignore-submodules=none", "--no-show-signature"),
)
_WORD_CHARACTER = re.compile(rb"[\w\x80-\xff]")
_REVERT_MESSAGE = re.compile(rb"This reverts commit ([0-9a-f]{40,64})")


class DiffSpec(NamedTuple):
    commit: str
    base: str | None = None  # The default is the commit's only parent.


class Patch(NamedTuple):
    text: bytes  # Like the input of a patch id: without line numbers, but with whitespace.
    added_lines: tuple[bytes, ...]
    removed_lines: tuple[bytes, ...]
    significant_lines: frozenset[tuple[bool, bytes]]  # (is_added, line), if not only punctuation.
    reverted_commits: frozenset[str]  # According to the commit message.


def read_changed_files(
    git: Git, specs: Iterable[DiffSpec], pathspecs: Iterable[str] = ()
) -> dict[DiffSpec, ChangedFiles]:
    """Return the files that each spec changes, without reading their content."""
    ordered_specs, output = _diff_commits(git, specs, "--raw", "-z", "--", *pathspecs)
    changes: list[ChangedFiles] = []
    fields = iter(os.fsdecode(output).split("\0")[:-1])
    for field in fields:
        if field.startswith(":"):
            old_mode, new_mode, old_id, new_id, _ = field[1:].split(" ")
            changes[-1][next(fields)] = (old_mode + old_id, new_mode + new_id)
        else:
            changes.append({})
    return dict(zip(ordered_specs, changes, strict=True))


def convert_to_diff_entries(files: ChangedFiles) -> list[TreeDiffEntry]:
    return [
        TreeDiffEntry("A" if is_null_id(old) else "D" if is_null_id(new) else "M", new[:6], path)
        for path, (old, new) in files.items()
    ]


def read_patches(git: Git, specs: Iterable[DiffSpec]) -> dict[DiffSpec, Patch]:
    """Return comparable patches. `git patch-id` is unsuitable: until 2.39 it ignored whitespace."""
    delimiter = os.urandom(16).hex()
    options = ("-p", "--full-index", "--no-ext-diff", "--no-textconv")
    message_format = f"--format={delimiter}%B{delimiter}"
    ordered_specs, output = _diff_commits(git, specs, *options, message_format)
    parts = output.split(delimiter.encode())[1:]
    patches = map(_parse_patch, parts[::2], parts[1::2], strict=True)
    return dict(zip(ordered_specs, patches, strict=True))


def _diff_commits(
    git: Git, specs: Iterable[DiffSpec], *options: str
) -> tuple[list[DiffSpec], bytes]:
    # Git keeps using a base as that commit's parent, so the specs without one must come first.
    ordered_specs = sorted(dict.fromkeys(specs), key=lambda spec: spec.base is not None)
    if not ordered_specs:
        return [], b""
    stdin = encode_lines(" ".join(filter(None, spec)) for spec in ordered_specs)
    # By default git flushes after each commit when it writes to a pipe.
    result = git.run(*_DIFF_COMMITS, *options, stdin=stdin, env={"GIT_FLUSH": "0"})
    return ordered_specs, result.stdout


def _parse_patch(message: bytes, diff: bytes) -> Patch:
    text_lines, added_lines, removed_lines = [], [], []
    object_ids, is_in_hunk = b"", False
    for line in diff.strip(b"\n").split(b"\n"):
        if line.startswith(b"@@"):
            line, is_in_hunk = b"@@", True
        elif line.startswith(b"diff "):
            is_in_hunk = False
        elif line.startswith(b"index "):
            object_ids = line.split()[1]
            continue
        elif line.startswith(b"Binary files "):
            line = object_ids
            old_id, _, new_id = object_ids.partition(b"..")
            removed_lines.append(old_id)
            added_lines.append(new_id)
        elif is_in_hunk and line.startswith(b"+"):
            added_lines.append(line[1:])
        elif is_in_hunk and line.startswith(b"-"):
            removed_lines.append(line[1:])
        text_lines.append(line)
    changes = [(True, line) for line in added_lines] + [(False, line) for line in removed_lines]
    return Patch(
        b"\n".join(text_lines),
        tuple(added_lines),
        tuple(removed_lines),
        frozenset(change for change in changes if _WORD_CHARACTER.search(change[1])),
        frozenset(commit.decode() for commit in _REVERT_MESSAGE.findall(message)),
    )
