"""Write a work tree's files to a tree object, without touching the real index."""

from collections.abc import Callable, Sequence

from worktree_tools.git.runner import Git, encode_fields
from worktree_tools.git.status import StatusEntry

_IGNORE_LINE_ENDINGS = ("-c", "core.safecrlf=false")


def write_work_tree_snapshot(git: Git, include_untracked: Callable[[str], bool]) -> str:
    """Write a tree of the tracked files' current content and the selected untracked files."""
    index_file = git.git_directory / "index"
    with git.temporary_index(copy_from=index_file) as git:
        if index_file.exists():
            git.run(*_IGNORE_LINE_ENDINGS, "add", "--update")
        else:  # The files were never checked out, so they are not deleted. HEAD may be unborn.
            git.run("read-tree", "HEAD", allowed_statuses=None)
        untracked = git.run("ls-files", "-z", "--others", "--exclude-standard").fields
        # A path that ends with a slash is a nested repository.
        paths = [path for path in untracked if path[-1] != "/" and include_untracked(path)]
        return _write_tree_with_files(git, paths)


def write_status_snapshot(git: Git, entries: Sequence[StatusEntry]) -> str:
    """Write a tree of the index and the files in `entries`, without scanning the work tree."""
    with git.temporary_index(copy_from=git.git_directory / "index") as git:
        if deleted_paths := encode_fields(path for code, path in entries if code[1] == "D"):
            git.run("update-index", "--force-remove", "-z", "--stdin", stdin=deleted_paths)
        return _write_tree_with_files(git, [path for code, path in entries if code[1] not in " D"])


def _write_tree_with_files(git: Git, paths: Sequence[str]) -> str:
    if paths:
        args = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
        git.run(*_IGNORE_LINE_ENDINGS, *args, stdin=encode_fields(paths))
    return git.run("write-tree", "--missing-ok").text
