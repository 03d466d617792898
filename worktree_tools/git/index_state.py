"""Read and write the exact difference between HEAD, the index and the work tree."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
lazy import tempfile

from worktree_tools.git.refs import HeadState, parse_branch_ref
from worktree_tools.git.runner import Git, GitResult, PendingResult, encode_fields

_ABSENT_MODE = "000000"
# For SHA-1 and for SHA-256.
EMPTY_BLOB_IDS = (
    "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391",
    "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7749120a303721813",
)


class StagedEntry(NamedTuple):
    """An index entry that differs from HEAD. A staged deletion has the mode 000000."""

    path: str
    mode: str
    object_id: str
    stage: int = 0  # 1 to 3 for the sides of a conflict.


class IndexState(NamedTuple):
    head: HeadState
    staged_entries: list[StagedEntry]
    intent_to_add_paths: list[str]
    modified_paths: list[str]  # Without submodules.
    deleted_paths: list[str]
    untracked_paths: list[str]
    ignored_paths: list[str]  # With nested repositories. A directory ends with a slash.
    moved_submodule_paths: list[str]  # Not at their pinned commit.
    dirty_submodule_paths: list[str]


def start_index_state(git: Git) -> PendingResult[IndexState]:
    options = ("--branch", "--no-ahead-behind", "--no-renames", "--ignore-submodules=none")
    file_options = ("--untracked-files=all", "--ignored=matching")
    process = git.start("status", "--porcelain=v2", "-z", *options, *file_options)
    return PendingResult(process, lambda result: _parse_index_state(git, result))


def _parse_index_state(git: Git, result: GitResult) -> IndexState:
    headers = dict(field.split(" ", 2)[1:] for field in result.fields if field[0] == "#")
    branch, commit = headers["branch.head"], headers["branch.oid"]
    head = HeadState(
        None if branch == "(detached)" else parse_branch_ref(git, f"refs/heads/{branch}"),
        None if commit == "(initial)" else commit,
    )
    state = IndexState(head, [], [], [], [], [], [], [], [])
    for field in result.fields:
        if field[0] == "?" and not field.endswith("/"):
            state.untracked_paths.append(field[2:])
        elif field[0] in "?!":
            state.ignored_paths.append(field[2:])
        elif field[0] == "1":
            _, code, submodule, _, mode, file_mode, _, object_id, path = field.split(" ", 8)
            if code[0] != ".":
                staged_mode = _ABSENT_MODE if code[0] == "D" else mode
                state.staged_entries.append(StagedEntry(path, staged_mode, object_id))
            # Git shows a deleted intent-to-add file like a deleted empty file. Marking the latter
            # has no effect, so both are listed.
            if code[1] == "A" or (code[1] == "D" and object_id in EMPTY_BLOB_IDS):
                state.intent_to_add_paths.append(path)
            if code[1] != "." and file_mode == _ABSENT_MODE:
                state.deleted_paths.append(path)
            elif code[1] != "." and file_mode != "160000":
                state.modified_paths.append(path)
            if submodule[1] == "C":
                state.moved_submodule_paths.append(path)
            if submodule[2:] != "..":
                state.dirty_submodule_paths.append(path)
        elif field[0] == "u":
            _, _, submodule, *values, path = field.split(" ", 10)
            sides = enumerate(zip(values[:3], values[4:], strict=True), 1)
            state.staged_entries.extend(
                StagedEntry(path, mode, object_id, stage)
                for stage, (mode, object_id) in sides
                if mode != _ABSENT_MODE
            )
            if submodule[0] == "N":
                is_deleted = values[3] == _ABSENT_MODE
                (state.deleted_paths if is_deleted else state.modified_paths).append(path)
    return state


def write_index(git: Git, commit: str | None, staged_entries: Sequence[StagedEntry]) -> None:
    """Set the index to `commit` plus `staged_entries`, without changing a file."""
    git.run("read-tree", *(("--reset", commit) if commit else ("--empty",)))
    # Mode 0 removes every stage of a path.
    lines = [f"0 {entry.object_id}\t{entry.path}" for entry in staged_entries]
    lines += [
        f"{entry.mode} {entry.object_id} {entry.stage}\t{entry.path}"
        for entry in staged_entries
        if entry.mode != _ABSENT_MODE
    ]
    if lines:
        git.run("update-index", "--replace", "-z", "--index-info", stdin=encode_fields(lines))


def mark_intent_to_add(git: Git, paths: Sequence[str]) -> None:
    """Run `git add -N` on placeholder files, because `paths` need not exist."""
    if not paths:
        return
    options = ("--intent-to-add", "--force", "--pathspec-from-file=-", "--pathspec-file-nul")
    with tempfile.TemporaryDirectory() as directory:
        for path in paths:
            Path(directory, path).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, path).touch()
        placeholder_git = git._replace(work_tree=Path(directory))
        args = ("-c", "core.fsmonitor=false", "--literal-pathspecs", "add", *options)
        placeholder_git.run(*args, stdin=encode_fields(paths))


def export_index_paths(git: Git, paths: Iterable[str], output_directory: Path) -> None:
    """Write the content that `paths` have in the index to `output_directory`, with filters."""
    options = (f"--prefix={output_directory}/", "--ignore-skip-worktree-bits", "-z", "--stdin")
    git.run("checkout-index", *options, stdin=encode_fields(paths))


def reset_absent_files(git: Git, paths: Sequence[str]) -> None:
    """Reset the index entries of `paths`, and write those files of HEAD that do not exist."""
    stdin = encode_fields(paths)
    options = ("--quiet", "--pathspec-from-file=-", "--pathspec-file-nul")
    git.run("--literal-pathspecs", "reset", *options, stdin=stdin)
    git.run("checkout-index", "--quiet", "-u", "-z", "--stdin", stdin=stdin, allowed_statuses=None)


def read_filtered_blob(git: Git, name: str, path: str) -> bytes | None:
    """Return the blob `name` as a checkout would write it to `path`, or None if it is absent."""
    result = git.run("cat-file", "--filters", f"--path={path}", name, allowed_statuses=None)
    return result.stdout if result.status == 0 else None


def merge_contents(git: Git, ours: bytes, base: bytes, theirs: bytes) -> bytes | None:
    """Return the three-way merge of the contents, or None if they conflict or are binary."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("ours", "base", "theirs")]
        for path, content in zip(paths, (ours, base, theirs), strict=True):
            path.write_bytes(content)
        result = git.run("merge-file", "--stdout", *paths, allowed_statuses=None)
    return result.stdout if result.status == 0 else None


def set_head(git: Git, head: HeadState, message: str) -> None:
    """Point HEAD at the branch of `head`, or else detach it. No branch and no file changes."""
    if head.branch:
        git.run("symbolic-ref", "-m", message, "HEAD", f"refs/heads/{head.branch}")
    elif head.commit:
        git.run("update-ref", "-m", message, "--no-deref", "HEAD", head.commit)
