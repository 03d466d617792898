"""Read the changes of many commits with one git process."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from worktree_tools.git.runner import Git, encode_lines
lazy from worktree_tools.git.merge import merge_commit_pairs
lazy from worktree_tools.git.objects import format_temporary_commit, read_object_info, write_commits

# The mode and object id of each changed path, before and after.
type ChangedFiles = dict[str, tuple[str, str]]

_DIFF_COMMITS = (
    *("diff-tree", "--stdin", "-r", "--root", "--always", "--no-renames"),
    *("--diff-merges=first-parent", "--ignore-submodules=none", "--no-show-signature"),
)
_MAX_PATHSPEC_COUNT = 500
_REVERT_MESSAGE = re.compile(rb"This reverts commit ([0-9a-f]{40,64})")


class DiffSpec(NamedTuple):
    commit: str
    base: str | None = None  # The default is the commit's first parent.


class Patch(NamedTuple):
    """Like the input of a patch id, but without context lines and with whitespace."""

    # By file, the hash of each added line and the negated hash of each removed one.
    lines: Mapping[bytes, set[int]]
    reverted_commits: frozenset[str]  # According to the commit message.

    @property
    def line_count(self) -> int:
        return sum(map(len, self.lines.values()))

    def includes(self, other: Patch) -> bool:
        return all(lines <= self.lines.get(file, set()) for file, lines in other.lines.items())

    def reverses(self, other: Patch) -> bool:
        files = other.lines.items()
        return all(self.lines.get(file) == {-line for line in lines} for file, lines in files)


def read_changed_files(git: Git, specs: Iterable[DiffSpec]) -> dict[DiffSpec, ChangedFiles]:
    """Return the files that each spec changes, without reading their content."""
    ordered_specs, output = _diff_commits(git, specs, "--raw", "-z", "--")
    changes: list[ChangedFiles] = []
    fields = iter(os.fsdecode(output).split("\0")[:-1])
    for field in fields:
        if field.startswith(":"):
            old_mode, new_mode, old_id, new_id, _ = field[1:].split(" ")
            changes[-1][next(fields)] = (old_mode + old_id, new_mode + new_id)
        else:
            changes.append({})
    return dict(zip(ordered_specs, changes, strict=True))


def read_patches(
    git: Git, specs: Iterable[DiffSpec], paths: Collection[str]
) -> dict[DiffSpec, Patch]:
    """Return patches that cover at least `paths`."""
    delimiter = os.urandom(16).hex()
    options = ("-U0", "--full-index", "--no-ext-diff", "--no-textconv")
    pathspecs = [f":(literal){path}" for path in paths] if len(paths) <= _MAX_PATHSPEC_COUNT else []
    message_format = f"--format={delimiter}%B{delimiter}"
    ordered_specs, output = _diff_commits(git, specs, *options, message_format, "--", *pathspecs)
    parts = output.split(delimiter.encode())[1:]
    patches = map(_parse_patch, parts[::2], parts[1::2], strict=True)
    return dict(zip(ordered_specs, patches, strict=True))


def compare_changes(
    git: Git, pairs: Iterable[tuple[DiffSpec, str]], parents: Mapping[str, Sequence[str]]
) -> dict[tuple[DiffSpec, str], bool]:
    """Return for each (change, commit) pair whether `commit` has the change, or omit a conflict.

    It has it if merging the change into it, or into its first parent in `parents`, gives its tree.
    """
    trials = [
        (change, commit, onto)
        for change, commit in pairs
        for onto in (commit, *parents.get(commit, ())[:1])
    ]
    if not trials:
        return {}
    sides = {
        (commit, change.base) for change, _, onto in trials for commit in (onto, change.commit)
    }
    trees = read_object_info(git, (f"{commit}^{{tree}}" for commit, _ in sides))

    def get_tree(commit: str) -> str:
        return trees[f"{commit}^{{tree}}"].object_id

    with git.temporary_objects() as git:
        # As the only parent of both sides, the base of the change is their merge base.
        contents = {s: format_temporary_commit(get_tree(s[0]), filter(None, s[1:])) for s in sides}
        ids = write_commits(git, contents)
        commit_pairs = [(ids[onto, c.base], ids[c.commit, c.base]) for c, _, onto in trials]
        # A merge driver that keeps our side would make every change look merged.
        merges = merge_commit_pairs(git, commit_pairs, disable_drivers=True)
    results: dict[tuple[DiffSpec, str], bool] = {}
    for (change, commit, _), merge in zip(trials, merges, strict=True):
        if merge and merge.is_clean and not results.get((change, commit)):
            results[change, commit] = merge.tree == get_tree(commit)
    return results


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
    files: dict[bytes, set[int]] = {}
    lines, object_ids, is_in_hunk = set[int](), b"", False
    for line in diff.split(b"\n"):
        if line.startswith(b"diff "):
            lines, is_in_hunk = files.setdefault(line, set()), False
        elif line.startswith(b"@@"):
            is_in_hunk = True
        elif is_in_hunk and line.startswith((b"+", b"-")):
            lines.add(hash(line[1:] + b"\n") * (1 if line.startswith(b"+") else -1))
        elif line.startswith((b"new ", b"old ", b"deleted ")):  # The file's mode.
            lines.add(hash(line.split()[-1]) * (1 if line.startswith(b"new") else -1))
        elif line.startswith(b"index "):
            object_ids = line.split()[1]
        elif line.startswith(b"Binary files "):
            old_id, _, new_id = object_ids.partition(b"..")
            lines |= {-hash(old_id), hash(new_id)}
    return Patch(files, frozenset(commit.decode() for commit in _REVERT_MESSAGE.findall(message)))
