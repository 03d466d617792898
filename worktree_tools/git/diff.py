"""Compare two trees."""

from typing import NamedTuple

from worktree_tools.git.runner import Git, GitResult

GITLINK_MODE = "160000"
RAW_DIFF_OPTIONS = ("--raw", "-z", "--no-renames", "--ignore-submodules=none")


class TreeDiffEntry(NamedTuple):
    code: str  # A, D, M or T.
    mode: str  # In the new tree.
    path: str
    object_id: str = ""  # In the new tree.


def diff_trees(git: Git, old: str, new: str) -> list[TreeDiffEntry]:
    return parse_raw_diff(git.run("diff-tree", "-r", *RAW_DIFF_OPTIONS, old, new, "--"))


def parse_raw_diff(result: GitResult) -> list[TreeDiffEntry]:
    fields = result.fields
    rows = zip(map(str.split, fields[::2]), fields[1::2], strict=True)
    return [TreeDiffEntry(code, mode, path, new_id) for (_, mode, _, new_id, code), path in rows]


def list_changed_paths(git: Git, old: str | None, new: str | None) -> list[str]:
    """Return the paths that differ. None is the empty tree, and a pruned commit gives no paths."""
    if old == new:
        return []
    args = ("diff-tree", "--no-renames", old, new) if old and new else ("ls-tree", old or new or "")
    return git.run(args[0], "-r", "-z", "--name-only", *args[1:], allowed_statuses=None).fields


def format_patch(git: Git, old: str, new: str, *, for_display: bool, color: bool) -> str:
    """Return a patch for `git apply`, or `for_display` one without binary files' content."""
    options = ("--color" if color else "--no-color", *([] if for_display else ["--binary"]))
    return git.run("diff-tree", "-p", "--find-renames", *options, old, new, "--").text


def format_diff_stat(git: Git, old: str, new: str, *, width: int, color: bool) -> str:
    options = (f"--stat={width}", "--find-renames", "--color" if color else "--no-color")
    return git.run("diff-tree", "-r", *options, old, new, "--").text
