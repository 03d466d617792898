"""Read and update refs, and resolve revisions."""

from typing import NamedTuple

from worktree_tools.git.names import get_stored_branch_name
from worktree_tools.git.runner import Git, GitResult


class Branch(NamedTuple):
    name: str
    tip: str
    upstream: str | None  # A full ref name, which may no longer exist.
    remote: str | None


class BranchListing(NamedTuple):
    branches: dict[str, Branch]
    tips: dict[str, str]  # The commit of every local and remote-tracking branch, by full ref name.
    remote_default_branch: str | None  # Of `origin`, or else of the first remote that has a HEAD.


class HeadState(NamedTuple):
    branch: str | None  # None when HEAD is detached.
    commit: str | None  # None before the first commit.


def list_refs(git: Git, ref_format: str, *args: str) -> list[str]:
    """Return one line in `ref_format` for each ref that `git for-each-ref ARGS` selects."""
    return git.run("for-each-ref", f"--format={ref_format}", *args).lines


def read_branch_listing(git: Git) -> BranchListing:
    ref_format = "%(refname) %(objectname) %(symref:lstrip=2) %(upstream) %(upstream:remotename)"
    branches, tips, remote_heads = {}, {}, []
    for line in list_refs(git, ref_format, "refs/heads", "refs/remotes"):
        ref, tip, symref, upstream, remote = line.split(" ", 4)
        tips[ref] = tip
        if (name := ref.removeprefix("refs/heads/")) != ref:
            branches[name] = Branch(name, tip, upstream or None, remote or None)
        elif symref and ref.split("/")[3:] == ["HEAD"]:
            remote_heads.append(symref)
    remote_head = min(remote_heads, key=lambda head: not head.startswith("origin/"), default="")
    return BranchListing(branches, tips, remote_head.partition("/")[2] or None)


def list_per_worktree_ref_ids(git: Git) -> list[str]:
    # These refs are never packed, so each is a file unless the repository uses reftable.
    has_files = any(names for _, _, names in (git.git_directory / "refs").walk())
    if not has_files and not (git.git_directory / "reftable").exists():
        return []
    return list_refs(git, "%(objectname)", "refs/worktree", "refs/bisect", "refs/rewritten")


def read_head(git: Git) -> HeadState:
    args = ("rev-parse", "HEAD", "--symbolic-full-name", "HEAD", "--")
    result = git.run(*args, allowed_statuses=None)
    commit, ref = result.lines[:2] if result.status == 0 else (None, "--")
    # Git prints no ref before the first commit, or when a tag is named HEAD.
    return HeadState(read_head_branch(git) if ref == "--" else parse_branch_ref(git, ref), commit)


def read_head_branch(git: Git) -> str | None:
    result = git.run("symbolic-ref", "--quiet", "HEAD", allowed_statuses=(0, 1))
    return parse_branch_ref(git, result.text)


def parse_branch_ref(git: Git, ref: str) -> str | None:
    """Return the stored name of the branch that `ref` names, or None for any other ref."""
    name = ref.removeprefix("refs/heads/")
    return None if name == ref else get_stored_branch_name(git.git_directory, name)


def is_valid_branch_name(git: Git, name: str) -> bool:
    if name.startswith("-") or name in ("HEAD", "@"):
        return False
    return git.run("check-ref-format", f"refs/heads/{name}", allowed_statuses=None).status == 0


def is_null_id(object_id: str) -> bool:
    return not object_id.strip("0")


def resolve_commit(git: Git, revision: str) -> str | None:
    return _resolve_object(git, f"{revision}^{{commit}}")


def resolve_tree(git: Git, revision: str) -> str | None:
    return _resolve_object(git, f"{revision}^{{tree}}")


def read_blob(git: Git, revision: str, path: str) -> bytes | None:
    """Return the content of `path` in `revision`, or in the index if `revision` is empty."""
    result = git.run("cat-file", "blob", f"{revision}:{path}", allowed_statuses=None)
    return result.stdout if result.status == 0 else None


def is_ancestor(git: Git, ancestor: str, descendant: str) -> bool:
    args = ("merge-base", "--is-ancestor", ancestor, descendant)
    return git.run(*args, allowed_statuses=(0, 1)).status == 0


def find_merge_base(git: Git, commit: str, *others: str) -> str | None:
    """Return the newest commit that `commit` shares with any of `others`."""
    return git.run("merge-base", commit, *others, allowed_statuses=(0, 1)).text or None


def is_reachable_from_refs(git: Git, commit: str, *, excluded_branch: str | None = None) -> bool:
    """Return whether a branch, a remote-tracking branch or a tag contains `commit`."""
    exclusion = [f"--exclude={excluded_branch}"] if excluded_branch else []
    refs = (*exclusion, "--branches", "--remotes", "--tags")
    return not git.run("rev-list", "--max-count=1", commit, "--not", *refs, "--").stdout


def create_branch(git: Git, name: str, start_point: str, *, track: bool) -> None:
    """Create the branch `name`. Raise `GitError` if the file system already has that ref."""
    git.run("branch", "--quiet", "--track" if track else "--no-track", "--", name, start_point)


def update_ref(
    git: Git,
    ref: str,
    new_id: str,
    *,
    expected_id: str | None = None,
    message: str | None = None,
    check: bool = True,
) -> GitResult:
    """Set `ref`, if it is at `expected_id`. An empty `expected_id` requires a new ref."""
    options = ("-m", message) if message else ()
    return _run_update_ref(git, (*options, ref, new_id), expected_id, check)


def delete_ref(
    git: Git, ref: str, *, expected_id: str | None = None, check: bool = True
) -> GitResult:
    return _run_update_ref(git, ("-d", ref), expected_id, check)


def _run_update_ref(
    git: Git, args: tuple[str, ...], expected_id: str | None, check: bool
) -> GitResult:
    args += () if expected_id is None else (expected_id,)
    # Detached, so that killing us leaves no lock file behind.
    return git.run("update-ref", *args, allowed_statuses=(0,) if check else None, detached=True)


def _resolve_object(git: Git, revision: str) -> str | None:
    args = ("rev-parse", "--quiet", "--verify", "--end-of-options", revision)
    result = git.run(*args, allowed_statuses=None)
    return result.text if result.status == 0 else None
